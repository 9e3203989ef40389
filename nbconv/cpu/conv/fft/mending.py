"""Sums some outputs of a block directly: those that no transform would get right."""

from collections.abc import Sequence

import numpy as np

from nbconv.core.shapes import Axis, ceil_div, round_up
from nbconv.cpu.jit.compiler import Thread, Worker, inlined
from nbconv.cpu.jit.records import Ints, Reals, Record
from nbconv.cpu.jit.simd import Vector, lane_count, load, load_first, sum_of_lanes, zeros
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.boxes import outer_sum

_TASK_OUTPUTS = 64
_TOGETHER = 4
_SUMMED = 128  # vectors in one piece of a sum, to limit its rounding error

Sums = tuple[Vector, Vector, Vector, Vector]


class Job(Record):
    values: Reals
    weights: Reals  # `[filter, row, tap in row]`
    filters: int
    row_count: int
    rows: Ints  # where each run of neighbouring taps lies in a window
    length: int
    count: int  # a multiple of _TOGETHER
    starts: Ints  # of the windows
    sums: Reals  # `[filter, output]`


@inlined
def _add_run(job: Job, weights: Reals, offset: int, count: int, starts: Ints, sums: Sums) -> Sums:
    """`count` neighbouring taps, for four windows, which share the loads of the weights."""
    a, b, c, d = sums
    values, lanes = job.values + offset, lane_count(weights)
    whole, rest = count - count % lanes, count % lanes
    for i in range(0, whole, lanes):
        weight = load(weights + i)
        a, b = a + weight * load(values + (starts[0] + i)), b + weight * load(values + (starts[1] + i))
        c, d = c + weight * load(values + (starts[2] + i)), d + weight * load(values + (starts[3] + i))
    if rest:
        weight, values = load_first(weights + whole, rest), values + whole
        a, b = a + weight * load_first(values + starts[0], rest), b + weight * load_first(values + starts[1], rest)
        c, d = c + weight * load_first(values + starts[2], rest), d + weight * load_first(values + starts[3], rest)
    return a, b, c, d


@Worker
def _sum_windows(job: Job, thread: Thread, task: int) -> None:
    zero, longest = zeros(job.values), _SUMMED * lane_count(job.values)
    for number in range(job.filters):
        for output in range(task * _TASK_OUTPUTS, min((task + 1) * _TASK_OUTPUTS, job.count), _TOGETHER):
            weights, totals, summed = (
                job.weights + number * job.row_count * job.length,
                job.sums + (number * job.count + output),
                0,
            )
            sums = done = zero, zero, zero, zero
            for row in range(job.row_count):
                for first in range(0, job.length, longest):
                    count = min(longest, job.length - first)
                    sums = _add_run(job, weights, job.rows[row] + first, count, job.starts + output, sums)
                    weights, summed = weights + count, summed + max(count, lane_count(weights))
                    if summed >= longest:
                        done = done[0] + sums[0], done[1] + sums[1], done[2] + sums[2], done[3] + sums[3]
                        sums, summed = (zero, zero, zero, zero), 0
            for i in range(_TOGETHER):
                totals[i] = sum_of_lanes(done[i] + sums[i])


def _row_length(axes: Sequence[Axis]) -> int:
    return axes[-1].kernel if axes[-1].dilation == 1 else 1


def cycles(weights: np.ndarray, axes: Sequence[Axis]) -> float:
    """For one output of all the filters."""
    return weights.size // _row_length(axes) * (1 + 1.2 * ceil_div(_row_length(axes), lanes_of(weights.dtype)))


def mend(y: np.ndarray, where: np.ndarray, values: np.ndarray, weights: np.ndarray, axes: Sequence[Axis]) -> None:
    """For one group: `(filters, *sizes)`, a mask of those outputs, a block `(channels, *shape)`, and the weights."""
    places = np.unravel_index(np.flatnonzero(where), where.shape)
    if not len(places[0]):
        return
    count = round_up(len(places[0]), _TOGETHER)
    channel_step, *steps = (stride // values.itemsize for stride in values.strides)
    taps = (np.arange(axis.kernel) * axis.dilation * step for axis, step in zip(axes, steps, strict=True))
    rows = outer_sum([np.arange(len(values)) * channel_step, *taps])[:: _row_length(axes)].copy()
    starts = sum(place * (axis.stride * step) for place, axis, step in zip(places, axes, steps, strict=True))
    sums, program = np.empty((len(weights), count), values.dtype), Steps(0, values.dtype)
    job = Job(
        values=values,
        weights=weights,
        filters=len(weights),
        row_count=len(rows),
        rows=rows,
        length=_row_length(axes),
        count=count,
        starts=np.resize(starts, count),
        sums=sums,
    )
    program.launch(
        _sum_windows, job, Workload(ceil_div(count, _TASK_OUTPUTS), _TASK_OUTPUTS * cycles(weights, axes), 0, 0)
    )
    program.run([], None)
    for plane, made in zip(y, sums, strict=True):
        plane[places] = made[: len(places[0])]
