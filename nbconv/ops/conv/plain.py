"""Convolution: the function, its gradients, its shape rule and its prepared layer."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from nbconv.core.program import Array, Program
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import Options, Planner, call, views_of
from nbconv.dispatch.operators import define, run
from nbconv.dispatch.options import DEFAULT_LAYOUT, Axes, Padding, PerAxis, wanted_gradients
from nbconv.ops.conv.convolver import Convolver, bias_gradient, checked_bias
from nbconv.ops.conv.omitting import omission_for
from nbconv.ops.descriptions import documented
from nbconv.ops.omit.tiles import Omission
from nbconv.ops.prepared import ActivationOption, PreparedLayer, fused, run_layer, snapshot
from nbconv.ops.windows import CONV_OPTIONS, ConvSpec


class ConvGrads(NamedTuple):
    """The gradients of a convolution.

    A field is None if its argument was absent, or was left out of `wrt`.

    Attributes
    ----------
    x, w, bias : array or None
        Each has the shape of the argument of that name.

    See Also
    --------
    conv_backward, conv_transpose_backward

    Examples
    --------
    >>> dx, dw, dbias = nbconv.conv_backward(np.ones(2), np.ones(3), np.ones(2), layout="spatial", wrt="w")
    >>> dx, dw
    (None, array([2., 2.]))
    """

    x: Array | None
    w: Array | None
    bias: Array | None


def checked_conv(w: View | None, bias: View | None, options: Options) -> tuple[View, View | None, ConvSpec]:
    w = arrays.required("w", w)
    spec = ConvSpec.parse("w", w.shape, **options)
    return w, checked_bias("bias", bias, spec.filters, spec.layout), spec


def _plan_forward(
    program: Program,
    x: View,
    w: View,
    bias: View | None,
    residual: View | None,
    out: View | None,
    prepared: bool | str = False,
    activation: ActivationOption = None,
    adds_to_out: bool = False,
    **options: Any,
) -> list[View]:
    w, bias, spec = checked_conv(w, bias, options)
    geometry, layout, dtype = spec.geometry("x", x.shape), spec.layout, arrays.result_type(x, w, bias)
    y = arrays.result_or_out(program, out, layout.shape_out(geometry.output_shape), dtype)
    epilogue = fused(layout, y, bias, y if adds_to_out else residual, activation)
    Convolver(program, w, spec, prepared).forward(geometry, layout.view_in(x), layout.view_in(y), epilogue)
    return [y]


def _plan_backward(
    program: Program, x: View, dy: View, w: View, bias: View | None, wanted: Sequence[str], **options: Any
) -> list[View | None]:
    w, _, spec = checked_conv(w, bias, options)
    geometry, layout, convolver = spec.geometry("x", x.shape), spec.layout, Convolver(program, w, spec)
    dy = arrays.check_gradient("dy", dy, layout.shape_out(geometry.output_shape), arrays.result_type(x, w, bias))
    dy = layout.view_in(dy)
    dx = dw = None
    if "x" in wanted:
        dx = arrays.gradient_for(program, x)
        convolver.input_gradient(geometry, dy, layout.view_in(dx))
    if "w" in wanted:
        dw = arrays.gradient_for(program, w)
        convolver.weight_gradient(geometry, layout.view_in(x), dy, layout.view_in(dw))
    return [dx, dw, bias_gradient(program, bias, dy) if bias and "bias" in wanted else None]


def forward(planner: Planner, x: Array, w: Array, bias: Array | None, out: Array | None, **options: Any) -> Array:
    return call(planner, {"x": x, "w": w, "bias": bias, "residual": None, "out": out}, options)[0]


def backward(
    planner: Planner, dy: Array, x: Array, w: Array, bias: Array | None, wrt: Any, **options: Any
) -> ConvGrads:
    wanted = wanted_gradients(wrt, ConvGrads._fields)
    arrays.require_values("x", x, "w", wanted)
    operands = {"x": arrays.array_or_stand_in("x", x, dy, w), "dy": dy, "w": w, "bias": bias}
    return ConvGrads(*call(planner, operands, options | {"wanted": wanted}))


def _omission(x: View, w: View | None, bias: View | None, least_weight: float, **options: Any) -> Omission:
    return omission_for(x, *checked_conv(w, bias, options), least_weight)


@documented
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = DEFAULT_LAYOUT,
    algorithm: str = "auto",
    out: Array | None = None,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """Slide filters over an array, and sum the products in each window.

    As in neural networks, this is cross-correlation: the kernel is not flipped. Along each spatial axis, a length `L`
    gives `(L + before + after - dilation * (k - 1) - 1) // stride + 1` for a kernel of length `k`.

    Parameters
    ----------
    {x}
    {w}
    {bias}
    {stride}
    {padding}
    {dilation}
    {groups}
    {padding_mode}
    {layout}
    {algorithm}
    {out}
    {axes}
    {nan_policy}

    Returns
    -------
    array
        `(N, M, *sizes)`, in the precision of `x`. Integers give floats.

    See Also
    --------
    Conv, conv_backward, conv_shape, conv_transpose, nbconv.ndimage.convolve

    Examples
    --------
    >>> nbconv.conv(np.array([1.0, 4.0, 9.0, 16.0]), np.array([-1.0, 1.0]), layout="spatial")
    array([3., 5., 7.])
    >>> x, w = np.ones((2, 3, 8, 10), np.float32), np.ones((16, 3, 3, 3))
    >>> nbconv.conv(x, w, stride=2, padding="same").shape
    (2, 16, 4, 5)
    """
    return run(
        _CONV, x, w, bias, stride, padding, dilation, groups, padding_mode, layout, algorithm, out, axes, nan_policy
    )


@documented
def conv_backward(
    dy: Array,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = DEFAULT_LAYOUT,
    algorithm: str = "auto",
    wrt: str | Iterable[str] = ("x", "w", "bias"),
    axes: Axes = None,
) -> ConvGrads:
    """The gradients of `conv`, given the gradient of its result.

    Parameters
    ----------
    {dy}
    x : array or tuple of int
        The forward call's data. If the gradient of `w` is not wanted, its shape will do.
    w, bias, stride, padding, dilation, groups, padding_mode, layout, algorithm
        As in `conv`.
    {wrt}
    axes
        As in `conv`.

    Returns
    -------
    ConvGrads
        The gradients of `x`, `w` and `bias`, each with its argument's shape.

    See Also
    --------
    conv, ConvGrads

    Examples
    --------
    >>> x, w = np.array([1.0, 2.0, 3.0]), np.array([10.0, 1.0])
    >>> nbconv.conv_backward(np.ones(2), x, w, layout="spatial")
    ConvGrads(x=array([10., 11.,  1.]), w=array([3., 5.]), bias=None)
    """
    result: ConvGrads = run(
        _CONV_BACKWARD, dy, x, w, bias, stride, padding, dilation, groups, padding_mode, layout, algorithm, wrt, axes
    )
    return result


@documented
def conv_shape(
    x_shape: Sequence[int | None],
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> tuple[int | None, ...]:
    """The shape of the result of `conv`, or the error that it would raise.

    Parameters
    ----------
    {x_shape}
    w_shape : sequence of int
        The shape of the weights.
    stride, padding, dilation, groups, padding_mode, layout, algorithm
        As in `conv`.

    Returns
    -------
    tuple
        The shape, with None where it is not known.

    See Also
    --------
    conv, conv_transpose_shape, pool_shape

    Examples
    --------
    >>> nbconv.conv_shape((None, 3, 224, None), (64, 3, 7, 7), stride=2, padding=3)
    (None, 64, 112, None)
    """
    known = arrays.known_shape("w_shape", w_shape)
    spec = ConvSpec.parse("w", known, stride, padding, dilation, groups, padding_mode, layout, algorithm)
    shape = arrays.partial_shape("x_shape", x_shape)
    spec.check_input("x", shape, spec.groups * spec.group_channels)
    batch, _, *lengths = spec.layout.shape_in(shape)
    sizes = (
        None if length is None else spec.window.axis("x", i, length).output_size for i, length in enumerate(lengths)
    )
    return spec.layout.shape_out((batch, spec.filters, *sizes))


@documented
class Conv(PreparedLayer):
    """A convolution with fixed weights, for running many times.

    The weights are copied now, and are packed for the kernels on first use. The layer then takes inputs of any size. It
    can be pickled, and threads may share it. It has no backward pass.

    Parameters
    ----------
    {w}
    {bias}
    {activation}
    {stride}
    {padding}
    {dilation}
    {groups}
    {padding_mode}
    {layout}
    {algorithm}

    See Also
    --------
    conv, ConvTranspose, OctaveConv, fuse

    Examples
    --------
    >>> rises = nbconv.Conv([-1.0, 1.0], activation="relu", layout="spatial")
    >>> rises(np.array([1.0, 4.0, 2.0, 3.0]))
    array([3., 0., 1.])
    """

    def __init__(
        self,
        w: Array,
        bias: Array | None = None,
        *,
        activation: ActivationOption = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str | Sequence[str] = "zeros",
        layout: str = "channels_first",
        algorithm: str = "auto",
    ) -> None:
        self._weights = {"w": snapshot("w", w), "bias": None if bias is None else snapshot("bias", bias)}
        values = (stride, padding, dilation, groups, padding_mode, layout, algorithm)
        options = dict(zip(CONV_OPTIONS, values, strict=True))
        w_view, bias_view = views_of(self._weights)
        checked_conv(w_view, bias_view, options)
        super().__init__(self._weights, activation, options)

    @documented
    def __call__(self, x: Array, out: Array | None = None, *, residual: Array | None = None) -> Array:
        """Compute `activation(conv(x) + bias + residual)`.

        The bias, the residual and the activation are applied as the result is stored, and so cost little.

        Parameters
        ----------
        {x}
        {out}
        {residual}

        Returns
        -------
        array
            The result, which is `out` if that was given.

        See Also
        --------
        nbconv.conv

        Examples
        --------
        >>> layer = nbconv.Conv([1.0, 1.0], layout="spatial")
        >>> layer(np.array([1.0, 2.0, 3.0]), residual=np.array([10.0, 20.0]))
        array([13., 25.])
        """
        return run(_LAYER, self, x, out, residual)


_CONV_BACKWARD = define(conv_backward, partial(backward, _plan_backward), chunked="conv:conv_backward")
_CONV = define(conv, partial(forward, _plan_forward), gradient=_CONV_BACKWARD, omission=_omission, chunked="conv:conv")
_LAYER = define(Conv.__call__, partial(run_layer, _plan_forward), chunked="conv:conv")
