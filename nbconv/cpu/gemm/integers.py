"""Exact matrix products of integers and bools. Sums wrap round in 64 bits, and so in every narrower type too."""

import math

from nbconv.core.shapes import ceil_div
from nbconv.core.views import View
from nbconv.cpu.jit.compiler import Thread, Worker, inlined, kernel
from nbconv.cpu.jit.records import Ints, Record
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.elements import BOOL, Operand, read_bits, write_bits
from nbconv.cpu.staging.operands import address_in
from nbconv.cpu.staging.runs import elements

_BLOCK = 64  # rows, columns and terms
_BLOCK_AREA = _BLOCK**2


class Strided(Record):
    array: Operand
    strides: Ints  # innermost first


class Job(Record):
    """Strides are listed innermost first: along a row, along a column, and then along the axes of the stack."""

    a: Strided
    b: Strided
    c: Strided
    out: Strided
    sizes: Ints  # of `out`
    depth: int
    alpha: int
    beta: int


@inlined
def _corner(job: Job, matrices: Strided, number: int, row: int, column: int, thread: Thread) -> int:
    address = address_in(thread, matrices.array.place) + row * matrices.strides[1] + column * matrices.strides[0]
    axis = 2
    while number:
        number, position = divmod(number, job.sizes[axis])
        address, axis = address + position * matrices.strides[axis], axis + 1
    return int(address)


@inlined
def _read_sized(size: int, matrices: Strided, address: int, rows: int, columns: int, block: Ints) -> None:
    for row in range(rows):
        for column in range(columns):
            bits = read_bits(matrices.array, address + row * matrices.strides[1] + column * matrices.strides[0], size)
            block[row * _BLOCK + column] = int(bits != 0) if size == 1 and matrices.array.kind == BOOL else bits


@kernel
def _read_block(matrices: Strided, address: int, rows: int, columns: int, block: Ints) -> None:
    """Each size of element has a loop of its own."""
    if matrices.array.size == 1:
        _read_sized(1, matrices, address, rows, columns, block)
    elif matrices.array.size == 2:
        _read_sized(2, matrices, address, rows, columns, block)
    elif matrices.array.size == 4:
        _read_sized(4, matrices, address, rows, columns, block)
    else:
        _read_sized(8, matrices, address, rows, columns, block)


@Worker
def _multiply(job: Job, thread: Thread, task: int) -> None:
    rest, column = divmod(task, (job.sizes[0] - 1) // _BLOCK + 1)
    number, row = divmod(rest, (job.sizes[1] - 1) // _BLOCK + 1)
    row, column = row * _BLOCK, column * _BLOCK
    rows, columns = min(_BLOCK, job.sizes[1] - row), min(_BLOCK, job.sizes[0] - column)
    sums, left, right = thread.ints, thread.ints + _BLOCK_AREA, thread.ints + 2 * _BLOCK_AREA
    if job.beta:
        _read_block(job.c, _corner(job, job.c, number, row, column, thread), rows, columns, sums)
    for i in range(rows):
        for j in range(columns):
            sums[i * _BLOCK + j] *= job.beta
    for first in range(0, job.depth, _BLOCK):
        depth = min(_BLOCK, job.depth - first)
        _read_block(job.a, _corner(job, job.a, number, row, first, thread), rows, depth, left)
        _read_block(job.b, _corner(job, job.b, number, first, column, thread), depth, columns, right)
        for i in range(rows):
            factors, target = left + i * _BLOCK, sums + i * _BLOCK
            for k in range(0, depth, 2):  # Two terms at a time halve the loads and stores of the sums.
                factor, source = job.alpha * factors[k], right + k * _BLOCK
                next_factor = job.alpha * factors[k + 1] if k + 1 < depth else 0
                for j in range(columns):
                    target[j] += factor * source[j] + next_factor * source[_BLOCK + j]
    out, address = job.out, _corner(job, job.out, number, row, column, thread)
    for i in range(rows):
        for j in range(columns):
            bits = int(sums[i * _BLOCK + j] != 0) if out.array.kind == BOOL else sums[i * _BLOCK + j]
            write_bits(out.array, address + i * out.strides[1] + j * out.strides[0], bits)


def integer_gemm(steps: Steps, a: View, b: View, c: View, out: View, alpha: int, beta: int) -> None:
    if out.shape[-1] < min(out.shape[-2], _BLOCK):  # Vectors run along a result's rows, so make those the longer side.
        a, b, c, out = (view.moveaxis(-1, -2) for view in (b, a, c, out))
    left, right, addend, result = (
        Strided(array=elements(view, steps.real), strides=view.strides[::-1]) for view in (a, b, c, out)
    )
    alpha, beta = ((int(factor) + (1 << 63)) % (1 << 64) - (1 << 63) for factor in (alpha, beta))
    job = Job(a=left, b=right, c=addend, out=result, sizes=out.shape[::-1], depth=a.shape[-1], alpha=alpha, beta=beta)
    if tasks := math.prod(out.shape[:-2]) * math.prod(ceil_div(size, _BLOCK) for size in out.shape[-2:]):
        steps.launch(_multiply, job, Workload(tasks, (a.shape[-1] + 4) * out.size / tasks, 0, 3 * _BLOCK_AREA))
