"""The dense kernel: an implicit GEMM, tiled in shared memory and in registers.

A block makes 128 rows by 64 or 32 columns, 8 deep at a time, and each thread holds 8 rows by 8 or 4 columns. Fetching
`a`, fetching `b` and storing each lay a warp along whichever axis lies together in that array, to fill whole sectors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.shapes import ceil_div, round_up
from nbconv.cuda.contraction.dimensions import (
    FIELDS,
    OUT,
    OUTSIDE,
    PADDING_BITS,
    TAP,
    A,
    B,
    Contraction,
    Dimension,
    Finish,
    count,
    in_memory_order,
    merged,
    padded,
    step,
    storer,
)
from nbconv.cuda.runtime.intrinsics import (
    advanced,
    device_function,
    load4,
    load_if_below,
    load_unless,
    shared_memory,
    store_wide,
    typed,
    unrolled,
)
from nbconv.cuda.runtime.kernels import Divisor, Elements, Index, Indices, Kernel, Unsigned, Variant, divider
from nbconv.cuda.runtime.launches import Work, fits_narrow_indices
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda

ROWS, DEPTH = 128, 8
_PAST_THE_END = 1 << PADDING_BITS
_MOST_WASTE = 1.03
_MULTIPROCESSORS = 132  # of an H100. It is a constant, so that results do not depend on the GPU.
_BUSY_BLOCKS = 384  # about what it runs at once
_MULTIPLYING_SHARE = {64: 0.8, 32: 0.7}  # of the main loop's instructions, for each width
_MOST_MERGED_ROWS = 1 << 15
_SECTOR = 32  # bytes
_SKEW = 4  # between the depths of a tile in shared memory, so that they start in different banks
_LEAST_STEPS, _MOST_STEPS = 24, 1024  # in one part of a split sum; the second bounds rounding error


class Tile(NamedTuple):
    columns: int
    a_along_depth: bool  # whether a warp fetches 4 rows by 8 depths, or else 32 rows


class Job(NamedTuple):
    a: Elements
    b: Elements
    out: Elements
    addend: Elements
    bias: Elements
    layers: Indices
    rows: Indices  # the halves of each entry apart, so that a warp's loads of either fill their sectors
    stored_rows: Indices
    columns: Indices  # only the offset in `b`
    stored_columns: Indices
    outer_depth: Indices  # the offsets in `a` and `b`, the mask, and one unused
    a_depth: Indices  # the offset and mask of each inner depth, and those of its twin, 4 away
    b_depth: Indices
    inner_count: Index
    padded_count: Index
    row_count: Index
    column_count: Index
    row_tiles: Divisor
    column_tiles: Divisor
    inner_steps: Divisor
    steps: Index
    part_steps: Index
    part_stride: Index
    b_along_depth: Unsigned
    out_along_columns: Unsigned
    finish: Finish


def _build(variant: Variant) -> Callable[[Job], None]:
    real, index, (columns, a_along_depth) = variant
    divide, store = divider(variant), storer(real)
    held, fetched = columns // 8, columns // 16  # columns that a thread sums, and that it fetches
    a_pitch, b_pitch = ROWS + _SKEW, columns + _SKEW
    quads, a_size, stage_size = held // 4, DEPTH * a_pitch, DEPTH * (a_pitch + b_pitch)
    # Places in shared memory count bytes, so that the stage is added to them by the access itself.
    item = np.dtype(real).itemsize
    stage_bytes = stage_size * item
    two_stages, sum_count = shared_memory(2 * stage_bytes, np.uint8), 8 * held
    # A thread fetches two sets of four rows, 32 apart: either other rows at one depth, or the same at two.
    fetched_rows, second_set = (8, 64) if a_along_depth else (4, 4 * a_pitch)

    @device_function
    def fetch(job: Job, outer: int, a_at: int, b_at: int, origins: Any, masks: Any, values: Any) -> None:
        outer_a, outer_b, outer_mask, _ = load4(job.outer_depth, outer)
        entries, b = load4(job.a_depth, a_at), index(outer_b + job.b_depth[b_at])
        for i in range(8):
            twin, row = 0 if a_along_depth or i < 4 else 2, i % fetched_rows
            a, mask = index(outer_a + entries[twin] + origins[row]), np.int32(outer_mask | entries[twin + 1])
            values[i] = load_unless(advanced(job.a, a), np.int32(masks[row] & mask), real(0))
        for j in range(8, 8 + fetched):
            values[j] = load_if_below(advanced(job.b, index(b + origins[j])), b_at, job.inner_count, real(0))

    @device_function
    def row_of(i: int) -> int:
        """How far a thread's rows are from its first."""
        return 32 * (i % 4) + 16 * (i // 4)

    @device_function
    def add_row(i: int, a: Any, b: Any, sums: Any, first: int) -> None:
        for j in range(4):
            sums[(first + j) * 8 + i] += a[i] * b[j]

    add_rows = unrolled(8, add_row)

    @device_function
    def multiply(number: int, a_tile: Any, b_tile: Any, sums: Any) -> None:
        depth, quad = number // quads, number % quads
        a = load4(a_tile, depth * a_pitch) + load4(a_tile, depth * a_pitch + 64)
        add_rows((a, load4(b_tile, depth * b_pitch + 32 * quad), sums, 4 * quad))

    @device_function
    def store_column(j: int, job: Job, rows: Any, layer_bias: int, first_column: int, sums: Any) -> None:
        column = index(first_column + 8 * (j // fetched) + 16 * (j % fetched))
        if column < job.column_count:
            outs, addends, rows_left = rows
            out, addend, column_bias, _ = load4(job.stored_columns, index(4 * column))
            bias = job.bias[index(layer_bias + column_bias)] if job.finish.has_bias else real(0)
            for i in range(8):
                if row_of(i) < rows_left:
                    store(job, sums[j * 8 + i], bias, index(addends[i] + addend), index(outs[i] + out))

    multiply_stage, store_columns = unrolled(DEPTH * quads, multiply), unrolled(held, store_column)

    def tiled(job: Job) -> None:
        tiles = two_stages()
        sums = cuda.local.array(sum_count, real)
        values = cuda.local.array(12, real)
        origins = cuda.local.array(12, index)
        masks = cuda.local.array(8, np.int32)

        # Two ways to make 16 groups by 8 of the threads: a warp is 8 by 4, or 4 by 8.
        thread = cuda.threadIdx.x
        across, along = (thread & 7 | thread >> 2 & 8, thread >> 3 & 3 | thread >> 4 & 4), (thread >> 3, thread & 7)
        a_row, a_depth = along if a_along_depth else (thread & 31, thread >> 5)
        b_column, b_depth = along if job.b_along_depth else across
        row_group, column_group = along if job.out_along_columns else across
        rest, column_tile = divide(cuda.blockIdx.x, job.column_tiles)
        layer, row_tile = divide(rest, job.row_tiles)
        first_row, first_column = index(row_tile * ROWS), index(column_tile * columns)

        layer_a, layer_b, layer_outside, layer_tap = load4(job.layers, index(FIELDS * layer))
        for i in range(fetched_rows):
            row_a, _, row_outside, row_tap = load4(job.rows, index(4 * (first_row + a_row + row_of(i))))
            origins[i] = layer_a + row_a
            masks[i] = layer_outside | layer_tap | row_outside | row_tap | _PAST_THE_END
        for j in range(fetched):
            origins[8 + j] = layer_b + job.columns[index(first_column + b_column + 16 * j)]
        for n in range(sum_count):
            sums[n] = 0

        a_place = a_depth * a_pitch + 4 * a_row
        b_place = a_size + b_depth * b_pitch + 4 * (b_column & 7) + (32 if fetched == 4 else 2) * (b_column >> 3)
        places = np.int32(item * a_place), np.int32(item * b_place)
        starts = np.int32(item * 4 * row_group), np.int32(item * (a_size + 4 * column_group))
        turn = index(cuda.blockIdx.y * job.part_steps)
        turns_left = min(job.part_steps, index(job.steps - turn))
        outer, inner = divide(turn, job.inner_steps)
        outer, a_at, b_at = index(4 * outer), index(4 * (DEPTH * inner + a_depth)), index(DEPTH * inner + b_depth)
        fetch(job, outer, a_at, b_at, origins, masks, values)
        stage = np.int32(0)
        while turns_left > 0:
            a_tile, b_tile = typed(tiles, stage + places[0], real), typed(tiles, stage + places[1], real)
            store_wide(a_tile, 0, (values[0], values[1], values[2], values[3]))
            store_wide(a_tile, second_set, (values[4], values[5], values[6], values[7]))
            if fetched == 4:
                store_wide(b_tile, 0, (values[8], values[9], values[10], values[11]))
            else:
                store_wide(b_tile, 0, (values[8], values[9]))
            # With two stages one barrier is enough: nobody writes this one again before passing the next barrier.
            cuda.syncthreads()
            turns_left, a_at, b_at = index(turns_left - 1), index(a_at + 4 * DEPTH), index(b_at + DEPTH)
            if b_at >= job.padded_count:
                outer, a_at, b_at = index(outer + 4), index(4 * a_depth), index(b_depth)
            fetch(job, outer, a_at, b_at, origins, masks, values)
            multiply_stage((typed(tiles, stage + starts[0], real), typed(tiles, stage + starts[1], real), sums))
            stage = np.int32(stage_bytes - stage)

        layer_out, layer_addend, layer_bias, _ = load4(job.layers, index(FIELDS * layer + OUT))
        outs, addends = cuda.local.array(8, index), cuda.local.array(8, index)
        for i in range(8):
            row_out, row_addend, _, _ = load4(job.stored_rows, index(4 * (first_row + row_group + row_of(i))))
            outs[i], addends[i] = layer_out + row_out + cuda.blockIdx.y * job.part_stride, layer_addend + row_addend
        rows = outs, addends, index(job.row_count - first_row - row_group)
        store_columns((job, rows, layer_bias, index(first_column + column_group), sums))

    return tiled


# Long indices are rare, so they have one tile for each type.
_LONG_TILES = {np.float32: Tile(64, True), np.float64: Tile(32, True)}
KERNEL = Kernel(
    _build,
    [
        *(Variant(real, np.int64, tile) for real, tile in _LONG_TILES.items()),
        *(
            Variant(real, np.int32, Tile(columns, a_along_depth))
            for real, columns in [(np.float32, 64), (np.float32, 32), (np.float64, 32)]
            for a_along_depth in (False, True)
        ),
    ],
    takes_batches=True,
)


def _cut(dimensions: Sequence[Dimension], tile: int) -> tuple[Sequence[Dimension], Sequence[Dimension]]:
    """Outer and inner dimensions. The inner ones are the fewest that waste little when rounded up to tiles."""
    for cut in range(len(dimensions) - 1, 0, -1):
        if round_up(count(dimensions[cut:]), tile) <= _MOST_WASTE * count(dimensions[cut:]):
            return dimensions[:cut], dimensions[cut:]
    return [], dimensions


def _rows(whole: Contraction) -> tuple[Dimension, Dimension]:
    """The layers, and the rows of each. Few rows are all one layer's, so that only one tile is part empty."""
    rows = in_memory_order(whole.rows, A)
    outer, inner = ([], rows) if count(rows) <= _MOST_MERGED_ROWS else _cut(rows, ROWS)
    return merged([*whole.layers, *outer]), merged(inner)


def _depth(whole: Contraction) -> tuple[Dimension, Dimension]:
    outer, inner = _cut(in_memory_order(whole.depth, A), DEPTH)
    return merged(outer), merged(inner)


def _sectors(whole: Contraction, field: int, first: Dimension, second: Dimension) -> float:
    """That a warp touches for each element, if it takes every pair of these entries."""
    places = np.add.outer(first[:, field], second[:, field])
    return len(np.unique((places - places.min()) * np.dtype(whole.element).itemsize // _SECTOR)) / int(places.size)


def _prefers_second(whole: Contraction, field: int, first: Dimension, second: Dimension) -> bool:
    return _sectors(whole, field, first[:4], second[:8]) <= _sectors(whole, field, first[:8], second[:4])


def _part_steps(steps: int, blocks: int) -> int:
    wanted = max(ceil_div(steps, _MOST_STEPS), min(_BUSY_BLOCKS // blocks, steps // _LEAST_STEPS))
    return ceil_div(steps, min(wanted, 2**16 - 1))


def tile_for(whole: Contraction, batch: int) -> Tile:
    """The width is that with which the busiest multiprocessor would finish first."""
    (layers, rows), (outer, inner) = _rows(whole), _depth(whole)
    steps = len(outer) * ceil_div(len(inner), DEPTH)

    def time(width: int) -> float:
        blocks = batch * len(layers) * ceil_div(len(rows), ROWS) * ceil_div(len(whole.columns), width)
        part_steps = _part_steps(steps, blocks)
        rounds = ceil_div(blocks * ceil_div(steps, part_steps), _MULTIPROCESSORS)
        return rounds * part_steps * width / _MULTIPLYING_SHARE[width]

    along_depth = _sectors(whole, A, rows[:4], inner[:8]) < _sectors(whole, A, rows[:32], inner[:1])
    # Overlapping windows touch few sectors either way, but only a run of rows uses all of each.
    along_depth &= step(rows, A) > 1 or bool((np.diff(inner[:DEPTH, A]) == 1).all())
    return Tile(min((64, 32), key=time) if whole.element is np.float32 else 32, along_depth)


class Tiling:
    """How a contraction is shared among blocks. Each of its `parts` sums a stretch of the depth."""

    def __init__(self, whole: Contraction, tile: Tile, batch: int) -> None:
        """`batch` such contractions share the launch."""
        self._tile, (self._outer_depth, self._inner_depth) = tile, _depth(whole)
        self._steps = len(self._outer_depth) * ceil_div(len(self._inner_depth), DEPTH)
        blocks = count(whole.layers) * ceil_div(count(whole.rows), ROWS) * ceil_div(len(whole.columns), tile.columns)
        self._part_steps = _part_steps(self._steps, batch * blocks)
        self.parts = ceil_div(self._steps, self._part_steps)

    def work(self, whole: Contraction, part_stride: int) -> Work:
        (layers, rows), inner_count = _rows(whole), len(self._inner_depth)
        # The last step fetches for one more, which is never multiplied.
        outer = padded(self._outer_depth, len(self._outer_depth) + 1)[:, :OUT]
        inner = padded(self._inner_depth, round_up(inner_count, DEPTH))
        inner[inner_count:, TAP] = _PAST_THE_END
        for table in (outer, inner):
            table[:, OUTSIDE] |= table[:, TAP]
        a_depth = inner[:, [A, OUTSIDE]]
        row_tiles, column_tiles = ceil_div(len(rows), ROWS), ceil_div(len(whole.columns), self._tile.columns)
        job = Job(
            a=whole.a,
            b=whole.b,
            out=whole.out,
            addend=whole.addend,
            bias=whole.bias,
            layers=layers,
            rows=padded(rows, row_tiles * ROWS)[:, :OUT],
            stored_rows=padded(rows, row_tiles * ROWS)[:, OUT:],
            columns=padded(whole.columns, round_up(len(whole.columns), 64))[:, B],
            stored_columns=whole.columns[:, OUT:],
            outer_depth=outer,
            a_depth=np.hstack([a_depth, a_depth[np.arange(len(inner)) ^ 4]]),
            b_depth=inner[:, B],
            inner_count=inner_count,
            padded_count=len(inner),
            row_count=len(rows),
            column_count=len(whole.columns),
            row_tiles=Divisor.of(row_tiles),
            column_tiles=Divisor.of(column_tiles),
            inner_steps=Divisor.of(len(inner) // DEPTH),
            steps=self._steps,
            part_steps=self._part_steps,
            part_stride=part_stride,
            b_along_depth=_prefers_second(whole, B, whole.columns, self._inner_depth),
            out_along_columns=_prefers_second(whole, OUT, rows, whole.columns),
            finish=whole.finish,
        )
        return Work(job, len(layers) * row_tiles * column_tiles, self.parts)

    def launch(self, steps: Steps, element: Any, batch: Sequence[Work]) -> None:
        if all(fits_narrow_indices(work, element) for work in batch):
            steps.launch(KERNEL, element, batch, self._tile)
            return
        tile, retiled = _LONG_TILES[element], []
        for job, blocks, parts in batch:
            column_tiles = ceil_div(job.column_count, tile.columns)
            blocks = blocks // job.column_tiles.value * column_tiles
            retiled.append(Work(job._replace(column_tiles=Divisor.of(column_tiles)), blocks, parts))
        steps.launch(KERNEL, element, retiled, tile)
