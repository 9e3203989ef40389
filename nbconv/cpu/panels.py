"""Weights in the microkernel's order, `[group, panel, channel, *tap, filter in panel]`, to and fro."""

from functools import lru_cache

import numpy as np

from nbconv.cpu.boxes import outer_sum
from nbconv.cpu.compiler import Worker, kernel
from nbconv.cpu.microkernel import panel_of, panel_width
from nbconv.cpu.operands import Operand, operand
from nbconv.cpu.records import Ints, Reals, Record
from nbconv.cpu.runtime import Workload, aligned_empty, run
from nbconv.cpu.simd import lane_count, load, store
from nbconv.cpu.transfer import IN, OUT, clear, transfer
from nbconv.primitives import DType
from nbconv.shapes import Shape, ceil_div


class Weights(Record):
    """An array `(groups, filters, channels, *kernel)`. Its filters are the operand's channels."""

    array: Operand
    filters: int
    panels: int  # in each group
    depth: int  # elements in each filter
    offsets: Ints
    slots: Ints


class Job(Record):
    weights: Weights
    packed: Reals
    partitions: int
    partition_size: int


@lru_cache(maxsize=64)
def _filter_elements(shape: Shape, strides: Shape, panel: int) -> tuple[np.ndarray, np.ndarray]:
    """Where a filter's elements lie in the array and in a panel, in memory order so that runs can be found."""
    offsets = outer_sum(np.arange(size) * stride for size, stride in zip(shape, strides, strict=True))
    order = np.argsort(offsets, kind="stable")
    return offsets[order], order.astype(np.int64) * panel


def describe(grouped: np.ndarray, real: DType) -> Weights:
    filters, panel = grouped.shape[1], panel_of(real)
    offsets, slots = _filter_elements(grouped.shape[2:], grouped.strides[2:], panel)
    return Weights(operand(grouped, real), filters, ceil_div(filters, panel), len(offsets), offsets, slots)


@kernel
def move_panel(direction: int, weights: Weights, number: int, panel: Reals, spare: Ints) -> None:
    """Copy one panel, numbered across all groups. `spare` has room for `weights.depth` ints."""
    array, width = weights.array, panel_width(panel)
    first = number % weights.panels * width
    count = min(width, weights.filters - first)
    if direction == IN and count < width:
        clear(panel, weights.depth * width)
    address = array.address + number // weights.panels * array.strides[0]
    transfer(direction, array, address, first, count, panel, weights.offsets, weights.slots, weights.depth, spare)


@Worker
def _pack(job: Job, reals: Reals, ints: Ints, task: int) -> None:
    move_panel(IN, job.weights, task, job.packed + task * job.weights.depth * panel_width(reals), ints + 1)


@Worker
def _sum_and_unpack(job: Job, reals: Reals, ints: Ints, task: int) -> None:
    size = job.weights.depth * panel_width(reals)
    total = job.packed + task * size
    for partition in range(1, job.partitions):
        partial = total + partition * job.partition_size
        for i in range(0, size, lane_count(reals)):
            store(total + i, load(total + i) + load(partial + i))
    move_panel(OUT, job.weights, task, total, ints + 1)


def pack(grouped: np.ndarray, real: DType) -> np.ndarray:
    weights = describe(grouped, real)
    count, size = len(grouped) * weights.panels, weights.depth * panel_of(real)
    packed = aligned_empty((count, size), real)
    run(_pack, Job(weights, packed, 1, 0), Workload(count, size, 0, weights.depth, real))
    return packed


def sum_and_unpack(partials: np.ndarray, grouped: np.ndarray) -> None:
    """Add up `partials[partition, panel]` in a fixed order, and store the result as plain weights."""
    partitions, count, size = partials.shape
    weights = describe(grouped, partials.dtype)
    load = Workload(count, size * (1 + partitions / 4), 0, weights.depth, partials.dtype)
    run(_sum_and_unpack, Job(weights, partials, partitions, count * size), load)
