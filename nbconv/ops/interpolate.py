"""Resizing by nearest, linear or cubic interpolation, or by the means of areas."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from nbconv.core import lowering, tables
from nbconv.core.program import Array, Program
from nbconv.core.shapes import CIRCULAR, Shape
from nbconv.core.tables import Taps
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import call
from nbconv.dispatch.operators import define, run
from nbconv.dispatch.options import (
    DEFAULT_LAYOUT,
    LARGEST_SIZE,
    Axes,
    PerAxis,
    choice,
    each_axis,
    flag,
    real_number,
    sizes_argument,
)
from nbconv.ops import rounding, separable
from nbconv.ops.borders import Border, Bordered, Map
from nbconv.ops.descriptions import documented
from nbconv.ops.omit.lines import Line
from nbconv.ops.omit.planner import resampling_omission

NEAREST_MODES = ("nearest", "nearest-exact")
_FILTERS = ("linear", "bilinear", "trilinear", "cubic", "bicubic")
_MODES = (*NEAREST_MODES, *_FILTERS, "conservative")


def _scaled(length: int, factor: Any) -> int:
    exact = length * real_number("scale_factor", factor)
    # A factor such as 15 / 11 may have been rounded to just under the value that was meant.
    slack = 2 * float(np.finfo(np.float32 if isinstance(factor, np.float32) else np.float64).eps)
    if not 1 <= exact * (1 + slack) < LARGEST_SIZE + 1:
        raise ValueError(
            f"scale_factor {factor} turns length {length} into {exact}; sizes are from 1 to {LARGEST_SIZE}"
        )
    return math.ceil(exact) if math.ceil(exact) - exact <= exact * slack else math.floor(exact)


def _is_circular(padding_mode: Any) -> bool:
    if padding_mode is None or (isinstance(padding_mode, str) and padding_mode in ("circular", "wrap")):
        return padding_mode is not None
    error = ValueError if isinstance(padding_mode, str) else TypeError
    raise error(f"padding_mode must be None or 'circular' along each axis, got {padding_mode!r}")


def _resizing_axis(length: int, size: int, circular: bool, mode: str, align_corners: bool, antialias: bool) -> Map:
    # Only the filters reach past the ends.
    if mode in NEAREST_MODES:
        return tables.nearest(length, size, centred=mode == "nearest-exact")
    if mode == "conservative":
        return tables.overlap_means(length, size)
    taps: Taps
    if antialias:
        taps = tables.Antialiasing(length, size, mode.endswith("cubic"), padded=circular)
    else:
        taps = tables.interpolating(length, size, mode.endswith("cubic"), align_corners, padded=circular)
    width = (taps.input_size - length) // 2
    return Bordered(Border(length, width, width, CIRCULAR), taps) if circular else taps


def resizing(
    lengths: Shape,
    size: Any,
    scale_factor: Any,
    mode: Any,
    align_corners: Any,
    antialias: Any,
    padding_mode: Any = None,
) -> list[Map]:
    mode = choice("mode", mode, _MODES)
    align_corners, antialias = flag("align_corners", align_corners), flag("antialias", antialias)
    if (size is None) == (scale_factor is None):
        raise ValueError("give exactly one of size and scale_factor")
    if mode not in _FILTERS and (antialias or align_corners):
        raise ValueError(f"antialias and align_corners need a linear or cubic mode, got {mode!r}")
    if antialias and align_corners:
        raise ValueError("antialias cannot be combined with align_corners")
    if size is None:
        size = list(map(_scaled, lengths, each_axis("scale_factor", scale_factor, len(lengths))))
    sizes = sizes_argument("size", size, len(lengths))
    circular = map(_is_circular, each_axis("padding_mode", padding_mode, len(lengths)))
    return [
        _resizing_axis(*axis, mode, align_corners, antialias) for axis in zip(lengths, sizes, circular, strict=True)
    ]


def _plan_nearest(
    program: Program, x: View, out: View | None, build: separable.Build, layout: Any, **options: Any
) -> list[View]:
    order, taps, shape = separable.fitted(x, layout, build, options)
    y = arrays.result_or_out(program, out, shape, x.dtype.newbyteorder("="))
    lowering.copy_picked(program, order.view_in(x), cast(Sequence[Taps], taps), order.view_in(y))
    return [y]


def _forward(x: Array, out: Array | None, dtype: Any, **options: Any) -> Array:
    is_nearest = isinstance(options["mode"], str) and options["mode"] in NEAREST_MODES
    if is_nearest and (dtype is None or rounding.is_kept(arrays.intake_anywhere("x", x).dtype, dtype)):
        return call(_plan_nearest, {"x": x, "out": out}, options | {"build": resizing})[0]
    return separable.forward(resizing, x, out, dtype, **options)


def resample(x: Array, maps: Sequence[Taps], only_picks: bool, layout: str) -> Array:
    """Resize by a table for each spatial axis, where no mode of `interpolate` will do. The type is kept."""
    build, options = separable.Tables(maps), {"layout": layout, "name": "resample"}
    if only_picks:
        return call(_plan_nearest, {"x": x, "out": None}, options | {"build": build})[0]
    return separable.forward(build, x, None, x.dtype, **options)


def _lines(lengths: Shape, **options: Any) -> Sequence[Line]:
    return list(map(Line.of, resizing(lengths, **options)))


@documented
def interpolate(
    x: Array,
    size: PerAxis | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    padding_mode: str | Sequence[str | None] | None = None,
    dtype: Any = None,
    layout: str = DEFAULT_LAYOUT,
    out: Array | None = None,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """Resize an array along its spatial axes.

    Where an output lies among the inputs follows from the two lengths alone. Output `o` of `n` lies at `(o + 0.5) * L /
    n - 0.5`.

    Parameters
    ----------
    {x}
    size : int or sequence of int, optional
        The result's length: one for all spatial axes, or one for each.
    scale_factor : float or sequence of float, optional
        In the place of `size`, asks for a length of `floor(L * scale_factor)`.
    mode : {"linear", "cubic", "nearest", "nearest-exact", "conservative"}, optional
        "nearest" copies element `floor(o * L / n)`, and "nearest-exact" the one under the output's centre.
        "conservative" weighs each input by its overlap with the output, and so keeps the mean. "bilinear", "trilinear"
        and "bicubic" also work.
    align_corners : bool, optional
        Whether the first and last outputs lie on the first and last inputs. It is for the linear and cubic modes.
    antialias : bool, optional
        Whether to widen the linear or cubic filter when shrinking. It cannot be combined with `align_corners`.
    padding_mode : {None, "circular"} or sequence of those, optional
        Along a "circular" axis the filter wraps round, as longitude does. By default the edge is repeated.
    {dtype}
    {layout}
    {out}
    {axes}
    {nan_policy}

    Returns
    -------
    array
        Unless `dtype` says otherwise, the nearest modes keep the type of `x`, and the others give floats.

    See Also
    --------
    interpolate_backward, adaptive_avg_pool, unpool

    Examples
    --------
    >>> nbconv.interpolate([0.0, 4.0], scale_factor=2, layout="spatial")
    array([0., 1., 3., 4.])
    >>> nbconv.interpolate(np.ones((480, 640, 3), np.uint8), (120, 160), axes=(0, 1), dtype=np.uint8).shape
    (120, 160, 3)
    """
    return run(
        _INTERPOLATE,
        x,
        size,
        scale_factor,
        mode,
        align_corners,
        antialias,
        padding_mode,
        dtype,
        layout,
        out,
        axes,
        nan_policy,
    )


@documented
def interpolate_backward(
    dy: Array,
    x: Array,
    size: PerAxis | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    padding_mode: str | Sequence[str | None] | None = None,
    dtype: Any = None,
    layout: str = DEFAULT_LAYOUT,
    axes: Axes = None,
) -> Array:
    """The gradient of `interpolate`, given the gradient of its result.

    Parameters
    ----------
    {dy}
    {x_or_shape}
    size, scale_factor, mode, align_corners, antialias, padding_mode, dtype, layout, axes
        As in `interpolate`.

    Returns
    -------
    array
        The gradient of `x`, which has its shape.

    See Also
    --------
    interpolate

    Examples
    --------
    >>> nbconv.interpolate_backward([1.0, 0.0, 0.0, 4.0], (2,), 4, layout="spatial")
    array([1., 4.])
    """
    return run(
        _INTERPOLATE_BACKWARD,
        dy,
        x,
        size,
        scale_factor,
        mode,
        align_corners,
        antialias,
        padding_mode,
        dtype,
        layout,
        axes,
    )


_INTERPOLATE_BACKWARD = define(interpolate_backward, partial(separable.backward, resizing))
_INTERPOLATE = define(
    interpolate,
    _forward,
    gradient=_INTERPOLATE_BACKWARD,
    omission=partial(resampling_omission, _lines),
    chunked="resampling:interpolate",
)
