"""Batched matrix products. On the microkernel, operands of any strides and type are packed block by block."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbconv.core.shapes import ceil_div, even_chunk
from nbconv.core.views import DType, View
from nbconv.cpu.elementwise import combine
from nbconv.cpu.gemm import small
from nbconv.cpu.jit.compiler import Thread, Worker, kernel
from nbconv.cpu.jit.records import Ints, Reals, Record
from nbconv.cpu.jit.simd import lane_count, load, store
from nbconv.cpu.microkernels.dense import block_pitch, multiply, multiply_cycles, panel_of, panel_width
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Regions, Workload
from nbconv.cpu.runtime.threads import pool
from nbconv.cpu.staging.boxes import outer_sum
from nbconv.cpu.staging.convert import IN, OUT
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, operand
from nbconv.cpu.staging.transfer import clear, transfer
from nbconv.cpu.tuning import TUNING, WANTED_TASKS

_LEAST_BLOCK = 48
# BLAS is faster on very large products and on narrow ones. But its idle threads spin after a call,
# and slow our next ones, so it gets only those that are long enough to repay that.
_LARGE_MULTIPLICATIONS = 1 << 32
_NARROW_SIDE = 16
_NARROW_ELEMENTS = 1 << 21
_BLAS_PIECE = 1 << 32  # multiplications for each thread in one call


class Matrices(Record):
    """A stack of matrices. Their columns are the operand's channels."""

    array: Operand
    starts: Ints


class Job(Record):
    a: Matrices
    b: Matrices
    c: Matrices
    out: Matrices
    factors: Reals  # alpha, beta
    summed: int  # products that are added into each result
    rows: int
    columns: int
    depth: int
    block_rows: int
    block_columns: int
    block_depth: int
    row_blocks: int
    column_blocks: int
    a_pitch: int
    pitch: int
    a_rows: Ints
    a_columns: Ints
    b_at: int
    sums_at: int
    c_at: int


@kernel
def _copy(
    direction: int,
    matrices: Matrices,
    number: int,
    row: int,
    rows: int,
    column: int,
    columns: int,
    block: Reals,
    pitch: int,
    thread: Thread,
) -> None:
    array, offsets, slots = matrices.array, thread.ints, thread.ints + rows
    for i in range(rows):
        offsets[i], slots[i] = (row + i) * array.strides[0], i * pitch
    address = address_in(thread, array.place) + matrices.starts[number]
    transfer(direction, array, address, column, columns, block, offsets, slots, rows, slots + rows)


@Worker
def _multiply_block(job: Job, thread: Thread, task: int) -> None:
    a, b, sums, c = thread.reals, thread.reals + job.b_at, thread.reals + job.sums_at, thread.reals + job.c_at
    panel, alpha, beta = panel_width(a), job.factors[0], job.factors[1]
    number = task // (job.row_blocks * job.column_blocks)
    row, column = (
        task // job.column_blocks % job.row_blocks * job.block_rows,
        task % job.column_blocks * job.block_columns,
    )
    rows, columns = min(job.block_rows, job.rows - row), min(job.block_columns, job.columns - column)

    for term in range(job.summed):
        for k in range(0, job.depth, job.block_depth):
            depth = min(job.block_depth, job.depth - k)
            _copy(IN, job.a, number * job.summed + term, row, rows, k, depth, a, job.a_pitch, thread)
            for j in range(0, columns, panel):
                if columns - j < panel:
                    clear(b, depth * panel)
                _copy(
                    IN,
                    job.b,
                    number * job.summed + term,
                    k,
                    depth,
                    column + j,
                    min(panel, columns - j),
                    b,
                    panel,
                    thread,
                )
                multiply(
                    a,
                    job.a_rows,
                    rows,
                    job.a_columns,
                    depth,
                    b,
                    columns - j,
                    sums + j,
                    job.pitch,
                    term + k > 0,
                    thread.ahead,
                )

    if beta != 0:
        _copy(IN, job.c, number, row, rows, column, columns, c, job.pitch, thread)
    if beta != 0 or alpha != 1:
        for i in range(rows):
            for j in range(i * job.pitch, i * job.pitch + columns, lane_count(a)):
                scaled = alpha * load(sums + j)
                store(sums + j, scaled + beta * load(c + j) if beta != 0 else scaled)
    _copy(OUT, job.out, number, row, rows, column, columns, sums, job.pitch, thread)


def _matrices(view: View, steps: Steps) -> Matrices:
    starts = outer_sum(np.arange(size) * stride for size, stride in zip(view.shape[:-2], view.strides, strict=False))
    return Matrices(array=operand(view[(0,) * (view.ndim - 2)], steps.real), starts=starts)


