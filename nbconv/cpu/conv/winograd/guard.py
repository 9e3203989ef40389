"""Keeps each output's rounding error in proportion to its own window.

The transforms spread error over a tile, in proportion to the tile's largest input. So each box is surveyed for the
largest magnitude in each window. Nearly always these are all alike, which a glance at one pixel of each can show, and
nothing more is done. Otherwise a window of zeros gives zero, and an output that its tile would swamp is summed again,
directly. That depends on the data alone.
"""

import math
from collections.abc import Sequence

import numpy as np

from nbconv.core.shapes import Shape, round_up
from nbconv.core.views import DType
from nbconv.cpu.conv.winograd.scheme import Scheme, Spread
from nbconv.cpu.jit.compiler import inlined, kernel, routine
from nbconv.cpu.jit.records import Ints, Reals, Record, item_size, on_the_stack
from nbconv.cpu.jit.simd import (
    Vector,
    any_below,
    any_nan,
    lane_count,
    larger,
    largest_lanes,
    load,
    magnitude,
    smaller,
    store,
    where_larger,
    where_nonzero,
    zeros,
)
from nbconv.cpu.microkernels.dense import lanes_of, panel_width
from nbconv.cpu.staging.boxes import Footprint, outer_sum
from nbconv.cpu.tuning import VECTOR_BYTES

