"""Interprets formulas, with one thread for each element. A thread's registers lie in shared memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.core import formulas
from nbconv.core.formulas import (
    ADD,
    DIVIDE,
    INSTRUCTION_WORDS,
    LARGER,
    MULTIPLY,
    NEAREST,
    ROOT,
    SMALLER,
    SUBTRACT,
    WRAP,
    Formula,
)
from nbconv.core.views import View, stride_table
from nbconv.cuda.conversions import converters, floating_carrier, type_code
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import device_function
from nbconv.cuda.runtime.kernels import FLOATS, Bytes, Elements, Index, Kernel, Longs, Variant, variants
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda
from nbconv.cuda.staging import readable, writable

_REGISTERS = 24
_BUFFER, _OFFSET, _TYPE, _ARRAY_COLUMNS = range(4)


class Job(NamedTuple):
    out: Bytes
    first: Bytes  # Each array lies in one of these three buffers.
    second: Bytes
    third: Bytes
    arrays: Longs  # a row for `out`, and then for each array: its buffer, its offset there, and its type
    axes: Longs  # a `stride_table` of the same
    rank: Index
    array_count: Index
    constants: Elements
    constant_count: Index
    instructions: Longs
    instruction_count: Index
    result: Index
    count: Index


def wrapper(real: Any) -> Callable[[Any, Any, Any], Any]:
    """`formulas.WRAP`, for kernels."""
    floor = cuda.libdevice.floorf if real is np.float32 else cuda.libdevice.floor
    return device_function(lambda value, least, count: value - floor((value - least) / count) * count)


def _build(variant: Variant) -> Callable[[Job], None]:
    real, index, _ = variant
    (read, write), wrapped = converters(real), wrapper(real)
    nearest = cuda.libdevice.rintf if real is np.float32 else cuda.libdevice.rint

    @device_function
    def offset_in(job: Job, array: int, element: Any) -> Any:
        offset, columns = job.arrays[array * _ARRAY_COLUMNS + _OFFSET], job.array_count + 2
        for axis in range(job.rank):
            size = index(job.axes[axis * columns])
            outer = index(0) if element < size else index(element // size)
            offset, element = offset + (element - outer * size) * job.axes[axis * columns + 1 + array], outer
        return offset

    @device_function
    def result(operation: int, a: Any, b: Any, c: Any) -> Any:
        if operation == ADD:
            return a + b
        if operation == MULTIPLY:
            return a * b
        if operation == SUBTRACT:
            return a - b
        if operation == DIVIDE:
            return a / b
        if operation == LARGER:
            return b if b > a else a
        if operation == SMALLER:
            return b if b < a else a
        if operation == ROOT:
            return math.sqrt(a)
        if operation == NEAREST:
            return nearest(a) if a == a else real(0)
        if operation == WRAP:
            return wrapped(a, b, c)
        return b if a > real(0) else c

    def evaluate(job: Job) -> None:
        registers, own = cuda.shared.array((_REGISTERS, THREADS), real), cuda.threadIdx.x
        element = index(cuda.blockIdx.x * index(THREADS) + own)
        if element >= job.count:
            return
        for number in range(job.array_count):
            row = (number + 1) * _ARRAY_COLUMNS
            which = job.arrays[row + _BUFFER]
            buffer = job.first if which == 0 else job.second if which == 1 else job.third
            registers[number, own] = read(buffer, offset_in(job, number + 1, element), job.arrays[row + _TYPE])
        for number in range(job.constant_count):
            registers[job.array_count + number, own] = job.constants[number]
        for row in range(0, job.instruction_count * INSTRUCTION_WORDS, INSTRUCTION_WORDS):
            a, b = registers[job.instructions[row + 2], own], registers[job.instructions[row + 3], own]
            c = registers[job.instructions[row + 4], own]
            registers[job.instructions[row + 1], own] = result(job.instructions[row], a, b, c)
        write(job.out, offset_in(job, 0, element), job.arrays[_TYPE], registers[job.result, own])

    return evaluate


KERNEL = Kernel(_build, variants(FLOATS))


def evaluate(steps: Steps, out: View, formula: Formula, arrays: Sequence[View]) -> None:
    code = formulas.encoded((formula,), len(arrays))
    with writable(steps, out, out.dtype.newbyteorder("=")) as target:
        views = [readable(steps, view, view.dtype.newbyteorder("=")).broadcast(out.shape) for view in arrays]
        buffers = {view.slot: view for view in views}
        assert len(buffers) <= 3
        assert code.registers <= _REGISTERS
        rows = [
            [list(buffers).index(view.slot), view.offset - buffers[view.slot].offset, type_code(view)] for view in views
        ]
        first, second, third = [*buffers.values(), *[target] * 3][:3]
        axes = stride_table(target, *views)
        job = Job(
            out=target,
            first=first,
            second=second,
            third=third,
            arrays=np.array([[0, 0, type_code(target)], *rows]),
            axes=axes,
            rank=len(axes),
            array_count=len(views),
            constants=code.constants if code.constants.size else None,
            constant_count=len(code.constants),
            instructions=code.instructions if code.instructions.size else None,
            instruction_count=len(code.instructions),
            result=code.results[0],
            count=out.size,
        )
        steps.launch_threads(KERNEL, floating_carrier(steps.real, target, *views), job, out.size)
