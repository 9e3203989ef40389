"""Moves values to or from the positions that pooling indices name.

First each pooled element signs in at its position, with an integer atomic. Then each result gathers its values in
the order of their pixels, so the order of signing in leaves no trace.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbconv.core.program import Move
from nbconv.core.views import View
from nbconv.cuda.elementwise import combine
from nbconv.cuda.planes import Strides, Walk, walker
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import atomic_exchange, atomic_max
from nbconv.cuda.runtime.kernels import FLOATS, Elements, Index, Kernel, Longs, Unsigned, Variant, variants
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda
from nbconv.cuda.staging import readable, slabs, writable

_LONG = np.dtype(np.int64)
_ADD, _PUT, _TAKE = (int(move) for move in (Move.ADD, Move.PUT, Move.TAKE))


class Job(NamedTuple):
    """Signatures are pooled pixels, counted from 1 so that 0 is nobody."""

    pooled: Elements
    indices: Longs
    full: Elements
    heads: Longs  # for each position, the last to sign in: in time for ADD, and otherwise in order
    links: Longs  # for ADD, who signed in before each pooled element
    pooled_strides: Strides
    index_strides: Strides
    full_strides: Strides
    head_strides: Strides
    link_strides: Strides
    walk: Walk
    pooled_pixels: Index
    move: Unsigned


def _build_signing(variant: Variant) -> Callable[[Job], None]:
    index, (locate, offset) = variant.index, walker(variant)

    def sign_in(job: Job) -> None:
        thread = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if thread < job.walk.threads:
            sample, channel, pixel = locate(job.walk, thread)
            position = job.indices[offset(job.index_strides, sample, channel, pixel)]
            head = offset(job.head_strides, sample, channel, position)
            if job.move == _ADD:
                earlier = atomic_exchange(job.heads, head, pixel + 1)
                job.links[offset(job.link_strides, sample, channel, pixel)] = earlier
            else:
                atomic_max(job.heads, head, pixel + 1)

    return sign_in


def _build_moving(variant: Variant) -> Callable[[Job], None]:
    (real, index, _), (locate, offset) = variant, walker(variant)

    def move(job: Job) -> None:
        thread = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if thread >= job.walk.threads:
            return
        sample, channel, pixel = locate(job.walk, thread)
        pooled = offset(job.pooled_strides, sample, channel, 0)
        indices = offset(job.index_strides, sample, channel, 0)
        total = real(0)
        if job.move >= _TAKE:
            position = job.indices[indices + pixel * job.index_strides.pixel]
            if job.move == _TAKE or job.heads[offset(job.head_strides, sample, channel, position)] == pixel + 1:
                total = job.full[offset(job.full_strides, sample, channel, position)]
            job.pooled[pooled + pixel * job.pooled_strides.pixel] = total
            return

        head = job.heads[offset(job.head_strides, sample, channel, pixel)]
        if head and job.move == _PUT:
            total = job.pooled[pooled + (head - 1) * job.pooled_strides.pixel]
        elif head:
            links, added, visits = offset(job.link_strides, sample, channel, 0), np.int64(0), 0
            while visits <= job.pooled_pixels:
                least, signature = np.int64(0), head
                while signature:
                    if signature > added and (signature < least or not least):
                        least = signature
                    signature, visits = job.links[links + (signature - 1) * job.link_strides.pixel], visits + 1
                if not least:
                    break
                total += job.pooled[pooled + (least - 1) * job.pooled_strides.pixel]
                added = least
            else:
                # Searching a long list again and again has cost as much as reading the rest of the plane will.
                for other in range(added, job.pooled_pixels):
                    if job.indices[indices + other * job.index_strides.pixel] == pixel:
                        total += job.pooled[pooled + other * job.pooled_strides.pixel]
        job.full[offset(job.full_strides, sample, channel, pixel)] = total

    return move


class CheckJob(NamedTuple):
    indices: Longs
    offender: Longs
    strides: Strides
    walk: Walk
    count: Index


def _build_checking(variant: Variant) -> Callable[[CheckJob], None]:
    index, (locate, offset) = variant.index, walker(variant)

    def check(job: CheckJob) -> None:
        thread = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if thread < job.walk.threads:
            sample, channel, pixel = locate(job.walk, thread)
            position = job.indices[offset(job.strides, sample, channel, pixel)]
            if position < 0 or position >= job.count:
                job.offender[0] = position

    return check


SIGNING = Kernel(_build_signing, variants([np.int64]))
MOVING = Kernel(_build_moving, variants(FLOATS))
CHECKING = Kernel(_build_checking, variants([np.int64]))


def _move(steps: Steps, move: Move, pooled: View, indices: View, full: View) -> None:
    heads, links = (
        steps.temporary(view.shape, channels_last=view.has_channels_innermost, dtype=_LONG) if is_needed else indices
        for view, is_needed in ((full, move is not Move.TAKE), (pooled, move is Move.ADD))
    )
    job = Job(
        pooled=pooled,
        indices=indices,
        full=full,
        heads=heads,
        links=links,
        pooled_strides=Strides.of(pooled),
        index_strides=Strides.of(indices),
        full_strides=Strides.of(full),
        head_strides=Strides.of(heads),
        link_strides=Strides.of(links),
        walk=Walk.over(pooled),
        pooled_pixels=math.prod(pooled.shape[2:]),
        move=int(move),
    )
    if move is not Move.TAKE:
        combine(steps, heads, [])
        steps.launch_threads(SIGNING, np.int64, job._replace(pooled=None, full=None), pooled.size)
    written = full if move in (Move.ADD, Move.PUT) else pooled
    steps.launch_threads(MOVING, steps.real.type, job._replace(walk=Walk.over(written)), written.size)


def move_indexed(steps: Steps, move: Move, pooled: View, indices: View, full: View) -> None:
    fills = move in (Move.ADD, Move.PUT)
    source, target = (pooled, full) if fills else (full, pooled)
    for given, made, found in slabs(steps, source, target, indices, extra=2 * math.prod(full.shape[1:])):
        with writable(steps, made, flat=True) as written:
            read, positions = (
                readable(steps, given, flat=True),
                readable(steps, found, _LONG, True),
            )
            _move(steps, move, read if fills else written, positions, written if fills else read)


def check_indices(steps: Steps, indices: View, count: int) -> None:
    """This waits for the GPU, and fetches one number: an index out of range, or else 0."""

    def refuse(offender: np.int64) -> None:
        if offender:
            got = offender.astype(indices.dtype)
            raise ValueError(f"indices must be from 0 to {count - 1}, flat within one channel; got {got}")

    if not indices.size:
        return
    offender = steps.temporary((1,), dtype=_LONG)
    indices = indices[(None,) * (3 - indices.ndim)]
    positions = readable(steps, indices, _LONG, flat=True)
    combine(steps, offender, [])
    job = CheckJob(positions, offender, Strides.of(positions), Walk.over(positions), count)
    steps.launch_threads(CHECKING, np.int64, job, positions.size)
    steps.inspect(offender, refuse)
