"""NumPy's ways to view, join and pad arrays, on a graph's values. NumPy itself checks the arguments, on stand-ins."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nbconv.core.shapes import CIRCULAR, REFLECT, REPLICATE, SYMMETRIC
from nbconv.core.tables import border_source
from nbconv.graph.arithmetic import broadcast, cast, unsupported
from nbconv.graph.nodes import Concatenate, Reshape, Slice, Value, made, transposed

_MOST_REPEATS = 1000  # Each is a step.
_PAD_MODES = {"edge": REPLICATE, "reflect": REFLECT, "symmetric": SYMMETRIC, "wrap": CIRCULAR}


def outline(x: Value) -> np.ndarray:
    """An array of the same shape, which takes no memory."""
    return np.broadcast_to(False, x.shape)


def _with_length(x: Value, axis: int, length: int) -> tuple[int, ...]:
    return (*x.shape[:axis], length, *x.shape[axis + 1 :])


def reshape(x: Value, shape: Any) -> Value:
    shape = outline(x).reshape(shape).shape
    if shape != x.shape and isinstance(x.node.operation, Reshape):
        x = x.node.operands[0]
    return x if shape == x.shape else made(Reshape(), [x], shape, x.dtype)


def transpose(x: Value, axes: Any = None) -> Value:
    outline(x).transpose(axes)
    return transposed(x, tuple(range(x.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim))


def reordered(function: Any, x: Value, *arguments: Any, **options: Any) -> Value:
    """For any of NumPy's functions that only reorder axes. The stand-in's axes have their numbers as their lengths."""
    return transpose(x, function(np.empty(range(x.ndim)), *arguments, **options).shape)


def reshaped_by(function: Any, x: Value, *arguments: Any, **options: Any) -> Value:
    """For any of NumPy's functions that only add or drop axes."""
    return reshape(x, function(outline(x), *arguments, **options).shape)


def sliced(x: Value, axis: int, positions: range) -> Value:
    if positions == range(x.shape[axis]):
        return x
    return made(Slice(axis, positions), [x], _with_length(x, axis, len(positions)), x.dtype)


def indexed(x: Value, index: Any) -> Value:
    entries = index if isinstance(index, tuple) else (index,)
    for entry in entries:
        is_integer = isinstance(entry, int | np.integer) and not isinstance(entry, bool)
        if not (is_integer or entry is None or entry is Ellipsis or isinstance(entry, slice)):
            raise unsupported("indexing by an array, a list or a mask")
    shape, axis = outline(x)[entries].shape, 0
    for entry in entries:
        if entry is Ellipsis:
            axis += x.ndim - sum(each is not None and each is not Ellipsis for each in entries)
        elif entry is not None:
            found: Any = range(x.shape[axis])[entry]
            x, axis = sliced(x, axis, found if isinstance(found, range) else range(found, found + 1)), axis + 1
    return reshape(x, shape)


def concatenate(arrays: Sequence[Value], axis: Any = 0, *, dtype: Any = None) -> Value:
    if axis is None:
        arrays, axis = [reshape(each, -1) for each in arrays], 0
    axis = normalize_axis_index(operator.index(axis), max(arrays[0].ndim, 1))
    samples = [np.empty(_with_length(each, axis, 0) if each.ndim > axis else each.shape, each.dtype) for each in arrays]
    dtype = np.concatenate(samples, axis, dtype=dtype).dtype
    filled = [cast(each, dtype) for each in [each for each in arrays if each.shape[axis]] or arrays[:1]]
    if len(filled) == 1:
        return filled[0]
    return made(
        Concatenate(axis), filled, _with_length(filled[0], axis, sum(each.shape[axis] for each in filled)), dtype
    )


def stack(arrays: Sequence[Value], axis: Any = 0, *, dtype: Any = None) -> Value:
    return concatenate([reshaped_by(np.expand_dims, each, axis) for each in arrays], axis, dtype=dtype)


def _copies(x: Value, axis: int, positions: range, mode: int) -> Iterator[Value]:
    """Slices that hold the padding at these positions."""
    length = x.shape[axis]
    if positions and (mode == REPLICATE or length == 1):
        edge = border_source(positions[0], length, mode)
        yield broadcast(sliced(x, axis, range(edge, edge + 1)), _with_length(x, axis, len(positions)), x.dtype)
        return
    if len(positions) > _MOST_REPEATS * length:
        raise ValueError(f"padding may repeat an axis at most {_MOST_REPEATS} times, got {len(positions)} for {length}")
    while positions:
        first, second = (border_source(positions[0] + i, length, mode) for i in (0, 1))
        run = (
            range(first, length)
            if second > first
            else range(first, -1, -1)
            if second == first - 1
            else range(first, first + 1)
        )
        yield sliced(x, axis, run[: len(positions)])
        positions = positions[len(run) :]


def pad(x: Value, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Value:
    if not isinstance(mode, str) or (mode != "constant" and mode not in _PAD_MODES):
        raise unsupported(f"pad with mode {mode!r}")
    widths, values = np.broadcast_to(pad_width, (x.ndim, 2)), np.broadcast_to(constant_values, (x.ndim, 2))
    if widths.dtype.kind not in "iu":
        raise TypeError(f"pad_width must hold integers, got {pad_width!r}")
    if (widths < 0).any():
        raise ValueError(f"pad_width must not be negative, got {pad_width!r}")
    for axis, (before, after) in enumerate(widths.tolist()):
        length = x.shape[axis]
        if mode == "constant":
            ends = zip(values[axis], (before, after), strict=True)
            head, tail = ([broadcast(value, _with_length(x, axis, width), x.dtype)] for value, width in ends)
        elif length or not before + after:
            borders = range(-before, 0), range(length, length + after)
            head, tail = (list(_copies(x, axis, positions, _PAD_MODES[mode])) for positions in borders)
        else:
            raise ValueError(f"axis {axis} is empty, so it can be padded only with a constant")
        x = concatenate([*head, x, *tail], axis)
    return x
