"""Convolution: the function, its gradients, its shape rule and its prepared layer."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from nbconv.core.program import Array, Program
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import Options, Planner, call, views_of
from nbconv.dispatch.operators import define, run
from nbconv.dispatch.options import DEFAULT_LAYOUT, Axes, Padding, PerAxis, wanted_gradients
from nbconv.ops.conv.convolver import Convolver, bias_gradient, checked_bias
from nbconv.ops.conv.omitting import omission_for
from nbconv.ops.omit.tiles import Omission
from nbconv.ops.prepared import ActivationOption, PreparedLayer, fused, run_layer, snapshot
from nbconv.ops.windows import CONV_OPTIONS, ConvSpec


class ConvGrads(NamedTuple):
    """The gradient of each argument; None for an absent bias, or for one left out of `wrt`."""

    x: Array | None
    w: Array | None
    bias: Array | None


def checked_conv(w: View | None, bias: View | None, options: Options) -> tuple[View, View | None, ConvSpec]:
    w = arrays.required("w", w)
    spec = ConvSpec.parse("w", w.shape, **options)
    return w, checked_bias("bias", bias, spec.filters, spec.layout), spec


def _plan_forward(
    program: Program,
    x: View,
    w: View,
    bias: View | None,
    residual: View | None,
    out: View | None,
    prepared: bool | str = False,
    activation: ActivationOption = None,
    adds_to_out: bool = False,
    **options: Any,
) -> list[View]:
    w, bias, spec = checked_conv(w, bias, options)
    geometry, layout, dtype = spec.geometry("x", x.shape), spec.layout, arrays.result_type(x, w, bias)
    y = arrays.result_or_out(program, out, layout.shape_out(geometry.output_shape), dtype)
    epilogue = fused(layout, y, bias, y if adds_to_out else residual, activation)
    Convolver(program, w, spec, prepared).forward(geometry, layout.view_in(x), layout.view_in(y), epilogue)
    return [y]


def _plan_backward(
    program: Program, x: View, dy: View, w: View, bias: View | None, wanted: Sequence[str], **options: Any
) -> list[View | None]:
    w, _, spec = checked_conv(w, bias, options)
    geometry, layout, convolver = spec.geometry("x", x.shape), spec.layout, Convolver(program, w, spec)
    dy = arrays.check_gradient("dy", dy, layout.shape_out(geometry.output_shape), arrays.result_type(x, w, bias))
    dy = layout.view_in(dy)
    dx = dw = None
    if "x" in wanted:
        dx = arrays.gradient_for(program, x)
        convolver.input_gradient(geometry, dy, layout.view_in(dx))
    if "w" in wanted:
        dw = arrays.gradient_for(program, w)
        convolver.weight_gradient(geometry, layout.view_in(x), dy, layout.view_in(dw))
    return [dx, dw, bias_gradient(program, bias, dy) if bias and "bias" in wanted else None]


def forward(planner: Planner, x: Array, w: Array, bias: Array | None, out: Array | None, **options: Any) -> Array:
    return call(planner, {"x": x, "w": w, "bias": bias, "residual": None, "out": out}, options)[0]


def backward(
    planner: Planner, dy: Array, x: Array, w: Array, bias: Array | None, wrt: Any, **options: Any
) -> ConvGrads:
    wanted = wanted_gradients(wrt, ConvGrads._fields)
    arrays.require_values("x", x, "w", wanted)
    operands = {"x": arrays.array_or_stand_in("x", x, dy, w), "dy": dy, "w": w, "bias": bias}
    return ConvGrads(*call(planner, operands, options | {"wanted": wanted}))


def _omission(x: View, w: View | None, bias: View | None, least_weight: float, **options: Any) -> Omission:
    return omission_for(x, *checked_conv(w, bias, options), least_weight)


def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = DEFAULT_LAYOUT,
    algorithm: str = "auto",
    out: Array | None = None,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """Cross-correlate `x`, `(N, C, *spatial)`, with `w`, `(M, C / groups, *kernel)`, over 1 to 5 axes.

    Args:
        bias: One value for each of the `M` output channels.
        stride, dilation: One integer, or one for each spatial axis.
        padding: An integer; one entry for each axis, an integer or `(before, after)`; or "valid", "same" or "full".
        groups: The number of independent groups that the channels are divided into.
        padding_mode: "zeros", "reflect", "symmetric", "replicate" or "circular"; one, or one for each axis.
        layout: "channels_first"; "channels_last", which moves axis 1 of `x`, `w` and the result to the end;
            or "spatial", for a bare image and kernel.
        algorithm: "auto", "direct", "im2col", "winograd" or "fft".
        out: Where to write the result.
        axes: The spatial axes, in order, by number or by xarray's names. Every other is then a batch axis, and the
            kernel is bare, as in `layout="spatial"`.
        nan_policy: "omit" leaves out NaN, masked values and the fill values of a DataArray. A window with none left
            gives NaN. It has no gradient.

    Returns:
        `(N, M, *sizes)`, in the precision of `x`.
    """
    return run(
        _CONV, x, w, bias, stride, padding, dilation, groups, padding_mode, layout, algorithm, out, axes, nan_policy
    )


def conv_backward(
    dy: Array,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = DEFAULT_LAYOUT,
    algorithm: str = "auto",
    wrt: str | Iterable[str] = ("x", "w", "bias"),
    axes: Axes = None,
) -> ConvGrads:
    """The gradients of `conv`, given the gradient `dy` of its result and the same arguments.

    `wrt` names the gradients to compute. If "w" is not among them, `x` may be a shape tuple.
    """
    result: ConvGrads = run(
        _CONV_BACKWARD, dy, x, w, bias, stride, padding, dilation, groups, padding_mode, layout, algorithm, wrt, axes
    )
    return result


def conv_shape(
    x_shape: Sequence[int | None],
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> tuple[int | None, ...]:
    """The shape of `conv`'s result, or the error that it would raise. An unknown batch or size is None."""
    known = arrays.known_shape("w_shape", w_shape)
    spec = ConvSpec.parse("w", known, stride, padding, dilation, groups, padding_mode, layout, algorithm)
    shape = arrays.partial_shape("x_shape", x_shape)
    spec.check_input("x", shape, spec.groups * spec.group_channels)
    batch, _, *lengths = spec.layout.shape_in(shape)
    sizes = (
        None if length is None else spec.window.axis("x", i, length).output_size for i, length in enumerate(lengths)
    )
    return spec.layout.shape_out((batch, spec.filters, *sizes))


