"""Separates a tile's values from their presence, for an operator that omits missing values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nbconv.core.reaches import (
    FIRST,
    HIGH,
    LENGTH,
    LOW,
    MASK_STRIDE,
    MODE,
    READING_COLUMNS,
    SIZE,
    STRIDE,
    Reach,
    reading_table,
)
from nbconv.core.shapes import ceil_div
from nbconv.core.views import View
from nbconv.cpu.jit.compiler import Thread, Worker, inlined, kernel
from nbconv.cpu.jit.records import Ints, Place, Reals, Record, as_item, item_size, pointer_at
from nbconv.cpu.runtime.driver import raise_alarm
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.boxes import border_position
from nbconv.cpu.staging.elements import Operand, read_element
from nbconv.cpu.staging.operands import address_in, operand, place, reals_in

_TASK_ELEMENTS = 1 << 14
_ZERO, _ABSENT = -1, -2  # in place of an element's position


class Separation(Record):
    x: Operand
    twin: int  # bytes from a part of a complex number to its other part
    mask: Place
    is_masked: bool
    axes: Ints
    rank: int
    elements: int
    neutral: Reals
    faint: Reals
    values: Place
    presence: Place


@intrinsic
def _bytes_at(_: Any, address: Any) -> Any:
    return types.CPointer(types.uint8)(types.int64), lambda context, builder, _, args: builder.inttoptr(
        args[0], ir.IntType(8).as_pointer()
    )


@inlined
def _source(axis: Ints, place: int) -> int:
    position = axis[FIRST] + place
    if position < axis[LOW] or position >= axis[HIGH]:
        return _ABSENT
    return border_position(position, axis[LENGTH], axis[MODE])


@inlined
def _pad(job: Separation, kind: int, count: int, values: Reals, presence: Reals) -> None:
    value, weight = as_item(0, values) if kind == _ZERO else job.neutral[0], as_item(kind == _ZERO, values)
    for i in range(count):
        values[i], presence[i] = value, weight


@kernel
def _copy(job: Separation, address: int, mask_address: int, count: int, values: Reals, presence: Reals) -> None:
    """Neighbours along the innermost axis. The loops without a stride are the ones that LLVM vectorises."""
    neutral, zero, one = job.neutral[0], as_item(0, values), as_item(1, values)
    stride, mask_stride = job.axes[STRIDE], job.axes[MASK_STRIDE]
    if job.x.native and job.twin == 0 and stride == item_size(values):
        source = pointer_at(address, values)
        for i in range(count):
            value = source[i]
            values[i], presence[i] = value if value == value else neutral, one if value == value else zero
    elif job.x.native and job.twin == 0:
        for i in range(count):
            value = pointer_at(address + i * stride, values)[0]
            values[i], presence[i] = value if value == value else neutral, one if value == value else zero
    else:
        for i in range(count):
            element = address + i * stride
            wide = read_element(job.x, element)
            lacks = math.isnan(wide) or (job.twin != 0 and math.isnan(read_element(job.x, element + job.twin)))
            values[i], presence[i] = neutral if lacks else as_item(wide, values), zero if lacks else one
    mask = _bytes_at(mask_address)
    if job.is_masked and mask_stride == 1:
        for i in range(count):
            value, weight = values[i], presence[i]
            values[i], presence[i] = neutral if mask[i] else value, zero if mask[i] else weight
    elif job.is_masked:
        for i in range(count):
            if mask[i * mask_stride]:
                values[i], presence[i] = neutral, zero


@Worker
def _separate(job: Separation, thread: Thread, task: int) -> None:
    inner, values, presence = job.axes, reals_in(thread, job.values), reals_in(thread, job.presence)
    at, stop = task * _TASK_ELEMENTS, min((task + 1) * _TASK_ELEMENTS, job.elements)
    row, column = divmod(at, inner[SIZE])
    while at < stop:
        address, mask_address = address_in(thread, job.x.place), address_in(thread, job.mask)
        rest, kind = row, 0
        for number in range(1, job.rank):
            axis = job.axes + number * READING_COLUMNS
            outer = 0 if rest < axis[SIZE] else rest // axis[SIZE]
            source = _source(axis, rest - outer * axis[SIZE])
            address, mask_address = address + source * axis[STRIDE], mask_address + source * axis[MASK_STRIDE]
            rest, kind = outer, min(kind, source)
        while column < inner[SIZE] and at < stop:
            position, source, count = inner[FIRST] + column, _source(inner, column), 1
            if source >= 0 and source == position:
                count = min(min(inner[LENGTH], inner[HIGH]) - position, inner[SIZE] - column, stop - at)
            if min(kind, source) < 0:
                _pad(job, min(kind, source), count, values + at, presence + at)
            else:
                start, mask_start = address + source * inner[STRIDE], mask_address + source * inner[MASK_STRIDE]
                _copy(job, start, mask_start, count, values + at, presence + at)
            at, column = at + count, column + count
        row, column = row + 1, 0
    if job.faint[0]:
        faint, count = job.faint[0], 0
        for i in range(task * _TASK_ELEMENTS, stop):
            count |= (abs(values[i]) < faint) & (values[i] != 0)
        if count:
            raise_alarm(thread)


def separate(
    steps: Steps,
    x: View,
    twin: int,
    mask: View | None,
    reaches: Sequence[Reach],
    neutral: float,
    faint: float,
    values: View,
    presence: View,
) -> None:
    job = Separation(
        x=operand(x, steps.real),
        twin=twin,
        mask=place(mask or x),
        is_masked=mask is not None,
        axes=reading_table(x, mask, reaches, values),
        rank=x.ndim,
        elements=values.size,
        neutral=np.array([neutral], steps.real),
        faint=np.array([faint], steps.real),
        values=place(values),
        presence=place(presence),
    )
    tasks = ceil_div(values.size, _TASK_ELEMENTS)
    steps.launch(_separate, job, Workload(tasks, values.size / tasks, 0, 0))
