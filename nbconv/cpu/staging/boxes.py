"""Cuts a convolution's output into boxes, and moves the pixels of one box to or from scratch.

The batch is the first axis of a box. Only the last box along an axis can be short, so boxes come
in a few shapes, and a plan holds tables for each shape.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nbconv.core.shapes import ZEROS, Axis, ConvGeometry, Shape, ceil_div, round_up
from nbconv.core.tables import border_source
from nbconv.core.tiling import halved
from nbconv.core.views import DType
from nbconv.cpu.jit.compiler import Thread, inlined, kernel, routine
from nbconv.cpu.jit.records import Ints, Reals, Record, item_size, pointer_at
from nbconv.cpu.jit.simd import lane_count, load_first, store, zeros
from nbconv.cpu.microkernels.dense import block_pitch, lanes_of
from nbconv.cpu.staging.convert import IN, OUT
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, channel_offset
from nbconv.cpu.staging.transfer import clear, transfer
from nbconv.cpu.tuning import COSTS

# Starting a new row of pixels costs about as much as copying this many.
_ROW_START_PIXELS = 48
_PIXEL_BOX_ELEMENTS = 16384


class Cut(Record):
    """Box number `b` is the `b // period % boxes`th along this axis."""

    period: int
    boxes: int
    shape_step: int  # what being last adds to the number of the box's shape


class Grid(Record):
    rank: int
    cuts: tuple[Cut, ...]
    boxes: int


class Span(Record):
    """The `n`th box along an axis holds positions `origin + n * advance + reach[:count]` of an array."""

    cut: Cut
    length: int
    mode: int
    origin: int
    advance: int
    count: int
    reach: Ints


class Footprint(Record):
    """The part of an array that a box touches. In scratch it is a C-ordered block, channels last."""

    rank: int
    spans: tuple[Span, ...]
    pixels: int
    pitch: int

    @property
    def steps(self) -> list[int]:
        """The block's strides."""
        counts = [span.count for span in self.spans]
        return [self.pitch * math.prod(counts[axis + 1 :]) for axis in range(self.rank)]

    @property
    def list_space(self) -> int:
        """The ints that `gather` and `scatter` need."""
        return 4 * self.pixels


class Reading(NamedTuple):
    """The input positions that some outputs read along an axis, and how to step through their copy."""

    positions: np.ndarray
    output_step: int
    tap_step: int


def _grain(axis: Axis) -> int:
    """Only every so many positions are read."""
    return math.gcd(axis.stride, axis.dilation)


def _stretch_length(axis: Axis, extent: int) -> int:
    return ((extent - 1) * axis.stride + axis.window - 1) // _grain(axis) + 1


def reach_length(axis: Axis, extent: int) -> int:
    return min(_stretch_length(axis, extent), extent * axis.kernel)