# A tile's error is under 2e-6 (in float64, 5e-15) of its largest input times the weights' total size. An output's may
# be 1e-4 (1e-12) of the same for its window.
_LARGEST_RATIO = 48.0
# With no negative term, a sum that is this small beside its tile has too few right digits to be divided by.
_SMALLEST_SHARE = 1 / 256
# The transforms would lose the digits of data or weights this small, or of their products.
_FAINT_SINGLE, _FAINT_DOUBLE = 2.0**-63, 2.0**-511
_SQUARE_REALS = (VECTOR_BYTES // 4) ** 2
# A survey's findings are three flags, then three arrays with a real for each pixel, which a glance does not fill.
IS_UNEVEN, IS_SIGNED, IS_SURVEYED = range(3)
_FLAGS = VECTOR_BYTES // 4


class Maxima(Record):
    """Passes over a block's magnitudes, each of which takes the largest of `lengths[i]` that lie `steps[i]` apart."""

    passes: int
    lengths: Ints
    steps: Ints
    starts: Ints  # where each output's result then lies


class Guard(Record):
    """For one shape of box."""

    pixels: int
    pitch: int
    room: int  # for a real for each pixel
    outputs: int
    samples: int
    sampled: Ints  # where some pixels lie, such that every window holds one
    windows: Maxima
    tiles: Maxima
    barred: Reals  # for each pixel, 0 if a window starts there, or else infinity
    slots: Ints  # of each output, in the block of results
    terms: Ints  # where each channel and tap lies in a window

    @property
    def survey_size(self) -> int:
        return _FLAGS + 3 * self.room


def _samples(windows: Spread) -> np.ndarray:
    """Few positions along an axis, such that every window holds one. They keep off the end, which may be padding."""
    chosen: set[int] = set()
    last_middle = int(windows.starts[-1]) + (windows.length - 1) // 2 * windows.step
    for start in windows.starts.tolist():
        window = range(start, min(start + (windows.length - 1) * windows.step, last_middle) + 1, windows.step)
        if chosen.isdisjoint(window):
            chosen.add(window[-1])
    return np.array(sorted(chosen))


def plan_guard(scheme: Scheme, shape: Shape, source: Footprint, result: Footprint, channels: int, real: DType) -> Guard:
    steps = [step // source.pitch for step in source.steps]

    def maxima(spreads: Sequence[Spread]) -> Maxima:
        passes = [(each.length, each.step * step) for each, step in zip(spreads, steps, strict=True) if each.length > 1]
        starts = outer_sum(each.starts * step for each, step in zip(spreads, steps, strict=True))
        lengths, strides = zip(*passes, strict=True)
        return Maxima(passes=len(passes), lengths=lengths, steps=strides, starts=starts)

    along = list(zip(scheme.lines, shape, strict=True))
    windows, room = (
        [line.windows(extent) for line, extent in along],
        round_up(source.pixels, lanes_of(real)) + lanes_of(real),
    )
    in_windows, barred = maxima(windows), np.full(room, np.inf, real)
    barred[in_windows.starts] = 0
    taps = (np.arange(each.length) * each.step * step for each, step in zip(windows, source.steps, strict=True))
    sampled = outer_sum(_samples(each) * step for each, step in zip(windows, source.steps, strict=True))
    return Guard(
        pixels=source.pixels,
        pitch=source.pitch,
        room=room,
        outputs=math.prod(shape),
        samples=len(sampled),
        sampled=sampled,
        windows=in_windows,
        tiles=maxima([line.tile_inputs(extent) for line, extent in along]),
        barred=barred,
        slots=outer_sum(np.arange(extent) * step for extent, step in zip(shape, result.steps, strict=True)),
        terms=outer_sum([np.arange(channels), *taps]),
    )


@kernel
def _take_maxima(maxima: Maxima, pixels: int, source: Reals, target: Reals) -> None:
    for number in range(maxima.passes):
        length, step = maxima.lengths[number], maxima.steps[number]
        for i in range(0, pixels - (length - 1) * step, lane_count(source)):
            largest = load(source + i)
            for tap in range(1, length):
                largest = larger(largest, load(source + (i + tap * step)))
            store(target + i, largest)
        source = target


@inlined
def _largest_everywhere(values: Vector, spare: Reals) -> Vector:
    store(spare, values)
    for lane in range(1, lane_count(spare)):
        spare[0] = max(spare[0], spare[lane])
    return zeros(spare) + spare[0]


@inlined
def _faint(like: Reals) -> float:
    return _FAINT_SINGLE if item_size(like) == 4 else _FAINT_DOUBLE


@inlined
def any_faint(sizes: Vector, like: Reals) -> bool:
    """Zeros are not."""
    return bool(any_below(where_nonzero(sizes, sizes, zeros(like) + 1.0), zeros(like) + _faint(like)))


@routine
def survey(guard: Guard, block: Reals, channels: int, findings: Reals) -> None:
    """Passes over NaN, which shows in the results."""
    lanes, square, zero = lane_count(block), on_the_stack(_SQUARE_REALS, block), zeros(block)
    magnitudes, in_windows = findings + _FLAGS, findings + (_FLAGS + guard.room)
    top = lowest = zero
    for first in range(0, guard.pixels, lanes):
        for lane in range(lanes):
            pixel, high, low = block + min(first + lane, guard.pixels - 1) * guard.pitch, zero, zero
            for c in range(0, channels, lanes):
                high, low = larger(high, load(pixel + c)), smaller(low, load(pixel + c))
            store(square + lane * lanes, larger(high, zero - low))
            lowest = smaller(lowest, low)
        largest = largest_lanes(square)
        store(magnitudes + first, largest)
        top = larger(top, largest)
    _take_maxima(guard.windows, guard.pixels, magnitudes, in_windows)
    least = zero + math.inf
    for i in range(0, guard.windows.starts[guard.outputs - 1] + 1, lanes):
        least = smaller(least, larger(load(guard.barred + i), load(in_windows + i)))
    top = _largest_everywhere(top, square)
    findings[IS_UNEVEN] = any_below(least * _LARGEST_RATIO, top) or any_faint(top, block)
    findings[IS_SIGNED], findings[IS_SURVEYED] = any_below(lowest, zero), True


@routine
def glance(guard: Guard, block: Reals, channels: int, findings: Reals) -> None:
    """Gives the flags that `survey` would, and calls it only if some sampled pixel is faint."""
    lanes, zero = lane_count(block), zeros(block)
    high = low = other_high = other_low = zero
    runs, length = (1, guard.pixels * guard.pitch) if guard.pitch - channels < lanes else (guard.pixels, channels)
    vectors = (length + lanes - 1) // lanes
    for run in range(runs):
        # Two halves at once, since each maximum waits for the one before. They may share a vector.
        first, second = block + run * guard.pitch, block + (run * guard.pitch + vectors // 2 * lanes)
        for i in range(vectors - vectors // 2):
            value, other = load(first + i * lanes), load(second + i * lanes)
            high, low = larger(high, value), smaller(low, value)
            other_high, other_low = larger(other_high, other), smaller(other_low, other)
    lowest = smaller(low, other_low)
    top = _largest_everywhere(larger(larger(high, other_high), zero - lowest), on_the_stack(_FLAGS, block))
    is_faint = any_faint(top, block)
    for sample in range(guard.samples):
        own = zero
        for c in range(guard.sampled[sample], guard.sampled[sample] + channels, lanes):
            own = larger(larger(own, load(block + c)), zero - load(block + c))
        if is_faint or not any_below(top, own * _LARGEST_RATIO):
            survey(guard, block, channels, findings)
            return
    findings[IS_UNEVEN], findings[IS_SIGNED], findings[IS_SURVEYED] = False, any_below(lowest, zero), False


@kernel
def note_unsigned_filters(plain: Reals, depth: int, floors: Reals) -> None:
    """For each filter of a panel, the least share of a tile's largest input that can be trusted as a result.

    It is minus infinity for a filter with a negative weight, whose results may rightly be anything.
    """
    zero = zeros(plain)
    for m in range(0, panel_width(plain), lane_count(plain)):
        total = lowest = zero
        for k in range(depth):
            weight = load(plain + (k * panel_width(plain) + m))
            total, lowest = total + weight, smaller(lowest, weight)
            if k % 32 == 31 and not any_below(where_nonzero(lowest, zero, zero - 1.0), zero):  # All are signed.
                break
        store(floors + m, where_nonzero(lowest, zero - math.inf, total * _SMALLEST_SHARE))


@kernel
def spoil_faint_filters(plain: Reals, depth: int) -> None:
    """Turn a panel's faint filters into NaN. Their results are then NaN too, and so are summed again directly."""
    zero, limit = zeros(plain), zeros(plain) + _faint(plain)
    for m in range(0, panel_width(plain), lane_count(plain)):
        largest = zero
        for k in range(depth):
            largest = larger(largest, magnitude(load(plain + (k * panel_width(plain) + m))))
            if not any_below(largest, limit):
                break
        if any_faint(largest, plain):
            spoiler = where_larger(limit, where_nonzero(largest, largest, limit), zero + math.nan, zero)
            for k in range(depth):
                store(plain + (k * panel_width(plain) + m), load(plain + (k * panel_width(plain) + m)) + spoiler)


@inlined
def has_floors(findings: Reals, floors: Reals) -> bool:
    found = False
    for m in range(0, panel_width(floors), lane_count(floors)):
        found |= any_below(zeros(floors), load(floors + m))
    return found and not findings[IS_SIGNED]


@kernel
def list_swamped(guard: Guard, findings: Reals, floors: Reals, results: Reals, width: int, listed: Ints) -> int:
    """List the outputs of one panel that must be summed again, and clear those whose windows hold only zeros."""
    in_windows, in_tiles, count = findings + (_FLAGS + guard.room), findings + (_FLAGS + 2 * guard.room), 0
    _take_maxima(guard.tiles, guard.pixels, findings + _FLAGS, in_tiles)
    checks_floors = has_floors(findings, floors)
    for output in range(guard.outputs):
        result, own, around = (
            results + guard.slots[output],
            in_windows[guard.windows.starts[output]],
            in_tiles[guard.tiles.starts[output]],
        )
        is_finite, is_swamped = True, own * _LARGEST_RATIO < around or own < _faint(results)
        for j in range(0, width, lane_count(results)):
            value = load(result + j)
            is_finite &= not any_nan(value - value)
            is_swamped |= checks_floors and any_below(value, load(floors + j) * around)
        if is_finite and own == 0:
            for j in range(0, width, lane_count(results)):
                store(result + j, zeros(results))
        elif is_swamped or not is_finite:
            listed[count] = output
            count += 1
    return count


@kernel
def add_to_margins(guard: Guard, findings: Reals, dy: Reals, filters: int, margins: Reals) -> bool:
    """For a weight gradient: add what error each filter's sum is allowed by this box, less what it may get from it.

    Clears `dy` where a window holds only zeros. Returns whether any margin is negative.
    """
    in_windows, in_tiles, zero = findings + (_FLAGS + guard.room), findings + (_FLAGS + 2 * guard.room), zeros(dy)
    _take_maxima(guard.tiles, guard.pixels, findings + _FLAGS, in_tiles)
    is_short = False
    for j in range(0, filters, lane_count(dy)):
        margin = load(margins + j)
        for output in range(guard.outputs):
            place, own = dy + (guard.slots[output] + j), in_windows[guard.windows.starts[output]]
            value = load(place)
            if own == 0:
                store(place, value * 0.0)  # A NaN stays.
            else:
                margin += larger(value, zero - value) * (own * _LARGEST_RATIO - in_tiles[guard.tiles.starts[output]])
        store(margins + j, margin)
        is_short |= any_below(margin, zero) or any_nan(margin)
    return is_short


@kernel
def has_negative(guard: Guard, dy: Reals, filters: int) -> bool:
    for output in range(guard.outputs):
        for j in range(0, filters, lane_count(dy)):
            if any_below(load(dy + (guard.slots[output] + j)), zeros(dy)):
                return True
    return False