class Conv(PreparedLayer):
    """`conv` with fixed weights, which are copied now and packed once.

    `layer(x, out=None, *, residual=None)` gives `activation(conv(x) + bias + residual)`, and `residual` may be `out`.
    `activation` is None, "relu", "relu6", "silu", "leaky_relu" (slope 0.01) or `("leaky_relu", slope)`. A layer takes
    inputs of any size, can be pickled, and can be shared between threads.
    """

    def __init__(
        self,
        w: Array,
        bias: Array | None = None,
        *,
        activation: ActivationOption = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str | Sequence[str] = "zeros",
        layout: str = "channels_first",
        algorithm: str = "auto",
    ) -> None:
        self._weights = {"w": snapshot("w", w), "bias": None if bias is None else snapshot("bias", bias)}
        values = (stride, padding, dilation, groups, padding_mode, layout, algorithm)
        options = dict(zip(CONV_OPTIONS, values, strict=True))
        w_view, bias_view = views_of(self._weights)
        checked_conv(w_view, bias_view, options)
        super().__init__(self._weights, activation, options)

    def __call__(self, x: Array, out: Array | None = None, *, residual: Array | None = None) -> Array:
        return run(_LAYER, self, x, out, residual)


_CONV_BACKWARD = define(conv_backward, partial(backward, _plan_backward), chunked="conv:conv_backward")
_CONV = define(conv, partial(forward, _plan_forward), gradient=_CONV_BACKWARD, omission=_omission, chunked="conv:conv")
_LAYER = define(Conv.__call__, partial(run_layer, _plan_forward), chunked="conv:conv")