def reach(axis: Axis, extent: int) -> Reading:
    """One stretch of the input; or, if a long stride or dilation leaves gaps in that, a copy for each tap."""
    length, grain = _stretch_length(axis, extent), _grain(axis)
    if length == reach_length(axis, extent):
        return Reading(np.arange(length, dtype=np.int64) * grain, axis.stride // grain, axis.dilation // grain)
    return Reading(outer_sum([np.arange(axis.kernel) * axis.dilation, np.arange(extent) * axis.stride]), 1, extent)


def outer_sum(terms: Iterable[np.ndarray]) -> np.ndarray:
    """Every sum of one entry from each array, in C order."""
    total = np.zeros(1, np.int64)
    for term in terms:
        total = np.add.outer(total, term).ravel()
    return total


def box_axes(geometry: ConvGeometry) -> tuple[Axis, ...]:
    return (Axis(geometry.batch, geometry.batch), *geometry.axes)


def copy_cycles(channels: int, real: DType, channels_last: bool) -> float:
    """The time to gather or scatter one pixel. Channels that fill no vector are copied one by one."""
    byte = COSTS.contiguous_byte if channels_last else COSTS.copied_byte
    each = COSTS.copied_element if channels < lanes_of(real) else byte * real.itemsize
    return COSTS.copied_pixel + channels * each


def inputs_per_output(axes: Sequence[Axis]) -> int:
    return math.prod(min(axis.stride // _grain(axis), axis.kernel) for axis in axes)


def choose_extents(axes: Sequence[Axis], units: Sequence[int], fits: Callable[[Shape], bool]) -> Shape:
    """A box that fits, and leaves the least to copy. Its extents are multiples of `units`."""

    def copying(extents: Shape) -> int:
        total = 1
        for axis, extent, overhead in zip(axes, extents, [*[0] * (len(axes) - 1), _ROW_START_PIXELS], strict=True):
            whole, rest = divmod(axis.output_size, extent)
            total *= whole * (reach_length(axis, extent) + overhead) + (rest and reach_length(axis, rest) + overhead)
        return total

    return halved(
        [round_up(axis.output_size, unit) for axis, unit in zip(axes, units, strict=True)], copying, fits, units
    )


class Tiling:
    """The boxes of a given extent that cover an output."""

    def __init__(self, axes: Sequence[Axis], extents: Shape) -> None:
        self.axes, self.extents = axes, extents
        counts = [ceil_div(axis.output_size, extent) for axis, extent in zip(axes, extents, strict=True)]
        choices = [
            sorted({min(extent, axis.output_size), axis.output_size - (count - 1) * extent}, reverse=True)
            for axis, extent, count in zip(axes, extents, counts, strict=True)
        ]
        self.shapes: list[Shape] = list(itertools.product(*choices))  # the largest comes first
        cuts = tuple(
            Cut(
                period=math.prod(counts[i + 1 :]),
                boxes=counts[i],
                shape_step=(len(choices[i]) - 1) * math.prod(map(len, choices[i + 1 :])),
            )
            for i in range(len(axes))
        )
        self.grid = Grid(rank=len(axes), cuts=cuts, boxes=math.prod(counts))

    def input_footprint(self, reaches: Sequence[Reading], pitch: int) -> Footprint:
        spans = tuple(
            Span(
                cut=cut,
                length=axis.input_size,
                mode=axis.mode,
                origin=-axis.before,
                advance=extent * axis.stride,
                count=len(positions),
                reach=positions,
            )
            for cut, axis, extent, (positions, _, _) in zip(
                self.grid.cuts, self.axes, self.extents, reaches, strict=True
            )
        )
        return make_footprint(spans, pitch)

    def output_footprint(self, shape: Shape, pitch: int) -> Footprint:
        """`shape` may run past the output's end: such pixels read as zero and are not written."""
        spans = (
            Span(
                cut=cut,
                length=axis.output_size,
                mode=ZEROS,
                origin=0,
                advance=extent,
                count=count,
                reach=np.arange(count, dtype=np.int64),
            )
            for cut, axis, extent, count in zip(self.grid.cuts, self.axes, self.extents, shape, strict=True)
        )
        return make_footprint(spans, pitch)


def make_footprint(spans: Iterable[Span], pitch: int) -> Footprint:
    spans = tuple(spans)
    return Footprint(rank=len(spans), spans=spans, pixels=math.prod(span.count for span in spans), pitch=pitch)


def whole_span(length: int) -> Span:
    """An axis that every box holds all of."""
    return Span(
        cut=Cut(period=1, boxes=1, shape_step=0),
        length=length,
        mode=ZEROS,
        origin=0,
        advance=0,
        count=length,
        reach=np.arange(length, dtype=np.int64),
    )


def widened(span: Span, factor: int, length: int) -> Span:
    """An output's span, where each position stands for `factor` neighbours in an array of this length."""
    count = span.count * factor
    return Span(
        cut=span.cut,
        length=length,
        mode=ZEROS,
        origin=0,
        advance=span.advance * factor,
        count=count,
        reach=np.arange(count, dtype=np.int64),
    )


def pixel_boxes(shape: Shape, real: DType) -> tuple[Grid, tuple[Footprint, ...]]:
    """Cut an array `(N, C, *spatial)` into cache-sized boxes of whole pixels."""
    axes, pitch = [Axis(size, size) for size in (shape[0], *shape[2:])], block_pitch(shape[1], real)
    most_pixels = max(_PIXEL_BOX_ELEMENTS // pitch, 64)
    tiling = Tiling(axes, choose_extents(axes, [1] * len(axes), lambda extents: math.prod(extents) <= most_pixels))
    return tiling.grid, tuple(tiling.output_footprint(box, pitch) for box in tiling.shapes)


border_position = inlined(border_source)


@kernel
def shape_number(grid: Grid, box: int) -> int:
    """Which of `Tiling.shapes` a box has."""
    number = 0
    for axis in range(grid.rank):
        cut = grid.cuts[axis]
        if box // cut.period % cut.boxes == cut.boxes - 1:
            number += cut.shape_step
    return number


@inlined
def span_start(span: Span, box: int) -> int:
    return span.origin + box // span.cut.period % span.cut.boxes * span.advance


@inlined
def corner_offset(array: Operand, footprint: Footprint, box: int) -> int:
    """In bytes, for a box that holds no padding."""
    offset = 0
    for axis in range(footprint.rank):
        offset += span_start(footprint.spans[axis], box) * array.strides[axis]
    return offset


@inlined
def corner_in_place(x: Operand, footprint: Footprint, box: int, channel: int, thread: Thread) -> Reals:
    """Where a box starts, at this channel, if it is read where it lies."""
    offset = corner_offset(x, footprint, box) + channel_offset(x, channel)
    return pointer_at(address_in(thread, x.place) + offset, thread.reals)


@kernel
def list_pixels(array: Operand, footprint: Footprint, box: int, lists: Ints) -> int:
    """List the byte offset and the slot in the block of each pixel that is not zero padding."""
    offsets, slots = lists, lists + footprint.pixels
    axis_offsets, axis_slots = slots + footprint.pixels, slots + 2 * footprint.pixels
    offsets[0] = slots[0] = 0
    count = 1
    for axis in range(footprint.rank):
        span = footprint.spans[axis]
        start = span_start(span, box)
        found = 0
        for i in range(span.count):
            source = border_position(start + span.reach[i], span.length, span.mode)
            if source >= 0:
                axis_offsets[found] = source * array.strides[axis]
                axis_slots[found] = i * footprint.pitch
                found += 1
        # Backwards, so that the lists can grow in place.
        for p in range(count - 1, -1, -1):
            offset, slot = offsets[p], slots[p] * span.count
            for i in range(found):
                offsets[p * found + i] = offset + axis_offsets[i]
                slots[p * found + i] = slot + axis_slots[i]
        count *= found
    return count


@kernel
def list_and_pad(array: Operand, footprint: Footprint, box: int, block: Reals, lists: Ints) -> int:
    """As `list_pixels`, and zero the other pixels of the block."""
    count, slots = list_pixels(array, footprint, box, lists), lists + footprint.pixels
    if count < footprint.pixels and footprint.pitch <= lane_count(block):
        clear(block, footprint.pixels * footprint.pitch)
    elif count < footprint.pixels:
        filled = 0
        for p in range(count):
            clear(block + filled, slots[p] - filled)
            filled = slots[p] + footprint.pitch
        clear(block + filled, footprint.pixels * footprint.pitch - filled)
    return count


@routine
def gather(
    array: Operand, footprint: Footprint, box: int, first_channel: int, channels: int, block: Reals, thread: Thread
) -> None:
    """Fill a block. Padding and a last vector's spare lanes are zero. A pitch under a vector needs one to spare."""
    lists, address = thread.ints, address_in(thread, array.place)
    count, slots = list_and_pad(array, footprint, box, block, lists), lists + footprint.pixels
    ragged = channels % lane_count(block)
    if 1 < channels < lane_count(block) and array.native and array.channel_stride == item_size(block):
        # Where a vector runs on into later pixels, it leaves zeros: their padding, or soon overwritten.
        for p in range(count):
            store(block + slots[p], load_first(pointer_at(address + lists[p], block) + first_channel, channels))
        return
    if ragged and footprint.pitch >= lane_count(block):
        for p in range(count):
            store(block + (slots[p] + channels - ragged), zeros(block))
    transfer(IN, array, address, first_channel, channels, block, lists, slots, count, slots + footprint.pixels)


@routine
def scatter(
    array: Operand, footprint: Footprint, box: int, first_channel: int, channels: int, block: Reals, thread: Thread
) -> None:
    lists, address = thread.ints, address_in(thread, array.place)
    count = list_pixels(array, footprint, box, lists)
    slots = lists + footprint.pixels
    transfer(OUT, array, address, first_channel, channels, block, lists, slots, count, slots + footprint.pixels)
