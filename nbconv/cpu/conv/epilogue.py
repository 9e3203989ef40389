"""The last step of a forward task: the epilogue, while the block is in cache, and then the store."""

import numpy as np

from nbconv.core.activation import IDENTITY
from nbconv.core.program import Epilogue
from nbconv.core.tables import identity
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Thread, inlined, kernel, routine
from nbconv.cpu.jit.records import Reals, Record, is_set, item_size, on_the_stack, pointer_at
from nbconv.cpu.jit.simd import lane_count, load, load_first, store, zeros
from nbconv.cpu.microkernels.activation import activated
from nbconv.cpu.microkernels.blend import AxisTaps, axis_taps, extend_taps
from nbconv.cpu.staging.boxes import Footprint, list_pixels, scatter, span_start
from nbconv.cpu.staging.convert import IN
from nbconv.cpu.staging.operands import Operand, Place, address_in, channel_offset, operand, place, read_element
from nbconv.cpu.staging.transfer import transfer
from nbconv.cpu.tuning import VECTOR_BYTES

# Holds the taps of an addend's row: two along each spatial axis but the last.
SPARE = 16
_VECTOR_REALS = VECTOR_BYTES // 4
_RESIDUAL_PIXELS = 64  # that are copied at a time, if they cannot be read where they lie
_RESIDUAL_REALS = _RESIDUAL_PIXELS * _VECTOR_REALS


class Output(Record):
    array: Operand
    in_place: bool  # whether blocks are parts of the array itself
    activation: int
    slope: Reals
    residual: tuple[Operand, ...]  # one or none
    bias: tuple[Operand, ...]  # one or none
    addend: tuple[Place, ...]
    addend_taps: tuple[AxisTaps, ...]


def output(out: View, epilogue: Epilogue, real: DType, in_place: bool = False) -> Output:
    """With an addend or a residual, blocks cannot be in place."""
    addend, residual, bias, activation = epilogue
    addend_taps: tuple[AxisTaps, ...] = ()
    if addend:
        view = addend.view
        axes = zip((identity(view.shape[0]), *addend.taps), view.strides[:1] + view.strides[2:], strict=True)
        addend_taps = tuple(axis_taps(*axis, real) for axis in axes)
    return Output(
        array=operand(out, real),
        in_place=in_place,
        activation=activation.kind,
        slope=np.array([activation.slope], real),
        residual=(operand(residual, real),) if residual else (),
        bias=(operand(bias[None], real),) if bias else (),
        addend=(place(addend.view),) if addend else (),
        addend_taps=addend_taps,
    )


@inlined
def bias_of(out: Output, channel: int, thread: Thread) -> float:
    if not is_set(out.bias):
        return 0.0
    return read_element(out.bias[0], address_in(thread, out.bias[0].place) + channel_offset(out.bias[0], channel))


@kernel
def _add_resampled(
    out: Output, footprint: Footprint, box: int, first_channel: int, channels: int, block: Reals, thread: Thread
) -> None:
    last, lanes = footprint.rank - 1, lane_count(block)
    weights, offsets = block + footprint.pixels * footprint.pitch, thread.ints
    line, line_taps = footprint.spans[last], out.addend_taps[last]
    line_start, whole = span_start(line, box), channels - channels % lanes
    for row in range(footprint.pixels // line.count):
        offsets[0], weights[0] = address_in(thread, out.addend[0]) + first_channel * item_size(block), 1
        count, rest = 1, row
        for axis in range(last - 1, -1, -1):
            span = footprint.spans[axis]
            position = span_start(span, box) + rest % span.count
            rest //= span.count
            inside = position < span.length
            count = extend_taps(out.addend_taps[axis], position, offsets, weights, 0, count, 0) if inside else 0
        for tap in range(count):
            target, address, row_weight = block + row * line.count * footprint.pitch, offsets[tap], weights[tap]
            for position in range(line_start, min(line_start + line.count, line.length)):
                for entry in range(line_taps.starts[position], line_taps.starts[position + 1]):
                    source = pointer_at(address + line_taps.offsets[entry], block)
                    weight = row_weight * line_taps.weights[entry]
                    for c in range(0, whole, lanes):
                        store(target + c, load(target + c) + weight * load(source + c))
                    if whole < channels:
                        store(
                            target + whole, load(target + whole) + weight * load_first(source + whole, channels - whole)
                        )
                target += footprint.pitch


@routine
def add_residual(
    array: Operand, footprint: Footprint, box: int, first_channel: int, channels: int, block: Reals, thread: Thread
) -> None:
    offsets, slots, lanes = thread.ints, thread.ints + footprint.pixels, lane_count(block)
    count, address = list_pixels(array, footprint, box, offsets), address_in(thread, array.place)
    if array.native and array.channel_stride == item_size(block):
        for p in range(count):
            source, target = pointer_at(address + offsets[p], block) + first_channel, block + slots[p]
            for c in range(0, channels, lanes):
                store(target + c, load(target + c) + load_first(source + c, channels - c))
        return
    copy, places, spare = (
        on_the_stack(_RESIDUAL_REALS, block),
        on_the_stack(_RESIDUAL_PIXELS, offsets),
        slots + footprint.pixels,
    )
    for p in range(_RESIDUAL_PIXELS):
        places[p] = p * lanes
    for c in range(0, channels, lanes):
        for first in range(0, count, _RESIDUAL_PIXELS):
            width, pixels = min(lanes, channels - c), min(_RESIDUAL_PIXELS, count - first)
            transfer(IN, array, address, first_channel + c, width, copy, offsets + first, places, pixels, spare)
            for p in range(pixels):
                target = block + (slots[first + p] + c)
                store(target, load(target) + load_first(copy + p * lanes, width))


@routine
def finish(
    out: Output, footprint: Footprint, box: int, first_channel: int, channels: int, block: Reals, thread: Thread
) -> None:
    """Complete a block and store it. An addend overwrites SPARE reals after the block."""
    size, lanes = footprint.pixels * footprint.pitch, lane_count(block)
    if is_set(out.addend):
        _add_resampled(out, footprint, box, first_channel, channels, block, thread)
    if is_set(out.residual):
        add_residual(out.residual[0], footprint, box, first_channel, channels, block, thread)
    if is_set(out.bias) or out.activation != IDENTITY:
        for c in range(0, channels, lanes):
            biases = on_the_stack(_VECTOR_REALS, block)
            store(biases, zeros(block))
            for lane in range(min(lanes, channels - c)):
                biases[lane] = bias_of(out, first_channel + c + lane, thread)
            bias = load(biases)
            for i in range(c, size, footprint.pitch):
                store(block + i, activated(out.activation, out.slope, load(block + i) + bias))
    if not out.in_place:
        scatter(out.array, footprint, box, first_channel, channels, block, thread)
