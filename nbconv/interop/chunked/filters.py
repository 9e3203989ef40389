"""Filters on Dask arrays. A task gathers its chunk with a halo, and makes only the chunk's own outputs."""

from collections.abc import Iterator
from typing import Any

import dask.array as da
import numpy as np
from array_api_compat import is_cupy_array

from nbconv.core.filters import Term
from nbconv.core.program import Array, Program
from nbconv.core.shapes import CIRCULAR, Shape
from nbconv.core.views import View
from nbconv.dispatch.options import layout_named
from nbconv.interop.chunked import axes
from nbconv.interop.chunked.gather import Run
from nbconv.interop.chunked.grid import Builder, Job
from nbconv.interop.chunked.operands import lazy, nan_where_masked, view
from nbconv.ops.filters.arguments import is_type
from nbconv.ops.filters.operator import Kind, Windows, describe, omits, result_type, window_values
from nbconv.ops.filters.planner import add_filter, leaves_out


def _filter(program: Program, job: Job, y: View, x: View) -> None:
    description, is_omitting = job.settings
    add_filter(program, description, is_omitting, x, None, y, job.rules)


def _blocks(chunks: Shape, reach: int, wraps: bool) -> Iterator[axes.Block]:
    """Each reads a short axis whose ends mean what the whole one's do. Its rule is where its outputs start there."""
    length = sum(chunks)
    for block in axes.ranges(chunks):
        start, stop = max(block.start - reach, 0), min(block.stop + reach, length)
        head = min(max(block.stop + reach - length, 0), start) * wraps
        tail = min(max(reach - block.start, 0), length - stop) * wraps
        runs = Run(0, head), Run(start, stop - start), Run(length - tail, tail)
        yield axes.Block(len(block), tuple(run for run in runs if run.length), head + block.start - start)


def filtered(
    input: Array, output: Any, policy: Any, along: Any, windows: Windows, kind: Kind, settings: tuple[Any, ...]
) -> Array:
    """The result has the chunks of the input."""
    if not is_type(output):
        raise TypeError("output must be a dtype, as input is a Dask array; use dask.array.store to write a result")
    is_on_gpu, is_omitting = is_cupy_array(input._meta), omits(policy)
    values = window_values(windows, is_on_gpu)
    dtype = result_type(output, input.dtype, values.get("weights"), is_on_gpu)
    whole = view(lazy("input", input, may_be_masked=is_omitting))
    description = describe(whole, kind, along, tuple(values.values()), settings)
    if is_omitting:
        # Dask often declares plain chunks and delivers masked ones.
        may_be_masked = hasattr(input._meta, "mask") or dtype.kind in "fc"
        is_omitting = leaves_out(description, input.dtype, dtype, may_be_masked)
    if is_omitting and not is_on_gpu:
        input = nan_where_masked(input, input.dtype if input.dtype.kind in "fc" else np.dtype(float))
    if not input.size:
        return da.empty_like(input, dtype=dtype)
    borders = [Term(chain).borders(input.ndim) for chain in description.chains]
    builder = Builder(layout_named("channels_first"), np.dtype(float))  # That layout leaves any axes as they are.
    grid = [
        list(
            _blocks(chunks, max(each[0][axis] for each in borders), any(each[1][axis] == CIRCULAR for each in borders))
        )
        for axis, chunks in enumerate(builder.chunks(input))
    ]
    return builder.mapped(
        "filter", builder.job(_filter, dtype, description, is_omitting), grid, builder.reading(input, grid)
    )
