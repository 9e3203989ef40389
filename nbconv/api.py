"""The public surface, with every operator routed by array type. Whatever is listed here stays supported."""

from nbconv.dispatch.explain import explain
from nbconv.dispatch.routes import routed, with_axes
from nbconv.interop.transforms import lrn_derivatives, maxima_derivatives
from nbconv.ops import columns
from nbconv.ops import gemm as products
from nbconv.ops import interpolate as resizing
from nbconv.ops import lrn as normalising
from nbconv.ops.conv import plain, transposed
from nbconv.ops.conv.plain import Conv, ConvGrads, conv_shape
from nbconv.ops.conv.transposed import ConvTranspose, conv_transpose_shape
from nbconv.ops.gemm import GemmGrads
from nbconv.ops.linear_operator import conv_operator
from nbconv.ops.octave import layer
from nbconv.ops.octave.layer import OctaveConv, OctaveGrads, OctaveWeights
from nbconv.ops.pooling import average, maximum
from nbconv.ops.pooling.average import pool_shape

__all__ = [
    "Conv",
    "ConvGrads",
    "ConvTranspose",
    "GemmGrads",
    "OctaveConv",
    "OctaveGrads",
    "OctaveWeights",
    "adaptive_avg_pool",
    "adaptive_avg_pool_backward",
    "adaptive_max_pool",
    "adaptive_max_pool_backward",
    "avg_pool",
    "avg_pool_backward",
    "col2im",
    "col2im_backward",
    "conv",
    "conv_backward",
    "conv_operator",
    "conv_shape",
    "conv_transpose",
    "conv_transpose_backward",
    "conv_transpose_shape",
    "explain",
    "gemm",
    "gemm_backward",
    "im2col",
    "im2col_backward",
    "interpolate",
    "interpolate_backward",
    "lrn",
    "lrn_backward",
    "max_pool",
    "max_pool_backward",
    "max_unpool",
    "max_unpool_backward",
    "octave_conv",
    "octave_conv_backward",
    "pool_shape",
    "unpool",
    "unpool_backward",
]

# The operator, its gradient, and its form for Dask; and if it is not linear, its other derivatives.
conv = with_axes(plain.conv, plain.conv_backward, "conv:conv", omits=True)
conv_transpose = with_axes(transposed.conv_transpose, transposed.conv_transpose_backward, "conv:conv_transpose")
octave_conv = routed(layer.octave_conv, layer.octave_conv_backward, "octave:octave_conv")
im2col = routed(columns.im2col, columns.im2col_backward)
col2im = routed(columns.col2im, columns.col2im_backward)
gemm = routed(products.gemm, products.gemm_backward)
max_pool = with_axes(
    maximum.max_pool,
    maximum.max_pool_backward,
    "resampling:max_pool",
    omits=True,
    tangent=maxima_derivatives.max_pool_tangent,
)
adaptive_max_pool = with_axes(
    maximum.adaptive_max_pool,
    maximum.adaptive_max_pool_backward,
    "resampling:adaptive_max_pool",
    omits=True,
    tangent=maxima_derivatives.adaptive_max_pool_tangent,
)
max_unpool = routed(maximum.max_unpool, maximum.max_unpool_backward)
avg_pool = with_axes(average.avg_pool, average.avg_pool_backward, "resampling:avg_pool", omits=True)
adaptive_avg_pool = with_axes(
    average.adaptive_avg_pool, average.adaptive_avg_pool_backward, "resampling:adaptive_avg_pool", omits=True
)
unpool = with_axes(average.unpool, average.unpool_backward, "resampling:unpool")
interpolate = with_axes(resizing.interpolate, resizing.interpolate_backward, "resampling:interpolate", omits=True)
lrn = routed(
    normalising.lrn,
    normalising.lrn_backward,
    "lrn:lrn",
    tangent=lrn_derivatives.tangent,
    curvature=lrn_derivatives.Expansion,
)

conv_backward = with_axes(plain.conv_backward, None, "conv:conv_backward")
conv_transpose_backward = with_axes(transposed.conv_transpose_backward)
octave_conv_backward = routed(layer.octave_conv_backward, None, "octave:octave_conv_backward")
im2col_backward = routed(columns.im2col_backward)
col2im_backward = routed(columns.col2im_backward)
gemm_backward = routed(products.gemm_backward)
max_pool_backward = with_axes(maximum.max_pool_backward)
adaptive_max_pool_backward = with_axes(maximum.adaptive_max_pool_backward)
max_unpool_backward = routed(maximum.max_unpool_backward)
avg_pool_backward = with_axes(average.avg_pool_backward)
adaptive_avg_pool_backward = with_axes(average.adaptive_avg_pool_backward)
unpool_backward = with_axes(average.unpool_backward)
interpolate_backward = with_axes(resizing.interpolate_backward)
lrn_backward = routed(normalising.lrn_backward)

Conv.__call__ = routed(Conv.__call__, None, "conv:conv")  # type: ignore[method-assign]
ConvTranspose.__call__ = routed(ConvTranspose.__call__, None, "conv:conv_transpose")  # type: ignore[method-assign]
OctaveConv.__call__ = routed(OctaveConv.__call__, None, "octave:octave_conv")  # type: ignore[method-assign]

# Pickles name things by their module, and only the package's own name is promised to last.
for _public in (
    *(Conv, ConvTranspose, OctaveConv, OctaveWeights, ConvGrads, GemmGrads, OctaveGrads),
    *(conv_operator, conv_shape, conv_transpose_shape, pool_shape, explain),
):
    _public.__module__ = "nbconv"
