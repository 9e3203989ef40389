"""Local response normalisation across channels."""

from typing import Any

from nbconv.core.program import Array, Normalisation, Program
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import call
from nbconv.dispatch.operators import define, run
from nbconv.dispatch.options import Layout, integer, layout_named, real_number
from nbconv.ops.descriptions import documented
from nbconv.ops.separable import spatial_lengths


def checked_lrn(x: View, size: Any, alpha: Any, beta: Any, k: Any, layout: Any) -> tuple[Normalisation, Layout]:
    arrays.require_real("x", x)
    order = layout_named(layout)
    spatial_lengths("x", x.shape, order)
    return Normalisation(
        integer("size", size, 1), real_number("alpha", alpha), real_number("beta", beta), real_number("k", k)
    ), order


def _plan_forward(program: Program, x: View, out: View | None, **options: Any) -> list[View]:
    rule, order = checked_lrn(x, **options)
    y = arrays.result_or_out(program, out, x.shape, arrays.result_type(x))
    program.lrn(rule, order.view_in(x), None, order.view_in(y))
    return [y]


def _plan_backward(program: Program, x: View, dy: View, **options: Any) -> list[View]:
    rule, order = checked_lrn(x, **options)
    dy, dx = arrays.check_gradient("dy", dy, x.shape, arrays.result_type(x)), arrays.gradient_for(program, x)
    program.lrn(rule, order.view_in(x), order.view_in(dy), order.view_in(dx))
    return [dx]


def _forward(x: Array, out: Array | None, **options: Any) -> Array:
    return call(_plan_forward, {"x": x, "out": out}, options)[0]


def _backward(dy: Array, x: Array, **options: Any) -> Array:
    return call(_plan_backward, {"x": x, "dy": dy}, options)[0]


@documented
def lrn(
    x: Array,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    layout: str = "channels_first",
    out: Array | None = None,
) -> Array:
    """Local response normalisation: divide each element by the size of its neighbours along the channels.

    The result is `x * (k + alpha / size * sum(x ** 2)) ** -beta`. For channel `c`, the sum runs over those of the
    channels `c - size // 2` to `c + (size - 1) // 2` that exist.

    Parameters
    ----------
    {x}
    size : int
        The number of channels in a sum.
    alpha, beta, k : float, optional
        The formula's constants. A `beta` of 0.75 or 0.5 is the fastest.
    {layout}
    {out}

    Returns
    -------
    array
        Of the shape of `x`, and in its precision.

    See Also
    --------
    lrn_backward

    Examples
    --------
    >>> nbconv.lrn([[[3.0], [4.0]]], 3, alpha=3, beta=0.5, k=0).ravel()
    array([0.6, 0.8])
    """
    return run(_LRN, x, size, alpha, beta, k, layout, out)


@documented
def lrn_backward(
    dy: Array,
    x: Array,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    layout: str = "channels_first",
) -> Array:
    """The gradient of `lrn`, given the gradient of its result.

    Parameters
    ----------
    {dy}
    x, size, alpha, beta, k, layout
        As in `lrn`.

    Returns
    -------
    array
        The gradient of `x`, which has its shape.

    See Also
    --------
    lrn

    Examples
    --------
    >>> nbconv.lrn_backward([[[1.0], [0.0]]], [[[3.0], [4.0]]], 3, alpha=3, beta=0.5, k=0).ravel()
    array([ 0.128, -0.096])
    """
    return run(_LRN_BACKWARD, dy, x, size, alpha, beta, k, layout)


_LRN_BACKWARD = define(lrn_backward, _backward)
_LRN = define(
    lrn,
    _forward,
    gradient=_LRN_BACKWARD,
    chunked="lrn:lrn",
    tangent="lrn_derivatives:tangent",
    curvature="lrn_derivatives:Expansion",
)
