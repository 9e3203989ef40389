"""How a dense convolution is split into tasks. The split never depends on the number of threads."""

import math
from collections.abc import Iterator

from nbconv.core.shapes import ConvGeometry, ceil_div, even_chunk, round_up
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Thread, inlined, kernel
from nbconv.cpu.jit.records import Record
from nbconv.cpu.microkernels.dense import panel_of
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import SLICE_CYCLES, Workload
from nbconv.cpu.staging.boxes import Footprint, Grid
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.prefetch import expect, expect_nothing
from nbconv.cpu.tuning import WANTED_TASKS

_SHORTEST_SUM = 256
_LONGEST_SUM = 1 << 20  # pixels in one partial sum, to limit its rounding error
_MOST_FILTERS = 64
_PARTIAL_SUM_BYTES = 16 << 20


class Split(Record):
    """Counts of channels and filters are for one group."""

    grid: Grid
    groups: int
    channels: int
    channel_chunk: int
    channel_chunks: int
    filters: int
    filter_chunk: int  # whole panels
    filter_chunks: int
    panels: int
    partitions: int  # runs of boxes; a weight gradient keeps one partial sum for each

    @property
    def tasks(self) -> int:
        return self.partitions * self.groups * self.channel_chunks * self.filter_chunks


class Round(Record):
    """The boxes that one launch takes from each partition, counted from the partition's first."""

    start: int
    stop: int


def rounds(load: Workload, boxes: int, partitions: int, unit: int = 1) -> Iterator[tuple[Round, Workload]]:
    """Partitions are few, so long ones are done in rounds, between which Ctrl-C is heard."""
    longest = ceil_div(boxes, partitions)
    step = min(round_up(math.ceil(longest * SLICE_CYCLES / load.cycles), unit), longest)
    for start in range(0, longest, step):
        yield Round(start=start, stop=start + step), load._replace(cycles=load.cycles * step / longest)


def filter_chunk(geometry: ConvGeometry, real: DType, most: int = _MOST_FILTERS) -> int:
    return even_chunk(geometry.filters, most, panel_of(real))


def forward_split(geometry: ConvGeometry, real: DType, grid: Grid, filters: int) -> Split:
    return _split(geometry, real, grid, geometry.channels, filters, grid.boxes)


def gradient_split(geometry: ConvGeometry, real: DType, grid: Grid, channels: int, filters: int, taps: int) -> Split:
    """For a weight gradient, in chunks of these many channels and filters, with partial sums of so many taps."""
    chunks = geometry.groups * ceil_div(geometry.channels, channels) * ceil_div(geometry.filters, filters)
    return _split(geometry, real, grid, channels, filters, partition_count(geometry, real, grid.boxes, chunks, taps))


def _split(
    geometry: ConvGeometry, real: DType, grid: Grid, channel_chunk: int, filter_chunk: int, partitions: int
) -> Split:
    _, groups, channels, filters, _, _ = geometry
    channel_chunks, filter_chunks = ceil_div(channels, channel_chunk), ceil_div(filters, filter_chunk)
    panels = ceil_div(filters, panel_of(real))
    return Split(
        grid=grid,
        groups=groups,
        channels=channels,
        channel_chunk=channel_chunk,
        channel_chunks=channel_chunks,
        filters=filters,
        filter_chunk=filter_chunk,
        filter_chunks=filter_chunks,
        panels=panels,
        partitions=partitions,
    )


def partition_count(geometry: ConvGeometry, real: DType, boxes: int, chunks: int, taps: int = 0) -> int:
    """How many partial sums a weight gradient keeps. Each must cover enough pixels to repay adding it up."""
    pixels = geometry.batch * math.prod(axis.output_size for axis in geometry.axes)
    weights = geometry.groups * geometry.channels * (taps or geometry.taps) * round_up(geometry.filters, panel_of(real))
    wanted = max(2 * WANTED_TASKS // chunks, 2 * pixels // _LONGEST_SUM)
    most = min(wanted, boxes, pixels // _SHORTEST_SUM, _PARTIAL_SUM_BYTES // (weights * real.itemsize))
    return 1 << max(most, 1).bit_length() - 1


def partial_sums(steps: Steps, split: Split, depth: int) -> View:
    """`[partition, panel, element of the panel]`, as `panels.sum_and_unpack` takes them."""
    return steps.temporary((split.partitions, split.groups * split.panels, depth * panel_of(steps.real)))


@inlined
def task_filters(split: Split, task: int) -> tuple[int, int]:
    """The first of a task's filters within its group, and how many it has."""
    first = task % split.filter_chunks * split.filter_chunk
    return first, min(split.filter_chunk, split.filters - first)


@inlined
def task_channels(split: Split, task: int) -> tuple[int, int]:
    first = task // split.filter_chunks % split.channel_chunks * split.channel_chunk
    return first, min(split.channel_chunk, split.channels - first)


@inlined
def task_partition(split: Split, task: int) -> tuple[int, int]:
    """A task's partition and group. In a forward pass each box is a partition."""
    number = task // (split.filter_chunks * split.channel_chunks)
    return number // split.groups, number % split.groups


@inlined
def partition_boxes(split: Split, partition: int) -> tuple[int, int]:
    boxes = split.grid.boxes
    return boxes * partition // split.partitions, boxes * (partition + 1) // split.partitions


@kernel
def expect_forward(
    split: Split, task: int, x: Operand, source: Footprint, out: Operand, result: Footprint, thread: Thread
) -> None:
    """A thread stores this task's result next, and then most likely gathers for the task that follows."""
    (number, group), (first_filter, filters) = task_partition(split, task), task_filters(split, task)
    expect_nothing(thread)
    expect(out, result, number, group * split.filters + first_filter, filters, thread.reals, thread)
    expect_input(split, task, x, source, thread)


@inlined
def expect_input(split: Split, task: int, x: Operand, source: Footprint, thread: Thread) -> None:
    number, group = task_partition(split, task + 1)
    if (task + 1) % split.filter_chunks == 0 and number < split.partitions:
        expect(x, source, number, group * split.channels, split.channels, thread.reals, thread)


@kernel
def expect_gradient(
    split: Split, task: int, box: int, x: Operand, source: Footprint, dy: Operand, result: Footprint, thread: Thread
) -> None:
    """A weight gradient's task gathers this box next, if its partition has it."""
    partition, group = task_partition(split, task)
    (first_channel, channels), (first_filter, filters) = task_channels(split, task), task_filters(split, task)
    expect_nothing(thread)
    if box < partition_boxes(split, partition)[1]:
        expect(x, source, box, group * split.channels + first_channel, channels, thread.reals, thread)
        expect(dy, result, box, group * split.filters + first_filter, filters, thread.reals, thread)


@inlined
def needs_staging(split: Split, task: int, thread: Thread) -> bool:
    """Whether this thread's scratch lacks the task's input: tasks that differ only in filters share it."""
    stale = thread.staged[0] != task // split.filter_chunks
    thread.staged[0] = task // split.filter_chunks
    return bool(stale)
