"""Interprets formulas, with one thread for each result. A thread's registers lie in shared memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.core import formulas
from nbconv.core.formulas import (
    ADD,
    AT_MOST,
    DIVIDE,
    EQUAL,
    ERF,
    EXP,
    EXPIT,
    INSTRUCTION_WORDS,
    LARGER,
    LESS,
    LOG,
    MAGNITUDE,
    MAXIMUM,
    MINIMUM,
    MOST_ARRAYS,
    MOST_REGISTERS,
    MULTIPLY,
    NEAREST,
    POWER,
    ROOT,
    SMALLER,
    SUBTRACT,
    TANH,
    TRUNCATE,
    WHERE,
    WRAP,
    Formula,
)
from nbconv.core.shapes import ceil_div
from nbconv.core.views import View, stride_table
from nbconv.cuda.conversions import converters, floating_carrier, type_code
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import device_function
from nbconv.cuda.runtime.kernels import FLOATS, Bytes, Elements, Index, Kernel, Longs, Variant, variants
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda
from nbconv.cuda.staging import readable, writable

_BUFFER, _OFFSET, _TYPE, _ARRAY_COLUMNS = range(4)
_THREAD_TERMS = 32
_FLOAT64 = np.dtype(np.float64)


class Buffers(NamedTuple):
    first: Bytes
    second: Bytes
    third: Bytes
    fourth: Bytes
    fifth: Bytes
    sixth: Bytes
    seventh: Bytes
    eighth: Bytes


class Job(NamedTuple):
    out: Bytes
    buffers: Buffers  # Each array lies in one of these.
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
    # A fold takes the elements as `(outer, terms, inner)`. A thread joins one term in `pieces`, by `operation`.
    operation: Index
    terms: Index
    inner: Index
    pieces: Index
    elements: Index  # so that the launch knows how large an index can be


def wrapper(real: Any) -> Callable[[Any, Any, Any], Any]:
    """`formulas.WRAP`, for kernels."""
    floor = cuda.libdevice.floorf if real is np.float32 else cuda.libdevice.floor
    return device_function(lambda value, least, count: value - floor((value - least) / count) * count)


def _floating_operations(real: Any) -> Callable[..., Any]:
    """Division, and the operations that integers lack."""
    names = "rint", "trunc", "pow", "fmod"
    nearest, truncated, power, remainder = (
        getattr(cuda.libdevice, name + "f" * (real is np.float32)) for name in names
    )
    wrapped = wrapper(real)

    @device_function
    def result(operation: int, a: Any, b: Any, c: Any) -> Any:
        if operation == DIVIDE:
            return a / b
        if operation == ROOT:
            return math.sqrt(a)
        if operation == NEAREST:
            return nearest(a) if a == a else real(0)
        if operation == WRAP:
            return wrapped(a, b, c)
        if operation == MAXIMUM:
            return b if b > a or b != b else a
        if operation == MINIMUM:
            return b if b < a or b != b else a
        if operation == MAGNITUDE:
            return abs(a)
        if operation == TRUNCATE:
            return truncated(a)
        if operation == EXP:
            return math.exp(a)
        if operation == EXPIT:
            return real(1) / (real(1) + math.exp(-a))
        if operation == LOG:
            return math.log(a)
        if operation == TANH:
            return math.tanh(a)
        if operation == ERF:
            return math.erf(a)
        return power(a, b) if operation == POWER else remainder(a, b)

    return result


@device_function
def _whole_quotient(operation: int, a: Any, b: Any, c: Any) -> Any:
    return 0 if b == 0 else -a if b == -1 else a // b


def _operations(real: Any) -> Callable[..., Any]:
    other = _whole_quotient if real is np.int64 else _floating_operations(real)

    @device_function
    def result(operation: int, a: Any, b: Any, c: Any) -> Any:
        if operation == ADD:
            return a + b
        if operation == MULTIPLY:
            return a * b
        if operation == SUBTRACT:
            return a - b
        if operation == LARGER:
            return b if b > a else a
        if operation == SMALLER:
            return b if b < a else a
        if operation == WHERE:
            return b if a > real(0) else c
        if LESS <= operation <= EQUAL:
            return real(1) if (a < b if operation == LESS else a <= b if operation == AT_MOST else a == b) else real(0)
        return other(operation, a, b, c)

    return result


@device_function
def _buffer(buffers: Buffers, number: int) -> Any:
    if number < 2:
        return buffers.first if number == 0 else buffers.second
    if number < 4:
        return buffers.third if number == 2 else buffers.fourth
    if number < 6:
        return buffers.fifth if number == 4 else buffers.sixth
    return buffers.seventh if number == 6 else buffers.eighth


def _build(variant: Variant) -> Callable[[Job], None]:
    real, index, option = variant
    (read, write), result = converters(real), _operations(real)

    @device_function
    def offset_in(job: Job, array: int, element: Any) -> Any:
        offset, columns = job.arrays[array * _ARRAY_COLUMNS + _OFFSET], job.array_count + 2
        for axis in range(job.rank):
            size = index(job.axes[axis * columns])
            outer = index(0) if element < size else index(element // size)
            offset, element = offset + (element - outer * size) * job.axes[axis * columns + 1 + array], outer
        return offset

    @device_function
    def value_at(job: Job, element: Any) -> Any:
        registers, own = cuda.shared.array((MOST_REGISTERS, THREADS), real), cuda.threadIdx.x
        for number in range(job.array_count):
            row = (number + 1) * _ARRAY_COLUMNS
            buffer = _buffer(job.buffers, job.arrays[row + _BUFFER])
            registers[number, own] = read(buffer, offset_in(job, number + 1, element), job.arrays[row + _TYPE])
        for number in range(job.constant_count):
            registers[job.array_count + number, own] = job.constants[number]
        for row in range(0, job.instruction_count * INSTRUCTION_WORDS, INSTRUCTION_WORDS):
            a, b = registers[job.instructions[row + 2], own], registers[job.instructions[row + 3], own]
            c = registers[job.instructions[row + 4], own]
            registers[job.instructions[row + 1], own] = result(job.instructions[row], a, b, c)
        return registers[job.result, own]

    def evaluate(job: Job) -> None:
        element = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if element < job.count:
            write(job.out, offset_in(job, 0, element), job.arrays[_TYPE], value_at(job, element))

    def fold(job: Job) -> None:
        thread = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if thread >= job.count:
            return
        row, total = thread // job.inner, 0.0 if job.operation == ADD else -math.inf
        for term in range(row % job.pieces, job.terms, job.pieces):
            value = value_at(job, index((row // job.pieces * job.terms + term) * job.inner + thread % job.inner))
            total = total + value if job.operation == ADD else value if value > total or value != value else total
        write(job.out, 8 * np.int64(thread), job.arrays[_TYPE], total)

    return fold if option == "fold" else evaluate


KERNEL = Kernel(_build, variants([*FLOATS, np.int64]) + variants([np.float64], ["fold"]))


def _job(steps: Steps, out: View, lead: View, formula: Formula, arrays: Sequence[View], carrier: Any) -> Job:
    """The elements are taken in the order of `lead`'s memory."""
    code = formulas.encoded((formula,), len(arrays))
    views = [readable(steps, view, view.dtype.newbyteorder("=")).broadcast(lead.shape) for view in arrays]
    buffers = {view.slot: view for view in views}
    assert len(buffers) <= MOST_ARRAYS
    assert code.registers <= MOST_REGISTERS
    rows = [
        [list(buffers).index(view.slot), view.offset - buffers[view.slot].offset, type_code(view)] for view in views
    ]
    axes = stride_table(lead, *views)
    with np.errstate(over="ignore"):
        constants = np.array(code.constants, carrier)
    return Job(
        out=out,
        buffers=Buffers(*[*buffers.values(), *[out] * MOST_ARRAYS][:MOST_ARRAYS]),
        arrays=np.array([[0, 0, type_code(out)], *rows]),
        axes=axes,
        rank=len(axes),
        array_count=len(views),
        constants=constants if constants.size else None,
        constant_count=len(constants),
        instructions=code.instructions if code.instructions.size else None,
        instruction_count=len(code.instructions),
        result=code.results[0],
        count=out.size,
        operation=ADD,
        terms=1,
        inner=1,
        pieces=1,
        elements=lead.size,
    )


def evaluate(steps: Steps, out: View, formula: Formula, arrays: Sequence[View]) -> None:
    carrier = np.int64 if steps.real.kind == "i" else floating_carrier(steps.real, out, *arrays)
    with writable(steps, out, out.dtype.newbyteorder("=")) as target:
        steps.launch_threads(KERNEL, carrier, _job(steps, target, target, formula, arrays, carrier), out.size)


def fold(steps: Steps, operation: int, formula: Formula, arrays: Sequence[View], terms: int, inner: int) -> View:
    """The formula is computed in float64 too."""
    in_c_order, pieces = View.contiguous(0, 0, arrays[0].shape, _FLOAT64), ceil_div(terms, _THREAD_TERMS)
    totals = steps.temporary((in_c_order.size // (terms * inner), pieces, inner), dtype=_FLOAT64)
    job = _job(steps, totals, in_c_order, formula, arrays, np.float64)
    job = job._replace(operation=operation, terms=terms, inner=inner, pieces=pieces)
    steps.launch_threads(KERNEL, np.float64, job, totals.size, "fold")
    return totals[:, 0] if pieces == 1 else fold(steps, operation, formulas.read(0), [totals], pieces, inner)
