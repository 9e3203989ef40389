"""The kernel behind pooling, unpooling, interpolation, padding, im2col and their gradients.

Each output gathers its taps along three axes, from sparse tables. A thread makes one pixel in four planes, which
share the work of reading those tables.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.shapes import ceil_div
from nbconv.core.views import View
from nbconv.cuda.resample.sums import ARGMAX, LONG_SUM, MAX, MOST_SHORT_TAPS, SUM, compensated, corrected
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import advanced, load4
from nbconv.cuda.runtime.kernels import (
    FLOATS,
    Divisor,
    Doubles,
    Elements,
    Index,
    Indices,
    Kernel,
    Longs,
    Unsigned,
    Variant,
    divider,
    variants,
)
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda


class TabledAxis(NamedTuple):
    """A map along one axis: output `o` has the taps from `starts[o]` to `starts[o + 1]`. Offsets count elements."""

    starts: np.ndarray
    targets: np.ndarray  # of each output
    sources: np.ndarray  # of each tap
    weights: np.ndarray
    labels: np.ndarray  # each tap's share of a flat index
    divisors: np.ndarray  # of each output


class Job(NamedTuple):
    x: Elements
    out: Elements
    indices: Longs  # written instead of `out`, by ARGMAX
    planes: Indices  # four sources, then four targets
    windows: Indices  # for the outputs of all three axes: the first tap, the end, the target, and one unused
    sources: Indices
    weights: Elements
    labels: Indices
    divisors: Elements  # beside `windows`
    long_divisors: Doubles  # instead, for LONG_SUM
    divides: Unsigned
    threads: Index
    lanes: Divisor  # sets of planes that lie closer together than pixels do
    width: Divisor
    height: Divisor
    depth: Divisor


def _build(variant: Variant) -> Callable[[Job], None]:
    element, index, mode = variant
    divide, is_sum, is_long, is_argmax = divider(variant), mode in (SUM, LONG_SUM), mode == LONG_SUM, mode == ARGMAX
    carrier = np.float64 if is_long else element
    start = carrier(-math.inf if mode == MAX else 0)

    def gather(job: Job) -> None:
        results, errors = cuda.local.array(4, carrier), cuda.local.array(4, carrier)
        winners = cuda.local.array(4, index)
        thread = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if thread >= job.threads:
            return
        rest, lane = divide(thread, job.lanes)
        rest, column = divide(rest, job.width)
        rest, row = divide(rest, job.height)
        rest, layer = divide(rest, job.depth)
        entry = index(8 * (rest * job.lanes.value + lane))
        planes = load4(job.planes, entry)
        first_k, stop_k, target_k, _ = load4(job.windows, index(4 * column))
        row, layer = index(job.width.value + row), index(job.width.value + job.height.value + layer)
        first_j, stop_j, target_j, _ = load4(job.windows, index(4 * row))
        i, stop_i, target_i, _ = load4(job.windows, index(4 * layer))
        for plane in range(4):
            results[plane], errors[plane], winners[plane] = start, 0, -1

        while i < stop_i:
            j = first_j
            while j < stop_j:
                k, line = first_k, index(job.sources[i] + job.sources[j])
                line_weight = carrier(job.weights[i]) * job.weights[j] if is_sum else start
                line_label = index(job.labels[i] + job.labels[j]) if is_argmax else index(0)
                while k < stop_k:
                    x = advanced(job.x, index(line + job.sources[k]))
                    for plane in range(4):
                        value, best = advanced(x, planes[plane])[0], results[plane]
                        if is_long:
                            term = line_weight * job.weights[k] * value
                            results[plane], errors[plane] = compensated(best, errors[plane], term)
                        elif is_sum:
                            results[plane] = best + line_weight * job.weights[k] * value
                        elif not is_argmax:
                            results[plane] = value if (value > best) | (value != value) else best
                        elif (winners[plane] < 0) | (value > best) | (value != value) & (best == best):
                            results[plane], winners[plane] = value, line_label + job.labels[k]
                    k = index(k + 1)
                j = index(j + 1)
            i = index(i + 1)

        if is_long:
            divisor = job.long_divisors[layer] * job.long_divisors[row] * job.long_divisors[column]
            for plane in range(4):
                results[plane] = corrected(results[plane], errors[plane]) / divisor
        elif is_sum and job.divides:
            for plane in range(4):
                results[plane] /= job.divisors[layer] * job.divisors[row] * job.divisors[column]
        targets = load4(job.planes, entry + 4)
        for plane in range(4):
            target = index(targets[plane] + target_i + target_j + target_k)
            if is_argmax:
                job.indices[target] = winners[plane]
            else:
                job.out[target] = results[plane]

    return gather


KERNEL = Kernel(
    _build,
    [
        *variants(FLOATS, [SUM, LONG_SUM, MAX, ARGMAX]),
        *(Variant(wide, np.int64, ARGMAX) for wide in (np.int64, np.uint64)),
    ],
)

_UNIT = TabledAxis(np.arange(2), np.zeros(1, int), np.zeros(1, int), np.ones(1), np.zeros(1, int), np.ones(1))


def _product(outer: TabledAxis, inner: TabledAxis) -> TabledAxis:
    """Two axes as one."""
    outer_counts, inner_counts = np.diff(outer.starts), np.diff(inner.starts)
    owners = np.add.outer(
        np.repeat(np.arange(len(outer_counts)), outer_counts) * len(inner_counts),
        np.repeat(np.arange(len(inner_counts)), inner_counts),
    )
    order = np.argsort(owners.ravel(), kind="stable")
    return TabledAxis(
        np.concatenate([[0], np.cumsum(np.outer(outer_counts, inner_counts))]),
        np.add.outer(outer.targets, inner.targets).ravel(),
        np.add.outer(outer.sources, inner.sources).ravel()[order],
        np.outer(outer.weights, inner.weights).ravel()[order],
        np.add.outer(outer.labels, inner.labels).ravel()[order],
        np.outer(outer.divisors, inner.divisors).ravel(),
    )


def gather(steps: Steps, mode: str, x: View, out: View, planes: np.ndarray, lines: Sequence[TabledAxis]) -> None:
    """`planes` is `(outer, inner, 2)`: the source and target of each. The inner ones lie closer than pixels do."""
    if planes.shape[1] == 1:
        planes = planes.reshape(-1, 2)
        planes = planes[np.minimum(np.arange(4 * ceil_div(len(planes), 4)), len(planes) - 1)].reshape(-1, 4, 2)
    # A set that is short of four repeats a plane, and writes the same values twice.
    lanes = ceil_div(planes.shape[1], 4)
    sets = planes[:, np.minimum(np.add.outer(np.arange(lanes), np.arange(4) * lanes), planes.shape[1] - 1)]
    *leading, height, width = [_UNIT, _UNIT, *lines][-max(3, len(lines)) :]
    axes, windows, taps = (width, height, reduce(_product, leading)), [], 0
    for axis in axes:
        windows.append(np.stack([axis.starts[:-1] + taps, axis.starts[1:] + taps, axis.targets, axis.targets], 1))
        taps += len(axis.sources)
    threads = len(sets) * lanes * math.prod(map(len, windows))
    if mode == SUM and math.prod(int(np.diff(axis.starts).max()) for axis in axes) > MOST_SHORT_TAPS:
        mode = LONG_SUM
    divides = any((axis.divisors != 1).any() for axis in axes)

    def joined(field: str, is_used: bool = True) -> Any:
        return np.concatenate([getattr(axis, field) for axis in axes]) if is_used else None

    job = Job(
        x=x,
        out=None if mode == ARGMAX else out,
        indices=out if mode == ARGMAX else None,
        planes=sets.swapaxes(-1, -2),
        windows=np.concatenate(windows),
        sources=joined("sources"),
        weights=joined("weights", mode in (SUM, LONG_SUM)),
        labels=joined("labels", mode == ARGMAX),
        divisors=joined("divisors", mode == SUM and divides),
        long_divisors=joined("divisors", mode == LONG_SUM),
        divides=divides,
        threads=threads,
        lanes=Divisor.of(lanes),
        width=Divisor.of(len(windows[0])),
        height=Divisor.of(len(windows[1])),
        depth=Divisor.of(len(windows[2])),
    )
    steps.launch_threads(KERNEL, x.part(False).dtype.type, job, threads, mode)
