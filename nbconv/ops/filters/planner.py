"""Adds a filter's steps to a program, on either back end."""

import math
from functools import lru_cache

import numpy as np

from nbconv.core.filters import SUM, Filter, Pass
from nbconv.core.formulas import READ
from nbconv.core.program import NO_EPILOGUE, ConvWeights, Program
from nbconv.core.shapes import MAX_RANK, Axis, ConvGeometry, Shape
from nbconv.core.views import DType, View
from nbconv.ops.filters.kinds import ADDED, DIFFERENCE, Description
from nbconv.ops.filters.numerics import numerics
from nbconv.ops.omit.quotients import carefully

_LEAST_CONVOLVED_WORK = 1 << 22  # multiplications; a convolution takes longer to plan than fewer take to do
_MOST_GUARDED_TAPS = 25  # A larger array of weights is summed plainly, which is about twice as fast.
_SHORT_ROW = 16

_kept_numerics = lru_cache(maxsize=64)(numerics)


def checked(description: Description, shape: Shape) -> Description:
    filtered = {axis for chain in description.chains for each in chain for axis in each.axes}
    if max(len(filtered), len(description.chains)) > MAX_RANK:
        raise ValueError(f"at most {MAX_RANK} axes can be filtered, and input has shape {shape}; name fewer in axes")
    return description


def leaves_out(description: Description, data: DType, result: DType, may_be_masked: bool) -> bool:
    """Whether `nan_policy="omit"` can change anything. Raises if it cannot be used."""
    weights = [each.weight_array for chain in description.chains for each in chain if each.weights and each.is_sum]
    is_derivative = description.joining != DIFFERENCE and (len(description.chains) > 1 or description.joining != ADDED)
    if is_derivative or any(w.min() < 0 for w in weights):
        raise ValueError('nan_policy="omit" takes no negative or complex weights, and so no derivatives')
    if not all(np.isfinite(w).all() for w in weights):
        raise ValueError('nan_policy="omit" takes only finite weights')
    lacks_fill = any(each.fill != each.fill for chain in description.chains for each in chain)
    if data.kind in "biu" and not (may_be_masked or lacks_fill) and all(w.any() for w in weights):
        return False
    if result.kind in "biu":
        raise TypeError(f'nan_policy="omit" may give NaN, which {result} cannot hold; pass a floating output')
    return True


def _clipped(rule: Filter, shape: Shape) -> Filter:
    """Twice an axis' length holds every value that the padding can, so a maximum need look no further."""

    def clipped(one: Pass) -> Pass:
        (before, after), most = one.pads[0], 2 * shape[one.axes[0]]
        is_long = one.is_extremum and one.is_box and max(before, after) > most
        return one._replace(pads=((min(before, most), min(after, most)),)) if is_long else one

    if not any(each.is_extremum and max(each.pads[0]) > min(shape) for term in rule.terms for each in term.passes):
        return rule
    return rule._replace(terms=tuple(term._replace(passes=tuple(map(clipped, term.passes))) for term in rule.terms))


def _is_one_sum(rule: Filter, x: View, out: View) -> bool:
    """Whether it is one large array of weights, with nothing that a convolution could not do."""
    one = rule.terms[0].passes[0]
    return (
        len(rule.terms) == len(rule.terms[0].passes) == 1
        and one.skips_zeros
        and out.size * math.prod(one.window) >= _LEAST_CONVOLVED_WORK
        and (
            one.method == SUM
            or rule.whole is not None
            or (len(one.axes) > 1 and math.prod(one.window) > _MOST_GUARDED_TAPS)
        )
        and rule.formula.operation == READ
        and not (one.fill or rule.omits)
        and x.ndim <= MAX_RANK
    )


def _convolve(program: Program, rule: Filter, x: View, out: View, corner: Shape) -> bool:
    """By FFT, or by the kernels of `conv` if no weight is zero. Or decline, and add no step."""
    one = rule.terms[0].passes[0]
    pads = dict.fromkeys(range(x.ndim), (0, 0)) | dict(zip(one.axes, one.pads, strict=True))
    order = list(range(x.ndim))
    if not any(pads[order[-1]]) and x.shape[-1] < _SHORT_ROW:  # Filter a picture's colours as planes.
        order.insert(0, order.pop())
    axes = tuple(
        Axis(x.shape[i], out.shape[i], sum(pads[i]) + 1, before=pads[i][0] - corner[i], mode=one.mode) for i in order
    )
    geometry, weights = ConvGeometry(1, 1, 1, 1, axes), one.weight_array.astype(program.real)
    weights = weights.reshape(1, 1, 1, *(axis.kernel for axis in axes))
    x, out = x.part(rule.terms[0].imaginary).transpose(*order)[None, None], out.transpose(*order)[None, None]
    # A truncated result needs sums that are finite, and a type that float64 holds exactly.
    may_transform = rule.whole is None or (
        x.is_whole and rule.whole.kind != "b" and max(x.dtype.itemsize, rule.whole.itemsize) <= 4
    )
    if may_transform and np.isfinite(weights).all() and program.filter_by_fft(geometry, x, weights, out):
        return True
    if len(one.axes) == 1 or rule.whole is not None or not weights.all():
        return False
    program.conv(geometry, x, ConvWeights(program.constant(weights)), out, NO_EPILOGUE, "direct")
    return True


def add_filter(
    program: Program, description: Description, omits: bool, x: View, mask: View | None, out: View, corner: Shape
) -> None:
    """`out` gets the outputs from `corner` on."""
    real, parts = (_kept_numerics if description.is_light else numerics)(description, omits, x.dtype, out.dtype)

    def add_parts(program: Program, watches: bool) -> None:
        for imaginary, rule in zip((False, True), parts, strict=False):
            target = out.part(imaginary)
            if rule is None:
                program.combine(target, [])
            elif not (_is_one_sum(rule, x, target) and _convolve(program, rule, x, target, corner)):
                rule = _clipped(rule if watches or not rule.faint else rule._replace(faint=0), x.shape)
                program.filter(rule, x, mask, target, corner)

    if out.size:
        with program.computing_in(real):
            carefully(program, add_parts, bool(parts[0] and parts[0].faint), [x, mask, out])
