"""NumPy's sums, means, variances and extremes on a graph's values. Sums are made in float64."""

import math
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nbconv.core.formulas import ADD, LARGER, MAXIMUM, Formula, apply, read
from nbconv.core.shapes import Shape
from nbconv.core.views import DType
from nbconv.dispatch.arrays import real_type
from nbconv.graph.arithmetic import (
    FLOAT64,
    INT64,
    bits,
    broadcast,
    cast,
    elementwise,
    map_node,
    mapped,
    paired,
    parts,
    where,
)
from nbconv.graph.nodes import Map, Value
from nbconv.graph.shaping import reshape

_UINT16, _UINT32 = np.dtype(np.uint16), np.dtype(np.uint32)


def _axes(x: Value, axis: Any) -> Shape:
    return tuple(range(x.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def _count(x: Value, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _folded(operation: int, x: Value, axes: Shape, formula: Formula = read(0)) -> Value:  # noqa: B008  It is frozen.
    """Of real numbers, in float64. The axes stay, with a length of one."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if not x.size:
        return broadcast(0, shape, FLOAT64)
    source = x.node.operation
    real = source.real if isinstance(source, Map) and source.real != INT64 else real_type(x.dtype)
    return map_node(Map(formula, np.result_type(real, real_type(x.dtype)), operation, axes), [x], shape, FLOAT64)


def _finished(result: Value, axes: Shape, dtype: DType, keepdims: bool) -> Value:
    result = cast(result, dtype)
    return result if keepdims else reshape(result, [n for axis, n in enumerate(result.shape) if axis not in axes])


def _total(x: Value, axes: Shape) -> Value:
    if x.dtype.kind == "c":
        return paired([_folded(ADD, part, axes) for part in parts(x)], np.dtype(complex))
    return _folded(ADD, x, axes)


def _whole_total(x: Value, axes: Shape) -> Value:
    """Where float64 could not hold the sum, each 16 bits of the numbers are summed apart."""
    if _count(x, axes) << 8 * x.dtype.itemsize <= 2**53:
        return cast(_folded(ADD, x, axes), INT64)
    wide = cast(x, INT64)
    sums = (cast(_folded(ADD, bits(wide, _UINT16, skipped), axes), INT64) for skipped in (6, 4, 2, 0))
    return reduce(lambda high, low: elementwise(np.add, elementwise(np.multiply, high, 1 << 16), low), sums)


def _result_type(function: Any, x: Value, dtype: Any) -> DType:
    result: DType = function(np.zeros(1, x.dtype), dtype=dtype).dtype
    return result


def total(x: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    axes, result = _axes(x, axis), _result_type(np.sum, x, dtype)
    x = x if np.can_cast(x.dtype, result) else cast(x, result)
    return _finished(_total(x, axes) if result.kind in "fc" else _whole_total(x, axes), axes, result, keepdims)


def mean(x: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    axes = _axes(x, axis)
    means = elementwise(np.divide, _total(x, axes), _count(x, axes))
    return _finished(means, axes, _result_type(np.mean, x, dtype), keepdims)


def _squared_deviations(x: Value, axes: Shape, real: DType) -> Value:
    """Their sum. They are measured from the mean as it was rounded, and what that error adds is then taken off."""
    count = _count(x, axes)
    precise = elementwise(np.divide, _total(x, axes), count)
    centre = cast(precise, real)
    squares = _folded(ADD, mapped(lambda a, b: (a - b) * (a - b), [x, centre], real, real), axes)
    error = elementwise(np.subtract, precise, centre)
    if real_type(x.dtype) == FLOAT64:  # No wider type holds the mean, so its error is summed too.
        error = mapped(lambda a: a / count, [_folded(ADD, elementwise(np.subtract, x, centre), axes)], FLOAT64, FLOAT64)
    return mapped(lambda a, b: apply(LARGER, a - b * b * count, 0), [squares, error], FLOAT64, FLOAT64)


def variance(x: Value, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    axes, result = _axes(x, axis), _result_type(np.var, x, dtype)
    real = np.result_type(real_type(x.dtype), real_type(result))
    sums = [_squared_deviations(part, axes, real) for part in parts(x) if isinstance(part, Value)]
    both = reduce(lambda first, second: elementwise(np.add, first, second), sums)
    return _finished(elementwise(np.divide, both, max(_count(x, axes) - ddof, 0)), axes, result, keepdims)


def deviation(x: Value, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    return elementwise(np.sqrt, variance(x, axis, dtype, ddof=ddof, keepdims=keepdims))


def _real_extreme(sign: int, x: Value, axes: Shape) -> Value:
    return elementwise(np.multiply, _folded(MAXIMUM, x, axes, read(0) * sign), sign)


def extreme(sign: int, x: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    """The maximum; or with a sign of -1, the minimum."""
    axes = _axes(x, axis)
    if x.dtype.kind == "c":
        raise TypeError("max and min of complex numbers cannot be used on a traced array; take abs or a part first")
    if not _count(x, axes):
        raise ValueError(f"max and min need at least one element, but the shape is {x.shape}")
    if x.dtype.kind == "f" or x.dtype.itemsize < 8:
        return _finished(_real_extreme(sign, x, axes), axes, x.dtype, keepdims)
    # No float holds 64 bits. So the high halves decide, and the low ones settle their ties.
    highs = bits(x, np.dtype(f"{x.dtype.kind}4"), 4)
    high = _real_extreme(sign, highs, axes)
    low = _real_extreme(sign, where(elementwise(np.equal, highs, high), bits(x, _UINT32), -sign * math.inf), axes)
    both = elementwise(np.add, elementwise(np.multiply, cast(high, INT64), 1 << 32), cast(low, INT64))
    return _finished(both, axes, x.dtype, keepdims)
