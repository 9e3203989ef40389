"""Element-wise steps on views of any type: formulas, weighted sums and copies."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbconv.core.activation import IDENTITY, NO_ACTIVATION, Activation
from nbconv.core.formulas import Formula, read, real_terms, total
from nbconv.core.shapes import ceil_div
from nbconv.core.views import View, stride_table
from nbconv.cpu.jit.compiler import Thread, Worker
from nbconv.cpu.jit.records import Reals, Record, pointer_at
from nbconv.cpu.jit.simd import lane_count, load, store
from nbconv.cpu.microkernels.activation import activated
from nbconv.cpu.microkernels.formulas import STRIP
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.staging import walks
from nbconv.cpu.staging.convert import OUT
from nbconv.cpu.staging.operands import address_in
from nbconv.cpu.staging.runs import move_range
from nbconv.cpu.staging.walks import TASK_STRIPS, Walk, Walked

_SHORTEST_ROW = 8


class Job(Record):
    walk: Walk
    outputs: tuple[Walked, ...]
    output_count: int
    writes_in_place: bool  # whether the last instruction may write to the one output
    elements: int
    strip: int
    activation: int
    slope: Reals


@Worker
def _evaluate(job: Job, thread: Thread, task: int) -> None:
    walk, lanes = job.walk, lane_count(thread.reals)
    walks.start(walk, thread)
    for first in range(
        task * TASK_STRIPS * job.strip, min((task + 1) * TASK_STRIPS * job.strip, job.elements), job.strip
    ):
        count, address = min(job.strip, job.elements - first), 0
        if job.writes_in_place and count % lanes == 0:
            address = walks.address_within_span(walk, job.outputs[0], first, count, thread)
        walks.compute(walk, first, count, address, thread)
        for number in range(0 if address else job.output_count):
            target, strip = job.outputs[number], pointer_at(thread.ints[walk.code.results[number]], thread.reals)
            if job.activation != IDENTITY:
                values, strip = strip, thread.reals + walk.code.registers * STRIP
                for i in range(0, count, lanes):
                    store(strip + i, activated(job.activation, job.slope, load(values + i)))
            start = address_in(thread, target.array.place)
            move_range(OUT, target.array, start, walk.sizes, target.strides, first, count, strip)


def _launch(
    steps: Steps, outs: Sequence[View], results: Sequence[Formula], arrays: Sequence[View], activation: Activation
) -> None:
    """Every result is computed before any is stored."""
    if not (size := outs[0].size):
        return
    is_wide = any(view.dtype.itemsize > (2 if view.is_whole else 4) for view in outs)
    real = np.dtype(float) if is_wide and steps.real.kind == "f" else steps.real
    arrays = [view.broadcast(outs[0].shape) for view in arrays]
    table = stride_table(*outs, *arrays)
    if len(table) > 1 and table[0, 0] < _SHORTEST_ROW <= table[1, 0]:  # Starting a row costs more than a stride.
        table[[0, 1]] = table[[1, 0]]
    walk, strip = walks.walk_over(arrays, table, results, real), walks.strip_length(int(table[0, 0]), real)
    outputs = tuple(walks.walked(out, walk.sizes, table[:, 1 + i].copy(), real) for i, out in enumerate(outs))
    with steps.computing_in(np.dtype(f"f{real.itemsize}")):
        job = Job(
            walk=walk,
            outputs=outputs,
            output_count=len(outs),
            writes_in_place=len(outs) == 1 and outputs[0].is_dense and bool(results[0].operands) and not activation,
            elements=size,
            strip=strip,
            activation=activation.kind,
            slope=np.array([activation.slope], steps.real),
        )
        work = walks.workload(walk, ceil_div(size, TASK_STRIPS * strip), min(size, TASK_STRIPS * strip))
        steps.launch(_evaluate, job, work._replace(reals=work.reals + STRIP))


def evaluate(steps: Steps, out: View, formula: Formula, arrays: Sequence[View]) -> None:
    _launch(steps, [out], [formula], arrays, NO_ACTIVATION)


def _as_pairs(view: View) -> View:
    """A complex view as a real one with one more axis, of the two parts."""
    part = view.part(False)
    return replace(part, shape=(*view.shape, 2), strides=(*view.strides, part.dtype.itemsize))


def combine(
    steps: Steps, out: View, terms: Sequence[tuple[complex, View]], activation: Activation = NO_ACTIVATION
) -> None:
    if out.is_complex and all(view.is_complex and not factor.imag for factor, view in terms):
        out, terms = _as_pairs(out), [(factor, _as_pairs(view)) for factor, view in terms]
    if out.is_whole and [(factor, view.dtype.str[1:]) for factor, view in terms] == [(1, out.dtype.str[1:])]:
        halves = terms[0][1].exact_parts()  # No floating type holds every 64-bit integer.
        _launch(steps, out.exact_parts(), [read(number) for number in range(len(halves))], halves, activation)
        return
    parts = (False, True)[: 1 + out.is_complex]
    # A factor of zero passes on a NaN, as it does in a matrix product.
    sums = [
        real_terms(terms, imaginary) + [(0.0, view.part(imaginary)) for factor, view in terms if not factor]
        for imaginary in parts
    ]
    arrays = list(dict.fromkeys(view for each in sums for _, view in each))
    results = [total([read(arrays.index(view)) * float(factor) for factor, view in each]) for each in sums]
    _launch(steps, [out.part(imaginary) for imaginary in parts], results, arrays, activation)
