"""Moves values to or from the positions that pooling indices name.

A task owns whole channels and visits them in order, so repeated indices need no atomics.
"""

import math

import numpy as np

from nbconv.core.program import Move
from nbconv.core.shapes import ceil_div
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Thread, Worker, inlined, kernel
from nbconv.cpu.jit.records import Ints, Reals, Record, item_size, pointer_at
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.elements import Operand, read_bits
from nbconv.cpu.staging.operands import address_in, get_element, operand, set_element

_CHANNELS_AT_ONCE = 32
_TASK_CYCLES = 30_000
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
    chunks: int  # in one sample
    all_chunks: int
    task_chunks: int
    is_plain: bool  # whether `_move_plain` serves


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


@inlined
def _is_first_visit(taken: Ints, bit: int) -> bool:
    word = taken[bit >> 6]
    taken[bit >> 6] = word | 1 << (bit & 63)
    return bool(word >> (bit & 63) & 1 == 0)


@inlined
def _move_plain(job: Job, channels: int, pooled: Reals, indices: Ints, full: Reals, taken: Ints) -> None:
    """For native elements, int64 indices, evenly spaced pixels and adjacent channels."""
    move, count, size = job.move, job.pooled.count, item_size(full)
    pooled_step, full_step = job.pooled.strides[0] // size, job.full.strides[0] // size
    index_step = job.indices.strides[0] // item_size(indices)
    if move in (_ADD, _PUT):
        runs, length = (1, job.full.count * channels) if full_step == channels else (job.full.count, channels)
        for run in range(runs):
            for i in range(length):
                full[run * full_step + i] = 0
    for step in range(count):
        flat = count - 1 - step if move == _TAKE_ONCE else step
        for channel in range(channels):
            index = indices[flat * index_step + channel]
            here, there = flat * pooled_step + channel, index * full_step + channel
            if move == _ADD:
                full[there] += pooled[here]
            elif move == _PUT:
                full[there] = pooled[here]
            elif move == _TAKE or _is_first_visit(taken, index * channels + channel):
                pooled[here] = full[there]
            else:
                pooled[here] = 0


@kernel
def _move_any(job: Job, thread: Thread, channels: int, pooled_start: int, index_start: int, full_start: int) -> None:
    pooled, indices, full, like, count = (
        job.pooled.array,
        job.indices.array,
        job.full.array,
        thread.reals,
        job.pooled.count,
    )
    if job.move in (_ADD, _PUT):
        for flat in range(job.full.count):
            for channel in range(channels):
                set_element(full, full_start + _offset(job.full, flat) + channel * full.channel_stride, 0.0, like)
    for step in range(count):
        flat = count - 1 - step if job.move == _TAKE_ONCE else step
        small, index_at = pooled_start + _offset(job.pooled, flat), index_start + _offset(job.indices, flat)
        for channel in range(channels):
            index = read_bits(indices, index_at + channel * indices.channel_stride, indices.size)
            here, there = (
                small + channel * pooled.channel_stride,
                full_start + _offset(job.full, index) + channel * full.channel_stride,
            )
            if job.move == _ADD:
                set_element(full, there, get_element(full, there, like) + get_element(pooled, here, like), like)
            elif job.move == _PUT:
                set_element(full, there, get_element(pooled, here, like), like)
            elif job.move == _TAKE or _is_first_visit(thread.ints, index * channels + channel):
                set_element(pooled, here, get_element(full, there, like), like)
            else:
                set_element(pooled, here, 0.0, like)


@Worker
def _move(job: Job, thread: Thread, task: int) -> None:
    like, taken = thread.reals, thread.ints
    sample, chunk = divmod(task * job.task_chunks, job.chunks)
    for _ in range(min(job.task_chunks, job.all_chunks - task * job.task_chunks)):
        first = chunk * job.chunk
        channels, indices = min(job.chunk, job.channels - first), _start(job.indices, thread, sample, first)
        pooled, full = _start(job.pooled, thread, sample, first), _start(job.full, thread, sample, first)
        if job.move == _TAKE_ONCE:
            for word in range(job.full.count * channels // 64 + 1):
                taken[word] = 0
        if not job.is_plain:
            _move_any(job, thread, channels, pooled, indices, full)
        elif channels == 1:  # A constant, so that the loops over channels vanish.
            _move_plain(job, 1, pointer_at(pooled, like), pointer_at(indices, taken), pointer_at(full, like), taken)
        else:
            _move_plain(
                job, channels, pointer_at(pooled, like), pointer_at(indices, taken), pointer_at(full, like), taken
            )
        sample, chunk = (sample, chunk + 1) if chunk + 1 < job.chunks else (sample + 1, 0)


def _planes(view: View, steps: Steps) -> Planes:
    sizes, strides = [view.shape[2]], [view.strides[2]]
    for size, stride in zip(view.shape[3:], view.strides[3:], strict=True):
        if size == 1:
            continue
        if sizes[-1] == 1 or strides[-1] == size * stride:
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


def _is_plain(view: View, dtype: DType, chunk: int) -> bool:
    has_adjacent_channels = chunk == 1 or view.strides[1] == dtype.itemsize
    return view.dtype == dtype and view.aligned and has_adjacent_channels and view.flattened(2) is not None


def move_indexed(steps: Steps, move: Move, pooled: View, indices: View, full: View) -> None:
    batch, channels = pooled.shape[:2]
    chunk = min(channels, _CHANNELS_AT_ONCE) if full.has_channels_innermost else 1
    chunks, plane = ceil_div(channels, chunk), math.prod(full.shape[2:])
    cycles = 40 + chunk * (plane / 4 + 4 * math.prod(pooled.shape[2:]))
    dtypes = steps.real, np.dtype(np.int64), steps.real
    job = Job(
        move=int(move),
        pooled=_planes(pooled, steps),
        indices=_planes(indices, steps),
        full=_planes(full, steps),
        channels=channels,
        chunk=chunk,
        chunks=chunks,
        all_chunks=batch * chunks,
        task_chunks=math.ceil(_TASK_CYCLES / cycles),
        is_plain=all(_is_plain(*each, chunk) for each in zip((pooled, indices, full), dtypes, strict=True)),
    )
    bitmap = plane * chunk // 64 + 1 if move is Move.TAKE_ONCE else 0
    if batch:
        steps.launch(
            _move, job, Workload(ceil_div(job.all_chunks, job.task_chunks), job.task_chunks * cycles, 0, bitmap)
        )
