"""Averages a convolution's input over pairs, from each box's block while it is in cache. Octave layers need both."""

import numpy as np

from nbconv.core.shapes import ZEROS, Shape, ceil_div
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Thread, kernel
from nbconv.cpu.jit.records import Ints, Reals, Record, as_item
from nbconv.cpu.jit.simd import lane_count, load, store, zeros
from nbconv.cpu.staging.boxes import Footprint, Span, Tiling, make_footprint, scatter
from nbconv.cpu.staging.operands import Operand, operand


class Halving(Record):
    """For one shape of box."""

    out: Operand
    footprint: Footprint
    taps: int
    sources: Ints  # `[pixel, tap]`: where it lies in the input's block


def suits(tiling: Tiling) -> bool:
    """Whether the blocks hold all of the input between them, and no pair is split."""
    return all(
        axis.stride == axis.dilation == 1
        and axis.output_size == axis.input_size
        and 0 <= axis.before < axis.kernel
        and (extent % 2 == 0 or extent >= axis.output_size)
        for axis, extent in zip(tiling.axes[1:], tiling.extents[1:], strict=True)
    )


def plan_halving(tiling: Tiling, shape: Shape, source: Footprint, out: View, real: DType) -> Halving:
    batch, *spans = tiling.output_footprint(shape, 1).spans
    sources = np.arange(batch.count)[:, None] * source.steps[0]
    halves = []
    for span, axis, step in zip(spans, tiling.axes[1:], source.steps[1:], strict=True):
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
        footprint=make_footprint([batch, *halves], source.pitch),
        taps=sources.shape[1],
        sources=sources,
    )


@kernel
def halve(
    halving: Halving, box: int, first_channel: int, channels: int, block: Reals, spare: Reals, thread: Thread
) -> None:
    pitch, weight = halving.footprint.pitch, as_item(1 / halving.taps, block)
    for pixel in range(halving.footprint.pixels):
        target = spare + pixel * pitch
        for tap in range(0, halving.taps, 2):
            pair = halving.sources + (pixel * halving.taps + tap)
            first, second = block + pair[0], block + pair[1]
            for c in range(0, channels, lane_count(block)):
                total = load(target + c) if tap else zeros(block)
                store(target + c, total + weight * load(first + c) + weight * load(second + c))
    scatter(halving.out, halving.footprint, box, first_channel, channels, spare, thread)
