"""Averages a convolution's input over pairs, from each box's block while it is in cache. Octave layers need both."""

from collections.abc import Sequence

import numpy as np

from nbconv.core.shapes import ZEROS, Axis, Shape, ceil_div
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Thread, inlined, on_demand
from nbconv.cpu.jit.records import Ints, Link, Reals, Record, as_item, pointer_at
from nbconv.cpu.jit.simd import Vector, lane_count, load_first, store, store_first, zeros
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.staging.boxes import Footprint, Span, Tiling, list_pixels, make_footprint
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, operand


class Halving(Record):
    """For one shape of box."""

    out: Operand
    footprint: Footprint
    taps: int
    sources: Ints  # `[pixel, tap]`: where it lies in the input's block
    routine: Link


def covers(axis: Axis) -> bool:
    """Whether each box's block holds the inputs that lie level with its outputs."""
    is_dense = axis.stride == axis.dilation == 1
    return is_dense and axis.output_size == axis.input_size and 0 <= axis.before < axis.kernel


def suits(tiling: Tiling) -> bool:
    """Whether the blocks hold all of the input between them, and no pair is split."""
    return all(
        covers(axis) and (extent % 2 == 0 or extent >= axis.output_size)
        for axis, extent in zip(tiling.axes[1:], tiling.extents[1:], strict=True)
    )


def temporary_for(steps: Steps, x: View) -> View:
    return steps.temporary((*x.shape[:2], *(ceil_div(size, 2) for size in x.shape[2:])), channels_last=True)


def plan_halving(tiling: Tiling, shape: Shape, source_steps: Sequence[int], out: View, real: DType) -> Halving:
    batch, *spans = tiling.output_footprint(shape, 1).spans
    sources = np.arange(batch.count)[:, None] * source_steps[0]
    halves = []
    for span, axis, step in zip(spans, tiling.axes[1:], source_steps[1:], strict=True):
        count = ceil_div(span.count, 2)
        halves.append(
            Span(
                cut=span.cut,
                length=ceil_div(span.length, 2),
                mode=ZEROS,
                origin=0,
                advance=span.advance // 2,
                count=count,
                reach=np.arange(count),
            )
        )
        # The last of an odd length is paired with itself.
        pairs = (np.minimum(np.arange(2 * count), span.count - 1).reshape(count, 2) + axis.before) * step
        sources = (sources[:, None, :, None] + pairs[:, None]).reshape(len(sources) * count, -1)
    return Halving(
        out=operand(out, real),
        footprint=make_footprint([batch, *halves], 1),
        taps=sources.shape[1],
        sources=sources,
        routine=_halve,
    )


@inlined
def _mean(taps: int, block: Reals, sources: Ints, channels: int) -> Vector:
    total, weight = zeros(block), as_item(1 / taps, block)
    for tap in range(0, taps, 2):
        first, second = load_first(block + sources[tap], channels), load_first(block + sources[tap + 1], channels)
        total = total + weight * first + weight * second
    return total


@on_demand
def _halve(halving: Halving, box: int, first_channel: int, channels: int, block: Reals, thread: Thread) -> None:
    offsets, slots, lanes = thread.ints, thread.ints + halving.footprint.pixels, lane_count(block)
    whole, rest = channels - channels % lanes, channels % lanes
    for p in range(list_pixels(halving.out, halving.footprint, box, offsets)):
        target = pointer_at(address_in(thread, halving.out.place) + offsets[p], block) + first_channel
        sources = halving.sources + slots[p] * halving.taps
        for c in range(0, whole, lanes):
            if halving.taps == 4:  # A constant count is unrolled.
                store(target + c, _mean(4, block + c, sources, lanes))
            else:
                store(target + c, _mean(halving.taps, block + c, sources, lanes))
        if rest:
            store_first(target + whole, _mean(halving.taps, block + whole, sources, rest), rest)


@inlined
def halve(halving: Halving, box: int, first_channel: int, channels: int, block: Reals, thread: Thread) -> None:
    _halve(halving.routine, halving, box, first_channel, channels, block, thread)
