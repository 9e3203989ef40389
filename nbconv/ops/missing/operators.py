"""The operators that can omit missing values: what each refuses, and its lines."""

import math
from collections.abc import Callable
from contextvars import Context
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.program import Array, Program
from nbconv.core.shapes import ZEROS, Shape
from nbconv.core.tables import EXACT_TAPS
from nbconv.core.views import DType, View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import call
from nbconv.dispatch.options import Layout, flag, layout_named, per_axis
from nbconv.ops import rounding
from nbconv.ops.conv.plain import checked_conv
from nbconv.ops.interpolate import resizing
from nbconv.ops.missing.lines import Line
from nbconv.ops.missing.tiles import Omission, add_steps
from nbconv.ops.pooling.average import adaptive_windows
from nbconv.ops.separable import spatial_lengths
from nbconv.ops.windows import CONV_OPTIONS, Window

Function = Callable[..., Any]
Options = dict[str, Any]

_FLOAT64 = np.dtype(np.float64)
# Times a small value, a lesser weight would lose its digits in float32.
_FAINT_WEIGHT = 1e-25


class Checked(NamedTuple):
    omission: Omission
    layout: Layout
    shape: Shape  # of the result, in that layout
    dtype: DType
    real: DType


def check_options(options: Options) -> None:
    """What is refused whether or not anything is missing."""
    if flag("return_indices", options.get("return_indices", False)):
        raise ValueError('return_indices cannot be used with nan_policy="omit", where a window may have no maximum')
    mode, algorithm = options.get("mode"), options.get("algorithm")
    if isinstance(mode, str) and mode.endswith("cubic"):
        raise ValueError(f'nan_policy="omit" takes no negative weights, which mode {mode!r} has; use "linear"')
    if isinstance(algorithm, str) and algorithm in ("winograd", "fft"):
        raise ValueError(f'algorithm {algorithm!r} cannot tell small weights from none, as nan_policy="omit" must')


def has_faint_weights(w: Array) -> bool:
    """It also refuses negative ones. Those on a GPU are fetched."""
    weights = arrays.intake_anywhere("w", w)
    weights = weights if isinstance(weights, np.ndarray) else arrays.host_copy("w", weights)
    if weights.dtype.kind == "c" or not 0 <= weights.min(initial=0) <= weights.max(initial=0) < math.inf:
        raise ValueError('with nan_policy="omit", w must be real, finite and not negative')
    return float(weights.min(initial=1, where=weights > 0)) < _FAINT_WEIGHT


def on_no_samples(function: Function, shape: Shape, dtype: DType, /, **arguments: Any) -> Any:
    """The result for an empty batch of samples of this shape: it checks all options, and gives the result's form."""
    # In a context of its own, it is run even while a call is being explained.
    return Context().run(function, np.empty((0, *shape), dtype), **arguments)


def window_of(rank: int, options: Options, kernel: Shape | None = None) -> Window:
    """For the options of any operator with a sliding window. A convolution gives its `kernel`."""
    if kernel is None:
        kernel = per_axis("kernel_size", options["kernel_size"], rank)
    stride = kernel if options["stride"] is None else options["stride"]
    dilation, padding_mode = options.get("dilation", 1), options.get("padding_mode", "zeros")
    return Window.parse(kernel, stride, options["padding"], dilation, padding_mode)


def _sliding(window: Window, lengths: Shape, ceil_mode: bool, counts_zeros: bool) -> tuple[Line, ...]:
    axes = [window.axis("x", number, length, ceil_mode) for number, length in enumerate(lengths)]
    return tuple(
        Line.sliding(axis, window.pads(number, axis.input_size) if counts_zeros or axis.mode != ZEROS else (0, 0))
        for number, axis in enumerate(axes)
    )


def _resampling_lines(lengths: Shape, options: Options) -> tuple[Line, ...]:
    if "kernel_size" in options:
        window = window_of(len(lengths), options)
        return _sliding(window, lengths, bool(options["ceil_mode"]), bool(options.get("count_include_pad")))
    if "output_size" in options:
        return tuple(map(Line.of, adaptive_windows(lengths, options["output_size"])))
    own = {name: value for name, value in options.items() if name not in ("layout", "dtype")}
    return tuple(map(Line.of, resizing(lengths, **own)))


def _checked_conv(x: View, w: View | None, bias: View | None, is_faint: bool, options: Options) -> Checked:
    w, bias, spec = checked_conv(w, bias, [options[name] for name in CONV_OPTIONS])
    geometry, layout = spec.geometry("x", x.shape), spec.layout
    if bias and bias.is_complex and not x.is_complex:
        raise TypeError(f'with nan_policy="omit", bias must be real, as x is; got {bias.dtype}')
    # The faster algorithms' errors go with the whole weight, and would swamp a small weight that is present.
    spec = spec._replace(algorithm="direct") if spec.algorithm == "auto" else spec
    omission = Omission(_sliding(spec.window, geometry.input_shape[2:], False, True), spec)
    real = _FLOAT64 if is_faint else arrays.real_type(x.dtype)
    return Checked(omission, layout, layout.shape_out(geometry.output_shape), arrays.floating(x.dtype), real)


def _checked_resampling(function: Function, x: View, options: Options) -> Checked:
    layout = layout_named(options["layout"])
    lengths = spatial_lengths("x", x.shape, layout)
    on_no_samples(function, (1, *lengths), x.dtype, **options | {"layout": "channels_first"})
    lines, take_max = _resampling_lines(lengths, options), "max" in function.__name__
    dtype = rounding.result_type(x.dtype, options.get("dtype"))
    real = rounding.working_type(x.dtype, dtype)
    if not take_max and math.prod(line.taps.windows.longest for line in lines if line.taps.windows) > EXACT_TAPS:
        real = _FLOAT64  # Only it holds the sum of a long window exactly.
    shape = layout.shape_out((*layout.shape_in(x.shape)[:2], *(line.size for line in lines)))
    divisor = None if options.get("divisor") is None else float(options["divisor"])
    return Checked(Omission(lines, None, take_max, divisor), layout, shape, dtype, real)


def checked(
    function: Function, x: View, w: View | None, bias: View | None, is_faint: bool, options: Options
) -> Checked:
    """For the plain operator `function`, with all its options."""
    if "groups" in options:
        return _checked_conv(x, w, bias, is_faint, options)
    return _checked_resampling(function, x, options)


def _plan(
    program: Program,
    x: View,
    mask: View | None,
    w: View | None,
    bias: View | None,
    out: View | None,
    function: Function,
    is_faint: bool,
    *options: tuple[str, Any],
) -> list[View]:
    omission, layout, shape, dtype, program.real = checked(function, x, w, bias, is_faint, dict(options))
    y, bias = arrays.result_or_out(program, out, shape, dtype), bias[None] if bias and not bias.ndim else bias
    add_steps(program, omission, layout.view_in(x), mask and layout.view_in(mask), w, bias, layout.view_in(y))
    return [y]


def omitting(
    function: Function,
    is_faint: bool,
    x: Array,
    mask: Array | None = None,
    w: Array | None = None,
    bias: Array | None = None,
    out: Array | None = None,
    **options: Any,
) -> Array:
    """As `function(x, ...)`, without what is NaN or under the mask."""
    if options.get("dtype") is not None:
        options["dtype"] = rounding.dtype_named(options["dtype"]).name  # A plan is kept only for plain options.
    operands = {"x": x, "mask": mask, "w": w, "bias": bias, "out": out}
    return call(_plan, operands, (function, is_faint, *options.items()))[0]
