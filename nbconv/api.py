"""The public names. Whatever is listed here stays supported."""

from nbconv.dispatch.explain import explain
from nbconv.graph.fused import fuse
from nbconv.graph.plan import Plan
from nbconv.ops.columns import col2im, col2im_backward, im2col, im2col_backward
from nbconv.ops.conv.plain import Conv, ConvGrads, conv, conv_backward, conv_shape
from nbconv.ops.conv.transposed import ConvTranspose, conv_transpose, conv_transpose_backward, conv_transpose_shape
from nbconv.ops.gemm import GemmGrads, gemm, gemm_backward
from nbconv.ops.interpolate import interpolate, interpolate_backward
from nbconv.ops.linear_operator import conv_operator
from nbconv.ops.lrn import lrn, lrn_backward
from nbconv.ops.octave.layer import OctaveConv, OctaveGrads, OctaveWeights, octave_conv, octave_conv_backward
from nbconv.ops.pooling.average import (
    adaptive_avg_pool,
    adaptive_avg_pool_backward,
    avg_pool,
    avg_pool_backward,
    pool_shape,
    unpool,
    unpool_backward,
)
from nbconv.ops.pooling.maximum import (
    adaptive_max_pool,
    adaptive_max_pool_backward,
    max_pool,
    max_pool_backward,
    max_unpool,
    max_unpool_backward,
)

__all__ = [
    "Conv",
    "ConvGrads",
    "ConvTranspose",
    "GemmGrads",
    "OctaveConv",
    "OctaveGrads",
    "OctaveWeights",
    "Plan",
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
    "fuse",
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

# Pickles name things by their module, and only the package's own name is promised to last.
for _name in __all__:
    globals()[_name].__module__ = "nbconv"
