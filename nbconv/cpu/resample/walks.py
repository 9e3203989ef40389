"""Walks over an output run by run, with the list of input taps that each run reads.

This serves maps that `resample` cannot, because their input and output rows do not correspond: the
copy to columns and back, and the search for a window's maximum. A run is a stretch of outputs whose
taps all advance evenly: along the channels if those are contiguous, or else along the last axis.
Where such runs would be short, they go along any axis that gives long ones.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbconv.core.shapes import ceil_div
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Thread, kernel
from nbconv.cpu.jit.records import Ints, Reals, Record
from nbconv.cpu.microkernels.blend import AxisTaps, extend_taps
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, operand
from nbconv.cpu.tuning import CACHE_LINE

_LONGEST_RUN = 4096
_LONGEST_SCATTERED_RUN = 128  # Each element has a cache line of its own, which the next run needs again.
_SHORT_RUN = 8
_RUN_CYCLES = 40
_TASK_ELEMENTS = 32768


class Entries(NamedTuple):
    """One axis of a map, in bytes: output `o` lies at `targets[o]`, and reads `offsets[starts[o]:starts[o + 1]]`.

    `labels` numbers the same taps in another way, which the walk carries along.
    """

    starts: np.ndarray
    offsets: np.ndarray
    targets: np.ndarray
    labels: np.ndarray

    @classmethod
    def carried(cls, size: int, source_stride: int, target_stride: int) -> "Entries":
        positions = np.arange(size, dtype=np.int64)
        return cls(
            np.arange(size + 1, dtype=np.int64), positions * source_stride, positions * target_stride, 0 * positions
        )

    def picked(self, outputs: np.ndarray) -> "Entries":
        counts = np.diff(self.starts)[outputs]
        starts = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        entries = np.repeat(self.starts[outputs] - starts[:-1], counts) + np.arange(starts[-1])
        return Entries(starts, self.offsets[entries], self.targets[outputs], self.labels[entries])


class Advance(NamedTuple):
    """How far offsets, targets and labels move from one output of a run to the next."""

    source: int
    target: int
    label: int = 0


# For a spatial axis' number: its outputs in the order in which runs would take them, and how those advance.
Line = Callable[[int], tuple[Entries, Advance]]


class WalkAxis(Record):
    taps: AxisTaps
    labels: AxisTaps
    targets: Ints
    lengths: Ints  # a run's length is the product of these over all axes


class Walk(Record):
    source: Operand
    target: Operand
    rank: int
    axes: tuple[WalkAxis, ...]
    source_step: int
    target_step: int
    label_step: int
    runs: int
    task_runs: int
    row_taps: int  # the most taps along all axes but the last
    taps: int

    @property
    def tasks(self) -> int:
        return ceil_div(self.runs, self.task_runs)


class _Runs(NamedTuple):
    axis: int
    firsts: Entries
    lengths: np.ndarray
    advance: Advance

    @property
    def cycles(self) -> float:
        """For each output: a share of starting its run, and of the cache lines that it is the first to touch."""
        lines = sum(min(abs(step), CACHE_LINE) for step in self.advance[:2]) / CACHE_LINE
        return float(_RUN_CYCLES / self.lengths.mean() + lines)


def _as_runs(number: int, axis: Entries, advance: Advance, longest: int) -> _Runs:
    """Merge outputs that follow on from the one before."""
    counts, size = np.diff(axis.starts), len(axis.targets)
    follows = np.zeros(size, bool)
    follows[1:] = (counts[1:] == counts[:-1]) & (np.diff(axis.targets) == advance.target)
    owners = np.repeat(np.arange(size), counts)
    earlier = np.maximum(np.arange(len(owners)) - counts[owners], 0)
    uneven = (axis.offsets - axis.offsets[earlier] != advance.source) | (
        axis.labels - axis.labels[earlier] != advance.label
    )
    follows[owners[uneven]] = False
    follows[::longest] = False
    firsts = np.flatnonzero(~follows)
    return _Runs(number, axis.picked(firsts), np.diff(firsts, append=size).astype(np.int64), advance)


def plan_walk(source: View, target: View, spatial: Sequence[Entries], line: Line, real: DType) -> Walk:
    """`source` and `target` are `(N, groups, channels)`; `spatial` holds the rest of the map."""
    axes = [Entries.carried(*axis) for axis in zip(source.shape, source.strides, target.strides, strict=True)] + [
        *spatial
    ]

    def runs_along(number: int, longest: int) -> _Runs:
        if number >= source.ndim:
            return _as_runs(number, *line(number - source.ndim), longest)
        return _as_runs(number, axes[number], Advance(source.strides[number], target.strides[number]), longest)

    along_channels = source.shape[2] >= lanes_of(real) // 2 and abs(source.strides[2]) == source.dtype.itemsize
    runs = runs_along(2 if along_channels else len(axes) - 1, _LONGEST_RUN)
    if runs.lengths.mean() < _SHORT_RUN:
        others = (runs_along(number, _LONGEST_SCATTERED_RUN) for number in range(len(axes)) if number != runs.axis)
        runs = min(runs, *others, key=lambda each: each.cycles)
    lengths, advance = [np.ones(len(axis.targets), np.int64) for axis in axes], runs.advance
    axes[runs.axis], lengths[runs.axis] = runs.firsts, runs.lengths

    def record(axis: Entries, lengths: np.ndarray) -> WalkAxis:
        ones = np.ones(len(axis.offsets), real)
        taps, labels = (
            AxisTaps(size=len(lengths), starts=axis.starts, offsets=values, weights=ones, divisors=None)
            for values in (axis.offsets, axis.labels)
        )
        return WalkAxis(taps=taps, labels=labels, targets=axis.targets, lengths=lengths)

    most = [max(int(np.diff(axis.starts).max()), 1) for axis in axes]
    task_runs = ceil_div(_TASK_ELEMENTS, (int(runs.lengths.mean()) + 8) * math.prod(most))
    return Walk(
        source=operand(source, real),
        target=operand(target, real),
        rank=len(axes),
        axes=tuple(map(record, axes, lengths)),
        source_step=advance.source,
        target_step=advance.target,
        label_step=advance.label,
        runs=math.prod(map(len, lengths)),
        task_runs=task_runs,
        row_taps=math.prod(most[:-1]),
        taps=math.prod(most),
    )


@kernel
def start_row(
    walk: Walk, thread: Thread, row: int, offsets: Ints, labels: Ints, weights: Reals
) -> tuple[int, int, int]:
    """List the taps of all axes but the last, in C order. Returns their count, and the row's target and length."""
    offsets[0], labels[0], weights[0] = address_in(thread, walk.source.place), 0, 1
    taps, target, length = 1, address_in(thread, walk.target.place), 1
    rows = walk.runs // walk.axes[walk.rank - 1].taps.size
    for number in range(walk.rank - 1):
        axis = walk.axes[number]
        rows //= axis.taps.size
        position = row // rows % axis.taps.size
        extend_taps(axis.labels, position, labels, weights, 0, taps, 0)
        taps = extend_taps(axis.taps, position, offsets, weights, 0, taps, 0)
        target += axis.targets[position]
        length *= axis.lengths[position]
    return taps, target, length
