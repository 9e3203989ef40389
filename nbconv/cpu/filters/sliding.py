"""The sweeps that find ranks in wide windows, at a cost that grows with the window's edge and not with its area.

The block is sorted once, which gives each element an *ordinal*: its place in that order. A window is then a set of
ordinals, held as bits. As it slides along a row, only the elements at its edges enter and leave the set.
"""

import numpy as np

from nbconv.cpu.filters.rows import Rows, Sweep
from nbconv.cpu.jit.bits import count_ones
from nbconv.cpu.jit.compiler import Thread, any_size, inlined, on_demand
from nbconv.cpu.jit.records import Ints, Reals, address_value, is_set, item_size, on_the_stack, pointer_to, words_at

# The scratch starts with these words: where the block and two lists lie, how many elements there are, and how many of
# them are not NaN. Those lists hold the elements in order, and their ordinals. The set, and its groups' counts, follow.
_BLOCK, _ORDER, _ORDINALS, _COUNT, _NUMBERS, _HEADER_WORDS = range(6)
_GROUP_BITS = 9  # The set is counted in groups of 512 ordinals, so that a search can skip most of it.
_DIGITS = 256


def scratch_bytes(elements: int) -> int:
    return 9 * elements + 256


@on_demand
@any_size
def sort_keys(sweep: Sweep, source: Reals, target: Reals, rows: Rows, thread: Thread) -> None:
    """A radix sort, a byte at a time from the lowest. It skips any byte that all keys share."""
    count, size, header = rows.length, item_size(source), words_at(address_value(target))
    digits, places = pointer_to(np.uint8, address_value(source)), on_the_stack(_DIGITS, header)
    order = pointer_to(np.int32, address_value(header + _HEADER_WORDS))
    spare = order + count
    for element in range(count):
        order[element] = element
    for byte in range(size):
        for digit in range(_DIGITS):
            places[digit] = 0
        for element in range(count):
            places[digits[element * size + byte]] += 1
        if places[digits[byte]] == count:
            continue
        earlier = 0
        for digit in range(_DIGITS):
            places[digit], earlier = earlier, earlier + places[digit]
        for i in range(count):
            own = places + int(digits[order[i] * size + byte])
            spare[own[0]] = order[i]
            own[0] += 1
        order, spare = spare, order
    for i in range(count):
        spare[order[i]] = i
    numbers = count
    while numbers and sweep.ranking[0].magnitude:
        top = digits + (order[numbers - 1] + 1) * size
        if top[-1] & top[-2] != _DIGITS - 1:  # Only NaN's key starts with 16 ones.
            break
        numbers -= 1
    header[_BLOCK], header[_ORDER], header[_ORDINALS] = (
        address_value(source),
        address_value(order),
        address_value(spare),
    )
    header[_COUNT], header[_NUMBERS], thread.staged[0] = count, numbers, address_value(header)


@inlined
def _toggle(ordinal: int, change: int, words: Ints, counts: Ints) -> None:
    words[ordinal >> 6] ^= 1 << (ordinal & 63)
    counts[ordinal >> _GROUP_BITS] += change


@inlined
def _nth_one(words: Ints, word: int, skipped: int) -> int:
    """The place of the first one, from this word on, that has so many before it."""
    while count_ones(words[word]) <= skipped:
        word, skipped = word + 1, skipped - count_ones(words[word])
    ones, place = words[word], 0
    for halving in range(5, -1, -1):
        lower = count_ones((ones >> place) & ((1 << (1 << halving)) - 1))
        is_higher = -int(lower <= skipped)
        place, skipped = place + (is_higher & 1 << halving), skipped - (is_higher & lower)
    return 64 * word + place


@on_demand
@any_size
def slide(sweep: Sweep, source: Reals, target: Reals, rows: Rows, thread: Thread) -> None:
    header, ranking, size = words_at(thread.staged[0]), sweep.ranking[0], item_size(source)
    first, count, numbers = (address_value(source) - header[_BLOCK]) // size, header[_COUNT], header[_NUMBERS]
    block, order, groups = source + -first, pointer_to(np.int32, header[_ORDER]), (count >> _GROUP_BITS) + 1
    words = header + (_HEADER_WORDS + count)
    counts = words + (groups << _GROUP_BITS - 6)
    for row in range(rows.number):
        ordinals = pointer_to(np.int32, header[_ORDINALS]) + (first + row * rows.source_pitch)
        for i in range((groups << _GROUP_BITS - 6) + groups):
            words[i] = 0
        group = earlier = present = 0  # `earlier` counts the window's ordinals in the groups before `group`.
        for tap in range(sweep.taps):
            _toggle(int(ordinals[sweep.offsets[tap]]), 1, words, counts)
            present += int(ordinals[sweep.offsets[tap]] < numbers)
        for i in range(rows.length):
            edge = group << _GROUP_BITS
            for chord in range(ranking.chords if i else 0):
                left, entered = (
                    int(ordinals[i - 1 + ranking.leaving[chord]]),
                    int(ordinals[i + ranking.entering[chord]]),
                )
                _toggle(left, -1, words, counts)
                _toggle(entered, 1, words, counts)
                earlier += int(entered < edge) - int(left < edge)
                present += int(entered < numbers) - int(left < numbers)
            rank = ranking.ranks[present] if is_set(ranking.ranks) else ranking.rank if present == sweep.taps else -1
            ordinal = count - 1  # which is a NaN's, if the window holds any
            if rank >= 0:
                while earlier > rank:
                    group, earlier = group - 1, earlier - counts[group - 1]
                while earlier + counts[group] <= rank:
                    group, earlier = group + 1, earlier + counts[group]
                ordinal = _nth_one(words, group << _GROUP_BITS - 6, rank - earlier)
            target[row * rows.target_pitch + i] = block[order[ordinal]]
