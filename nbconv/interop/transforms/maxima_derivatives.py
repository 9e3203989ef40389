"""The tangent of a max pool: the elements of `tx` at the places where `x` has its maxima."""

import math
from typing import Any

from nbconv.core.program import Array, Move, Program
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import call
from nbconv.dispatch.options import layout_named
from nbconv.ops.pooling.maximum import adaptive_max_pool, max_pool

# The options that say which axes an index runs over.
_AXIS_OPTIONS = ("layout", "axes")


def _plan_take(program: Program, tx: View, indices: View, layout: Any) -> list[View]:
    order, y = layout_named(layout), program.result(indices.shape, arrays.result_type(tx))
    program.check_indices(indices, math.prod(order.view_in(tx).shape[2:]))
    program.move_indexed(Move.TAKE, order.view_in(y), order.view_in(indices), order.view_in(tx))
    return [y]


def _take(tx: Array, indices: Array, layout: str = "channels_first") -> Array:
    return call(_plan_take, {"tx": tx, "indices": indices}, (layout,))[0]


def max_pool_tangent(tx: Array, x: Array, indices: Array | None = None, **options: Any) -> Array:
    if indices is None:
        _, indices = max_pool(x, **options, return_indices=True)
    return _take(tx, indices, **{name: options[name] for name in _AXIS_OPTIONS if name in options})


def adaptive_max_pool_tangent(tx: Array, x: Array, indices: Array | None = None, **options: Any) -> Array:
    if indices is None:
        _, indices = adaptive_max_pool(x, **options, return_indices=True)
    return _take(tx, indices, **{name: options[name] for name in _AXIS_OPTIONS if name in options})
