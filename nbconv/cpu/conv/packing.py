"""Weights in the microkernel's order, `[group, panel, element of a filter, filter in panel]`, to and fro."""

import numpy as np

from nbconv.core.program import ConvWeights
from nbconv.core.shapes import ceil_div
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Thread, Worker, kernel
from nbconv.cpu.jit.records import Ints, Place, Reals, Record
from nbconv.cpu.jit.simd import lane_count, load, store
from nbconv.cpu.microkernels.dense import panel_of, panel_width
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.boxes import outer_sum
from nbconv.cpu.staging.convert import IN, OUT
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, operand, place, reals_in
from nbconv.cpu.staging.transfer import clear, transfer


class Weights(Record):
    """An array `(groups, filters, channels, *kernel)`. Its filters are the operand's channels."""

    array: Operand
    filters: int
    panels: int  # in each group
    depth: int  # rows in a panel
    count: int  # elements in each filter
    offsets: Ints
    slots: Ints


class Job(Record):
    weights: Weights
    packed: Place
    partitions: int
    partition_size: int


def describe(grouped: View, real: DType, rows: np.ndarray | None = None, depth: int = 0) -> Weights:
    """A filter's elements fill a panel's rows in order; or they take these `rows`, and the rest of `depth` are zero."""
    filters, panel = grouped.shape[1], panel_of(real)
    sizes, strides = grouped.shape[2:], grouped.strides[2:]
    offsets = outer_sum(np.arange(size) * stride for size, stride in zip(sizes, strides, strict=True))
    # In memory order, so that runs of neighbours can be found.
    order = np.argsort(offsets, kind="stable").astype(np.int64)
    slots, count = (order if rows is None else rows[order]) * panel, len(offsets)
    panels = ceil_div(filters, panel)
    return Weights(
        array=operand(grouped, real),
        filters=filters,
        panels=panels,
        depth=depth or count,
        count=count,
        offsets=offsets[order],
        slots=slots,
    )


@kernel
def move_panel(direction: int, weights: Weights, number: int, panel: Reals, thread: Thread) -> None:
    """Copy one panel, numbered across all groups. Needs `weights.count` ints of scratch."""
    array, width = weights.array, panel_width(panel)
    first = number % weights.panels * width
    count = min(width, weights.filters - first)
    if direction == IN and (count < width or weights.count < weights.depth):
        clear(panel, weights.depth * width)
    address = address_in(thread, array.place) + number // weights.panels * array.strides[0]
    transfer(direction, array, address, first, count, panel, weights.offsets, weights.slots, weights.count, thread.ints)


@Worker
def _pack(job: Job, thread: Thread, task: int) -> None:
    size = job.weights.depth * panel_width(thread.reals)
    move_panel(IN, job.weights, task, reals_in(thread, job.packed) + task * size, thread)


@Worker
def _sum_and_unpack(job: Job, thread: Thread, task: int) -> None:
    size = job.weights.depth * panel_width(thread.reals)
    total = reals_in(thread, job.packed) + task * size
    for partition in range(1, job.partitions):
        partial = total + partition * job.partition_size
        for i in range(0, size, lane_count(total)):
            store(total + i, load(total + i) + load(partial + i))
    move_panel(OUT, job.weights, task, total, thread)


def pack(steps: Steps, w: ConvWeights) -> View:
    weights = describe(w.weights, steps.real)
    count, size = w.weights.shape[0] * weights.panels, weights.depth * panel_of(steps.real)

    def fill(packed: View) -> None:
        steps.launch(
            _pack,
            Job(weights=weights, packed=place(packed), partitions=1, partition_size=0),
            Workload(count, size, 0, weights.depth),
        )

    # Kernels take the same weights with their axes in different orders.
    return steps.computed_once(w.key and (w.key, w.weights.shape, w.weights.strides), (count, size), fill)


def sum_and_unpack(steps: Steps, partials: View, weights: Weights) -> None:
    """Add up `partials[partition, panel]` in a fixed order, and store the result as plain weights."""
    partitions, count, size = partials.shape
    job = Job(weights=weights, packed=place(partials), partitions=partitions, partition_size=count * size)
    steps.launch(_sum_and_unpack, job, Workload(count, size * (1 + partitions / 4), 0, weights.depth))
