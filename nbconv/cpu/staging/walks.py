"""Walks over arrays of one shape, a strip at a time, and computes formulas on them.

Elements are numbered in the order of the walk. A strip of plain reals that lie side by side is used in place. One that
is the same as the last, as that of a value for each channel is, is not copied again.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbconv.core.formulas import Formula
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Thread, inlined, kernel
from nbconv.cpu.jit.records import Ints, Record, address_value
from nbconv.cpu.jit.simd import lane_count
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.microkernels.formulas import STRIP, Code, code_for, interpret, set_up
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.convert import IN
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in
from nbconv.cpu.staging.runs import elements, move_range, row_start

TASK_STRIPS = 32


class Walked(Record):
    array: Operand
    strides: Ints  # innermost first
    is_dense: bool  # whether each span is plain reals, side by side
    span: int  # in elements. Within one, a strip's contents follow from its first element's column and address.


class Walk(Record):
    code: Code
    inputs: tuple[Walked, ...]
    sizes: Ints


@kernel
def start(walk: Walk, thread: Thread) -> None:
    """After the registers' addresses, the ints say what each input's strip holds: its address, column and length."""
    set_up(walk.code, thread.reals, thread.ints)
    for number in range(walk.code.arrays):
        thread.ints[walk.code.registers + 3 * number + 2] = 0


@inlined
def address_within_span(walk: Walk, each: Walked, first: int, count: int, thread: Thread) -> int:
    """Of the first element; or 0 if the elements lie in several spans."""
    if first % each.span + count > each.span:
        return 0
    row, column = divmod(first, walk.sizes[0])
    return int(
        row_start(address_in(thread, each.array.place), walk.sizes, each.strides, row) + column * each.strides[0]
    )


@kernel
def compute(walk: Walk, first: int, count: int, last_target: int, thread: Thread) -> None:
    """Fill the registers, for so many elements from `first` on. `last_target` is as for `interpret`."""
    code, registers, column = walk.code, thread.ints, first % walk.sizes[0]
    for number in range(code.arrays):
        source, strip, held = (
            walk.inputs[number],
            thread.reals + number * STRIP,
            registers + (code.registers + 3 * number),
        )
        address = address_within_span(walk, source, first, count, thread)
        if address and source.is_dense and count % lane_count(strip) == 0:
            registers[number] = address
            continue
        registers[number], place = address_value(strip), column if source.strides[0] else 0
        if not (address and held[0] == address and held[1] == place and held[2] >= count):
            move_range(
                IN,
                source.array,
                address_in(thread, source.array.place),
                walk.sizes,
                source.strides,
                first,
                count,
                strip,
            )
            held[0], held[1], held[2] = address, place, count
    interpret(code, registers, count, last_target, thread.reals)


def walked(view: View, sizes: np.ndarray, strides: np.ndarray, real: DType) -> Walked:
    if real.kind == "i":  # The integers' bits are moved as those of floats.
        view, real = replace(view, dtype=np.dtype(f"{view.dtype.byteorder}f8")), np.dtype(float)
    array, dense = elements(view, real), 1
    for size, stride in zip(sizes.tolist(), strides.tolist(), strict=True):
        if stride != dense * real.itemsize or not array.native:
            break
        dense *= size
    repeating = math.prod(sizes[: 2 if len(sizes) > 1 and not strides[1] else 1].tolist())
    is_dense = dense >= min(repeating, STRIP) and dense > 1
    return Walked(array=array, strides=strides, is_dense=is_dense, span=dense if is_dense else repeating)


def walk_over(views: Sequence[View], table: np.ndarray, results: Sequence[Formula], real: DType) -> Walk:
    """`table` is a `stride_table` that ends with the views' columns."""
    sizes, *strides = np.ascontiguousarray(table.T)
    inputs = (
        walked(view, sizes, steps, real)
        for view, steps in zip(views, strides[len(strides) - len(views) :], strict=True)
    )
    return Walk(code=code_for(tuple(results), len(views), real), inputs=tuple(inputs), sizes=sizes)


def strip_length(row: int, real: DType) -> int:
    """Whole rows if they are short, so that all strips start alike; and whole vectors if that can be too."""
    unit = next(unit for unit in (math.lcm(row, lanes_of(real)), row, 1) if unit <= STRIP)
    return STRIP // unit * unit


def workload(walk: Walk, tasks: int, task_elements: float) -> Workload:
    code = walk.code
    cycles = task_elements * (1 + code.arrays + code.instruction_count / 2 + 4 * bool(code.rare_operation)) / 3
    return Workload(tasks, cycles, code.registers * STRIP, code.registers + 3 * code.arrays)
