"""Operators that are one map along each spatial axis, on Dask arrays: pools, unpooling and interpolation."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nbconv.core import lowering
from nbconv.core.program import Array, Program
from nbconv.core.shapes import Axis, Shape
from nbconv.core.tables import Taps
from nbconv.core.views import DType, View
from nbconv.dispatch import arrays
from nbconv.dispatch.options import flag, layout_named
from nbconv.interop.chunked import axes
from nbconv.interop.chunked.axes import Block
from nbconv.interop.chunked.grid import Builder, Grid, Job
from nbconv.interop.chunked.operands import lazy, view
from nbconv.ops import rounding
from nbconv.ops.borders import Bordered, inner_of
from nbconv.ops.interpolate import NEAREST_MODES, resizing
from nbconv.ops.pooling.windows import Pool, adaptive_windows, pools, unpooling
from nbconv.ops.separable import spatial_lengths

_INDEX = np.dtype(np.int64)
# A window that is longer than this many chunks is first reduced within each of them.
_MOST_CHUNKS_PER_WINDOW = 2


Map = Taps | Bordered | Pool


def unchanged(length: int) -> Pool:
    return Pool(Axis(length, length))


def _tables(job: Job) -> list[Taps]:
    return [recipe.build(*recipe.arguments) for recipe in job.rules[2:]]


def _blend(program: Program, job: Job, y: View, x: View) -> None:
    with rounding.rounded_into(program, job.layout.view_in(y)) as sums:
        program.resample(job.layout.view_in(x), _tables(job), sums)


def _maximum(program: Program, job: Job, y: View, x: View) -> None:
    x, y, windows = job.layout.view_in(x), job.layout.view_in(y), _tables(job)
    is_copy = all(_longest(along) == 1 for along in windows)
    (lowering.copy_picked if is_copy else lowering.maxima)(program, x, windows, y)


def _argmax(program: Program, job: Job, indices: View, x: View) -> None:
    program.argmax(job.layout.view_in(x), _tables(job), job.layout.view_in(indices))


def _renumbered(lengths: Shape, indices: np.ndarray, blocks: Sequence[Block]) -> Any:
    """From flat positions in what a block read, to flat positions in the whole array."""
    read = [axes.positions(block.reads) for block in blocks if block.rule]
    places = np.unravel_index(indices.ravel(), [len(along) for along in read])
    flat = np.ravel_multi_index([along[place] for along, place in zip(read, places, strict=True)], lengths)
    return np.asarray(flat, _INDEX).reshape(indices.shape)


def _result_chunks(along: Map, chunks: Shape) -> Shape:
    return axes.resized(chunks, along.axis.output_size if isinstance(along, Pool) else along.output_size)


def _taps(along: Map) -> Taps:
    """From the padded axis, if there is a border."""
    return along.taps if isinstance(along, Pool) else inner_of(along)


def _padded_chunks(along: Map, chunks: Shape) -> Shape:
    border = None if isinstance(along, Taps) else along.border
    return (border.before, *chunks, border.after) if border else chunks


def _unpadded(along: Map, blocks: list[Block]) -> list[Block]:
    border = None if isinstance(along, Taps) else along.border
    return axes.unpadded(border, blocks) if border else blocks


def _blocks(along: Map, inputs: Shape, outputs: Shape) -> list[Block]:
    if isinstance(along, Pool):
        return _unpadded(along, [axes.pooling(along, block) for block in axes.ranges(outputs)])
    return _unpadded(along, axes.tabled(_taps(along), _padded_chunks(along, inputs), outputs))


def _in_two_stages(along: Map, inputs: Shape) -> tuple[list[Block], Map]:
    blocks, joining = axes.in_two_stages(_taps(along), _padded_chunks(along, inputs))
    return _unpadded(along, blocks), joining


def _grid(builder: Builder, x: Array, spatial: Iterable[list[Block]]) -> Grid:
    return [*map(axes.aligned, builder.chunks(x)[:2]), *spatial]


def _longest(along: Map) -> int:
    if isinstance(along, Pool):
        return min(along.axis.kernel, along.axis.input_size)
    taps = _taps(along)
    return taps.windows.longest if taps.windows else taps.most


def resampled(
    builder: Builder,
    x: Array,
    maps: Sequence[Map],
    dtype: DType,
    chunks: Sequence[Shape] | None = None,
    take_max: bool = False,
) -> Array:
    """Apply a map along each spatial axis. `chunks` are the result's, along those axes."""

    def applied(x: Array, spatial: Iterable[list[Block]], dtype: DType) -> Array:
        grid, job = _grid(builder, x, spatial), builder.job(_maximum if take_max else _blend, dtype)
        return builder.mapped("resample", job, grid, builder.reading(x, grid))

    inputs = builder.chunks(x)[2:]
    chunks = chunks or list(map(_result_chunks, maps, inputs))
    wide = [
        _longest(along) > _MOST_CHUNKS_PER_WINDOW * max(sources) for along, sources in zip(maps, inputs, strict=True)
    ]
    if not any(wide):
        return applied(x, map(_blocks, maps, inputs, chunks), dtype)
    stages = [
        _in_two_stages(along, sources) if is_wide else (_blocks(along, sources, outputs), unchanged(sum(outputs)))
        for along, is_wide, sources, outputs in zip(maps, wide, inputs, chunks, strict=True)
    ]
    within, joining = zip(*stages, strict=True)
    if not take_max:  # Only float64 holds the sum of a long window exactly.
        builder = builder._replace(real=np.dtype(np.float64))
    partials = applied(x, within, dtype if take_max else builder.working(dtype))
    return applied(partials, map(_blocks, joining, builder.chunks(partials)[2:], chunks), dtype)


