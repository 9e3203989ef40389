"""Stacks of matrix products too small, or too narrow, to repay packing: each result is one dot product."""

import math

import numpy as np

from nbconv.core.shapes import ceil_div
from nbconv.core.views import View
from nbconv.cpu.jit.compiler import Thread, Worker, inlined
from nbconv.cpu.jit.records import Ints, Reals, Record, as_item, item_size, pointer_at
from nbconv.cpu.jit.simd import lane_count, load, load_first, sum_of_lanes, zeros
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.convert import IN
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, get_element, operand, set_element
from nbconv.cpu.staging.transfer import transfer

_SHORT = 8  # Shorter sums are not worth a vector.
_MOST_RESULTS = 36
_MOST_COPYING = 6  # results, if each must first copy a strided row or column
_PIECE = 2048  # terms, to limit rounding error
_TASK_CYCLES = 30_000


class Job(Record):
    """Each array is `(rows, columns, *stack)`, but `b` is transposed."""

    a: Operand
    b: Operand
    c: Operand
    out: Operand
    factors: Reals  # alpha, beta
    rank: int
    sizes: Ints  # of the stack
    rows: int
    columns: int
    depth: int
    all_rows: int
    task_rows: int


def suits(a: View, b: View, out: View) -> bool:
    rows, columns = out.shape[-2:]
    copies = a.shape[-1] >= _SHORT and (a.strides[-1], b.strides[-2]) != (a.dtype.itemsize, b.dtype.itemsize)
    return a.ndim == out.ndim and (rows * columns <= (_MOST_COPYING if copies else _MOST_RESULTS) or columns == 1)


@inlined
def _matrix(job: Job, array: Operand, number: int, thread: Thread) -> int:
    address = address_in(thread, array.place)
    for axis in range(job.rank - 1, 0, -1):
        address += number % job.sizes[axis] * array.strides[1 + axis]
        number //= job.sizes[axis]
    return int(address + number * array.strides[1])


@inlined
def _run(array: Operand, address: int, first: int, count: int, spare: Reals, thread: Thread) -> Reals:
    if array.native and array.channel_stride == item_size(spare):
        return pointer_at(address, spare) + first
    thread.ints[0] = 0
    transfer(IN, array, address, first, count, spare, thread.ints, thread.ints, 1, thread.ints + 1)
    return spare


@inlined
def _dot(job: Job, row: int, column: int, thread: Thread) -> float:
    like, lanes = thread.reals, lane_count(thread.reals)
    if job.depth < _SHORT:
        total = as_item(0, like)
        for k in range(job.depth):
            left = get_element(job.a, row + k * job.a.channel_stride, like)
            total += as_item(left * get_element(job.b, column + k * job.b.channel_stride, like), like)
        return float(total)
    sums = zeros(like)
    for first in range(0, job.depth, _PIECE):
        count = min(_PIECE, job.depth - first)
        lefts, rights = (
            _run(job.a, row, first, count, like, thread),
            _run(job.b, column, first, count, like + _PIECE, thread),
        )
        whole = count - count % lanes
        piece = load_first(lefts + whole, count - whole) * load_first(rights + whole, count - whole)
        for k in range(0, whole, lanes):
            piece += load(lefts + k) * load(rights + k)
        sums += piece
    return float(sum_of_lanes(sums))


@Worker
def _multiply(job: Job, thread: Thread, task: int) -> None:
    like, alpha, beta = thread.reals, job.factors[0], job.factors[1]
    number, first = divmod(task * job.task_rows, job.rows)
    left = min(job.task_rows, job.all_rows - task * job.task_rows)
    while left > 0:
        a, b = _matrix(job, job.a, number, thread), _matrix(job, job.b, number, thread)
        c, out = _matrix(job, job.c, number, thread), _matrix(job, job.out, number, thread)
        for i in range(first, min(job.rows, first + left)):
            for j in range(job.columns):
                value = alpha * _dot(job, a + i * job.a.strides[0], b + j * job.b.strides[0], thread)
                if beta != 0:
                    value += beta * get_element(job.c, c + i * job.c.strides[0] + j * job.c.channel_stride, like)
                set_element(job.out, out + i * job.out.strides[0] + j * job.out.channel_stride, value, like)
        number, left, first = number + 1, left - (job.rows - first), 0


def multiply(steps: Steps, a: View, b: View, c: View, out: View, alpha: float, beta: float) -> None:
    (rows, columns), depth, stack = out.shape[-2:], a.shape[-1], (1, *out.shape[:-2])[-max(out.ndim - 2, 1) :]
    a, b, c, out = (
        view[(None,) * (view.ndim == 2)].moveaxis(-1, 0).moveaxis(-1, 0) for view in (a, b.moveaxis(-1, -2), c, out)
    )
    row_cycles, all_rows = columns * (12 + depth / 4), rows * math.prod(stack)
    job = Job(
        a=operand(a, steps.real),
        b=operand(b, steps.real),
        c=operand(c, steps.real),
        out=operand(out, steps.real),
        factors=np.array([alpha, beta], steps.real),
        rank=len(stack),
        sizes=stack,
        rows=rows,
        columns=columns,
        depth=depth,
        all_rows=all_rows,
        task_rows=math.ceil(_TASK_CYCLES / row_cycles),
    )
    steps.launch(_multiply, job, Workload(ceil_div(all_rows, job.task_rows), job.task_rows * row_cycles, 2 * _PIECE, 2))
