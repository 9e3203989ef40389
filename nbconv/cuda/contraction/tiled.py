"""The dense kernel: an implicit GEMM, tiled in shared memory and in registers.

A block makes 128 rows by 64 or 32 columns, 8 deep at a time, and each thread holds 8 rows by 8 or 4 columns. A
thread's rows lie 16 apart, so that a warp reads and writes patches of 8 neighbouring rows by 4 neighbouring depths
or columns. That fills whole sectors of memory along either axis, and one kernel suits both layouts.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.shapes import ceil_div, round_up
from nbconv.cuda.contraction.dimensions import (
    FIELDS,
    OUT,
    PADDING_BITS,
    TAP,
    A,
    Contraction,
    Dimension,
    Finish,
    count,
    in_memory_order,
    merged,
    padded,
    storer,
)
from nbconv.cuda.runtime.driver import cuda, device_function
from nbconv.cuda.runtime.intrinsics import advanced, load4, shared_memory, unrolled
from nbconv.cuda.runtime.kernels import Divisor, Elements, Index, Indices, Kernel, Variant, divider, variants
from nbconv.cuda.runtime.launches import fits_narrow_indices
from nbconv.cuda.runtime.steps import Steps

ROWS, DEPTH = 128, 8
_PAST_THE_END = 1 << PADDING_BITS
_MOST_WASTE = 1.03
_BUSY_BLOCKS = 384  # about what a large GPU runs at once
_LEAST_STEPS, _MOST_STEPS = 24, 1024  # in one part of a split sum; the second bounds rounding error


class Job(NamedTuple):
    a: Elements
    b: Elements
    out: Elements
    addend: Elements
    bias: Elements
    layers: Indices
    rows: Indices
    columns: Indices
    outer_depth: Indices
    inner_depth: Indices
    row_count: Index
    column_count: Index
    row_tiles: Divisor
    column_tiles: Divisor
    inner_steps: Divisor
    steps: Index
    part_steps: Index
    part_stride: Index
    finish: Finish


def _build(variant: Variant) -> Callable[[Job], None]:
    real, index, columns = variant
    divide, store = divider(variant), storer(real)
    held, fetched = columns // 8, columns // 16  # columns that a thread sums, and that it fetches
    quads, a_size, stage_size = held // 4, DEPTH * ROWS, DEPTH * (ROWS + columns)
    two_stages, sum_count = shared_memory(2 * stage_size, real), 8 * held

    @device_function
    def fetch(job: Job, outer: int, inner: int, origins: Any, masks: Any, values: Any) -> None:
        outer_a, outer_b, outer_outside, outer_tap = load4(job.outer_depth, index(4 * outer))
        inner_a, inner_b, inner_outside, inner_tap = load4(job.inner_depth, index(4 * inner))
        mask = np.int32(outer_outside | outer_tap | inner_outside | inner_tap)
        a, b = advanced(job.a, index(outer_a + inner_a)), advanced(job.b, index(outer_b + inner_b))
        for i in range(8):
            values[i] = real(0) if np.int32(masks[i] & mask) else advanced(a, origins[i])[0]
        for j in range(8, 8 + fetched):
            values[j] = real(0) if mask >= _PAST_THE_END else advanced(b, origins[j])[0]

    @device_function
    def add_row(i: int, a: Any, b: Any, sums: Any, first: int) -> None:
        for j in range(4):
            sums[(first + j) * 8 + i] += a[i] * b[j]

    add_rows = unrolled(8, add_row)

    @device_function
    def multiply(number: int, tiles: Any, a_start: int, b_start: int, sums: Any) -> None:
        depth, quad = number // quads, number % quads
        a = load4(tiles, a_start + depth * ROWS) + load4(tiles, a_start + depth * ROWS + 64)
        add_rows((a, load4(tiles, b_start + depth * columns + 32 * quad), sums, 4 * quad))

    @device_function
    def store_column(j: int, job: Job, rows: Any, layer_bias: int, first_column: int, slow: int, sums: Any) -> None:
        position = 4 * slow + j % 4 + 32 * (j // 4)
        column = index(first_column + position // fetched + 16 * (position % fetched))
        if column < job.column_count:
            outs, addends, rows_left = rows
            out, addend, column_bias, _ = load4(job.columns, index(FIELDS * column + OUT))
            bias = job.bias[index(layer_bias + column_bias)] if job.finish.has_bias else real(0)
            for i in range(8):
                if 16 * i < rows_left:
                    store(job, sums[j * 8 + i], bias, index(addends[i] + addend), index(outs[i] + out))

    multiply_stage, store_columns = unrolled(DEPTH * quads, multiply), unrolled(held, store_column)

    def tiled(job: Job) -> None:
        tiles = two_stages()
        sums = cuda.local.array(sum_count, real)
        values = cuda.local.array(12, real)
        origins = cuda.local.array(12, index)
        masks = cuda.local.array(8, np.int32)

        # Each is a row group and a depth while fetching, then a row group and a column group while multiplying.
        thread = cuda.threadIdx.x
        fast, slow = thread & 7 | thread >> 2 & 8, thread >> 3 & 3 | thread >> 4 & 4
        rest, column_tile = divide(cuda.blockIdx.x, job.column_tiles)
        layer, row_tile = divide(rest, job.row_tiles)
        first_row, first_column = index(row_tile * ROWS + fast), index(column_tile * columns)

        layer_a, layer_b, layer_outside, layer_tap = load4(job.layers, index(FIELDS * layer))
        for i in range(8):
            row_a, _, row_outside, row_tap = load4(job.rows, index(FIELDS * (first_row + 16 * i)))
            origins[i] = layer_a + row_a
            masks[i] = layer_outside | layer_tap | row_outside | row_tap | _PAST_THE_END
        for j in range(fetched):
            origins[8 + j] = layer_b + load4(job.columns, index(FIELDS * (first_column + fast + 16 * j)))[1]
        for n in range(sum_count):
            sums[n] = 0

        step = index(cuda.blockIdx.y * job.part_steps)
        stop = index(min(step + job.part_steps, job.steps))
        outer, inner = divide(step, job.inner_steps)
        fetch(job, outer, index(inner * DEPTH + slow), origins, masks, values)
        stage = 0
        while step < stop:
            for i in range(8):
                tiles[stage + slow * ROWS + 4 * fast + i % 4 + 64 * (i // 4)] = values[i]
            for j in range(fetched):
                tiles[stage + a_size + slow * columns + fetched * fast + j] = values[8 + j]
            # With two stages one barrier is enough: nobody writes this one again before passing the next barrier.
            cuda.syncthreads()
            step, inner = index(step + 1), index(inner + 1)
            if inner == job.inner_steps.value:
                outer, inner = index(outer + 1), index(0)
            fetch(job, outer, index(inner * DEPTH + slow), origins, masks, values)
            multiply_stage((tiles, stage + 4 * fast, stage + a_size + 4 * slow, sums))
            stage = stage_size - stage

        layer_out, layer_addend, layer_bias, _ = load4(job.layers, index(FIELDS * layer + OUT))
        outs, addends = cuda.local.array(8, index), cuda.local.array(8, index)
        for i in range(8):
            row_out, row_addend, _, _ = load4(job.rows, index(FIELDS * (first_row + 16 * i) + OUT))
            outs[i], addends[i] = layer_out + row_out + cuda.blockIdx.y * job.part_stride, layer_addend + row_addend
        rows = outs, addends, index(job.row_count - first_row)
        store_columns((job, rows, layer_bias, first_column, slow, sums))

    return tiled


# Long indices would take up too much of the narrow float32 tile's time.
KERNEL = Kernel(
    _build, [*variants([np.float32], [64]), Variant(np.float32, np.int32, 32), *variants([np.float64], [32])]
)


def _cut(dimensions: Sequence[Dimension], tile: int) -> tuple[Sequence[Dimension], Sequence[Dimension]]:
    """Outer and inner dimensions. The inner ones are the fewest that waste little when rounded up to tiles."""
    for cut in range(len(dimensions) - 1, 0, -1):
        if round_up(count(dimensions[cut:]), tile) <= _MOST_WASTE * count(dimensions[cut:]):
            return dimensions[:cut], dimensions[cut:]
    return [], dimensions


class Tiling:
    """How a contraction is shared among blocks. Each of its `parts` sums a stretch of the depth."""

    def __init__(self, whole: Contraction) -> None:
        columns = len(whole.columns)
        self._width = 64 if whole.element is np.float32 and round_up(columns, 64) < 1.3 * round_up(columns, 32) else 32
        outer_depth, inner_depth = map(merged, _cut(in_memory_order(whole.depth, A), DEPTH))
        # The last step fetches for one more, which is never multiplied.
        self._outer_depth = padded(outer_depth, len(outer_depth) + 1)[:, :OUT]
        self._inner_depth = padded(inner_depth, round_up(len(inner_depth), DEPTH))[:, :OUT]
        self._inner_depth[len(inner_depth) :, TAP] = _PAST_THE_END
        self._steps = len(outer_depth) * len(self._inner_depth) // DEPTH
        blocks = count(whole.layers) * ceil_div(count(whole.rows), ROWS) * ceil_div(columns, self._width)
        wanted = max(ceil_div(self._steps, _MOST_STEPS), min(_BUSY_BLOCKS // blocks, self._steps // _LEAST_STEPS))
        self._part_steps = ceil_div(self._steps, min(wanted, 2**16 - 1))
        self.parts = ceil_div(self._steps, self._part_steps)

    def launch(self, steps: Steps, whole: Contraction, part_stride: int) -> None:
        outer_rows, inner_rows = _cut(in_memory_order(whole.rows, A), ROWS)
        layers, rows = merged([*whole.layers, *outer_rows]), merged(inner_rows)
        for width in (self._width, 64):
            row_tiles, column_tiles = ceil_div(len(rows), ROWS), ceil_div(len(whole.columns), width)
            job = Job(
                a=whole.a,
                b=whole.b,
                out=whole.out,
                addend=whole.addend,
                bias=whole.bias,
                layers=layers,
                rows=padded(rows, row_tiles * ROWS),
                columns=padded(whole.columns, column_tiles * width),
                outer_depth=self._outer_depth,
                inner_depth=self._inner_depth,
                row_count=len(rows),
                column_count=len(whole.columns),
                row_tiles=Divisor.of(row_tiles),
                column_tiles=Divisor.of(column_tiles),
                inner_steps=Divisor.of(len(self._inner_depth) // DEPTH),
                steps=self._steps,
                part_steps=self._part_steps,
                part_stride=part_stride,
                finish=whole.finish,
            )
            blocks, wide = len(layers) * row_tiles * column_tiles, Variant(whole.element, np.int64, width)
            if wide in KERNEL.variants or fits_narrow_indices(job, whole.element, blocks):
                steps.launch(KERNEL, whole.element, job, blocks, self.parts, width)
                return
