"""Applies the taps along a row with vectors along it, to spare `resample` two transpositions when channels are first.

In most upsampling, a vector of outputs reads only one vector of inputs, and shuffles it. In pooling at
stride 2, each tap reads every other input.
"""

import math

import numpy as np

from nbconv.core.tables import Taps
from nbconv.core.views import DType
from nbconv.cpu.jit.compiler import inlined, on_demand
from nbconv.cpu.jit.records import Ints, Reals, Record
from nbconv.cpu.jit.simd import lane_count, load, load_alternate, permuted, store, where_nonzero, zeros
from nbconv.cpu.microkernels.blend import merge
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.tuning import PERMUTATION

_MOST_TAPS = 4


class RowTaps(Record):
    vectors: int
    taps: int
    size: int
    alternates: bool
    divides: bool
    firsts: Ints  # where each vector's inputs start
    table: Reals  # for each vector and tap, the weights, and then any picks of `permuted`


def plan_stretch(line: Taps, real: DType, take_max: bool, divides: bool) -> tuple[RowTaps, ...]:
    """One, or none if the taps do not suit."""
    lanes = lanes_of(real)
    if line.output_size < lanes or line.most > _MOST_TAPS or not np.diff(line.starts).all():
        return ()
    # The last vector overlaps the one before it.
    outputs = np.arange(0, line.output_size, lanes).clip(0, line.output_size - lanes)[:, None, None] + np.arange(lanes)
    if line.input_size > line.output_size:
        return _alternating(line, outputs, real, divides)
    return () if take_max or divides else _shuffling(line, outputs, real)


def _shuffling(line: Taps, outputs: np.ndarray, real: DType) -> tuple[RowTaps, ...]:
    taps, counts = np.arange(line.most)[:, None], np.diff(line.starts)[outputs]
    entries = line.starts[outputs] + np.minimum(taps, counts - 1)
    firsts = line.sources[entries].min(axis=(1, 2))
    picks = line.sources[entries] - firsts[:, None, None]
    if not PERMUTATION or picks.max() >= lanes_of(real):
        return ()
    pieces = real.itemsize // 4
    picks = (picks[..., None] * pieces + np.arange(pieces)).astype(np.int32).view(real)[..., 0]
    weights = np.where(taps < counts, line.weights[entries], 0).astype(real)
    return (
        RowTaps(
            vectors=len(firsts),
            taps=line.most,
            size=line.output_size,
            alternates=False,
            divides=False,
            firsts=firsts,
            table=np.stack([weights, picks], 2),
        ),
    )


def _alternating(line: Taps, outputs: np.ndarray, real: DType, divides: bool) -> tuple[RowTaps, ...]:
    owners = line.owners
    shifts = line.sources - 2 * owners
    first, taps = int(shifts.min()), int(np.ptp(shifts)) + 1
    # Taps that repeat an input, or come in another order, would be lost or rounded differently.
    if taps > _MOST_TAPS or (np.diff(owners * taps + shifts) <= 0).any():
        return ()
    weights = np.zeros((line.output_size, taps), real)
    weights[owners, shifts - first] = line.weights
    table = np.ascontiguousarray(weights[outputs, np.arange(taps)[:, None]])
    return (
        RowTaps(
            vectors=len(outputs),
            taps=taps,
            size=line.output_size,
            alternates=True,
            divides=divides,
            firsts=2 * outputs[:, 0, 0] + first,
            table=table,
        ),
    )


@inlined
def _apply(
    alternates: bool, take_max: bool, plan: RowTaps, source: Reals, target: Reals, divisors: Reals, row_divisor: float
) -> None:
    lanes, table = lane_count(source), plan.table
    nothing = zeros(source) - math.inf if take_max else zeros(source)
    for vector in range(plan.vectors):
        window, total = source + plan.firsts[vector], nothing
        for tap in range(plan.taps):
            weight = load(table)
            value = load_alternate(window + tap) if alternates else permuted(load(window), load(table + lanes))
            total = merge(take_max, total, weight, where_nonzero(weight, value, nothing))
            table += lanes if alternates else 2 * lanes
        first = min(vector * lanes, plan.size - lanes)
        store(target + first, total / (load(divisors + first) * row_divisor) if plan.divides else total)


@on_demand
def stretch_row(
    plan: RowTaps, take_max: bool, source: Reals, target: Reals, divisors: Reals, row_divisor: Reals
) -> None:
    """Reads up to a vector past the end of `source`, or three reals past either end, but gives those no weight."""
    if plan.alternates:
        _apply(True, take_max, plan, source, target, divisors, row_divisor[0])
    else:
        _apply(False, False, plan, source, target, divisors, row_divisor[0])
