"""Plans separable resampling by tap tables: pooling, unpooling, interpolation, and folding padding back."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from nbconv.core.shapes import ceil_div, round_up
from nbconv.core.tables import Taps, identity, joined
from nbconv.core.views import View
from nbconv.cpu.microkernels.blend import (
    BLEND_VECTORS,
    axis_taps,
)
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.resample.along_rows import plan_stretch, stretch_rows
from nbconv.cpu.resample.long_axes import in_pieces
from nbconv.cpu.resample.rows import Job, Rows, blend_elements, blend_rows, finish_rows, is_dense, make_rows
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Regions, Workload
from nbconv.cpu.staging.operands import operand
from nbconv.cpu.tuning import TUNING

_TASK_ELEMENTS = 32768
_SHORT_ROW = 16
_LONGEST_JOINED_ROW, _MOST_JOINED_TAPS = 1 << 13, 1 << 16


def _rows(view: View, steps: Steps) -> Rows:
    array, depth = operand(view, steps.real), view.shape[1]
    contiguous = view.strides[-1] == depth * array.size and (depth == 1 or array.channel_stride == array.size)
    has_vectors = array.native and array.channel_stride == array.size and depth >= lanes_of(steps.real)
    return Rows(array=array, pixel_stride=view.strides[-1], contiguous=contiguous, has_vectors=has_vectors)


def _segment_reads(line: Taps, segment: int) -> tuple[np.ndarray, np.ndarray]:
    edges = line.starts[[*range(0, line.output_size, segment), line.output_size]]
    reads = [line.sources[first:stop] for first, stop in pairwise(edges)]
    bounds = np.array([(part.min(), part.max() + 1) if len(part) else (0, 0) for part in reads], np.int64)
    return bounds[:, 0].copy(), bounds[:, 1].copy()


def _colours(view: View) -> View | None:
    """The same array with one channel, if its pixels' channels lie side by side and make a long row."""
    pixel = view.shape[1] * view.dtype.itemsize
    if view.strides[1] != view.dtype.itemsize or view.strides[-1] != pixel:
        return None
    shape = view.shape[0], 1, *view.shape[2:-1], view.shape[-1] * view.shape[1]
    return replace(view, shape=shape, strides=(*view.strides[:-1], view.dtype.itemsize))


