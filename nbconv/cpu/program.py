"""The CPU's `Program`."""

from nbconv.cpu.conv.bias_gradient import channel_sums
from nbconv.cpu.conv.passes import conv, conv_and_halve, conv_phases, conv_weight_gradient
from nbconv.cpu.elementwise import combine, reduce, softmax
from nbconv.cpu.gemm.blocked import gemm, integer_gemm
from nbconv.cpu.lrn import lrn
from nbconv.cpu.resample.columns import col2im, im2col
from nbconv.cpu.resample.indexed import check_indices, move_indexed
from nbconv.cpu.resample.wide import argmax, resample
from nbconv.cpu.runtime.steps import Steps


class CpuProgram(Steps):
    conv = conv
    conv_and_halve = conv_and_halve
    conv_phases = conv_phases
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
