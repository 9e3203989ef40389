"""Convolution: the function, its gradients, its shape rule and its prepared layer."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nbconv import arrays
from nbconv.backend import host_backend
from nbconv.ops.convolver import Convolver, as_gradient_of, bias_gradient, bias_values, intake_bias
from nbconv.ops.prepared import PreparedLayer, snapshot, wants_relu
from nbconv.ops.windows import ConvSpec
from nbconv.options import Padding, PerAxis, wanted_gradients
from nbconv.primitives import Array, Epilogue


class ConvGrads(NamedTuple):
    """The gradient of each argument; None for an absent bias, or for one left out of `wrt`."""

    x: Array | None
    w: Array | None
    bias: Array | None


def _prepare(w: Array, bias: Array | None, *options: Any) -> tuple[Convolver, Array | None]:
    w = arrays.intake("w", w)
    spec = ConvSpec.parse("w", w.shape, *options)
    return Convolver(host_backend(), w, spec), intake_bias("bias", bias, spec.filters, spec.layout)


def _apply(convolver: Convolver, bias: Array | None, activation: str | None, x: Array, out: Array | None) -> Array:
    x = arrays.intake("x", x)
    geometry, layout = convolver.spec.geometry("x", x.shape), convolver.spec.layout
    real, dtype = arrays.real_type(x.dtype), arrays.result_type(x.dtype, convolver.w, bias)
    relu = wants_relu(activation, dtype)
    y, view = arrays.result_array(
        convolver.backend, layout, geometry.output_shape, dtype, out, x=x, w=convolver.w, bias=bias
    )
    convolver.forward(geometry, layout.view_in(x), view, real, Epilogue(bias_values(bias, view, real), None, relu))
    return y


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
    layout: str = "channels_first",
    algorithm: str = "auto",
    out: Array | None = None,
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
        algorithm: "auto", "direct" or "winograd". Only "direct" keeps each output's rounding error to its own
            window: use it for data with fill values or a huge range.
        out: Where to write the result.

    Returns:
        `(N, M, *sizes)`, in the precision of `x`.
    """
    convolver, bias = _prepare(w, bias, stride, padding, dilation, groups, padding_mode, layout, algorithm)
    return _apply(convolver, bias, None, x, out)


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
    layout: str = "channels_first",
    algorithm: str = "auto",
    wrt: str | Iterable[str] = ("x", "w", "bias"),
) -> ConvGrads:
    """The gradients of `conv`, given the gradient `dy` of its result and the same arguments.

    `wrt` names the gradients to compute. If "w" is not among them, `x` may be a shape tuple.
    """
    wanted = wanted_gradients(wrt, ConvGrads._fields)
    convolver, bias = _prepare(w, bias, stride, padding, dilation, groups, padding_mode, layout, algorithm)
    backend, w, order = convolver.backend, convolver.w, convolver.spec.layout
    dy = arrays.intake("dy", dy)
    x = arrays.intake_or_outline("x", x, arrays.result_type(dy.dtype, w), "w" if "w" in wanted else None)
    geometry, real = convolver.spec.geometry("x", x.shape), arrays.real_type(x.dtype)
    arrays.check_gradient("dy", dy, order.shape_out(geometry.output_shape), arrays.result_type(x.dtype, w, bias))
    dy = order.view_in(dy)

    dx = dw = dbias = None
    if "x" in wanted:
        dx, view = arrays.result_array(backend, order, geometry.input_shape, arrays.floating(x.dtype))
        convolver.input_gradient(geometry, dy, view, real)
    if "w" in wanted:
        dw = as_gradient_of(w, convolver.weight_gradient(geometry, order.view_in(x), dy, real))
    if "bias" in wanted and bias is not None:
        dbias = as_gradient_of(bias, bias_gradient(backend, dy, real))
    return ConvGrads(dx, dw, dbias)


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
    sizes = (None if length is None else spec.window.axis("x", i, length).size for i, length in enumerate(lengths))
    return spec.layout.shape_out((batch, spec.filters, *sizes))


class Conv(PreparedLayer):
    """`conv` with fixed weights, which are copied now and packed once. Call it as `layer(x, out=None)`.

    `activation="relu"` is applied as the result is stored. A layer takes inputs of any size, can be
    pickled, and can be shared between threads.
    """

    def __init__(
        self,
        w: Array,
        bias: Array | None = None,
        *,
        activation: str | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str | Sequence[str] = "zeros",
        layout: str = "channels_first",
        algorithm: str = "auto",
    ) -> None:
        w, bias = snapshot("w", w), snapshot("bias", bias)
        self._convolver, self._bias = _prepare(
            w, bias, stride, padding, dilation, groups, padding_mode, layout, algorithm
        )
        super().__init__(activation, {"w": w, "bias": bias, **self._convolver.spec.plain()})

    def __call__(self, x: Array, out: Array | None = None) -> Array:
        return _apply(self._convolver, self._bias, self._activation, x, out)
