"""im2col and col2im. Both gather, so no two threads write one element."""

from collections.abc import Sequence

import numpy as np

from nbconv.core import tables
from nbconv.core.shapes import Axis
from nbconv.core.views import View
from nbconv.cpu.jit.compiler import Thread, Worker, kernel
from nbconv.cpu.jit.records import Ints, Reals, as_item, item_size, pointer_at
from nbconv.cpu.jit.simd import lane_count
from nbconv.cpu.microkernels.blend import SUM, blend, extend_taps
from nbconv.cpu.resample.walks import Advance, Entries, Line, Walk, plan_walk, start_row
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.elements import read_element, write_element

_LONGEST_JOINED_ROW = 1 << 13


@kernel
def _sum_run(walk: Walk, offsets: Ints, ones: Reals, taps: int, address: int, length: int) -> None:
    size = item_size(ones)
    if not (walk.source.native and walk.target.native):
        for i in range(length):
            total = as_item(0, ones)
            for tap in range(taps):
                total += as_item(read_element(walk.source, offsets[tap] + i * walk.source_step), ones)
            write_element(walk.target, address + i * walk.target_step, total)
    elif walk.source_step == size and walk.target_step == size and length >= lane_count(ones):
        blend(SUM, 0, offsets, ones, taps, length, pointer_at(address, ones), ones)
    elif taps == 1:
        first, source_step, target_step = offsets[0], walk.source_step, walk.target_step
        for i in range(length):
            pointer_at(address + i * target_step, ones)[0] = pointer_at(first + i * source_step, ones)[0]
    else:
        for i in range(length):
            total = as_item(0, ones)
            for tap in range(taps):
                total += pointer_at(offsets[tap] + i * walk.source_step, ones)[0]
            pointer_at(address + i * walk.target_step, ones)[0] = total


@Worker
def _sum_taps(walk: Walk, thread: Thread, task: int) -> None:
    last, ones, labels = walk.axes[walk.rank - 1], thread.reals, thread.ints
    offsets, run = labels + walk.row_taps, task * walk.task_runs
    stop = min(run + walk.task_runs, walk.runs)
    while run < stop:
        row_taps, target, length = start_row(walk, thread, run // last.taps.size, offsets, labels, ones)
        first = run % last.taps.size
        for position in range(first, min(last.taps.size, first + stop - run)):
            taps = extend_taps(last.taps, position, offsets, ones, 0, row_taps, walk.row_taps)
            address = target + last.targets[position]
            _sum_run(
                walk, offsets + walk.row_taps, ones + walk.row_taps, taps, address, length * last.lengths[position]
            )
            run += 1


def _column_offsets(axis: Axis, columns: View, number: int) -> np.ndarray:
    """Where each output of `tables.unrolling` lies in the columns."""
    rank = (columns.ndim - 3) // 2
    tap_stride, stride = columns.strides[3 + number], columns.strides[3 + rank + number]
    return (
        np.add.outer(np.arange(axis.kernel) * tap_stride, np.arange(axis.output_size) * stride).ravel().astype(np.int64)
    )


def _launch(steps: Steps, source: View, target: View, spatial: Sequence[Entries], line: Line) -> None:
    first, second = (view[(slice(None),) * 3 + (0,) * (view.ndim - 3)] for view in (source, target))
    walk = plan_walk(first, second, spatial, line, steps.real)
    room, cycles = walk.row_taps + walk.taps, max(source.size, target.size) / walk.tasks
    steps.launch(_sum_taps, walk, Workload(walk.tasks, cycles, room, walk.row_taps + room))


def _lengthened(axes: Sequence[Axis], x: View, columns: View) -> tuple[Sequence[Axis], View, View]:
    """Join the last axes while they are merely copied, since a short row does not repay its start."""
    while len(axes) > 1 and all(axis == Axis(axis.input_size, axis.input_size, mode=axis.mode) for axis in axes[-2:]):
        rows = x.flattened(x.ndim - 2)
        joined = columns[(*[slice(None)] * (2 + len(axes)), 0)].flattened(columns.ndim - 3)
        if not (rows and joined) or rows.shape[-1] > _LONGEST_JOINED_ROW:
            break
        axes, x, columns = [*axes[:-2], Axis(rows.shape[-1], rows.shape[-1])], rows, joined
    return axes, x, columns


def im2col(steps: Steps, axes: Sequence[Axis], x: View, columns: View) -> None:
    axes, x, columns = _lengthened(axes, x, columns)
    spatial = []
    for number, axis in enumerate(axes):
        taps = tables.unrolling(axis)
        offsets = taps.sources * x.strides[3 + number]
        spatial.append(Entries(taps.starts, offsets, _column_offsets(axis, columns, number), 0 * offsets))

    def line(number: int) -> tuple[Entries, Advance]:
        return spatial[number], Advance(
            x.strides[3 + number] * axes[number].stride, columns.strides[number - len(axes)]
        )

    _launch(steps, x, columns, spatial, line)


def col2im(steps: Steps, axes: Sequence[Axis], columns: View, x: View) -> None:
    axes, x, columns = _lengthened(axes, x, columns)
    spatial = []
    for number, axis in enumerate(axes):
        taps, positions = tables.unrolling(axis).transposed, np.arange(axis.input_size, dtype=np.int64)
        offsets = _column_offsets(axis, columns, number)[taps.sources]
        spatial.append(Entries(taps.starts, offsets, positions * x.strides[3 + number], 0 * offsets))

    def line(number: int) -> tuple[Entries, Advance]:
        axis, step = axes[number], x.strides[3 + number]
        tap_stride, window_stride = columns.strides[3 + number], columns.strides[number - len(axes)]
        has_closer_taps = abs(tap_stride) < abs(window_stride) or axis.output_size < axis.stride
        if axis.dilation == 1 and axis.stride > 2 and has_closer_taps:
            return spatial[number], Advance(tap_stride, step)  # Neighbours read neighbouring taps.
        # Positions a stride apart read neighbouring columns.
        by_phase = np.argsort(np.arange(axis.input_size) % axis.stride, kind="stable")
        return spatial[number].picked(by_phase), Advance(window_stride, step * axis.stride)

    _launch(steps, columns, x, spatial, line)
