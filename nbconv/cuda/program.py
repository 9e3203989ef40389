"""The GPU's `Program`."""

from nbconv.cuda.contraction.conv import conv, conv_phases, conv_weight_gradient
from nbconv.cuda.contraction.products import channel_sums, gemm, integer_gemm, reduce
from nbconv.cuda.elementwise import combine
from nbconv.cuda.filters.plan import apply_filter
from nbconv.cuda.formulas import evaluate, fold
from nbconv.cuda.lrn import lrn
from nbconv.cuda.missing import separate
from nbconv.cuda.resample.indexed import check_indices, move_indexed
from nbconv.cuda.resample.separable import argmax, col2im, im2col, maxima_gradient, resample
from nbconv.cuda.runtime.steps import Steps


class CudaProgram(Steps):
    tile_elements = 1 << 30  # as many as memory allows, since each tile costs launches

    conv = conv
    conv_phases = conv_phases
    conv_weight_gradient = conv_weight_gradient
    channel_sums = channel_sums
    resample = resample
    argmax = argmax
    maxima_gradient = maxima_gradient
    filter = apply_filter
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

    def conv_and_halve(self, *_: object) -> None:
        """No kernel here does both."""

    def resample_rounded(self, *_: object) -> bool:
        """No kernel here rounds as it stores."""
        return False

    def filter_by_fft(self, *_: object) -> bool:
        """There is no FFT here."""
        return False
