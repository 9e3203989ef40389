"""A sweep makes `target[i]` from the taps `source[i + offsets[t]]`, for runs of neighbouring `i`. This is its loop."""

from collections.abc import Callable
from typing import NamedTuple

from nbconv.cpu.jit.compiler import Thread, any_size, inlined, on_demand
from nbconv.cpu.jit.records import Ints, Link, Reals, Record, on_the_stack
from nbconv.cpu.jit.simd import WIDE, Vector, lane_count, store
from nbconv.cpu.staging.prefetch import fetch
from nbconv.cpu.staging.runs import copy_reals
from nbconv.cpu.tuning import VECTOR_BYTES

OVERRUN_BYTES = WIDE * VECTOR_BYTES  # that a sweep may read past the end of its run


class Rows(NamedTuple):
    number: int
    length: int
    source_pitch: int
    target_pitch: int
    lines: int  # to fetch for each wide vector


class Ranking(Record):
    """Ranks are taken among *keys*: unsigned integers in the order of the values. NaN's key is all ones."""

    magnitude: int  # all bits of a float but its sign; 0 for integers
    infinity: int  # its bits
    rank: int
    ranks: Ints  # if values are left out: the rank for each number of values present
    # Where the window moves on by one element: the offsets that leave it, and as many that have then entered it.
    chords: int
    leaving: Ints
    entering: Ints


class Sweep(Record):
    """All but the first four fields serve only some routines."""

    routine: Link
    taps: int
    offsets: Ints
    span: int  # from the window's first element to its last
    target_at: int  # from the block's start, unless the sweep is its pass's last
    weights: Reals
    heaviest: int  # the offset of the tap with the largest weight
    flipped: int  # the bits to invert, so that unsigned integers have the order that is wanted
    truncates: bool  # after dividing by the divisor
    wraps: bool  # into the `COUNT` whole numbers from `LEAST` on
    numbers: Reals
    ranking: tuple[Ranking, ...]  # one or none


Result = Callable[[Sweep, Reals], Vector]


@inlined
def _sweep_rows(
    result_at: Result, registers: int, sweep: Sweep, source: Reals, target: Reals, rows: Rows, thread: Thread
) -> None:
    (count, length, source_pitch, target_pitch, lines), width = rows, registers * lane_count(source)
    spare = on_the_stack(OVERRUN_BYTES, source)
    for _ in range(count):
        for i in range(0, length, width):
            result = result_at(sweep, source + i)
            if i + width <= length:
                store(target + i, result)
            else:
                store(spare, result)
                copy_reals(spare, length - i, target + i)
            if lines and not i % (WIDE * lane_count(source)):
                fetch(thread, lines)
        source, target = source + source_pitch, target + target_pitch


def routine_of(name: str, result_at: Result, is_any_size: bool = False, registers: int = WIDE) -> on_demand:
    """A sweep's routine. `result_at` makes the results that fill so many registers, from where their taps start."""

    def sweep_rows(sweep: Sweep, source: Reals, target: Reals, rows: Rows, thread: Thread) -> None:
        _sweep_rows(result_at, registers, sweep, source, target, rows, thread)

    sweep_rows.__name__ = f"sweep_{name}"
    return on_demand(any_size(sweep_rows) if is_any_size else sweep_rows)
