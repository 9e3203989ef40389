"""General matrix products, with batches that broadcast."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.program import Array, Program
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View, any_complex
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import call
from nbconv.dispatch.operators import define, run
from nbconv.dispatch.options import flag, is_finite, wanted_gradients
from nbconv.ops import complex_products
from nbconv.ops.descriptions import documented


class GemmGrads(NamedTuple):
    """The gradients of a matrix product.

    A field is None if its argument was absent, or was left out of `wrt`.

    Attributes
    ----------
    a, b, c : array or None
        Each has the shape of the argument of that name.

    See Also
    --------
    gemm_backward

    Examples
    --------
    >>> nbconv.gemm_backward([[1.0]], [[2.0]], [[3.0]], wrt="b")
    GemmGrads(a=None, b=array([[2.]]), c=None)
    """

    a: Array | None
    b: Array | None
    c: Array | None


class _Product(NamedTuple):
    """Checked arguments; `a` and `b` are transposed as asked."""

    a: View
    b: View
    alpha: Any
    beta: Any
    shape: Shape
    dtype: DType


def _factor(name: str, value: Any) -> Any:
    if not isinstance(value, numbers.Complex):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not is_finite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return value


def _oriented(name: str, view: View | None, transposed: Any) -> View:
    view = arrays.required(name, view)
    if view.ndim < 2:
        raise ValueError(f"{name} must be a matrix or a stack of them, got shape {view.shape}")
    return view.moveaxis(-1, -2) if flag(f"trans_{name}", transposed) else view


def _checked(a: View, b: View | None, c: View | None, alpha: Any, beta: Any, trans_a: Any, trans_b: Any) -> _Product:
    a, b = _oriented("a", a, trans_a), _oriented("b", b, trans_b)
    alpha, beta = _factor("alpha", alpha), int(c is not None) if beta is None else _factor("beta", beta)
    if beta and c is None:
        raise ValueError(f"beta is {beta}, but there is no c")
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"op(a) has {a.shape[-1]} columns, so op(b) must have as many rows; got {b.shape[-2]}")
    try:
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    except ValueError:
        raise ValueError(f"the leading axes of a, {a.shape[:-2]}, and b, {b.shape[:-2]}, must broadcast") from None
    if c and (c.ndim > len(shape) or any(n not in (1, m) for n, m in zip(c.shape[::-1], shape[::-1], strict=False))):
        raise ValueError(f"c must broadcast to the product's shape {shape}, got {c.shape}")
    factors = [factor for factor in (alpha, beta) if not (type(factor) is int and factor in (0, 1))]
    dtype = np.result_type(*(view.dtype for view in (a, b, c) if view), *factors)
    if dtype.kind in "iu" and not all(np.iinfo(dtype).min <= factor <= np.iinfo(dtype).max for factor in factors):
        raise ValueError(f"alpha and beta must fit in {dtype}, got {alpha} and {beta}; use floats")
    return _Product(a, b, alpha, beta, shape, dtype)


def _multiply(
    program: Program,
    a: View,
    b: View,
    c: View | None,
    out: View,
    alpha: Any,
    beta: Any,
    conjugate: Sequence[bool] = (False, False),
) -> None:
    """`a` and `b` have the same leading axes; those that `out` lacks, which come last, are summed."""
    if not out.size:
        return
    if a.size and not any_complex(a, b, out):
        program.gemm(a, b, c or out, out, alpha.real, beta)
        return
    addends = [(beta, c)] if c and beta else []
    if addends or not a.size:
        program.combine(out, addends)
    if a.size:
        complex_products.multiply(program, a, b, out, alpha, conjugate, adds=bool(addends))


def _stacked(view: View, shape: Shape) -> View:
    """Broadcast to a result's leading axes."""
    return view.broadcast((*shape[:-2], *view.shape[-2:]))


def _plan_forward(
    program: Program, a: View, b: View, c: View | None, out: View | None, in_place: bool, **options: Any
) -> list[View]:
    c = out if in_place else c
    a, b, alpha, beta, shape, dtype = _checked(a, b, c, **options)
    y = arrays.result_or_out(program, out, shape, dtype)
    a, b, c = _stacked(a, shape), _stacked(b, shape), c.broadcast(shape) if c else None
    with program.computing_in(arrays.real_type(dtype)):
        if dtype.kind in "fc":
            _multiply(program, a, b, c, y, alpha, beta)
        else:
            program.integer_gemm(a, b, c or y, y, alpha, beta)
    return [y]


