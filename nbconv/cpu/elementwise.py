"""Element-wise steps on views of any type: formulas, weighted sums and copies."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbconv.core.activation import IDENTITY, NO_ACTIVATION, Activation
from nbconv.core.formulas import Formula, read, real_terms, total
from nbconv.core.shapes import ceil_div
from nbconv.core.views import DType, View, stride_table
from nbconv.cpu.jit.compiler import Thread, Worker
from nbconv.cpu.jit.records import Ints, Reals, Record, pointer_at
from nbconv.cpu.jit.simd import lane_count, load, store
from nbconv.cpu.microkernels.activation import activated
from nbconv.cpu.microkernels.formulas import STRIP, Code, code_for, interpret, set_up
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.convert import IN, OUT
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in
from nbconv.cpu.staging.runs import elements, move_range

_TASK_ELEMENTS = 32 * STRIP
_SHORTEST_ROW = 8


class Strided(Record):
    array: Operand
    strides: Ints  # innermost first


class Job(Record):
    code: Code
    inputs: tuple[Strided, ...]
    outputs: tuple[Strided, ...]
    output_count: int
    sizes: Ints
    elements: int
    activation: int
    slope: Reals


@Worker
def _evaluate(job: Job, thread: Thread, task: int) -> None:
    code, registers, strips = job.code, thread.ints, thread.reals
    set_up(code, strips, registers)
    for first in range(task * _TASK_ELEMENTS, min((task + 1) * _TASK_ELEMENTS, job.elements), STRIP):
        count = min(STRIP, job.elements - first)
        for number in range(code.arrays):
            source, strip = job.inputs[number], strips + number * STRIP
            address = address_in(thread, source.array.place)
            move_range(IN, source.array, address, job.sizes, source.strides, first, count, strip)
        interpret(code, registers, count, strips)
        for number in range(job.output_count):
            target, strip = job.outputs[number], pointer_at(registers[code.results[number]], strips)
            if job.activation != IDENTITY:
                for i in range(0, count, lane_count(strips)):
                    store(strip + i, activated(job.activation, job.slope, load(strip + i)))
            address = address_in(thread, target.array.place)
            move_range(OUT, target.array, address, job.sizes, target.strides, first, count, strip)


def strided(views: Sequence[View], real: DType) -> tuple[np.ndarray, tuple[Strided, ...]]:
    """The sizes of the axes along which to walk over views of one shape, and each view."""
    table = stride_table(*views)
    if len(table) > 1 and table[0, 0] < _SHORTEST_ROW <= table[1, 0]:  # Starting a row costs more than a stride.
        table[[0, 1]] = table[[1, 0]]
    sizes, *strides = np.ascontiguousarray(table.T)
    return sizes, tuple(
        Strided(array=elements(view, real), strides=steps) for view, steps in zip(views, strides, strict=True)
    )


def _launch(
    steps: Steps, outs: Sequence[View], results: Sequence[Formula], arrays: Sequence[View], activation: Activation
) -> None:
    """Every result is computed before any is stored."""
    if not (size := outs[0].size):
        return
    is_wide = any(view.dtype.itemsize > (2 if view.is_whole else 4) for view in outs)
    with steps.computing_in(np.dtype(float) if is_wide else steps.real):
        sizes, operands = strided([*outs, *(view.broadcast(outs[0].shape) for view in arrays)], steps.real)
        code = code_for(tuple(results), len(arrays), steps.real)
        job = Job(
            code=code,
            inputs=operands[len(outs) :],
            outputs=operands[: len(outs)],
            output_count=len(outs),
            sizes=sizes,
            elements=size,
            activation=activation.kind,
            slope=np.array([activation.slope], steps.real),
        )
        cycles = min(size, _TASK_ELEMENTS) * len(operands) / 2
        steps.launch(
            _evaluate, job, Workload(ceil_div(size, _TASK_ELEMENTS), cycles, code.registers * STRIP, code.registers)
        )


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
