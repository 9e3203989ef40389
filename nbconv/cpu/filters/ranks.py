"""The sweeps that find ranks for a vector of outputs at a time: by a sorting network, or by counting."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from nbconv.cpu.filters.rows import Sweep, routine_of
from nbconv.cpu.jit import bits
from nbconv.cpu.jit.compiler import inlined, on_demand
from nbconv.cpu.jit.records import WORD, Reals, is_set, item_size
from nbconv.cpu.jit.simd import Vector, VectorType, emit_load, load_wide

MOST_COUNTED = (1 << 15) - 1  # taps
_ONES = -1


@inlined
def _key(sweep: Sweep, source: Reals) -> Vector:
    """A negative float's magnitude is inverted, since a larger one makes it smaller."""
    value, ranking = load_wide(source), sweep.ranking[0]
    key = bits.flip(bits.flip(value, sweep.flipped), bits.where_negative(value, ranking.magnitude))
    infinity, size = bits.filled(value, ranking.infinity), bits.both(value, ranking.magnitude)
    return bits.larger(key, bits.below(infinity, size))


@inlined
def _value(sweep: Sweep, key: Vector, like: Reals) -> Vector:
    value = bits.flip(key, sweep.flipped)
    return value if item_size(like) < 4 else bits.flip(value, bits.where_negative(value, sweep.ranking[0].magnitude))


@inlined
def _or_nan(sweep: Sweep, key: Vector, largest: Vector, like: Reals) -> Vector:
    """NaN's key in the lanes where that is the window's largest."""
    if item_size(like) < 4 or not sweep.ranking[0].magnitude:
        return key
    return bits.where_below(largest, bits.filled(key, _ONES), key, largest)


def _merged(builder: Any, first: list[Any], second: list[Any]) -> list[Any]:
    """Batcher's odd-even merge of two sorted lists of vectors."""

    def in_order(one: Any, other: Any) -> list[Any]:
        return [bits.emit_smaller(builder, one, other), bits.emit_larger(builder, one, other)]

    if not (first and second):
        return first + second
    if len(first) == len(second) == 1:
        return in_order(*first, *second)
    (least, *evens), odds = (_merged(builder, first[start::2], second[start::2]) for start in (0, 1))
    pairs = [vector for pair in zip(odds, evens, strict=False) for vector in in_order(*pair)]
    return [least, *pairs, *odds[len(evens) :], *evens[len(odds) :]]


def _of_sorted_triples(builder: Any, triples: list[list[Any]]) -> tuple[Any, Any]:
    """The median of nine, in fewer steps than merging takes; and the largest."""

    def in_order(first: Any, second: Any, third: Any) -> list[Any]:
        return _merged(builder, [first], _merged(builder, [second], [third]))

    lows, middles, highs = (in_order(*each) for each in zip(*triples, strict=True))
    return in_order(lows[-1], middles[1], highs[0])[1], highs[-1]


@intrinsic(prefer_literal=True)
def _middle_and_largest(_: Any, size: Any, source: Any, inputs: Any) -> Any:
    """Of `size` vectors. `inputs` has two words for each: a mask for the address `source`, and what to add to that.

    The whole sort is written out. LLVM then drops the comparisons that neither result depends on.
    """
    vector = VectorType(source.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value_type, address = context.get_value_type(vector), builder.ptrtoint(args[1], WORD)

        def in_order(numbers: range) -> list[Any]:
            if len(numbers) > 1:
                half = len(numbers) // 2
                return _merged(builder, in_order(numbers[:half]), in_order(numbers[half:]))
            mask, offset = (builder.load(builder.gep(args[2], [WORD(2 * numbers[0] + word)])) for word in (0, 1))
            place = builder.inttoptr(builder.add(builder.and_(address, mask), offset), args[1].type)
            return [bits.as_integers(builder, vector, emit_load(builder, place, value_type))]

        if size.literal_value == 9:
            results = _of_sorted_triples(builder, [in_order(range(start, start + 3)) for start in (0, 3, 6)])
        else:
            every = in_order(range(size.literal_value))
            results = every[len(every) // 2], every[-1]
        return context.make_tuple(
            builder, signature.return_type, [builder.bitcast(each, value_type) for each in results]
        )

    return types.UniTuple(vector, 2)(size, source, inputs), emit


def _network(size: int) -> on_demand:
    @inlined
    def result_at(sweep: Sweep, source: Reals) -> Vector:
        key, largest = _middle_and_largest(size, source, sweep.offsets)
        return _value(sweep, _or_nan(sweep, key, largest, source), source)

    return routine_of(f"network_of_{size}", result_at, is_any_size=True, registers=1)


@inlined
def _ranks_among_present(sweep: Sweep, source: Reals, rank: Vector) -> Vector:
    present, nan = bits.filled(rank, 0), bits.filled(rank, _ONES)
    for tap in range(sweep.taps):
        present = bits.subtract(present, bits.below(load_wide(source + sweep.offsets[tap]), nan))
    for count in range(sweep.taps, 1, -1):
        fewer = bits.filled(rank, count)
        if not bits.any_below(present, fewer):
            break
        rank = bits.where_below(present, fewer, bits.filled(rank, sweep.ranking[0].ranks[count - 1]), rank)
    return rank


@inlined
def _by_counting(sweep: Sweep, source: Reals) -> Vector:
    """Bisect between the window's least key and its largest, for the largest key with at most `rank` taps below it.

    A byte cannot count far. So bytes are counted in pieces, and after each piece the count's top bit is carried.
    """
    ranking, count_bits = sweep.ranking[0], 7 if item_size(source) == 1 else 15
    key = largest = load_wide(source + sweep.offsets[0])
    for tap in range(1, sweep.taps):
        value = load_wide(source + sweep.offsets[tap])
        key, largest = bits.smaller(key, value), bits.larger(largest, value)
    rank, spread, piece = bits.filled(key, ranking.rank), bits.subtract(largest, key), 1 << count_bits
    if item_size(source) >= 4 and is_set(ranking.ranks):
        rank = _ranks_among_present(sweep, source, rank)
    # A count that starts here makes its last allowed carry just before it passes the rank.
    start, allowed = bits.both(bits.flip(rank, _ONES), piece - 1), bits.filled(key, ranking.rank >> count_bits)
    for bit in range(8 * item_size(source) - 1, -1, -1):
        if not bits.any_below(bits.filled(key, (1 << bit) - 1), spread):
            continue
        trial = bits.add(key, bits.smaller(bits.subtract(largest, key), 1 << bit))
        count, carries = start, bits.filled(key, 0)
        for first in range(0, sweep.taps, piece):
            for tap in range(first, min(first + piece, sweep.taps)):
                count = bits.where_below(load_wide(source + sweep.offsets[tap]), trial, bits.add(count, 1), count)
            carries = bits.subtract(carries, bits.below(bits.filled(key, piece - 1), count))
            count = bits.both(count, piece - 1)
        key = bits.where_below(allowed, carries, key, trial)
    return _value(sweep, key if is_set(ranking.ranks) else _or_nan(sweep, key, largest, source), source)


TO_KEYS = routine_of("keys", _key, is_any_size=True)
TO_VALUES = routine_of("values", inlined(lambda sweep, keys: _value(sweep, load_wide(keys), keys)), is_any_size=True)
NETWORKS = {size: _network(size) for size in (9, 27, 49)}
BY_COUNTING = routine_of("counting", _by_counting, is_any_size=True)
