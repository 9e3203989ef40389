"""Guesses how long `careful` would take on a block, so that a call can turn to direct convolution in time."""

import math

from nbconv.cpu.conv.fft import marks
from nbconv.cpu.conv.fft.blocks import level_bound, mark_without_gaps
from nbconv.cpu.conv.fft.layers import SINGLE_RATIO, Layer
from nbconv.cpu.conv.fft.spectra import LEAST, TOTAL
from nbconv.cpu.jit.compiler import kernel
from nbconv.cpu.jit.records import Ints, Reals, item_size, on_the_stack

_MOST_LEVELS = 12
_STRAYS = 1000  # One value in so many, or fewer, makes no level of its own.


@kernel
def _count_above(layer: Layer, values: Reals, bound: float, marked: Ints) -> int:
    limit = on_the_stack(1, values)
    limit[0] = bound
    marks.mark_above(values, layer.channels, layer.blocks.pitch, limit, layer.blocks.words, marked)
    return marks.count_of(marked, layer.blocks.words)


@kernel
def _rounds(layer: Layer, survey: Reals, wanted: Ints, nonzero: Ints) -> int:
    """The transforms that a level takes. It takes several if outputs are starved."""
    step, share = 1e-9 if item_size(survey) == 4 else 1e-5, float(survey[LEAST] / survey[TOTAL])
    if not 0 <= share < step / 50:
        return 1
    mark_without_gaps(layer.blocks, nonzero, nonzero)
    if marks.covers(nonzero, wanted, layer.blocks.words):
        return 1
    rounds, reached = 0, 1.0
    while reached > max(share, 1e-45):
        rounds, reached = rounds + 2, reached * step
    return rounds


@kernel
def careful_cycles(layer: Layer, values: Reals, top: float, survey: Reals, wanted: Ints, marked: Ints) -> int:
    """`top` is the largest size among the values, and `survey` is that of the filter."""
    blocks, summed, levels, counted = layer.blocks, 0, 0, 0
    nonzero = _count_above(layer, values, 0.0, marked)
    rounds = _rounds(layer, survey, wanted, marked)
    if not top < math.inf:  # Most of such windows need no sum, unless a weight is zero or negative.
        nans = _count_above(layer, values, math.inf, marked)
        counted = _count_above(layer, values, level_bound(math.inf, 1.0, values), marked)
        marks.spread(marked, blocks.shifts, blocks.shift_count, blocks.words)
        for word in range(blocks.words):
            marked[word] &= wanted[word]
        summed = marks.count_of(marked, blocks.words) if counted > nans and not survey[LEAST] > 0 else 0
        levels, counted = 2, nonzero
    for _ in range(_MOST_LEVELS):
        if counted + blocks.size // _STRAYS < nonzero:
            top /= SINGLE_RATIO if item_size(values) == 4 else 500.0
            count = _count_above(layer, values, top, marked)
            levels, counted = levels + (count > counted), count
    levels += counted + blocks.size // _STRAYS < nonzero
    by_transforms = max(levels, 1) * rounds * layer.careful_transform_cycles + summed * layer.window_cycles
    return int(min(by_transforms, nonzero * layer.window_cycles) + layer.careful_transform_cycles // 3)
