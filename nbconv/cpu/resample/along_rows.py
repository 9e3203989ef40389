"""Applies the taps along a row with vectors along it, to spare `resample` two transpositions when channels are first.

In resizing, each tap of some neighbouring outputs reads from only one vector of inputs, and shuffles it. In pooling at
stride 2, each tap reads every other input.
"""

import math

import numpy as np

from nbconv.core.tables import Taps
from nbconv.core.views import DType
from nbconv.cpu.jit.compiler import inlined, on_demand
from nbconv.cpu.jit.records import Ints, Reals, Record, pointer_at
from nbconv.cpu.jit.simd import (
    Vector,
    lane_count,
    load,
    load_alternate,
    permuted,
    store,
    store_first,
    where_nonzero,
    zeros,
)
from nbconv.cpu.microkernels.blend import merge
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.tuning import PERMUTATION, TUNING

_MOST_TAPS = 4
_MOST_SHUFFLES = 8  # for as many outputs as would fill a vector
# Each tap reads every other input; or all taps shuffle one vector; or each tap shuffles its own, for four rows at once.
_ALTERNATING, _ONE_WINDOW, _SHARED = range(3)


class RowTaps(Record):
    kind: int
    vectors: int
    taps: int
    size: int
    rows: int  # for each call
    advance: int  # outputs for each vector
    divides: bool
    firsts: Ints  # where each vector's inputs start; under _SHARED, those of each of its taps
    table: Reals  # for each vector and tap, the weights, and then any picks of `permuted`


def plan_stretch(line: Taps, real: DType, take_max: bool, divides: bool) -> tuple[RowTaps, ...]:
    """One, or none if the taps do not suit."""
    lanes = lanes_of(real)
    if line.output_size < lanes or line.most > _MOST_TAPS or not np.diff(line.starts).all():
        return ()
    alternating = _alternating(line, real, divides) if line.input_size > line.output_size else ()
    return alternating if alternating or take_max or divides or not PERMUTATION else _shuffling(line, real)


def _overlapping(size: int, lanes: int) -> np.ndarray:
    """The outputs of each vector, of which the last overlaps the one before it."""
    outputs: np.ndarray = np.arange(0, size, lanes).clip(0, size - lanes)[:, None, None] + np.arange(lanes)
    return outputs