def _suits_blas(view: View, real: DType) -> bool:
    (rows, columns), size = view.shape[-2:], real.itemsize
    return view.dtype == real and view.aligned and view.strides[-2:] in ((columns * size, size), (size, rows * size))


def _pieces(a: np.ndarray, b: np.ndarray, multiplications: int) -> Iterator[tuple[Any, Any]]:
    """Cut a product so that Ctrl-C is heard between its pieces. Yields indices into `a` and the result, and `b`."""
    stack, rows = a.shape[:-2], a.shape[-2]
    most_rows = max(1, multiplications // max(b.shape[-2] * b.shape[-1], 1))
    if not stack or most_rows < rows * math.prod(stack[1:]):
        for matrix, row in itertools.product(np.ndindex(stack), range(0, rows, most_rows)):
            yield (*matrix, slice(row, row + most_rows)), matrix
        return
    step = most_rows // (rows * math.prod(stack[1:]))
    for first in range(0, stack[0], step):
        yield slice(first, first + step), slice(first, first + step)


def _matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        for rows, matrices in _pieces(a, b, _BLAS_PIECE * pool.thread_count()):
            np.matmul(a[rows], b[matrices], out=out[rows])


def gemm(steps: Steps, a: View, b: View, c: View, out: View, alpha: float, beta: float) -> None:
    real, panel = steps.real, panel_of(steps.real)
    shorter, longer = sorted(out.shape[-2:])
    is_narrow = shorter <= _NARROW_SIDE and longer * a.shape[-1] >= _NARROW_ELEMENTS
    is_large = shorter * longer * a.shape[-1] >= _LARGE_MULTIPLICATIONS
    wants_blas = (is_large or is_narrow) and not steps.is_native
    if wants_blas and a.ndim == out.ndim and _suits_blas(a, real) and _suits_blas(b, real):
        if (alpha, beta) == (1, 0) and _suits_blas(out, real):
            steps.in_python(_matmul, a, b, out)
            return
        if out.size <= _NARROW_ELEMENTS:
            steps.in_python(_matmul, a, b, product := steps.temporary(out.shape))
            combine(steps, out, [(alpha, product), (beta, c)][: 1 + bool(beta)])
            return
    if small.suits(a, b, out):
        small.multiply(steps, a, b, c, out, alpha, beta)
        return
    if out.shape[-1] < min(out.shape[-2], panel):
        # Vectors run along a result's rows, so make those the longer side.
        a, b, c, out = (view.moveaxis(-1, -2) for view in (b, a, c, out))
    (rows, columns), depth, results = out.shape[-2:], a.shape[-1], math.prod(out.shape[:-2])
    most_rows, most_columns, most_depth = TUNING.gemm_block
    block_rows, block_columns = even_chunk(rows, most_rows, 1), even_chunk(columns, most_columns, panel)
    while results * ceil_div(rows, block_rows) * ceil_div(columns, block_columns) < WANTED_TASKS:
        if block_columns >= max(block_rows, 2 * _LEAST_BLOCK):
            block_columns = even_chunk(block_columns, ceil_div(block_columns, 2), panel)
        elif block_rows >= 2 * _LEAST_BLOCK:
            block_rows = ceil_div(block_rows, 2)
        else:
            break
    block_depth, summed = min(depth, most_depth), math.prod(a.shape[:-2]) // results
    a_pitch, pitch, regions = block_pitch(block_depth, real), block_pitch(block_columns, real), Regions()
    row_blocks, column_blocks = ceil_div(rows, block_rows), ceil_div(columns, block_columns)
    regions.reserve(block_rows * a_pitch)
    job = Job(
        a=_matrices(a, steps),
        b=_matrices(b, steps),
        c=_matrices(c, steps),
        out=_matrices(out, steps),
        factors=np.array([alpha, beta], real),
        summed=summed,
        rows=rows,
        columns=columns,
        depth=depth,
        block_rows=block_rows,
        block_columns=block_columns,
        block_depth=block_depth,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        a_pitch=a_pitch,
        pitch=pitch,
        a_rows=np.arange(block_rows, dtype=np.int64) * a_pitch,
        a_columns=np.arange(block_depth, dtype=np.int64),
        b_at=regions.reserve(block_depth * panel),
        sums_at=regions.reserve(block_rows * pitch),
        c_at=regions.reserve(block_rows * pitch),
    )
    cycles = (block_rows + 8) * multiply_cycles(summed * depth, block_columns, real)
    load = Workload(results * row_blocks * column_blocks, cycles, regions.size, 3 * max(block_rows, block_depth))
    steps.launch(_multiply_block, job, load)
