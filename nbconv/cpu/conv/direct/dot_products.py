"""Direct convolution's product for the filters that fill no panel: dot products, with vectors across the channels.

Weights are packed with channels and filters swapped, `[group, panel, filter, *tap, channel in panel]`.
"""

import numpy as np

from nbconv.core.shapes import ConvGeometry, ceil_div
from nbconv.core.views import DType
from nbconv.cpu.jit.compiler import Thread, on_demand
from nbconv.cpu.jit.records import Ints, Reals, Record, on_the_stack
from nbconv.cpu.jit.simd import lane_count, load, sum_of_lanes
from nbconv.cpu.microkernels.dense import lanes_of, panel_of
from nbconv.cpu.microkernels.few_filters import MOST_FILTERS, MOST_SUMS, TILE_WIDTHS, dot_tile
from nbconv.cpu.microkernels.sliding import MOST_TAPS
from nbconv.cpu.staging.boxes import outer_sum
from nbconv.cpu.staging.prefetch import fetch
from nbconv.cpu.tuning import COSTS, VECTOR_BYTES

_TILE_REALS = MOST_SUMS * VECTOR_BYTES // 4


class Terms(Record):
    """Where each vector of channels of each tap lies, in a window and in a filter."""

    count: int
    inputs: Ints
    weights: Ints
    filter_step: int
    group_step: int


def applies(geometry: ConvGeometry, real: DType) -> bool:
    return geometry.channels >= lanes_of(real) and geometry.filters % panel_of(real) > 0


def cycles(channels: int, taps: int, filters: int, real: DType) -> float:
    """The time for one pixel. The loads set the pace of a small tile."""
    terms = taps * ceil_div(channels, lanes_of(real))
    return (
        terms * (COSTS.dot_term * filters + COSTS.dot_load * ceil_div(filters, MOST_FILTERS))
        + COSTS.dot_total * filters
    )


def list_terms(channels: int, taps: np.ndarray, filters: int, real: DType) -> Terms:
    """`taps` says where each lies in a window."""
    panel, firsts = panel_of(real), np.arange(0, channels, lanes_of(real))
    filter_step = len(taps) * panel
    weights = outer_sum([np.arange(len(taps)) * panel, firsts // panel * filters * filter_step + firsts % panel])
    group_step = ceil_div(channels, panel) * filters * filter_step
    return Terms(
        count=len(weights),
        inputs=outer_sum([taps, firsts]),
        weights=weights,
        filter_step=filter_step,
        group_step=group_step,
    )


@on_demand
def multiply_by_dots(
    source: Reals,
    rows: Ints,
    pixels: int,
    terms: Terms,
    weights: Reals,
    filters: int,
    result: Reals,
    pitch: int,
    thread: Thread,
) -> None:
    """`rows` has a tile's width of entries to spare."""
    lanes, totals = lane_count(source), on_the_stack(_TILE_REALS, source)
    for m in range(0, filters, MOST_FILTERS):
        height = min(MOST_FILTERS, filters - m)
        width, first = TILE_WIDTHS[height - 1], weights + m * terms.filter_step
        for p in range(0, pixels, width):
            for k in range(0, terms.count, MOST_TAPS):
                count = min(MOST_TAPS, terms.count - k)
                fetch(thread, count // 2)
                dot_tile(
                    height,
                    first,
                    terms.filter_step,
                    terms.weights + k,
                    source,
                    terms.inputs + k,
                    count,
                    rows + p,
                    totals,
                )
                for j in range(min(width, pixels - p)):
                    target = result + ((p + j) * pitch + m)
                    for i in range(height):
                        total = sum_of_lanes(load(totals + (j * height + i) * lanes))
                        target[i] = total + target[i] if k else total
