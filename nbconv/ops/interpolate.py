"""Resizing by nearest, linear or cubic interpolation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbconv.core import lowering, tables
from nbconv.core.program import Array, Program
from nbconv.core.shapes import Shape
from nbconv.core.tables import Taps
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import call
from nbconv.dispatch.options import LARGEST_SIZE, PerAxis, choice, each_axis, flag, real_number, sizes_argument
from nbconv.ops import separable

NEAREST_MODES = ("nearest", "nearest-exact")
_MODES = (*NEAREST_MODES, "linear", "bilinear", "trilinear", "cubic", "bicubic")


def _scaled(length: int, factor: Any) -> int:
    exact = length * real_number("scale_factor", factor)
    # A factor such as 15 / 11 may have been rounded to just under the value that was meant.
    rounding = 2 * float(np.finfo(np.float32 if isinstance(factor, np.float32) else np.float64).eps)
    if not 1 <= exact * (1 + rounding) < LARGEST_SIZE + 1:
        raise ValueError(
            f"scale_factor {factor} turns length {length} into {exact}; sizes are from 1 to {LARGEST_SIZE}"
        )
    return math.ceil(exact) if math.ceil(exact) - exact <= exact * rounding else math.floor(exact)


def resizing(lengths: Shape, size: Any, scale_factor: Any, mode: Any, align_corners: Any, antialias: Any) -> list[Taps]:
    mode = choice("mode", mode, _MODES)
    align_corners, antialias = flag("align_corners", align_corners), flag("antialias", antialias)
    if (size is None) == (scale_factor is None):
        raise ValueError("give exactly one of size and scale_factor")
    if mode in NEAREST_MODES and (antialias or align_corners):
        raise ValueError(f"antialias and align_corners need a linear or cubic mode, got {mode!r}")
    if antialias and align_corners:
        raise ValueError("antialias cannot be combined with align_corners")
    if size is None:
        size = list(map(_scaled, lengths, each_axis("scale_factor", scale_factor, len(lengths))))
    pairs, cubic = zip(lengths, sizes_argument("size", size, len(lengths)), strict=True), mode.endswith("cubic")
    if mode in NEAREST_MODES:
        return [tables.nearest(*pair, centred=mode == "nearest-exact") for pair in pairs]
    if antialias:
        return [tables.antialiasing(*pair, cubic) for pair in pairs]
    return [tables.interpolating(*pair, cubic, align_corners) for pair in pairs]


def _plan_nearest(program: Program, x: View, out: View | None, layout: Any, *options: Any) -> list[View]:
    order, taps, shape = separable.fitted(x, layout, resizing, options)
    y = arrays.result_or_out(program, out, shape, x.dtype.newbyteorder("="))
    lowering.copy_picked(program, order.view_in(x), taps, order.view_in(y))
    return [y]


def interpolate(
    x: Array,
    size: PerAxis | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    layout: str = "channels_first",
    out: Array | None = None,
) -> Array:
    """Resize to `size`, or to `floor(L * scale_factor)`. Coordinates come from the two sizes alone.

    `mode` is "nearest", "nearest-exact", "linear" or "cubic"; the nearest modes keep the type of `x`.
    `align_corners` maps the first and last elements onto each other. `antialias` widens the filter when shrinking.
    """
    options = (layout, size, scale_factor, mode, align_corners, antialias)
    if isinstance(mode, str) and mode in NEAREST_MODES:
        return call(_plan_nearest, {"x": x, "out": out}, options)[0]
    return separable.forward(x, out, resizing, *options)


def interpolate_backward(
    dy: Array,
    x: Array,
    size: PerAxis | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    layout: str = "channels_first",
) -> Array:
    """The gradient of `interpolate`. `x` may be a shape tuple."""
    return separable.backward(dy, x, resizing, layout, size, scale_factor, mode, align_corners, antialias)
