"""Applies the taps along a row by shuffles, when a vector of outputs reads only one vector of inputs.

That is so in most upsampling. It spares `resample` two transpositions when channels are first.
"""

import math

import numpy as np

from nbconv.cpu.compiler import kernel
from nbconv.cpu.microkernel import lanes_of
from nbconv.cpu.records import Ints, Reals, Record
from nbconv.cpu.simd import lane_count, load, maximum, permuted, store, where_nonzero, zeros
from nbconv.cpu.target import PERMUTATION
from nbconv.tables import Taps
from nbconv.views import DType

_MOST_TAPS = 4


class Stretch(Record):
    vectors: int
    taps: int
    size: int
    firsts: Ints  # where each vector's inputs start
    picks: Reals  # for each vector and tap, the picks of `permuted`, and then the weights


def plan_stretch(line: Taps, real: DType) -> tuple[Stretch, ...]:
    """One, or none if the taps do not suit."""
    lanes, counts = lanes_of(real), np.diff(line.starts)
    if not PERMUTATION or line.size < lanes or line.most > _MOST_TAPS or not counts.all():
        return ()
    # The last vector overlaps the one before it. An output with fewer taps repeats one, with no weight.
    outputs = np.arange(0, line.size, lanes).clip(0, line.size - lanes)[:, None, None] + np.arange(lanes)
    taps = np.arange(line.most)[:, None]
    entries = line.starts[outputs] + np.minimum(taps, counts[outputs] - 1)
    firsts = line.sources[entries].min(axis=(1, 2))
    picks = line.sources[entries] - firsts[:, None, None]
    if picks.max() >= lanes:
        return ()
    pieces = real.itemsize // 4
    picks = (picks[..., None] * pieces + np.arange(pieces)).astype(np.int32).view(real)[..., 0]
    weights = np.where(taps < counts[outputs], line.weights[entries], 0).astype(real)
    return (Stretch(len(firsts), line.most, line.size, firsts, np.stack([picks, weights], 2)),)


@kernel
def stretch_row(plan: Stretch, take_max: bool, source: Reals, target: Reals) -> None:
    """`source` has a spare vector at its end."""
    lanes, table = lane_count(source), plan.picks
    for vector in range(plan.vectors):
        window, total = load(source + plan.firsts[vector]), zeros(source) - math.inf if take_max else zeros(source)
        for _ in range(plan.taps):
            value, weight = permuted(window, load(table)), load(table + lanes)
            total = maximum(total, value) if take_max else total + weight * where_nonzero(weight, value)
            table += 2 * lanes
        store(target + min(vector * lanes, plan.size - lanes), total)
