"""The GPU's `Program`."""

from nbconv.cuda.contraction.conv import conv, conv_phases, conv_weight_gradient
from nbconv.cuda.contraction.products import channel_sums, gemm, integer_gemm, reduce
from nbconv.cuda.elementwise import combine
from nbconv.cuda.lrn import lrn
from nbconv.cuda.resample.indexed import check_indices, move_indexed
from nbconv.cuda.resample.rounding import round_into
from nbconv.cuda.resample.separable import argmax, col2im, im2col, maxima_gradient, resample
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.softmax import softmax


class CudaProgram(Steps):
    conv = conv
    conv_phases = conv_phases
    conv_weight_gradient = conv_weight_gradient
    channel_sums = channel_sums
    resample = resample
    argmax = argmax
    maxima_gradient = maxima_gradient
    round_into = round_into
    check_indices = check_indices
    move_indexed = move_indexed
    lrn = lrn
    im2col = im2col
    col2im = col2im
    gemm = gemm
    integer_gemm = integer_gemm
    reduce = reduce
    combine = combine
    softmax = softmax

    def conv_and_halve(self, *_: object) -> None:
        """No kernel here does both."""
