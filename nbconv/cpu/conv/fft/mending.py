"""Sums some outputs of a block directly: those that no transform would get right."""

from collections.abc import Sequence

import numpy as np

from nbconv.core.shapes import Axis, ceil_div
from nbconv.cpu.jit.compiler import Thread, Worker, inlined
from nbconv.cpu.jit.records import Ints, Reals, Record
from nbconv.cpu.jit.simd import Vector, lane_count, load, load_first, sum_of_lanes, zeros
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.boxes import outer_sum

_TASK_OUTPUTS = 64
_SUMMED = 64  # vectors, or rows, in one piece of a sum, to limit its rounding error


class Job(Record):
    values: Reals
    weights: Reals  # `[filter, row, tap in row]`
    filters: int
    row_count: int
    rows: Ints  # where each run of neighbouring taps lies in a window
    length: int
    count: int
    starts: Ints  # of the windows
    sums: Reals  # `[filter, output]`


@inlined
def _row_products(values: Reals, weights: Reals, length: int) -> Vector:
    lanes = lane_count(values)
    whole = length - length % lanes
    total = load_first(values + whole, length - whole) * load_first(weights + whole, length - whole)
    for first in range(0, whole, _SUMMED * lanes):
        piece = zeros(values)
        for i in range(first, min(first + _SUMMED * lanes, whole), lanes):
            piece += load(values + i) * load(weights + i)
        total += piece
    return total


@Worker
def _sum_windows(job: Job, thread: Thread, task: int) -> None:
    for number in range(job.filters):
        weights = job.weights + number * job.row_count * job.length
        for output in range(task * _TASK_OUTPUTS, min((task + 1) * _TASK_OUTPUTS, job.count)):
            window, total = job.values + job.starts[output], zeros(weights)
            for first in range(0, job.row_count, _SUMMED):
                piece = zeros(weights)
                for row in range(first, min(first + _SUMMED, job.row_count)):
                    piece += _row_products(window + job.rows[row], weights + row * job.length, job.length)
                total += piece
            job.sums[number * job.count + output] = sum_of_lanes(total)


def _row_length(axes: Sequence[Axis]) -> int:
    return axes[-1].kernel if axes[-1].dilation == 1 else 1


def cycles(weights: np.ndarray, axes: Sequence[Axis]) -> float:
    """For one output of all the filters."""
    return weights.size // _row_length(axes) * (2 + ceil_div(_row_length(axes), lanes_of(weights.dtype)))


def mend(y: np.ndarray, where: np.ndarray, values: np.ndarray, weights: np.ndarray, axes: Sequence[Axis]) -> None:
    """For one group: `(filters, *sizes)`, a mask of those outputs, a block `(channels, *shape)`, and the weights."""
    places = np.unravel_index(np.flatnonzero(where), where.shape)
    if not (count := len(places[0])):
        return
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
        starts=starts,
        sums=sums,
    )
    program.launch(
        _sum_windows, job, Workload(ceil_div(count, _TASK_OUTPUTS), _TASK_OUTPUTS * cycles(weights, axes), 0, 0)
    )
    program.run([], None)
    for plane, made in zip(y, sums, strict=True):
        plane[places] = made
