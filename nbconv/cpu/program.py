"""The CPU's `Program`."""

from nbconv.cpu.conv.bias_gradient import channel_sums
from nbconv.cpu.conv.passes import conv, conv_and_halve, conv_phases, conv_weight_gradient, filter_by_fft
from nbconv.cpu.elementwise import combine, evaluate
from nbconv.cpu.filters.plan import apply_filter
from nbconv.cpu.gemm.blocked import gemm
from nbconv.cpu.gemm.integers import integer_gemm
from nbconv.cpu.lrn import lrn
from nbconv.cpu.missing import separate
from nbconv.cpu.reductions import check_indices, fold, reduce
from nbconv.cpu.resample.columns import col2im, im2col
from nbconv.cpu.resample.indexed import move_indexed
from nbconv.cpu.resample.wide import argmax, resample, resample_rounded
from nbconv.cpu.runtime.steps import Steps


class CpuProgram(Steps):
    tile_elements = 1 << 18

    conv = conv
    conv_and_halve = conv_and_halve
    conv_phases = conv_phases
    conv_weight_gradient = conv_weight_gradient
    channel_sums = channel_sums
    resample = resample
    resample_rounded = resample_rounded
    argmax = argmax
    filter = apply_filter
    filter_by_fft = filter_by_fft
    separate = separate
    check_indices = check_indices
    move_indexed = move_indexed
    lrn = lrn
    im2col = im2col
    col2im = col2im
    gemm = gemm
    integer_gemm = integer_gemm
    reduce = reduce
    combine = combine
    evaluate = evaluate
    fold = fold

    def maxima_gradient(self, *_: object) -> bool:
        """A few channels at a time stay in the cache, so that is no slower."""
        return False
