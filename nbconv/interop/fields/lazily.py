"""`axes=` and `nan_policy=` on Dask arrays."""

import itertools
import math
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from nbconv.core.program import Array, Program
from nbconv.core.reaches import Reach
from nbconv.core.shapes import ZEROS, Axis, Shape
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.arrays import intake_masked
from nbconv.dispatch.libraries import is_dask
from nbconv.dispatch.operators import OPERANDS, Operator, run_routed
from nbconv.interop.chunked import axes as cutting
from nbconv.interop.chunked.axes import Block
from nbconv.interop.chunked.grid import Builder, Job, by_channel
from nbconv.interop.chunked.operands import filled, lazy, nan_where_masked, optional, refuse_dask, view, views
from nbconv.interop.fields import folding
from nbconv.interop.fields.naming import Axes, batch_axes, spatial_axes
from nbconv.ops.interpolate import NEAREST_MODES
from nbconv.ops.omit.lines import Line
from nbconv.ops.omit.planner import omission_of, surveyed
from nbconv.ops.omit.tiles import add_steps


def run(operator: Operator, omits: bool, axes: Axes, arguments: dict[str, Any]) -> Any:
    refuse_dask("axes", axes)
    x, ordinary = arguments["x"], partial(run_routed, operator)
    if da.array_expr_enabled():
        return ordinary(arguments)  # It says why that cannot be done.
    if omits:
        if is_dask(arguments.get("w")):
            raise TypeError('with nan_policy="omit", w is checked now and so cannot be lazy; pass w.compute()')
        least_weight = surveyed(arguments["w"])[0] if "w" in arguments else 1.0
        x = _with_nan_for_masks(x, _only_copies(operator, arguments))
        x = lazy("x", x)
        if x.dtype.kind in "fc":  # Otherwise nothing can be missing.
            ordinary = partial(_omitting, operator, least_weight)
    arguments = arguments | {"x": x}
    if axes is None:
        return ordinary(arguments)
    for name in OPERANDS.intersection(arguments):
        if is_dask(arguments[name]):
            lazy(name, arguments[name])  # Its shape must be known before it is folded.
    if "dy" in arguments or not is_dask(x):
        return folding.run(ordinary, axes, arguments)
    batch = batch_axes(spatial_axes(axes, x.shape), x.ndim)
    # Results have no empty chunks but in an empty array.
    is_empty = not x.size
    chunks = {axis: (x.shape[axis],) if is_empty else tuple(filter(None, x.chunks[axis])) for axis in batch}
    x = x if all(x.chunks[axis] == chunks[axis] for axis in batch) else x.rechunk(chunks)
    return folding.run(ordinary, axes, arguments | {"x": x}, _Rebatcher(tuple(chunks.values())))


def _only_copies(operator: Operator, arguments: dict[str, Any]) -> bool:
    """Whether integers give integers. Of the operators that can omit, only the maxima are not linear."""
    return operator.tangent is not None or arguments.get("mode") in NEAREST_MODES


def _with_nan_for_masks(x: Array, only_copies: bool) -> Array:
    """Dask often declares plain chunks and delivers masked ones, so each chunk is asked."""
    if not is_dask(x):
        data, mask = intake_masked("x", x)
        return x if mask is None else filled(x, arrays.floating(data.dtype))
    if not isinstance(x._meta, np.ndarray) or x.dtype.kind not in "biufc":
        return x
    if only_copies and x.dtype.kind in "biu" and not hasattr(x._meta, "mask"):
        return x.map_blocks(_unmasked_integers, meta=x._meta)
    return nan_where_masked(x, arrays.floating(x.dtype))


def _unmasked_integers(chunk: Array) -> np.ndarray:
    data, mask = intake_masked("x", chunk)
    if mask is not None and mask.any():
        raise TypeError(
            "x has masked values but declares plain integers, so its result cannot hold NaN; pass x.astype(float)"
        )
    return np.asarray(data)


def _reshaped(chunk: Array, shape: Shape) -> Array:
    return chunk.reshape(shape)


class _Rebatcher:
    """Folds the batch axes within each chunk, and then unfolds the results. Dask's `reshape` would join chunks."""

    def __init__(self, chunks: tuple[Shape, ...]) -> None:
        self._apart = chunks
        self._folded = tuple(map(math.prod, itertools.product(*chunks))), (1,)
        self._has_folded = False

    def __call__(self, array: Array, _: Shape) -> Array:
        before, after = (self._folded, self._apart) if self._has_folded else (self._apart, self._folded)
        self._has_folded = True
        if array.chunks[: len(before)] != before:
            array = array.rechunk(dict(enumerate(before)))
        chunks, name = (*after, *array.chunks[len(before) :]), f"rebatch-{tokenize(array.name, before, after)}"
        places = zip(np.ndindex(*array.numblocks), np.ndindex(*map(len, chunks)), strict=True)
        graph = {
            (name, *target): Task((name, *target), _reshaped, TaskRef((array.name, *source)), shape)
            for (source, target), shape in zip(places, itertools.product(*chunks), strict=True)
        }
        meta = type(array._meta)((0,) * len(chunks), array.dtype)
        return da.Array(HighLevelGraph.from_collections(name, graph, [array]), name, chunks, meta=meta)


def _omit(program: Program, job: Job, y: View, x: View, w: View | None, bias: View | None) -> None:
    add_steps(program, job.settings[0]._replace(lines=job.rules[2:]), x, None, w, bias, y)


def _block(line: Line, outputs: range) -> Block:
    """Its task gathers the padding too, so the line that it gets has none."""
    (size, first, length, mode, low, high), rule = line.cut(slice(outputs.start, outputs.stop))
    reads = cutting.sliding(Axis(length, size, before=-first, mode=mode), range(size)).reads
    local = Reach(size, 0, size, ZEROS, max(low - first, 0), min(high - first, size))
    return Block(len(outputs), reads, Line(local, rule))


def _omitting(operator: Operator, least_weight: float, arguments: dict[str, Any]) -> Array:
    plain = run_routed(operator, dict(arguments))  # It makes the checks that Dask needs, and chooses the chunks.
    x, w, bias = (optional(name, arguments.get(name)) for name in ("x", "w", "bias"))
    options = {name: value for name, value in arguments.items() if name not in OPERANDS}
    w_view, bias_view = views(w, bias)
    omission = omission_of(operator, view(x), w_view, bias_view, least_weight, options)
    builder = Builder(omission.layout, omission.real)
    batch, channels, *chunks = builder.chunks(plain)
    across = cutting.aligned(channels)
    if omission.convolve:
        across = cutting.grouped(tuple(count // omission.group_sizes[1] for count in channels), *omission.group_sizes)
    lines = zip(omission.lines, chunks, strict=True)
    spatial = [[_block(line, outputs) for outputs in cutting.ranges(along)] for line, along in lines]
    grid, job = (
        [cutting.aligned(batch), across, *spatial],
        builder.job(_omit, omission.dtype, omission._replace(lines=())),
    )
    inputs = builder.reading(x, grid), by_channel(w, channels), by_channel(bias, channels)
    return builder.mapped("omit", job, grid, *inputs)