def _shuffling(line: Taps, real: DType) -> tuple[RowTaps, ...]:
    """The first kind that suits. A shared vector makes as many outputs as it can."""
    lanes, taps, size = lanes_of(real), np.arange(line.most)[:, None], line.output_size
    is_cached = 2 * line.most * size * real.itemsize <= TUNING.strip_bytes
    advances = range(lanes, (line.most * lanes - 1) // _MOST_SHUFFLES, -1)
    for kind, advance in [(_ONE_WINDOW, lanes)] * is_cached + [(_SHARED, advance) for advance in advances]:
        outputs = _overlapping(size, lanes)
        if kind == _SHARED:
            outputs = np.minimum(
                np.arange(0, size, advance)[:, None, None] + np.arange(lanes).clip(0, advance - 1), size - 1
            )
        counts = np.diff(line.starts)[outputs]
        entries, is_used = line.starts[outputs] + np.minimum(taps, counts - 1), taps < counts
        firsts = np.where(is_used, line.sources[entries], line.input_size - 1).min(
            2 if kind == _SHARED else (1, 2), keepdims=True
        )
        picks = np.where(is_used, line.sources[entries] - firsts, 0)
        if picks.max() < lanes:
            break
    else:
        return ()
    pieces = real.itemsize // 4
    picks = (picks[..., None] * pieces + np.arange(pieces)).astype(np.int32).view(real)[..., 0]
    weights = np.where(is_used, line.weights[entries], 0).astype(real)
    return (
        RowTaps(
            kind=kind,
            vectors=len(firsts),
            taps=line.most,
            size=size,
            rows=4 if kind == _SHARED else 1,
            advance=advance,
            divides=False,
            firsts=firsts.ravel(),
            table=np.stack([weights, picks], 2),
        ),
    )


def _alternating(line: Taps, real: DType, divides: bool) -> tuple[RowTaps, ...]:
    lanes, owners = lanes_of(real), line.owners
    shifts = line.sources - 2 * owners
    first, taps = int(shifts.min()), int(np.ptp(shifts)) + 1
    # Taps that repeat an input, or come in another order, would be lost or rounded differently.
    if taps > _MOST_TAPS or (np.diff(owners * taps + shifts) <= 0).any():
        return ()
    outputs = _overlapping(line.output_size, lanes)
    weights = np.zeros((line.output_size, taps), real)
    weights[owners, shifts - first] = line.weights
    table = np.ascontiguousarray(weights[outputs, np.arange(taps)[:, None]])
    return (
        RowTaps(
            kind=_ALTERNATING,
            vectors=len(outputs),
            taps=taps,
            size=line.output_size,
            rows=1,
            advance=lanes,
            divides=divides,
            firsts=2 * outputs[:, 0, 0] + first,
            table=table,
        ),
    )


@inlined
def _alternate(
    take_max: bool, plan: RowTaps, source: Reals, target: Reals, divisors: Reals, row_divisor: float
) -> None:
    lanes, table = lane_count(source), plan.table
    nothing = zeros(source) - math.inf if take_max else zeros(source)
    for vector in range(plan.vectors):
        window, total = source + plan.firsts[vector], nothing
        for tap in range(plan.taps):
            weight, table = load(table), table + lanes
            total = merge(take_max, total, weight, where_nonzero(weight, load_alternate(window + tap), nothing))
        first = min(vector * lanes, plan.size - lanes)
        store(target + first, total / (load(divisors + first) * row_divisor) if plan.divides else total)


@inlined
def _shuffled(window: Reals, picks: Vector, weight: Vector) -> Vector:
    return weight * where_nonzero(weight, permuted(load(window), picks), zeros(window))


@inlined
def _put(address: int, first: int, size: int, total: Vector, like: Reals) -> None:
    """The next vector overwrites the lanes past this one's outputs."""
    if first + lane_count(like) <= size:
        store(pointer_at(address, like) + first, total)
    else:
        store_first(pointer_at(address, like) + first, total, size - first)


@inlined
def _shuffle_one_window(plan: RowTaps, source: Reals, target: Reals) -> None:
    lanes, table = lane_count(source), plan.table
    for vector in range(plan.vectors):
        window, total = source + plan.firsts[vector], zeros(source)
        for _ in range(plan.taps):
            total, table = total + _shuffled(window, load(table + lanes), load(table)), table + 2 * lanes
        store(target + min(vector * lanes, plan.size - lanes), total)


@inlined
def _shuffle_shared(plan: RowTaps, source: Reals, pitch: int, targets: Ints, rows: int) -> None:
    """Reading the table takes longer than the arithmetic, so four rows share it. Of fewer, the last is repeated."""
    lanes, table, firsts = lane_count(source), plan.table, plan.firsts
    second, third, fourth = min(1, rows - 1), min(2, rows - 1), rows - 1
    for vector in range(plan.vectors):
        total0 = total1 = total2 = total3 = zeros(source)
        for tap in range(plan.taps):
            window, weight, picks, table = source + firsts[tap], load(table), load(table + lanes), table + 2 * lanes
            total0 += _shuffled(window, picks, weight)
            total1 += _shuffled(window + second * pitch, picks, weight)
            total2 += _shuffled(window + third * pitch, picks, weight)
            total3 += _shuffled(window + fourth * pitch, picks, weight)
        first, firsts = vector * plan.advance, firsts + plan.taps
        _put(targets[0], first, plan.size, total0, source)
        _put(targets[second], first, plan.size, total1, source)
        _put(targets[third], first, plan.size, total2, source)
        _put(targets[fourth], first, plan.size, total3, source)


@on_demand
def stretch_rows(
    plan: RowTaps, take_max: bool, source: Reals, pitch: int, targets: Ints, rows: int, divisors: Reals, by_row: Reals
) -> None:
    """Of at most `plan.rows` rows, into the addresses `targets`.

    Reads up to a vector past the end of a row, or three reals past either end, but gives those no weight.
    """
    if plan.kind == _ALTERNATING:
        _alternate(take_max, plan, source, pointer_at(targets[0], source), divisors, by_row[0])
    elif plan.kind == _ONE_WINDOW:
        _shuffle_one_window(plan, source, pointer_at(targets[0], source))
    else:
        _shuffle_shared(plan, source, pitch, targets, rows)