def _plan_backward(
    program: Program, a: View, b: View, c: View | None, dy: View, wanted: Sequence[str], **options: Any
) -> list[View | None]:
    left, right, alpha, beta, shape, dtype = _checked(a, b, c, **options)
    dy = arrays.check_gradient("dy", dy, shape, dtype)
    left, right = (_stacked(view, shape).moveaxis(-1, -2) for view in (left, right))

    def summed_into(target: View, first: View, second: View, factor: Any, conjugate: Sequence[bool]) -> None:
        """Sum over the leading axes along which `target` was broadcast."""
        target, rank = target[(None,) * (first.ndim - target.ndim)], first.ndim - 2
        is_summed = [target.shape[axis] != first.shape[axis] for axis in range(rank)]
        order = (*sorted(range(rank), key=is_summed.__getitem__), rank, rank + 1)
        target = target[tuple(0 if summed else slice(None) for summed in is_summed)]
        _multiply(
            program, first.transpose(*order), second.transpose(*order), None, target, factor.conjugate(), 0, conjugate
        )

    da, db, dc = (
        arrays.gradient_for(program, view) if view and name in wanted else None
        for name, view in zip("abc", (a, b, c), strict=True)
    )
    with program.computing_in(arrays.real_type(dtype)):
        if da:
            summed_into(_oriented("a", da, options["trans_a"]), dy, right, alpha, (False, True))
        if db:
            summed_into(_oriented("b", db, options["trans_b"]), left, dy, alpha, (True, False))
        if dc:
            program.reduce(dc, dy, beta.conjugate())
    return [da, db, dc]


def _forward(a: Array, b: Array, c: Array | None, out: Array | None, **options: Any) -> Array:
    in_place = arrays.same_elements(c, out)
    operands = {"a": a, "b": b, "c": None if in_place else c, "out": out}
    return call(_plan_forward, operands, options | {"in_place": in_place})[0]


def _backward(dy: Array, a: Array, b: Array, c: Array | None, wrt: Any, **options: Any) -> GemmGrads:
    wanted = wanted_gradients(wrt, GemmGrads._fields)
    arrays.require_values("a", a, "b", wanted)
    arrays.require_values("b", b, "a", wanted)
    operands = {name: arrays.array_or_stand_in(name, value, dy) for name, value in zip("abc", (a, b, c), strict=True)}
    return GemmGrads(*call(_plan_backward, operands | {"dy": dy}, options | {"wanted": wanted}))


def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: complex = 1,
    beta: complex | None = None,
    trans_a: bool = False,
    trans_b: bool = False,
    out: Array | None = None,
) -> Array:
    """Multiply matrices: `alpha * a @ b + beta * c`.

    Leading axes broadcast, and types are promoted, as in NumPy. Products of integers are exact.

    Parameters
    ----------
    a, b : array
        Matrices or stacks of them, `(..., m, k)` and `(..., k, n)`.
    c : array, optional
        What to add. It broadcasts to the result.
    alpha : number, optional
        The factor of the product.
    beta : number, optional
        The factor of `c`; by default 1. If it is 0, `c` is not read.
    trans_a, trans_b : bool, optional
        Whether to swap the last two axes of that operand first.
    out : array, optional
        Where to write the result. It may be `c` itself.

    Returns
    -------
    array
        `(..., m, n)`.

    See Also
    --------
    gemm_backward, im2col

    Examples
    --------
    >>> nbconv.gemm([[1.0, 2.0]], [[3.0], [4.0]], [[100.0]], alpha=2)
    array([[122.]])
    """
    return run(_GEMM, a, b, c, alpha, beta, trans_a, trans_b, out)


@documented
def gemm_backward(
    dy: Array,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: complex = 1,
    beta: complex | None = None,
    trans_a: bool = False,
    trans_b: bool = False,
    wrt: str | Iterable[str] = ("a", "b", "c"),
) -> GemmGrads:
    """The gradients of `gemm`, given the gradient of its result.

    Each is summed over the axes along which its argument was broadcast.

    Parameters
    ----------
    {dy}
    a, b, c : array or tuple of int
        The forward call's operands. If no wanted gradient needs the values of one, its shape will do.
    alpha, beta, trans_a, trans_b
        As in `gemm`.
    {wrt}

    Returns
    -------
    GemmGrads
        The gradients of `a`, `b` and `c`.

    See Also
    --------
    gemm, GemmGrads

    Examples
    --------
    >>> nbconv.gemm_backward([[1.0]], [[1.0, 2.0]], [[3.0], [4.0]]).a
    array([[3., 4.]])
    """
    result: GemmGrads = run(_GEMM_BACKWARD, dy, a, b, c, alpha, beta, trans_a, trans_b, wrt)
    return result


_GEMM_BACKWARD = define(gemm_backward, _backward)
_GEMM = define(gemm, _forward, gradient=_GEMM_BACKWARD)