def _for_each_colour(line: Taps, colours: int) -> Taps:
    """The same map along a row in which so many channels take turns."""
    counts = np.diff(line.starts).repeat(colours)
    starts = np.concatenate([[0], counts.cumsum()])
    outputs = np.arange(len(counts)).repeat(counts)
    entries = line.starts[outputs // colours] + np.arange(starts[-1]) - starts[outputs]
    sources, divisors = line.sources[entries] * colours + outputs % colours, line.divisors
    divisors = None if divisors is None else divisors.repeat(colours)
    return Taps(line.input_size * colours, starts, sources, line.weights[entries], divisors)


def resample(steps: Steps, x: View, taps: Sequence[Taps], out: View, take_max: bool = False) -> None:
    """On real views that are not empty. Sums that go into integers are rounded, and saturate."""
    in_pieces(partial(_launch, take_max), steps, [x], taps, out)


def _lengthened(x: View, taps: Sequence[Taps], out: View) -> tuple[View, Sequence[Taps], View]:
    """Join the last axes while rows are too short to repay their start, and enough of them remain for a bundle."""
    while len(taps) > 1 and max(x.shape[-1], out.shape[-1]) < _SHORT_ROW:
        source, target = x.flattened(x.ndim - 2), out.flattened(out.ndim - 2)
        entries = math.prod(max(len(axis.sources), axis.output_size) for axis in taps[-2:])
        is_small = entries <= _MOST_JOINED_TAPS and math.prod(x.shape[-2:]) <= _LONGEST_JOINED_ROW
        if not (source and target and is_small) or math.prod(out.shape[:-2]) < _SHORT_ROW:
            break
        x, taps, out = source, [*taps[:-2], joined(*taps[-2:])], target
    return x, taps, out


def _picks_one(taps: Taps) -> bool:
    return taps.divisors is None and bool((np.diff(taps.starts) == 1).all() and (taps.weights == 1).all())


def _launch(take_max: bool, steps: Steps, inputs: Sequence[View], taps: Sequence[Taps], out: View) -> None:
    (x,) = inputs
    real, lanes = steps.real, lanes_of(steps.real)
    # One pixel is in either layout, and its channels pay as vectors only if they are many.
    follows_out = math.prod(x.shape[2:]) == 1 and x.shape[1] < BLEND_VECTORS * lanes
    if not (out if follows_out else x).has_channels_innermost:
        x, taps, out = _lengthened(x, taps, out)
        x, out, taps = x[:, None], out[:, None], [identity(x.shape[1]), *taps]
    elif 2 * x.shape[1] <= lanes <= math.prod(out.shape[:-1]) // x.shape[1]:  # A pixel would fill little of a vector.
        joined_x, joined_out = _colours(x), _colours(out)
        if joined_x and joined_out:
            x, taps, out = joined_x, [*taps[:-1], _for_each_colour(taps[-1], x.shape[1])], joined_out
    *outer, line = identity(x.shape[0]), *taps
    depth, rows = x.shape[1], math.prod(axis.output_size for axis in outer)
    source, target = _rows(x, steps), _rows(out, steps)
    divides = not take_max and any(axis.divisors is not None for axis in taps)
    can_stretch = depth == 1 and target.contiguous and max(line.input_size, line.output_size) <= TUNING.row_elements
    stretch = plan_stretch(line, real, take_max, divides) if can_stretch else ()
    picks = depth == 1 and is_dense(source) and is_dense(target) and not stretch and all(map(_picks_one, taps))
    bundle = BLEND_VECTORS * lanes if depth == 1 and rows > 1 and not (stretch or picks) else 1

    segments = min(
        line.output_size, ceil_div(max(line.input_size, line.output_size) * depth * bundle, TUNING.row_elements)
    )
    segment, bundle = ceil_div(line.output_size, segments), stretch[0].rows if stretch else bundle
    starts, stops = _segment_reads(line, segment)
    widest, most_taps = max(segment, int((stops - starts).max())), math.prod(max(axis.most, 1) for axis in outer)
    pitch, regions = round_up(widest * depth, lanes) + lanes, Regions()
    regions.reserve(2 * most_taps)
    row_elements = widest * depth * (most_taps + 1)
    task_rows = min(round_up(ceil_div(_TASK_ELEMENTS, row_elements), bundle), rows)

    strides = (x.strides[0], *x.strides[2:-1])
    outer_taps = tuple(axis_taps(axis, stride, real) for axis, stride in zip(outer, strides, strict=True))
    line_taps = axis_taps(line, depth * bundle * real.itemsize, real)
    streams = (
        is_dense(target) and depth % (BLEND_VECTORS * lanes) == 0 and out.size * real.itemsize > TUNING.streamed_bytes
    )
    job = Job(
        source=source,
        target=target,
        take_max=take_max,
        divides=divides,
        outer_rank=len(outer),
        outer=outer_taps,
        line=line_taps,
        depth=depth,
        rows=rows,
        task_rows=task_rows,
        bundle=bundle,
        most_taps=most_taps,
        segment=segment,
        segments=len(starts),
        segment_starts=starts,
        segment_stops=stops,
        pitch=pitch,
        divisors_at=regions.reserve(bundle),
        blended_at=regions.reserve(bundle * pitch),
        columns_at=regions.reserve(bundle * pitch * (bundle > 1 and not stretch)),
        results_at=regions.reserve(bundle * pitch),
        streams=streams,
        picks=picks,
        stretch=stretch,
        blend_rows=None if picks else blend_rows if is_dense(source) or source.has_vectors else blend_elements,
        stretch_rows=stretch_rows if stretch else None,
        finish_rows=None if stretch or picks else finish_rows,
        limits=np.array([np.iinfo(out.dtype).min, np.iinfo(out.dtype).max], real)
        if out.is_whole and not take_max
        else None,
    )
    tasks = ceil_div(rows, task_rows) * len(starts)
    steps.launch(make_rows, job, Workload(tasks, task_rows * row_elements / 2, regions.size, 2 * (bundle + most_taps)))
