"""The CPU's `Program`."""

from nbconv.cpu.argmax import argmax
from nbconv.cpu.columns import col2im, im2col
from nbconv.cpu.combine import combine, reduce
from nbconv.cpu.conv import conv, conv_and_halve, conv_input_gradient, conv_weight_gradient
from nbconv.cpu.gemm import gemm, integer_gemm
from nbconv.cpu.indexed import check_indices, move_indexed
from nbconv.cpu.lrn import lrn
from nbconv.cpu.resample import resample
from nbconv.cpu.steps import Steps
from nbconv.cpu.sums import channel_sums


class CpuProgram(Steps):
    conv = conv
    conv_and_halve = conv_and_halve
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
