"""Steps that boil many elements down to few: sums and maxima over axes, and the check of indices."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from nbconv.core.formulas import ADD, LESS, Formula, apply, read
from nbconv.core.shapes import ceil_div
from nbconv.core.views import View, stride_table
from nbconv.cpu.elementwise import combine
from nbconv.cpu.jit.compiler import Thread, Worker, inlined, kernel
from nbconv.cpu.jit.records import Place, Record, on_the_stack, pointer_at, pointer_to
from nbconv.cpu.jit.simd import load_as_doubles, maximum, store
from nbconv.cpu.microkernels.formulas import STRIP
from nbconv.cpu.runtime.driver import raise_alarm
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging import walks
from nbconv.cpu.staging.operands import address_in, place, reals_in
from nbconv.cpu.staging.walks import TASK_STRIPS, Walk
from nbconv.cpu.tuning import VECTOR_BYTES

_FLOAT64 = np.dtype(np.float64)
_MANY_SUMS = 16  # enough to run vectors across them
_LANES = VECTOR_BYTES // 4  # of `load_as_doubles`
_FEWEST_TERMS = 64  # in a piece, so that the pieces' totals are few


class Folding(Record):
    """The elements are rows of `inner`. Each block of `terms` rows is cut into pieces, and each piece gives a row."""

    walk: Walk
    operation: int
    totals: Place
    blocks: int
    terms: int
    inner: int
    pieces: int
    piece_terms: int
    task_blocks: int  # 1, unless a block is one piece
    strip_rows: int
    strips_across: int  # 1, unless a row is longer than a strip


@inlined
def _join_columns(operation: int, values: Any, rows: int, width: int, totals: Any) -> None:
    whole = width - width % _LANES
    for column in range(0, whole, _LANES):
        vector = load_as_doubles(totals + column)
        for i in range(column, rows * width, width):
            new = load_as_doubles(values + i)
            vector = vector + new if operation == ADD else maximum(vector, new)
        store(totals + column, vector)
    for column in range(whole, width):
        total = totals[column]
        for i in range(column, rows * width, width):
            if operation == ADD:
                total += values[i]
            elif values[i] > total or values[i] != values[i]:
                total = values[i]
        totals[column] = total


@kernel
def _join_rows(operation: int, values: Any, rows: int, width: int, totals: Any) -> None:
    if width == 1 and rows >= 2 * _LANES:
        lanes = on_the_stack(_LANES, totals)
        store(lanes, load_as_doubles(values))
        _join_columns(operation, values + _LANES, rows // _LANES - 1, _LANES, lanes)
        _join_columns(operation, lanes, _LANES, 1, totals)
        values, rows = values + (rows - rows % _LANES), rows % _LANES
    _join_columns(operation, values, rows, width, totals)


@Worker
def _fold(job: Folding, thread: Thread, task: int) -> None:
    column, piece = task % job.strips_across * STRIP, task // job.strips_across % job.pieces
    block, width = task // (job.strips_across * job.pieces) * job.task_blocks, min(STRIP, job.inner - column)
    blocks, terms = min(job.task_blocks, job.blocks - block), min(job.piece_terms, job.terms - piece * job.piece_terms)
    totals = pointer_to(np.float64, address_in(thread, job.totals)) + (
        (block * job.pieces + piece) * job.inner + column
    )
    for number in range(blocks):
        for i in range(number * job.inner, number * job.inner + width):
            totals[i] = 0.0 if job.operation == ADD else -math.inf
    walks.start(job.walk, thread)
    first_row, left = block * job.terms + piece * job.piece_terms, terms
    for row in range(0, blocks * terms, job.strip_rows):
        rows = min(job.strip_rows, blocks * terms - row)
        walks.compute(job.walk, (first_row + row) * job.inner + column, rows * width, 0, thread)
        values = pointer_at(thread.ints[job.walk.code.results[0]], thread.reals)
        while rows > 0:  # A strip may hold the rows of several blocks.
            taken = min(rows, left)
            _join_rows(job.operation, values, taken, width, totals)
            values, rows, left = values + taken * width, rows - taken, left - taken
            if left == 0:
                totals, left = totals + job.inner, terms


def fold(steps: Steps, operation: int, formula: Formula, arrays: Sequence[View], terms: int, inner: int) -> View:
    """The order of the additions follows from `terms` and `inner` alone."""
    in_c_order = View.contiguous(0, 0, arrays[0].shape, _FLOAT64)
    walk = walks.walk_over(arrays, stride_table(in_c_order, *arrays), [formula], steps.real)
    strip_rows, blocks = max(walks.strip_length(inner, steps.real) // inner, 1), in_c_order.size // (terms * inner)
    piece_terms = min(max(TASK_STRIPS * strip_rows, _FEWEST_TERMS), terms)
    pieces, task_blocks = ceil_div(terms, piece_terms), max(TASK_STRIPS * strip_rows // terms, 1)
    totals = steps.temporary((blocks, pieces, inner), dtype=_FLOAT64)
    job = Folding(
        walk=walk,
        operation=operation,
        totals=place(totals),
        blocks=blocks,
        terms=terms,
        inner=inner,
        pieces=pieces,
        piece_terms=piece_terms,
        task_blocks=task_blocks,
        strip_rows=strip_rows,
        strips_across=ceil_div(inner, STRIP),
    )
    tasks = ceil_div(blocks, task_blocks) * pieces * job.strips_across
    steps.launch(_fold, job, walks.workload(walk, tasks, in_c_order.size / tasks))
    if pieces == 1:
        return totals[:, 0]
    with steps.computing_in(_FLOAT64):
        return fold(steps, operation, read(0), [totals], pieces, inner)


def reduce(steps: Steps, out: View, x: View, factor: complex) -> None:
    """In float64, and in an order that the strides do not change."""
    out = out[(None,) * (x.ndim - out.ndim)]
    summed = [axis for axis in range(x.ndim) if out.shape[axis] != x.shape[axis]]
    kept = [axis for axis in range(x.ndim) if axis not in summed]
    if not (factor and x.size and summed):
        combine(steps, out, [(factor, x)] if factor and x.size else [])
        return
    order, inner = (summed + kept, out.size) if out.size >= _MANY_SUMS else (kept + summed, 1)
    with steps.computing_in(_FLOAT64):
        parts = (x.part(imaginary).transpose(*order) for imaginary in (False, True)[: 1 + x.is_complex])
        totals = [fold(steps, ADD, read(0), [part], x.size // out.size, inner) for part in parts]
        sums = [View.contiguous(each.slot, 0, out.shape, _FLOAT64) for each in totals]
        combine(steps, out, list(zip((factor, factor * 1j), sums, strict=False)))


class Flag(Record):
    place: Place


@Worker
def _alarm_if_set(job: Flag, thread: Thread, task: int) -> None:
    if reals_in(thread, job.place)[0]:
        raise_alarm(thread)


def check_indices(steps: Steps, indices: View, count: int) -> None:
    def refuse(values: np.ndarray) -> NoReturn:
        extreme = values.min() if values.min() < 0 else values.max()
        raise ValueError(f"indices must be from 0 to {count - 1}, flat within one channel; got {extreme}")

    if not indices.size:
        return
    with steps.computing_in(_FLOAT64):
        is_bad = apply(LESS, read(0), 0) + apply(LESS, count - 1, read(0))
        bad = fold(steps, ADD, is_bad, [indices.transpose(*indices.order)], indices.size, 1)
        steps.launch(_alarm_if_set, Flag(place=place(bad)), Workload(1, 1, 0, 0))
    steps.on_alarm(lambda again: again.in_python(refuse, indices), [indices])
