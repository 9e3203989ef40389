"""Plans any operator that has an `omission`, and says what `nan_policy="omit"` refuses."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbconv.core.program import Array, Program
from nbconv.core.shapes import Shape
from nbconv.core.tables import EXACT_TAPS
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import Options, call
from nbconv.dispatch.operators import DIFFERENTIABLE, Operator
from nbconv.dispatch.options import flag, layout_named
from nbconv.ops import rounding
from nbconv.ops.omit.lines import Line
from nbconv.ops.omit.tiles import Omission, add_steps
from nbconv.ops.separable import spatial_lengths

Lines = Callable[..., Sequence[Line]]  # from the spatial lengths and an operator's own options, which it checks


def check_options(options: Options) -> None:
    """What is refused whether or not anything is missing."""
    if flag("return_indices", options.get("return_indices", False)):
        raise ValueError('return_indices cannot be used with nan_policy="omit", where a window may have no maximum')
    mode, algorithm = options.get("mode"), options.get("algorithm")
    if isinstance(mode, str) and mode.endswith("cubic"):
        raise ValueError(f'nan_policy="omit" takes no negative weights, which mode {mode!r} has; use "linear"')
    if isinstance(algorithm, str) and algorithm in ("winograd", "fft"):
        raise ValueError(f'algorithm {algorithm!r} cannot tell small weights from none, as nan_policy="omit" must')


def surveyed(w: Array) -> tuple[float, bool]:
    """A bound below the least positive weight, and whether any filter may be all zeros. It refuses negative weights.

    Those on a GPU are fetched. The bound is coarse, so that weights which change from call to call share a plan.
    """
    weights = arrays.intake_anywhere("w", w)
    weights = weights if isinstance(weights, np.ndarray) else arrays.host_copy("w", weights)
    if weights.dtype.kind == "c" or not 0 <= weights.min(initial=0) <= weights.max(initial=0) < math.inf:
        raise ValueError('with nan_policy="omit", w must be real, finite and not negative')
    least = float(weights.min(initial=1, where=weights > 0))
    has_empty_filter = not weights.any(axis=tuple(range(1, weights.ndim))).all()
    return max(2.0 ** (math.log2(least) // 4 * 4), np.finfo(float).tiny.item()), has_empty_filter


def resampling_omission(
    lines_of: Lines, x: View, *_: object, layout: Any, dtype: Any = None, take_max: bool = False, **options: Any
) -> Omission:
    order = layout_named(layout)
    lengths: Shape = spatial_lengths("x", x.shape, order)
    lines, result = tuple(lines_of(lengths, **options)), rounding.result_type(x.dtype, dtype)
    real = rounding.working_type(x.dtype, result)
    if not take_max and math.prod(line.taps.exact_count for line in lines) > EXACT_TAPS:
        real = np.dtype(float)  # Only it holds the sum of a long window exactly.
    divisor = None if options.get("divisor") is None else float(options["divisor"])
    return Omission(lines, order, result, real, take_max=take_max, divisor=divisor)


def maximum_omission(lines_of: Lines, x: View, *_: object, return_indices: Any, **options: Any) -> Omission:
    arrays.require_real("x", x)
    return resampling_omission(lines_of, x, take_max=True, **options)


def _plan(
    program: Program,
    x: View,
    mask: View | None,
    w: View | None,
    bias: View | None,
    out: View | None,
    name: str,
    least_weight: float,
    **options: Any,
) -> list[View]:
    omission = omission_of(DIFFERENTIABLE[name], x, w, bias, least_weight, options)
    layout, (channels, filters) = omission.layout, omission.group_sizes
    batch, count = layout.shape_in(x.shape)[:2]
    shape = layout.shape_out((batch, count // channels * filters, *(line.size for line in omission.lines)))
    y = arrays.result_or_out(program, out, shape, omission.dtype)
    add_steps(program, omission, x, mask, w, bias, y)
    return [y]


def omission_of(
    operator: Operator, x: View, w: View | None, bias: View | None, least_weight: float, options: Options
) -> Omission:
    assert operator.omission
    omission: Omission = operator.omission(x, w, bias, least_weight, **options)
    return omission


def omitting(
    operator: Operator,
    least_weight: float,
    x: Array,
    mask: Array | None = None,
    w: Array | None = None,
    bias: Array | None = None,
    out: Array | None = None,
    **options: Any,
) -> Array:
    """As `operator.function(x, ...)`, without what is NaN or under the mask."""
    if options.get("dtype") is not None:
        options["dtype"] = rounding.dtype_named(options["dtype"]).name  # A plan is kept only for plain options.
    operands = {"x": x, "mask": mask, "w": w, "bias": bias, "out": out}
    return call(_plan, operands, options | {"name": operator.name, "least_weight": least_weight})[0]
