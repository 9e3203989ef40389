"""Moves values to or from the positions that pooling indices name.

A task owns whole channels of one sample and visits them in order, so repeated indices need no atomics.
"""

import math

import numpy as np

from nbconv.core.program import Move
from nbconv.core.shapes import ceil_div
from nbconv.core.views import View
from nbconv.cpu.jit.compiler import Thread, Worker, inlined
from nbconv.cpu.jit.records import Ints, Record
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.operands import (
    Operand,
    address_in,
    get_element,
    operand,
    read_bits,
    set_element,
)

_CHANNELS_AT_ONCE = 32
_ADD, _PUT, _TAKE, _TAKE_ONCE = (int(move) for move in (Move.ADD, Move.PUT, Move.TAKE, Move.TAKE_ONCE))


class Planes(Record):
    """An array whose spatial axes are addressed by one flat index. Axes that can be merged are."""

    array: Operand
    count: int
    rank: int
    sizes: Ints
    strides: Ints


class Job(Record):
    move: int
    pooled: Planes
    indices: Planes
    full: Planes
    channels: int
    chunk: int
    chunks: int


@inlined
def _offset(planes: Planes, flat: int) -> int:
    offset = 0
    for axis in range(planes.rank - 1, 0, -1):
        offset += flat % planes.sizes[axis] * planes.strides[axis]
        flat //= planes.sizes[axis]
    return int(offset + flat * planes.strides[0])


@inlined
def _start(planes: Planes, thread: Thread, sample: int, channel: int) -> int:
    array = planes.array
    return int(address_in(thread, array.place) + sample * array.strides[0] + channel * array.channel_stride)


@Worker
def _move(job: Job, thread: Thread, task: int) -> None:
    pooled, indices, full, like, taken = job.pooled.array, job.indices.array, job.full.array, thread.reals, thread.ints
    sample, first = task // job.chunks, task % job.chunks * job.chunk
    channels, count = min(job.chunk, job.channels - first), job.pooled.count
    pooled_start, full_start = _start(job.pooled, thread, sample, first), _start(job.full, thread, sample, first)
    index_start = _start(job.indices, thread, sample, first)

    if job.move in (_ADD, _PUT):
        for flat in range(job.full.count):
            for channel in range(channels):
                set_element(full, full_start + _offset(job.full, flat) + channel * full.channel_stride, 0.0, like)
    elif job.move == _TAKE_ONCE:
        for word in range(job.full.count * channels // 64 + 1):
            taken[word] = 0

    for step in range(count):
        flat = count - 1 - step if job.move == _TAKE_ONCE else step
        small, index_at = pooled_start + _offset(job.pooled, flat), index_start + _offset(job.indices, flat)
        for channel in range(channels):
            index = read_bits(indices, index_at + channel * indices.channel_stride)
            here, there = (
                small + channel * pooled.channel_stride,
                full_start + _offset(job.full, index) + channel * full.channel_stride,
            )
            if job.move == _ADD:
                set_element(full, there, get_element(full, there, like) + get_element(pooled, here, like), like)
            elif job.move == _PUT:
                set_element(full, there, get_element(pooled, here, like), like)
            elif job.move == _TAKE:
                set_element(pooled, here, get_element(full, there, like), like)
            else:
                bit = index * channels + channel
                set_element(
                    pooled, here, 0.0 if taken[bit >> 6] >> (bit & 63) & 1 else get_element(full, there, like), like
                )
                taken[bit >> 6] |= 1 << (bit & 63)


def _planes(view: View, steps: Steps) -> Planes:
    sizes, strides = [view.shape[2]], [view.strides[2]]
    for size, stride in zip(view.shape[3:], view.strides[3:], strict=True):
        if strides[-1] == size * stride:
            sizes[-1], strides[-1] = sizes[-1] * size, stride
        else:
            sizes.append(size)
            strides.append(stride)
    return Planes(
        array=operand(view, steps.real),
        count=math.prod(sizes),
        rank=len(sizes),
        sizes=tuple(sizes),
        strides=tuple(strides),
    )


def move_indexed(steps: Steps, move: Move, pooled: View, indices: View, full: View) -> None:
    batch, channels = pooled.shape[:2]
    chunk = min(channels, _CHANNELS_AT_ONCE) if full.has_channels_innermost else 1
    chunks, plane = ceil_div(channels, chunk), math.prod(full.shape[2:])
    job = Job(
        move=int(move),
        pooled=_planes(pooled, steps),
        indices=_planes(indices, steps),
        full=_planes(full, steps),
        channels=channels,
        chunk=chunk,
        chunks=chunks,
    )
    bitmap = plane * chunk // 64 + 1 if move is Move.TAKE_ONCE else 0
    if batch:
        steps.launch(_move, job, Workload(batch * chunks, chunk * (plane + 8 * math.prod(pooled.shape[2:])), 0, bitmap))


def check_indices(steps: Steps, indices: View, count: int) -> None:
    def check(values: np.ndarray) -> None:
        for extreme in (int(values.min()), int(values.max())):
            if not 0 <= extreme < count:
                raise ValueError(f"indices must be from 0 to {count - 1}, flat within one channel; got {extreme}")

    if indices.size:
        steps.on_host(check, indices)
