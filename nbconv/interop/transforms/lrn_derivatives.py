"""The derivatives of LRN that have no kernel: its tangent, and those of second order.

LRN is `x * p(s)`, where `p(s) = s ** -beta` and `s = k + alpha * mean(x ** 2)`. The means over channels are calls of
`avg_pool`. The rest is elementwise, in the arrays' own library, which can therefore differentiate it again.
"""

import math
from typing import Any

from array_api_compat import array_namespace

from nbconv.core.program import Array
from nbconv.dispatch.operators import DIFFERENTIABLE
from nbconv.dispatch.options import layout_named
from nbconv.interop.transforms.call import FORWARD, Apply, Arrays, Call, Zeros
from nbconv.interop.transforms.evaluation import evaluate


class Expansion:
    """LRN near `x`."""

    def __init__(self, apply: Apply, x: Array, **options: Any) -> None:
        options = DIFFERENTIABLE["lrn"].defaults | options
        self._apply, self._library, self._dtype = apply, array_namespace(x), x.dtype
        self._size, self._alpha, beta = int(options["size"]), float(options["alpha"]), float(options["beta"])
        layout, shape = layout_named(options["layout"]), tuple(x.shape)
        axis = len(shape) - 1 if layout.channels_last else 1
        before, channels, after = (shape, 1, ()) if layout.bare else (shape[:axis], shape[axis], shape[axis + 1 :])
        self._lines = (math.prod(before), channels, math.prod(after))
        self._x = x = self._widened(x)
        s = float(options["k"]) + self._alpha * self._mean(x * x)
        self._p = s**-beta
        self._slope = -beta * self._p / s
        self._bend = -(beta + 1) * self._slope / s

    def _widened(self, array: Array) -> Array:
        """Half precision is computed in float32, and rounded once."""
        if isinstance(array, Zeros):
            return 0
        return self._library.astype(array, self._library.float32) if array.dtype.itemsize < 4 else array

    def _rounded(self, array: Array) -> Array:
        return self._library.astype(array, self._dtype, copy=False)

    def _mean(self, array: Array, transposed: bool = False) -> Array:
        pads = self._size // 2, (self._size - 1) // 2
        options = {"kernel_size": self._size, "stride": 1, "padding": (pads[::-1] if transposed else pads,)}
        call = Call("avg_pool", FORWARD, (*options.items(), ("layout", "channels_last")), ("y",))
        return self._apply(call, {"x": array.reshape(self._lines)})["y"].reshape(array.shape)

    def _change_of_s(self, first: Array, second: Array) -> Array:
        return 2 * self._alpha * self._mean(first * second)

    def tangent(self, t: Array) -> Array:
        x, t = self._x, self._widened(t)
        return self._rounded(t * self._p + x * self._slope * self._change_of_s(x, t))

    def second_tangent(self, t: Array, u: Array) -> Array:
        """The derivative of `tangent(t)` along `u`."""
        x, t, u = self._x, self._widened(t), self._widened(u)
        along_t, along_u = self._change_of_s(x, t), self._change_of_s(x, u)
        first_order = t * along_u + u * along_t + x * self._change_of_s(t, u)
        return self._rounded(self._slope * first_order + x * self._bend * along_t * along_u)

    def hessian_product(self, dy: Array, u: Array) -> Array:
        """The derivative of `lrn_backward(dy, x)` along `u`."""
        x, dy, u = self._x, self._widened(dy), self._widened(u)
        along_u = self._change_of_s(x, u)
        spread = self._mean(dy * x * self._slope, transposed=True)
        change_of_spread = self._mean(dy * (u * self._slope + x * self._bend * along_u), transposed=True)
        return self._rounded(dy * self._slope * along_u + 2 * self._alpha * (u * spread + x * change_of_spread))


def _at_once(call: Call, operands: Arrays) -> Arrays:
    return dict(zip(call.results, evaluate(call, operands), strict=True))


def tangent(tx: Array, x: Array, **options: Any) -> Array:
    return Expansion(_at_once, x, **options).tangent(tx)
