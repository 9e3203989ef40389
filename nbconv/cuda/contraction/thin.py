"""The kernel for depthwise, one-channel and other narrow contractions, which a tile would mostly waste.

A thread sums 4 rows by 1 or 4 columns in registers, and leaves the reuse between neighbours to the cache. Threads
follow the result's order in memory; where the depth is what lies together, they first share it out as *lanes*.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.shapes import ceil_div, round_up
from nbconv.cuda.contraction.dimensions import (
    FIELDS,
    LINK,
    OUT,
    A,
    Contraction,
    Finish,
    count,
    dimension,
    halves,
    in_memory_order,
    merged,
    padded,
    step,
    storer,
)
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import advanced, device_function, load4, unrolled
from nbconv.cuda.runtime.kernels import FLOATS, Divisor, Elements, Index, Indices, Kernel, Variant, divider, variants
from nbconv.cuda.runtime.launches import Work
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda

_WARP = 32
_BUSY_THREADS = 1 << 17
_LEAST_SPLIT_DEPTH = 512  # below this, a second launch costs more than it saves
_LEAST_DEPTH, _MOST_DEPTH = 128, 8192  # in one part of a split sum; the second bounds rounding error


class Job(NamedTuple):
    a: Elements
    b: Elements
    out: Elements
    addend: Elements
    bias: Elements
    outer_places: Indices
    inner_places: Indices
    rows: Indices  # a place's LINK is the first of its four; theirs is 1 for a row that exists
    columns: Indices
    outer_depth: Indices
    inner_depth: Indices
    threads: Index
    column_count: Index
    outer_count: Index
    inner_count: Index
    column_blocks: Divisor
    lanes: Divisor
    inner_place_count: Divisor
    stripes: Index
    part_stride: Index
    finish: Finish


def _build(variant: Variant) -> Callable[[Job], None]:
    element, index, columns = variant
    divide, store, sum_count = divider(variant), storer(element), 4 * columns

    @device_function
    def add(first: Any, second: Any) -> Any:
        return (
            index(first[0] + second[0]),
            index(first[1] + second[1]),
            index(first[2] + second[2]),
            index(first[3] + second[3]),
        )

    @device_function
    def store_row(i: int, job: Job, place: Any, first_column: int, sums: Any) -> None:
        row = load4(job.rows, index(FIELDS * (place[3] + i) + OUT))
        for j in range(columns):
            if row[3] and first_column + j < job.column_count:
                column = load4(job.columns, index(FIELDS * (first_column + j) + OUT))
                out, addend, bias, _ = add(add(place, row), column)
                store(job, sums[i * columns + j], job.bias[bias] if job.finish.has_bias else element(0), addend, out)

    store_rows = unrolled(4, store_row)

    def thin(job: Job) -> None:
        sums = cuda.local.array(sum_count, element)
        weights = cuda.local.array(columns, element)
        column_offsets = cuda.local.array(columns, index)

        block, column_block = divide(cuda.blockIdx.x, job.column_blocks)
        thread, first_column = index(block * THREADS + cuda.threadIdx.x), index(column_block * columns)
        if thread >= job.threads:
            return
        place, lane = divide(thread, job.lanes)
        outer_place, inner_place = divide(place, job.inner_place_count)
        outer_entry, inner_entry = index(FIELDS * outer_place), index(FIELDS * inner_place)
        origin = add(load4(job.outer_places, outer_entry), load4(job.inner_places, inner_entry))
        target = add(load4(job.outer_places, outer_entry + OUT), load4(job.inner_places, inner_entry + OUT))
        first_row = index(FIELDS * target[3])
        rows = (
            add(origin, load4(job.rows, first_row)),
            add(origin, load4(job.rows, first_row + FIELDS)),
            add(origin, load4(job.rows, first_row + 2 * FIELDS)),
            add(origin, load4(job.rows, first_row + 3 * FIELDS)),
        )
        for j in range(columns):
            column_offsets[j] = origin[1] + load4(job.columns, index(FIELDS * (first_column + j)))[1]
        for n in range(sum_count):
            sums[n] = 0

        outer = index(cuda.blockIdx.y)
        while outer < job.outer_count:
            start, inner = load4(job.outer_depth, index(4 * outer)), lane
            while inner < job.inner_count:
                a, b, outside, tap = add(start, load4(job.inner_depth, index(4 * inner)))
                a_here, b_here = advanced(job.a, a), advanced(job.b, b)
                for j in range(columns):
                    weights[j] = advanced(b_here, column_offsets[j])[0]
                for i in range(4):
                    is_padding = np.int32((rows[i][2] | outside) & (rows[i][3] | tap))
                    value = element(0) if is_padding else advanced(a_here, rows[i][0])[0]
                    for j in range(columns):
                        sums[i * columns + j] += value * weights[j]
                inner = index(inner + job.lanes.value)
            outer = index(outer + job.stripes)

        out = index(target[0] + (cuda.blockIdx.y * job.lanes.value + lane) * job.part_stride)
        store_rows((job, (out, target[1], target[2], target[3]), first_column, sums))

    return thin


KERNEL = Kernel(_build, [*variants(FLOATS, [1, 4]), Variant(np.int64, np.int64, 4)], takes_batches=True)


class Threading:
    """How a contraction is shared among threads. Each of its `parts` sums a share of the depth."""

    def __init__(self, whole: Contraction, batch: int) -> None:
        """`batch` such contractions share the launch."""
        self._width = 1 if len(whole.columns) == 1 and whole.element in FLOATS else 4
        threads = count(whole.layers) * ceil_div(count(whole.rows), 4) * ceil_div(len(whole.columns), self._width)
        depth, terms = in_memory_order(whole.depth, A), count(whole.depth)
        wanted = min(_BUSY_THREADS // (threads * batch), terms // _LEAST_DEPTH) if terms >= _LEAST_SPLIT_DEPTH else 1
        wanted = max(wanted, ceil_div(terms, _MOST_DEPTH))
        nearest = min((step(table, A) for table in (*whole.layers, *whole.rows)), default=np.inf)
        # Lanes also fill a warp that would otherwise have few places.
        has_lanes = wanted > 1 and (step(depth[-1], A) < nearest or threads < _WARP)
        outer, inner = halves(depth) if wanted > 1 else (dimension(1), merged(depth))
        if wanted > 1 and len(outer) == 1 and not has_lanes:
            outer, inner = inner, outer
        lanes = min(_WARP, len(inner), wanted) if has_lanes else 1
        self._stripes = min(len(outer), wanted // lanes, 2**16 - 1)
        self._lanes = max(lanes, min(len(inner), wanted // self._stripes))
        self._outer_depth, self._inner_depth = outer[:, :OUT], inner[:, :OUT]
        self.parts = self._stripes * self._lanes

    def work(self, whole: Contraction, part_stride: int) -> Work:
        # A thread's four rows are spread along the longest dimension, so that neighbours still read together.
        longest, *others = sorted(in_memory_order(whole.rows, OUT) or [dimension(1)], key=len, reverse=True)
        quads = ceil_div(len(longest), 4)
        rows, links = padded(longest, 4 * quads), dimension(quads)
        rows[: len(longest), LINK], links[:, LINK] = 1, 4 * np.arange(quads)
        ranked = [(step(table, OUT), table) for table in (*whole.layers, *others)] + [(step(longest, OUT), links)]
        outer, inner = halves([table for _, table in sorted(ranked, key=lambda pair: -pair[0])])
        threads, columns = len(outer) * len(inner) * self._lanes, round_up(len(whole.columns), self._width)
        job = Job(
            a=whole.a,
            b=whole.b,
            out=whole.out,
            addend=whole.addend,
            bias=whole.bias,
            outer_places=outer,
            inner_places=inner,
            rows=rows.reshape(4, quads, FIELDS).swapaxes(0, 1),
            columns=padded(whole.columns, columns),
            outer_depth=self._outer_depth,
            inner_depth=self._inner_depth,
            threads=threads,
            column_count=len(whole.columns),
            outer_count=len(self._outer_depth),
            inner_count=len(self._inner_depth),
            column_blocks=Divisor.of(columns // self._width),
            lanes=Divisor.of(self._lanes),
            inner_place_count=Divisor.of(len(inner)),
            stripes=self._stripes,
            part_stride=part_stride,
            finish=whole.finish,
        )
        return Work(job, ceil_div(threads, THREADS) * columns // self._width, self._stripes)

    def launch(self, steps: Steps, element: Any, batch: Sequence[Work]) -> None:
        steps.launch(KERNEL, element, batch, self._width)
