"""What is exported stays supported, so the list is pinned."""

import nbconv


def test_public_names():
    differentiable = "conv conv_transpose octave_conv im2col col2im gemm max_pool avg_pool adaptive_max_pool"
    differentiable += " adaptive_avg_pool unpool max_unpool interpolate lrn"
    others = "conv_shape conv_transpose_shape pool_shape Conv ConvTranspose OctaveConv OctaveWeights"
    others += " ConvGrads OctaveGrads GemmGrads conv_operator explain fuse Plan"
    backwards = [f"{name}_backward" for name in differentiable.split()]
    assert sorted(nbconv.__all__) == sorted([*differentiable.split(), *backwards, *others.split()])
