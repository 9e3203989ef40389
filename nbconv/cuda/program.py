"""The GPU's `Program`."""

from nbconv.cuda.combine import combine
from nbconv.cuda.conv import conv, conv_input_gradient, conv_weight_gradient
from nbconv.cuda.indexed import check_indices, move_indexed
from nbconv.cuda.lrn import lrn
from nbconv.cuda.products import channel_sums, gemm, integer_gemm, reduce
from nbconv.cuda.resample import argmax, col2im, im2col, resample
from nbconv.cuda.softmax import softmax
from nbconv.cuda.steps import Steps


class CudaProgram(Steps):
    conv = conv
    conv_input_gradient = conv_input_gradient
    conv_weight_gradient = conv_weight_gradient
    channel_sums = channel_sums
    resample = resample
    argmax = argmax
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
