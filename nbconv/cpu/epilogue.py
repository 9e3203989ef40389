"""The last step of a forward task: bias, addend and ReLU while the block is in cache, then the store."""

from nbconv.backend import Epilogue
from nbconv.cpu.boxes import Footprint, scatter, span_start
from nbconv.cpu.compiler import Thread, kernel, routine
from nbconv.cpu.operands import Operand, address_in, channel_offset, operand, read_element
from nbconv.cpu.records import Reals, Record, is_set, item_size, pointer_at
from nbconv.cpu.resample import AxisTaps, axis_taps, extend_taps
from nbconv.cpu.simd import lane_count, load, load_first, relu, store, zeros
from nbconv.views import DType, View

# Holds a vector of biases, or the taps of an addend's row: two along each spatial axis but the last.
SPARE = 16


class Output(Record):
    array: Operand
    relu: bool
    bias: tuple[Operand, ...]  # one or none
    addend: tuple[Operand, ...]
    addend_taps: tuple[AxisTaps, ...]


def output(out: View, epilogue: Epilogue, real: DType) -> Output:
    bias, addend, relu = epilogue
    return Output(
        operand(out, real),
        relu,
        (operand(bias[None], real),) if bias else (),
        (operand(addend.view, real),) if addend else (),
        tuple(axis_taps(taps, real) for taps in addend.taps) if addend else (),
    )


@kernel
def _add_resampled(
    out: Output,
    footprint: Footprint,
    box: int,
    first_channel: int,
    channels: int,
    block: Reals,
    thread: Thread,
) -> None:
    addend, last = out.addend[0], footprint.rank - 1
    weights, offsets = block + footprint.pixels * footprint.pitch, thread.ints
    line, line_taps = footprint.spans[last], out.addend_taps[last - 1]
    line_start = span_start(line, box)
    line_count = min(line.count, line.length - line_start)
    for row in range(footprint.pixels // line.count):
        offsets[0], weights[0] = address_in(thread, addend.place) + first_channel * item_size(block), 1
        count, rest = 1, row
        for axis in range(last - 1, -1, -1):
            span = footprint.spans[axis]
            position = span_start(span, box) + rest % span.count
            rest //= span.count
            if position >= span.length:
                count = 0
            elif axis:
                count = extend_taps(out.addend_taps[axis - 1], position, addend.strides[axis], offsets, weights, count)
            else:
                for tap in range(count):
                    offsets[tap] += position * addend.strides[0]
        for tap in range(count):
            target = block + row * line.count * footprint.pitch
            for position in range(line_start, line_start + line_count):
                for entry in range(line_taps.starts[position], line_taps.starts[position + 1]):
                    source = pointer_at(offsets[tap] + line_taps.sources[entry] * addend.strides[last], block)
                    weight = weights[tap] * line_taps.weights[entry]
                    for c in range(0, channels, lane_count(block)):
                        store(target + c, load(target + c) + weight * load_first(source + c, channels - c))
                target += footprint.pitch


@routine
def finish(
    out: Output, footprint: Footprint, box: int, first_channel: int, channels: int, block: Reals, thread: Thread
) -> None:
    """Complete a block and store it. SPARE reals after the block are overwritten."""
    size, lanes = footprint.pixels * footprint.pitch, lane_count(block)
    if is_set(out.addend):
        _add_resampled(out, footprint, box, first_channel, channels, block, thread)
    if is_set(out.bias) or out.relu:
        for c in range(0, channels, lanes):
            store(block + size, zeros(block))
            for lane in range(min(lanes, channels - c) if is_set(out.bias) else 0):
                array = out.bias[0]
                address = address_in(thread, array.place) + channel_offset(array, first_channel + c + lane)
                block[size + lane] = read_element(array, address)
            bias = load(block + size)
            for i in range(c, size, footprint.pitch):
                value = load(block + i) + bias
                store(block + i, relu(value) if out.relu else value)
    scatter(out.array, footprint, box, first_channel, channels, block, thread)