def _intake(x: Any, layout: Any) -> tuple[Builder, Array, Shape]:
    x, order = lazy("x", x), layout_named(layout)
    return Builder(order, arrays.real_type(x.dtype)), x, spatial_lengths("x", view(x).shape, order)


def _averaged(builder: Builder, x: Array, maps: Sequence[Map], dtype: Any = None) -> Array:
    dtype = rounding.result_type(x.dtype, dtype)
    return resampled(builder._replace(real=rounding.working_type(x.dtype, dtype, maps)), x, maps, dtype)


def _selected(builder: Builder, x: Array, maps: Sequence[Map]) -> Array:
    return resampled(builder, x, maps, x.dtype.newbyteorder("="), take_max=True)


def _maxima(builder: Builder, x: Array, maps: Sequence[Map], return_indices: Any) -> Array:
    arrays.require_real("x", view(x))
    if not flag("return_indices", return_indices):
        return _selected(builder, x, maps)
    inputs = builder.chunks(x)[2:]
    grid = _grid(builder, x, map(_blocks, maps, inputs, map(_result_chunks, maps, inputs)))
    job, finish = builder.job(_argmax, _INDEX), partial(_renumbered, tuple(map(sum, inputs)))
    return _selected(builder, x, maps), builder.mapped("argmax", job, grid, builder.reading(x, grid), finish=finish)


def avg_pool(x: Any, layout: Any, dtype: Any = None, **options: Any) -> Array:
    builder, x, lengths = _intake(x, layout)
    return _averaged(builder, x, pools(lengths, **options), dtype)


def max_pool(x: Any, layout: Any, return_indices: Any, **options: Any) -> Array:
    builder, x, lengths = _intake(x, layout)
    return _maxima(builder, x, pools(lengths, **options), return_indices)


def adaptive_avg_pool(x: Any, output_size: Any, layout: Any, dtype: Any = None) -> Array:
    builder, x, lengths = _intake(x, layout)
    return _averaged(builder, x, adaptive_windows(lengths, output_size), dtype)


def adaptive_max_pool(x: Any, output_size: Any, layout: Any, return_indices: Any = False) -> Array:
    builder, x, lengths = _intake(x, layout)
    return _maxima(builder, x, adaptive_windows(lengths, output_size), return_indices)


def unpool(x: Any, layout: Any, **options: Any) -> Array:
    builder, x, lengths = _intake(x, layout)
    return _averaged(builder, x, unpooling(lengths, **options))


def interpolate(x: Any, layout: Any, dtype: Any = None, **options: Any) -> Array:
    builder, x, lengths = _intake(x, layout)
    maps = resizing(lengths, **options)
    if options["mode"] in NEAREST_MODES and (dtype is None or rounding.is_kept(x.dtype, dtype)):
        return _selected(builder, x, maps)
    return _averaged(builder, x, maps, dtype)
