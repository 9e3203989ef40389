"""Finds the first maximum of each pooling window. The first NaN counts as the maximum."""

import math
from collections.abc import Sequence

import numpy as np

from nbconv.core.tables import Taps
from nbconv.core.views import View
from nbconv.cpu.jit.compiler import Thread, Worker, kernel
from nbconv.cpu.jit.records import Ints, Reals, item_size, pointer_at
from nbconv.cpu.jit.simd import lane_count, load, load_strided, store, where_larger, zeros
from nbconv.cpu.resample.long_axes import in_pieces
from nbconv.cpu.resample.walks import Advance, Entries, Walk, plan_walk, start_row
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.elements import read_rank

_EXACT_COUNT = 1 << 24  # what a float32 lane can count to


@kernel
def _search_run(
    walk: Walk, offsets: Ints, labels: Ints, row_taps: int, position: int, address: int, length: int, spare: Reals
) -> None:
    line, lanes = walk.axes[walk.rank - 1], lane_count(spare)
    first = line.taps.starts[position]
    line_taps = line.taps.starts[position + 1] - first
    line_offsets, line_labels = line.taps.offsets + first, line.labels.offsets + first

    if walk.source.native and length >= lanes and walk.taps <= _EXACT_COUNT:
        step = walk.source_step // item_size(spare)
        for start in range(0, length, lanes):
            i = min(start, length - lanes)
            best, best_row, best_tap = zeros(spare) - math.inf, zeros(spare), zeros(spare)
            for row in range(row_taps):
                for tap in range(line_taps):
                    source = pointer_at(offsets[row] + line_offsets[tap], spare) + i * step
                    value = load(source) if step == 1 else load_strided(source, step)
                    best_row = where_larger(value, best, zeros(spare) + float(row), best_row)
                    best_tap = where_larger(value, best, zeros(spare) + float(tap), best_tap)
                    best = where_larger(value, best, value, best)
            store(spare, best_row)
            store(spare + lanes, best_tap)
            for lane in range(lanes):
                label = labels[int(spare[lane])] + line_labels[int(spare[lanes + lane])] + (i + lane) * walk.label_step
                pointer_at(address + (i + lane) * walk.target_step, labels)[0] = label
        return

    for i in range(length):
        label = highest = -1
        for row in range(row_taps):
            for tap in range(line_taps):
                rank = read_rank(walk.source, offsets[row] + line_offsets[tap] + i * walk.source_step)
                if label < 0 or rank > highest:
                    label, highest = labels[row] + line_labels[tap], rank
        pointer_at(address + i * walk.target_step, labels)[0] = label + i * walk.label_step


@Worker
def _search(walk: Walk, thread: Thread, task: int) -> None:
    last, labels, run = walk.axes[walk.rank - 1], thread.ints, task * walk.task_runs
    offsets, stop = labels + walk.row_taps, min(run + walk.task_runs, walk.runs)
    while run < stop:
        row_taps, target, length = start_row(walk, thread, run // last.taps.size, offsets, labels, thread.reals)
        first = run % last.taps.size
        for position in range(first, min(last.taps.size, first + stop - run)):
            address, count = target + last.targets[position], length * last.lengths[position]
            _search_run(walk, offsets, labels, row_taps, position, address, count, thread.reals)
            run += 1


def argmax(steps: Steps, x: View, windows: Sequence[Taps], indices: View) -> None:
    if indices.size:
        # A view whose offsets are the flat indices, so that it can be cut up along with `x`.
        flat = View.contiguous(0, 0, x.shape[2:], np.dtype(np.uint8)).broadcast(x.shape)
        in_pieces(_launch, steps, [x, flat], windows, indices)


def _launch(steps: Steps, inputs: Sequence[View], windows: Sequence[Taps], indices: View) -> None:
    (x, flat), spatial = inputs, []
    for axis, taps in enumerate(windows, 2):
        targets = np.arange(taps.output_size, dtype=np.int64) * indices.strides[axis]
        labels = taps.sources * flat.strides[axis] + (flat.offset if axis == 2 else 0)
        spatial.append(Entries(taps.starts, taps.sources * x.strides[axis], targets, labels))

    def line(number: int) -> tuple[Entries, Advance]:
        taps, axis = windows[number], 2 + number
        middle = taps.sources[taps.starts[taps.output_size // 2 : min(taps.output_size // 2 + 2, taps.output_size)]]
        stride = int(middle[-1] - middle[0])
        return spatial[number], Advance(stride * x.strides[axis], indices.strides[axis], stride * flat.strides[axis])

    source, target = (view[(slice(None), None, slice(None), *[0] * len(windows))] for view in (x, indices))
    walk = plan_walk(source, target, spatial, line, steps.real)
    cycles = indices.size * walk.taps / walk.tasks
    steps.launch(_search, walk, Workload(walk.tasks, cycles, walk.row_taps + 32, 2 * walk.row_taps))
