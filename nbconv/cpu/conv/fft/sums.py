"""Ways to make some of a block's outputs with no transform. Each writes them at their positions in `sums`."""

from nbconv.cpu.conv.fft import marks
from nbconv.cpu.conv.fft.blocks import Blocks, fill
from nbconv.cpu.jit.compiler import inlined, kernel
from nbconv.cpu.jit.records import Ints, Reals
from nbconv.cpu.jit.simd import (
    WIDE,
    Vector,
    any_nan,
    fill_wide,
    lane_count,
    load,
    load_first,
    load_wide,
    rounded_product,
    store,
    store_first,
    sum_of_lanes,
    where_nonzero,
    zeros,
)

_SUMMED = 1024  # taps at a time, to limit the rounding error


@inlined
def _product(weight: Vector, value: Vector, skips_zeros: bool) -> Vector:
    return weight * (where_nonzero(weight, value, weight) if skips_zeros else value)


@inlined
def _row_products(values: Reals, weights: Reals, count: int, skips_zeros: bool) -> Vector:
    total = zeros(values)
    for i in range(0, count, lane_count(values)):
        total += _product(load_first(weights + i, count - i), load_first(values + i, count - i), skips_zeros)
    return total


@kernel
def sum_windows(
    blocks: Blocks,
    values: Reals,
    channels: int,
    weights: Reals,
    chosen: Ints,
    rows: Ints,
    skips_zeros: bool,
    sums: Reals,
) -> None:
    """A run of taps is summed only if its start is marked in `rows`."""
    length, position = blocks.tap_row_length, marks.next_with(chosen, True, 0, blocks.size)
    while position < blocks.size:
        total = zeros(values)
        for row in range(blocks.tap_row_count):
            start = position + blocks.tap_rows[row]
            for c in range(channels if marks.is_marked(rows, start) else 0):
                window, taps = values + (c * blocks.pitch + start), weights + (c * blocks.tap_row_count + row) * length
                for first in range(0, length, _SUMMED):
                    total += _row_products(window + first, taps + first, min(_SUMMED, length - first), skips_zeros)
            if row % 8 == 0 and any_nan(total):
                break
        sums[position] = sum_of_lanes(total)
        position = marks.next_with(chosen, True, position + 1, blocks.size)


@kernel
def sum_in_order(blocks: Blocks, values: Reals, weights: Reals, chosen: Ints, sums: Reals) -> None:
    """For one channel. It rounds as SciPy does, and makes the neighbours of each chosen output too."""
    length, position = blocks.tap_row_length, marks.next_with(chosen, True, 0, blocks.size)
    while position < blocks.size:
        total = fill_wide(0.0, values)
        for row in range(blocks.tap_row_count):
            window, taps = values + (position + blocks.tap_rows[row]), weights + row * length
            for i in range(length):
                total += rounded_product(fill_wide(taps[i], values), load_wide(window + i))
        store(sums + position, total)
        position = marks.next_with(chosen, True, position + WIDE * lane_count(values), blocks.size)


@kernel
def stamp(
    blocks: Blocks, values: Reals, channels: int, reversed_weights: Reals, nonzero: Ints, skips_zeros: bool, sums: Reals
) -> None:
    """Make all outputs, by adding the kernel once for each value that is not zero. Each row of its taps is reversed.

    What runs over the start of a row reaches only positions at which no whole window starts.
    """
    length, lanes = blocks.tap_row_length, lane_count(values)
    fill(sums, blocks.size, 0.0)
    position = marks.next_with(nonzero, True, 0, blocks.size)
    while position < blocks.size:
        for c in range(channels):
            value = zeros(values) + values[c * blocks.pitch + position]
            for row in range(blocks.tap_row_count if values[c * blocks.pitch + position] != 0 else 0):
                start = position - blocks.tap_rows[row] - length + 1
                target, taps = sums + start, reversed_weights + (c * blocks.tap_row_count + row) * length
                i = max(-start, 0)
                while i + lanes <= length:
                    store(target + i, load(target + i) + _product(load(taps + i), value, skips_zeros))
                    i += lanes
                if i < length:
                    last = load_first(target + i, length - i) + _product(
                        load_first(taps + i, length - i), value, skips_zeros
                    )
                    store_first(target + i, last, length - i)
        position = marks.next_with(nonzero, True, position + 1, blocks.size)
