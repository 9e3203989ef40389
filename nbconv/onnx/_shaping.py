"""ONNX's ways to view, cut, join and pad arrays."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nbconv.core.program import Array
from nbconv.core.shapes import ceil_div
from nbconv.onnx._table import Flag, Known, translates

_MOST_RUNS = 1024  # of evenly spaced indices in a Gather, each of which is a step


def _along(x: Array, axis: int, index: Any) -> Array:
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), index)]


@translates("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@translates("Size")
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@translates("Reshape")
def reshape(x: Array, shape: Known, *, allowzero: Flag = 0) -> Array:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


@translates("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@translates("Transpose")
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return np.transpose(x, perm)


@translates("Squeeze")
def squeeze(x: Array, axes: Known = None) -> Array:
    return np.squeeze(x, tuple(axes) if axes else None)


@translates("Unsqueeze")
def unsqueeze(x: Array, axes: Known) -> Array:
    return np.expand_dims(x, axes)


@translates("Expand")
def expand(x: Array, shape: Known) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape))


@translates("Tile")
def tile(x: Array, repeats: Known) -> Array:
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = np.broadcast_to(np.expand_dims(x, tuple(range(0, 2 * x.ndim, 2))), list(itertools.chain(*pairs)))
    return spread.reshape(list(map(math.prod, pairs)))


@translates("Concat")
def concatenate(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


@translates("Split", most_outputs=math.inf)
def split(x: Array, split: Known = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int) -> Array:
    length, count = x.shape[axis], num_outputs or output_count
    sizes = split or [ceil_div(length, count)] * (count - 1) + [length - ceil_div(length, count) * (count - 1)]
    if sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"it cannot split a length of {length} into {sizes}")
    return [_along(x, axis, slice(*ends)) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@translates("Slice")
def sliced(x: Array, starts: Known, ends: Known, axes: Known = None, steps: Known = None) -> Array:
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        # Going backwards from before the first element, ONNX takes that element, and Python takes none.
        x = _along(x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


def _runs(picks: Sequence[int]) -> Iterator[slice]:
    """Slices that hold these positions, in their order."""
    start = 0
    while start < len(picks):
        stop = start + 1
        step = picks[stop] - picks[start] if stop < len(picks) else 0
        while step > 0 and stop < len(picks) and picks[stop] - picks[stop - 1] == step:
            stop += 1
        yield slice(picks[start], picks[stop - 1] + 1, max(step, 1))
        start = stop


@translates("Gather")
def gather(x: Array, indices: Known, *, axis: int = 0) -> Array:
    picks, axis = np.array(indices, np.int64), normalize_axis_index(axis, x.ndim)
    if isinstance(x, np.ndarray):
        return np.take(x, picks, axis)
    if ((picks < -x.shape[axis]) | (picks >= x.shape[axis])).any():
        raise ValueError(f"its indices are out of range for a length of {x.shape[axis]}")
    runs = list(_runs((picks.ravel() % x.shape[axis]).tolist())) or [slice(0)]
    if len(runs) > _MOST_RUNS:
        raise ValueError(f"its indices make {len(runs)} slices, and nbconv gathers at most {_MOST_RUNS}")
    picked = np.concatenate([_along(x, axis, run) for run in runs], axis)
    return picked.reshape(*x.shape[:axis], *picks.shape, *x.shape[axis + 1 :])


def _trimmed(x: Array, cuts: np.ndarray) -> Array:
    return x[tuple(slice(before, -after or None) for before, after in cuts.tolist())]


@translates("Pad")
def pad(
    x: Array,
    pads: Known,
    constant_value: Known = None,
    axes: Known = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    """A negative amount cuts. What is cut off is not copied into the padding."""
    amounts, axes = np.zeros((x.ndim, 2), int), normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    amounts[list(axes)] = np.reshape(pads, (2, -1)).T
    if (amounts.sum(axis=1) + x.shape < 0).any():
        raise ValueError(f"its pads {pads} cut off more than there is")
    widths, cuts = amounts.clip(min=0), -amounts.clip(max=0)
    if mode != "constant":
        return np.pad(_trimmed(x, cuts), widths, mode)
    value = np.array(0 if constant_value in (None, []) else constant_value, x.dtype)
    return _trimmed(np.pad(x, widths, constant_values=value), cuts)


@translates("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


@translates("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    (batch, channels), height, width = x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    blocks = blocks.transpose(0, *((3, 5, 1) if mode == "DCR" else (1, 3, 5)), 2, 4)
    return blocks.reshape(batch, channels * blocksize**2, height, width)
