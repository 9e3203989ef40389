"""The last step of a forward task: the epilogue, while the block is in cache, and then the store."""

from typing import Any

import numpy as np

from nbconv.core.activation import IDENTITY, RELU, RELU6
from nbconv.core.program import Epilogue
from nbconv.core.tables import identity
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Thread, inlined, kernel, on_demand
from nbconv.cpu.jit.records import (
    Ints,
    Link,
    Place,
    Reals,
    Record,
    address_value,
    is_set,
    item_size,
    on_the_stack,
    pointer_at,
)
from nbconv.cpu.jit.simd import lane_count, load, load_first, store, store_first, zeros
from nbconv.cpu.microkernels.activation import activated
from nbconv.cpu.microkernels.blend import AxisTaps, axis_taps, extend_taps
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.microkernels.sink import Sink
from nbconv.cpu.staging.boxes import Footprint, list_pixels, scatter, span_start
from nbconv.cpu.staging.convert import IN
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, channel_offset, get_rare_element, operand, place
from nbconv.cpu.staging.transfer import clear, transfer
from nbconv.cpu.tuning import VECTOR_BYTES

# Holds the taps of an addend's row: two along each spatial axis but the last.
SPARE = 16
_VECTOR_REALS = VECTOR_BYTES // 4
_STORED_CHANNELS = 512  # at a time
_RESIDUAL_PIXELS = 64  # that are copied at a time, if they cannot be read where they lie
_RESIDUAL_REALS = _RESIDUAL_PIXELS * _VECTOR_REALS
_LIMITS = {IDENTITY: (-np.inf, np.inf), RELU: (0, np.inf), RELU6: (0, 6)}


class Output(Record):
    array: Operand
    in_one_pass: bool  # whether `store_pixels` can do all of the epilogue
    activation: int
    slope: Reals
    limits: Reals  # of an activation that only clamps
    residual: tuple[Operand, ...]  # one or none
    bias: tuple[Operand, ...]  # one or none
    addend: tuple[Place, ...]
    addend_taps: tuple[AxisTaps, ...]
    # The routines of this module, each where the epilogue may need it.
    list_results: Link
    store_pixels: Link
    add_resampled: Link
    add_residual: Link
    activate: Link


def suits_one_pass(out: View, epilogue: Epilogue, real: DType) -> bool:
    """Channels must be contiguous, a residual laid out as the result is, and an addend only copied."""
    addend, residual, _, _ = epilogue
    if any(view.dtype != real or not view.aligned or view.strides != out.strides for view in (out, residual or out)):
        return False
    is_copied = addend is None or all(
        (np.diff(taps.starts) == 1).all() and (taps.weights == 1).all() for taps in addend.taps
    )
    return out.strides[1] == real.itemsize and out.shape[1] >= lanes_of(real) and is_copied


def is_clamp(epilogue: Epilogue) -> bool:
    """Whether a sink can apply the activation."""
    return epilogue.activation.kind in _LIMITS


def suits_sink(out: View, epilogue: Epilogue, filters: int, real: DType) -> bool:
    """For groups of so many filters."""
    return is_clamp(epilogue) and filters % lanes_of(real) == 0 and suits_one_pass(out, epilogue, real)


@inlined
def bias_of(out: Any, channel: int, thread: Thread) -> Any:
    """`out` is any record that has a `bias`, as `Output` does."""
    if not is_set(out.bias):
        return 0.0
    address = address_in(thread, out.bias[0].place) + channel_offset(out.bias[0], channel)
    return get_rare_element(out.bias[0], address, thread.reals)


@on_demand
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


@on_demand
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


@kernel
def _list_addends(out: Output, footprint: Footprint, box: int, addends: Ints, thread: Thread) -> None:
    """The address of each pixel's addend, in the order of `list_pixels`."""
    addends[0], count = address_in(thread, out.addend[0]), 1
    for axis in range(footprint.rank):
        span = footprint.spans[axis]
        start = span_start(span, box)
        found, offsets = min(span.count, span.length - start), out.addend_taps[axis].offsets + start
        for p in range(count - 1, -1, -1):
            address = addends[p]
            for i in range(found):
                addends[p * found + i] = address + offsets[i]
        count *= found


@on_demand
def list_results(out: Output, footprint: Footprint, box: int, _: Reals, thread: Thread) -> None:
    """For `store_pixels`. The count of pixels is left after three lists."""
    count = list_pixels(out.array, footprint, box, thread.ints)
    if is_set(out.addend):
        _list_addends(out, footprint, box, thread.ints + 2 * footprint.pixels, thread)
    thread.ints[3 * footprint.pixels] = count


@kernel
def copy_biases(out: Output, first_channel: int, channels: int, biases: Reals, thread: Thread) -> None:
    if not is_set(out.bias):
        clear(biases, channels)
        return
    address, places = address_in(thread, out.bias[0].place), on_the_stack(2, thread.ints)
    places[0] = 0
    transfer(IN, out.bias[0], address, first_channel, channels, biases, places, places, 1, places + 1)


@inlined
def sink_for(out: Output, pixels: int, first: int, channel: int, moved: int, biases: Reals, thread: Thread) -> Sink:
    """For the listed pixels from `first` on, out of so many; or for those that lie `moved` bytes after them."""
    shift = channel * item_size(biases)
    target = address_in(thread, out.array.place) + shift + moved
    residual = address_in(thread, out.residual[0].place) + shift + moved if is_set(out.residual) else 0
    offsets, addends = thread.ints + first, thread.ints + (2 * pixels + first)
    return Sink(target, residual, offsets, is_set(out.addend), shift, addends, biases, 0, out.limits)


