"""Convolution, its gradients and its transpose, on Dask arrays."""

from collections.abc import Callable
from typing import Any

from nbconv.core.program import Array
from nbconv.core.views import DType
from nbconv.dispatch import arrays
from nbconv.dispatch.options import wanted_gradients
from nbconv.interop.chunked.convolver import LazyConvolver, bias_gradient
from nbconv.interop.chunked.grid import Builder
from nbconv.interop.chunked.operands import lazy, lazy_or_stand_in, optional, view, views
from nbconv.ops.conv.plain import ConvGrads, checked_conv
from nbconv.ops.conv.transposed import checked_transpose
from nbconv.ops.prepared import checked_activation, checked_residual


def _convolver(x: Array, w: Array, bias: Array | None, options: dict[str, Any]) -> LazyConvolver:
    w_view, bias_view = views(w, bias)
    _, _, spec = checked_conv(w_view, bias_view, options)
    return LazyConvolver(Builder(spec.layout, arrays.real_type(x.dtype)), w, spec, spec.geometry("x", view(x).shape))


def _finished(
    builder: Builder,
    multiply: Callable[..., Array],
    x: Array,
    dtype: DType,
    bias: Array | None,
    residual: Any,
    activation: Any,
) -> Array:
    applied = checked_activation(activation, dtype)
    if residual is None:
        return multiply(x, dtype, None, bias, applied)
    sums, residual = multiply(x, builder.working(dtype)), lazy("residual", residual)
    checked_residual("residual", view(residual), view(sums))
    return builder.added([sums, residual], dtype, bias, applied)


def conv(x: Any, w: Any, bias: Any, activation: Any = None, residual: Any = None, **options: Any) -> Array:
    x, w, bias = lazy("x", x), optional("w", w), optional("bias", bias)
    convolver, dtype = _convolver(x, w, bias, options), arrays.result_type(view(x), *views(w, bias))
    return _finished(convolver.builder, convolver.forward, x, dtype, bias, residual, activation)


def conv_backward(dy: Any, x: Any, w: Any, bias: Any, wrt: Any, **options: Any) -> ConvGrads:
    wanted = wanted_gradients(wrt, ConvGrads._fields)
    arrays.require_values("x", x, "w", wanted)
    dy, w, bias = optional("dy", dy), optional("w", w), optional("bias", bias)
    x = lazy_or_stand_in("x", x, dy, w)
    convolver = _convolver(x, w, bias, options)
    builder, shape = convolver.builder, convolver.spec.layout.shape_out(convolver.geometry.output_shape)
    arrays.check_gradient("dy", views(dy)[0], shape, arrays.result_type(view(x), *views(w, bias)))
    dx = None
    if "x" in wanted:
        dx = convolver.input_gradient(dy, arrays.floating(x.dtype), builder.chunks(x)[2:])
        dx = builder.chunked_like(dx, x)
    return ConvGrads(
        dx,
        convolver.weight_gradient(x, dy) if "w" in wanted else None,
        bias_gradient(builder, bias, dy) if bias is not None and "bias" in wanted else None,
    )


def conv_transpose(x: Any, w: Any, bias: Any, activation: Any = None, residual: Any = None, **options: Any) -> Array:
    x, w, bias = lazy("x", x), optional("w", w), optional("bias", bias)
    w_view, bias_view = views(w, bias)
    _, _, spec = checked_transpose(w_view, bias_view, options)
    builder, dtype = Builder(spec.layout, arrays.real_type(x.dtype)), arrays.result_type(view(x), w_view, bias_view)
    convolver = LazyConvolver(builder, w, spec.conv, spec.geometry(view(x).shape), conjugated=True)
    return _finished(builder, convolver.input_gradient, x, dtype, bias, residual, activation)
