"""Where an operator's outputs lie along an axis of its input, and the coordinates there."""

import datetime
from collections.abc import Hashable
from typing import Any

import numpy as np

from nbconv.core.shapes import Shape
from nbconv.ops.missing.operators import window_of

_TRANSPOSES = ("conv_transpose", "unpool")


def centres(name: str, options: dict[str, Any], kernel: Shape | None, lengths: Shape, number: int, size: int) -> Any:
    """Of the `size` outputs of the operator `name` along a spatial axis, as fractional positions in its input."""
    outputs, length = np.arange(size), lengths[number]
    if name == "interpolate":
        if options["align_corners"]:
            return outputs * (length - 1) / max(size - 1, 1)
        return ((2 * outputs + 1) * length - size) / (2 * size)
    if name.startswith("adaptive"):
        return (outputs * length // size + ((outputs + 1) * length - 1) // size) / 2
    window = window_of(len(lengths), options, kernel)
    stride, dilation, extent = window.stride[number], window.dilation[number], window.extent(number)
    if name in _TRANSPOSES:
        return (outputs + window.pads(number, size)[0] - (extent - 1) / 2) / stride
    before, after = window.pads(number, length)
    firsts = outputs * stride - before
    # Under `ceil_mode`, what hangs over the end is no part of the last window.
    return firsts + np.minimum(extent - 1, (length + after - 1 - firsts) // dilation * dilation) / 2


def _can_be_averaged(variable: Any) -> bool:
    if variable.dtype == object and variable.chunks is None and variable.size:
        sample = variable.values.flat[0]
        return isinstance(sample, datetime.datetime) or hasattr(sample, "calendar")  # as cftime's dates have
    return isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "iufmM"


def at_positions(variable: Any, dim: Hashable, positions: np.ndarray) -> Any:
    """An `xarray.Variable`, linear between its elements and beyond its ends; or None, if that has no meaning."""
    length = variable.sizes[dim]
    if not _can_be_averaged(variable) or (length == 1 and positions.any()):
        return None
    values = variable.astype(np.float64) if variable.dtype.kind in "iu" else variable
    # From the nearest element, so that a position on one gives exactly its value.
    nearest = np.rint(positions).clip(0, length - 1).astype(np.int64)
    steps = np.sign(positions - nearest).astype(np.int64)
    steps[(nearest + steps < 0) | (nearest + steps >= length)] *= -1
    fractions = type(variable)((dim,), (positions - nearest) * steps)
    start = values.isel({dim: nearest})
    moved = (start + (values.isel({dim: nearest + steps}) - start) * fractions).transpose(*variable.dims)
    moved = moved.astype(variable.dtype) if variable.dtype.kind == "f" else moved
    # The cells' bounds are another variable's, which is not resized.
    moved.attrs = {key: value for key, value in variable.attrs.items() if key != "bounds"}
    return moved
