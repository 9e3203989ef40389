"""The last step of a forward task: bias, addend and ReLU while the block is in cache, then the store."""

import numpy as np

from nbconv.cpu.boxes import Footprint, scatter, span_start
from nbconv.cpu.compiler import kernel, routine
from nbconv.cpu.operands import Operand, operand
from nbconv.cpu.records import Ints, Reals, Record, is_set, item_size, pointer_at
from nbconv.cpu.resample import AxisTaps, axis_taps, extend_taps
from nbconv.cpu.simd import lane_count, load, load_first, relu, store, zeros
from nbconv.primitives import DType, Epilogue

# Taps of an addend's row: two along each spatial axis but the last.
ADDEND_TAPS = 16


class Output(Record):
    array: Operand
    bias: Reals
    relu: bool
    has_addend: bool
    addend: Operand
    addend_taps: tuple[AxisTaps, ...]


def output(out: np.ndarray, epilogue: Epilogue, real: DType) -> Output:
    array = operand(out, real)
    if epilogue.addend is None:
        return Output(array, epilogue.bias, epilogue.relu, False, array, ())
    addend, taps = epilogue.addend
    return Output(
        array, epilogue.bias, epilogue.relu, True, operand(addend, real), tuple(axis_taps(t, real) for t in taps)
    )


@kernel
def _add_resampled(
    out: Output,
    footprint: Footprint,
    box: int,
    first_channel: int,
    channels: int,
    block: Reals,
    weights: Reals,
    offsets: Ints,
) -> None:
    addend, last = out.addend, footprint.rank - 1
    line, line_taps = footprint.spans[last], out.addend_taps[last - 1]
    line_start = span_start(line, box)
    line_count = min(line.count, line.length - line_start)
    for row in range(footprint.pixels // line.count):
        offsets[0], weights[0] = addend.address + first_channel * item_size(block), 1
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
    out: Output, footprint: Footprint, box: int, first_channel: int, channels: int, block: Reals, lists: Ints
) -> None:
    """Complete a block and store it. ADDEND_TAPS reals after the block, and as many of `lists`, are spare."""
    size = footprint.pixels * footprint.pitch
    if out.has_addend:
        _add_resampled(out, footprint, box, first_channel, channels, block, block + size, lists)
    if is_set(out.bias) or out.relu:
        for c in range(0, channels, lane_count(block)):
            bias = load_first(out.bias + (first_channel + c), channels - c) if is_set(out.bias) else zeros(block)
            for i in range(c, size, footprint.pitch):
                value = load(block + i) + bias
                store(block + i, relu(value) if out.relu else value)
    scatter(out.array, footprint, box, first_channel, channels, block, lists)
