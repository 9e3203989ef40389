"""Chooses how a rank is found: by a sorting network, by counting, or by sliding. All give the same result."""

from functools import lru_cache, partial

import numpy as np

from nbconv.core.filters import Pass
from nbconv.core.shapes import ceil_div
from nbconv.core.views import DType
from nbconv.cpu.filters import ranks, sliding
from nbconv.cpu.filters.chords import fewest_chords
from nbconv.cpu.filters.rows import Ranking, Sweep
from nbconv.cpu.filters.setting import Effort, Setting, new_sweep, sign_bit
from nbconv.cpu.jit.compiler import on_demand
from nbconv.cpu.jit.records import address_of
from nbconv.cpu.microkernels.dense import lanes_of

# In the time of one tap on a vector: to count a tap once. And for each element that a window slides on: to move one
# chord, to search the set, and to sort by one byte.
_COUNTING, _CHORD, _SEARCH, _SORTED_BYTE = 2, 11, 110, 8


@lru_cache(maxsize=8)
def rank_method(one: Pass, real: DType, omits: bool) -> tuple[on_demand, Effort]:
    taps, lanes, (chords, axis) = int(np.count_nonzero(one.marked)), lanes_of(real), fewest_chords(one.marked)
    for size, network in () if omits else ranks.NETWORKS.items():
        if max(one.rank, taps - 1 - one.rank) <= size // 2:
            return network, Effort(size * size.bit_length() / 2)
    counting = Effort(taps * (8 * real.itemsize + 2) * _COUNTING)
    sorting = lanes * _SORTED_BYTE * real.itemsize
    slid = Effort(lanes * (_CHORD * chords + _SEARCH), sorting, 1 + 9 / real.itemsize, one.axes[axis])
    if taps <= ranks.MOST_COUNTED and counting.last < slid.last + 1.5 * slid.earlier:
        return ranks.BY_COUNTING, counting
    return sliding.slide, slid


def rank_sweeps(one: Pass, spacings: np.ndarray, block: int, setting: Setting) -> tuple[list[Sweep], int]:
    (real, omits, _, _, stored), offsets = setting, np.sort(np.argwhere(one.marked) @ spacings)
    routine, unsigned = rank_method(one, real, omits)[0], np.dtype(f"u{real.itemsize}")
    is_float, is_last = stored is None, np.diff(offsets, append=-1) != 1
    ranking = Ranking(
        magnitude=~sign_bit(real) if is_float else 0,
        infinity=np.array(np.inf, real).view(unsigned).item() if is_float else 0,
        rank=one.rank,
        ranks=one.ranks(omits) if omits else None,
        chords=int(is_last.sum()),
        leaving=offsets[np.roll(is_last, 1)],
        entering=offsets[is_last],
    )
    flipped = sign_bit(real if stored is None else stored)
    sweep = partial(new_sweep, flipped=flipped, ranking=(ranking,))
    keys = [sweep(ranks.TO_KEYS)] if flipped else []
    if routine is sliding.slide:
        values = [sweep(ranks.TO_VALUES)] if flipped else []
        last = sweep(routine, offsets)
        scratch = ceil_div(sliding.scratch_bytes(block), real.itemsize)
        return [*keys, sweep(sliding.sort_keys, target_at=block), *values, last], block + scratch
    if routine is ranks.BY_COUNTING:
        return [*keys, sweep(routine, offsets)], block
    # A network finds a median. So it is also given least and largest keys, until the wanted rank is the middle one.
    size = next(size for size, network in ranks.NETWORKS.items() if network is routine)
    extremes = np.array([0, np.iinfo(unsigned).max - is_float], unsigned).repeat(lanes_of(real))  # Neither is NaN's.
    lows = size // 2 - one.rank
    inputs = [(-1, offset * real.itemsize) for offset in offsets] + [(0, address_of(extremes))] * lows
    inputs += [(0, address_of(extremes) + extremes.nbytes // 2)] * (size - len(inputs))
    return [*keys, sweep(routine, np.array(inputs), weights=extremes)], block
