"""The tangent of a max pool: the elements of `tx` at the places where `x` has its maxima."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from nbconv.core.program import Array, Move, Program
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import call
from nbconv.dispatch.operators import DIFFERENTIABLE
from nbconv.dispatch.options import layout_named


def _plan_take(program: Program, tx: View, indices: View, layout: Any) -> list[View]:
    order, y = layout_named(layout), program.result(indices.shape, arrays.result_type(tx))
    program.check_indices(indices, math.prod(order.view_in(tx).shape[2:]))
    program.move_indexed(Move.TAKE, order.view_in(y), order.view_in(indices), order.view_in(tx))
    return [y]


def _tangent(pool: Callable[..., Array], tx: Array, x: Array, indices: Array | None = None, **options: Any) -> Array:
    if indices is None:
        _, indices = pool(x=x, **options, return_indices=True)
    return call(_plan_take, {"tx": tx, "indices": indices}, {"layout": options.get("layout", "channels_first")})[0]


max_pool_tangent = partial(_tangent, DIFFERENTIABLE["max_pool"].function)
adaptive_max_pool_tangent = partial(_tangent, DIFFERENTIABLE["adaptive_max_pool"].function)
