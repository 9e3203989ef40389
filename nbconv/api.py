"""The public surface, with every operator routed by array type. Whatever is listed here stays supported."""

from nbconv.interop.routing import routed
from nbconv.ops.columns import col2im, col2im_backward, im2col, im2col_backward
from nbconv.ops.conv import Conv, ConvGrads, conv, conv_backward, conv_shape
from nbconv.ops.conv_transpose import ConvTranspose, conv_transpose, conv_transpose_backward, conv_transpose_shape
from nbconv.ops.gemm import GemmGrads, gemm, gemm_backward
from nbconv.ops.interpolate import interpolate, interpolate_backward
from nbconv.ops.linear_operator import conv_operator
from nbconv.ops.lrn import lrn, lrn_backward
from nbconv.ops.max_pool import (
    adaptive_max_pool,
    adaptive_max_pool_backward,
    max_pool,
    max_pool_backward,
    max_unpool,
    max_unpool_backward,
)
from nbconv.ops.octave import OctaveConv, OctaveGrads, OctaveWeights, octave_conv, octave_conv_backward
from nbconv.ops.pool import (
    adaptive_avg_pool,
    adaptive_avg_pool_backward,
    avg_pool,
    avg_pool_backward,
    pool_shape,
    unpool,
    unpool_backward,
)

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

for _name in __all__:
    _public = globals()[_name]
    if _public in (Conv, ConvTranspose, OctaveConv):
        _public.__call__ = routed(_public.__call__)
    elif _name.endswith("_backward") or f"{_name}_backward" in __all__:
        _public = globals()[_name] = routed(_public, globals().get(f"{_name}_backward"))
    # Pickles name things by their module, and only the package's own name is promised to last.
    _public.__module__ = "nbconv"