@inlined
def _store_columns(
    activation: int,
    out: Output,
    pixels: int,
    first: int,
    count: int,
    first_channel: int,
    channels: int,
    block: Reals,
    biases: Reals,
    thread: Thread,
) -> None:
    offsets, slots, addends, lanes = (
        thread.ints + first,
        thread.ints + pixels,
        thread.ints + (2 * pixels + first),
        lane_count(block),
    )
    target = pointer_at(address_in(thread, out.array.place), block) + first_channel
    has_addend, has_residual, to_residual = is_set(out.addend), is_set(out.residual), 0
    whole, rest = channels - channels % lanes, channels % lanes
    if has_residual:
        to_residual = address_in(thread, out.residual[0].place) - address_in(thread, out.array.place)
    for p in range(count):
        sums, pixel = block + slots[p], pointer_at(address_value(target) + offsets[p], block)
        addend, residual = (
            pointer_at(addends[p], block) + first_channel,
            pointer_at(address_value(pixel) + to_residual, block),
        )
        for c in range(0, whole, lanes):
            value = load(sums + c) + load(addend + c) if has_addend else load(sums + c)
            value = value + load(residual + c) if has_residual else value
            store(pixel + c, activated(activation, out.slope, value + load(biases + c)))
        if rest:
            value = load(sums + whole) + load_first(addend + whole, rest) if has_addend else load(sums + whole)
            value = value + load_first(residual + whole, rest) if has_residual else value
            store_first(pixel + whole, activated(activation, out.slope, value + load(biases + whole)), rest)


@on_demand
def store_pixels(
    out: Output, pixels: int, first: int, count: int, first_channel: int, channels: int, block: Reals, thread: Thread
) -> None:
    """Complete and store `count` listed pixels from `first` on, out of so many. They lie as the first `count` would."""
    biases = on_the_stack(_STORED_CHANNELS, block)
    for c in range(0, channels, _STORED_CHANNELS):
        width = min(_STORED_CHANNELS, channels - c)
        copy_biases(out, first_channel + c, width, biases, thread)
        if out.activation == RELU:  # A constant takes the choice out of the loop.
            _store_columns(RELU, out, pixels, first, count, first_channel + c, width, block + c, biases, thread)
        else:
            _store_columns(
                out.activation, out, pixels, first, count, first_channel + c, width, block + c, biases, thread
            )


@on_demand
def _activate(
    out: Output, footprint: Footprint, first_channel: int, channels: int, block: Reals, thread: Thread
) -> None:
    """Add the biases first."""
    biases, lanes = on_the_stack(_VECTOR_REALS, block), lane_count(block)
    for c in range(0, channels, lanes):
        store(biases, zeros(block))
        for lane in range(min(lanes, channels - c)):
            biases[lane] = bias_of(out, first_channel + c + lane, thread)
        bias = load(biases)
        for i in range(c, footprint.pixels * footprint.pitch, footprint.pitch):
            store(block + i, activated(out.activation, out.slope, load(block + i) + bias))


@kernel
def finish(
    out: Output, footprint: Footprint, box: int, first_channel: int, channels: int, block: Reals, thread: Thread
) -> None:
    """Complete a block and store it. An addend overwrites SPARE reals after the block."""
    if out.in_one_pass:
        list_results(out.list_results, out, footprint, box, block, thread)
        count = thread.ints[3 * footprint.pixels]
        store_pixels(out.store_pixels, out, footprint.pixels, 0, count, first_channel, channels, block, thread)
        return
    if is_set(out.addend):
        _add_resampled(out.add_resampled, out, footprint, box, first_channel, channels, block, thread)
    if is_set(out.residual):
        add_residual(out.add_residual, out.residual[0], footprint, box, first_channel, channels, block, thread)
    if is_set(out.activate):
        _activate(out.activate, out, footprint, first_channel, channels, block, thread)
    scatter(out.array, footprint, box, first_channel, channels, block, thread)


def output(out: View, epilogue: Epilogue, real: DType) -> Output:
    addend, residual, bias, activation = epilogue
    addend_taps: tuple[AxisTaps, ...] = ()
    if addend:
        view = addend.view
        axes = zip((identity(view.shape[0]), *addend.taps), view.strides[:1] + view.strides[2:], strict=True)
        addend_taps = tuple(axis_taps(*axis, real) for axis in axes)
    in_one_pass = suits_one_pass(out, epilogue, real)
    return Output(
        array=operand(out, real),
        in_one_pass=in_one_pass,
        activation=activation.kind,
        slope=np.array([activation.slope], real),
        limits=np.array(_LIMITS.get(activation.kind, ()), real),
        residual=(operand(residual, real),) if residual else (),
        bias=(operand(bias[None], real),) if bias else (),
        addend=(place(addend.view),) if addend else (),
        addend_taps=addend_taps,
        list_results=list_results if in_one_pass else None,
        store_pixels=store_pixels if in_one_pass else None,
        add_resampled=_add_resampled if addend and not in_one_pass else None,
        add_residual=add_residual if residual else None,
        activate=_activate if (bias or activation.kind != IDENTITY) and not in_one_pass else None,
    )
