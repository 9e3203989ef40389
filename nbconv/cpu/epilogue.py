"""The last step of a forward task: bias, addend and ReLU while the block is in cache, then the store."""

from nbconv.backend import Epilogue
from nbconv.cpu.blend import AxisTaps, axis_taps, extend_taps
from nbconv.cpu.boxes import Footprint, scatter, span_start
from nbconv.cpu.compiler import Thread, kernel, routine
from nbconv.cpu.operands import Operand, Place, address_in, channel_offset, operand, place, read_element
from nbconv.cpu.records import Reals, Record, is_set, item_size, on_the_stack, pointer_at
from nbconv.cpu.simd import lane_count, load, load_first, relu, store, zeros
from nbconv.cpu.target import VECTOR_BYTES
from nbconv.tables import identity
from nbconv.views import DType, View

# Holds the taps of an addend's row: two along each spatial axis but the last.
SPARE = 16
_VECTOR_REALS = VECTOR_BYTES // 4


class Output(Record):
    array: Operand
    in_place: bool  # whether blocks are parts of the array itself
    relu: bool
    bias: tuple[Operand, ...]  # one or none
    addend: tuple[Place, ...]
    addend_taps: tuple[AxisTaps, ...]


def output(out: View, epilogue: Epilogue, real: DType, in_place: bool = False) -> Output:
    """With an addend, blocks cannot be in place."""
    bias, addend, relu = epilogue
    biases = (operand(bias[None], real),) if bias else ()
    if addend is None:
        return Output(operand(out, real), in_place, relu, biases, (), ())
    view = addend.view
    axes = zip((identity(view.shape[0]), *addend.taps), view.strides[:1] + view.strides[2:], strict=True)
    return Output(
        operand(out, real), False, relu, biases, (place(view),), tuple(axis_taps(*axis, real) for axis in axes)
    )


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
def finish(
    out: Output, footprint: Footprint, box: int, first_channel: int, channels: int, block: Reals, thread: Thread
) -> None:
    """Complete a block and store it. An addend overwrites SPARE reals after the block."""
    size, lanes = footprint.pixels * footprint.pitch, lane_count(block)
    if is_set(out.addend):
        _add_resampled(out, footprint, box, first_channel, channels, block, thread)
    if is_set(out.bias) or out.relu:
        for c in range(0, channels, lanes):
            biases = on_the_stack(_VECTOR_REALS, block)
            store(biases, zeros(block))
            for lane in range(min(lanes, channels - c) if is_set(out.bias) else 0):
                array = out.bias[0]
                address = address_in(thread, array.place) + channel_offset(array, first_channel + c + lane)
                biases[lane] = read_element(array, address)
            bias = load(biases)
            for i in range(c, size, footprint.pitch):
                value = load(block + i) + bias
                store(block + i, relu(value) if out.relu else value)
    if not out.in_place:
        scatter(out.array, footprint, box, first_channel, channels, block, thread)
