"""Transposed convolution: the input gradient of the convolution that leads from its result back to its input."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from nbconv.core.program import Array, Program
from nbconv.core.shapes import ZEROS, Axis, ConvGeometry, Shape
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import Options, views_of
from nbconv.dispatch.operators import define, run
from nbconv.dispatch.options import DEFAULT_LAYOUT, Axes, Padding, PerAxis, per_axis
from nbconv.ops.conv.convolver import Convolver, bias_gradient, checked_bias
from nbconv.ops.conv.plain import ConvGrads, backward, forward
from nbconv.ops.descriptions import documented
from nbconv.ops.prepared import ActivationOption, PreparedLayer, fused, run_layer, snapshot
from nbconv.ops.windows import CONV_OPTIONS, ConvSpec

TRANSPOSE_OPTIONS = ("output_padding", "output_size", *CONV_OPTIONS)


class _Spec:
    """`conv` describes the convolution that this is the transpose of."""

    def __init__(self, w_shape: Shape, output_padding: Any, output_size: Any, **options: Any) -> None:
        self.conv = ConvSpec.parse("w", w_shape, **options)
        self.layout, self.filters = self.conv.layout, self.conv.groups * self.conv.group_channels
        window, rank = self.conv.window, len(self.conv.window.kernel)
        self.extra = per_axis("output_padding", output_padding, rank, least=0)
        self.sizes = None if output_size is None else per_axis("output_size", output_size, rank, most=None)
        if any(self.extra) and (self.sizes or window.padding == "same"):
            raise ValueError('output_padding cannot be given with output_size or padding="same", which decide it')
        # With a border mode, a longer result would be read by a further window.
        self.limits = [
            max(stride, dilation) if mode == ZEROS else stride
            for stride, dilation, mode in zip(window.stride, window.dilation, window.modes, strict=True)
        ]
        if any(extra >= limit for extra, limit in zip(self.extra, self.limits, strict=True)):
            raise ValueError(
                f"output_padding must be below {tuple(self.limits)}: the stride, or under zero padding the larger "
                f"of stride and dilation; got {self.extra}"
            )

    def axis(self, number: int, length: int) -> Axis:
        window = self.conv.window
        least = window.transposed_size(number, length)
        if window.padding == "same":
            allowed, default = range(least - window.stride[number] + 1, least + 1), least
        else:
            allowed, default = range(least, least + self.limits[number]), least + self.extra[number]
        return window.transposed_axis(number, length, self.sizes[number] if self.sizes else default, allowed)

    def geometry(self, shape: Shape) -> ConvGeometry:
        conv = self.conv
        conv.check_input("x", shape, conv.filters)
        batch, _, *lengths = self.layout.shape_in(shape)
        axes = tuple(self.axis(number, length) for number, length in enumerate(lengths))
        filters = conv.filters // conv.groups
        return ConvGeometry(batch, conv.groups, conv.group_channels, filters, axes, self.layout.channels_last)


def checked_transpose(w: View | None, bias: View | None, options: Options) -> tuple[View, View | None, _Spec]:
    w = arrays.required("w", w)
    spec = _Spec(w.shape, **options)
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
    w, bias, spec = checked_transpose(w, bias, options)
    geometry, layout, dtype = spec.geometry(x.shape), spec.layout, arrays.result_type(x, w, bias)
    y = arrays.result_or_out(program, out, layout.shape_out(geometry.input_shape), dtype)
    epilogue = fused(layout, y, bias, y if adds_to_out else residual, activation)
    convolver = Convolver(program, w, spec.conv, prepared, conjugated=True)
    convolver.input_gradient(geometry, layout.view_in(x), layout.view_in(y), epilogue)
    return [y]


def _plan_backward(
    program: Program, x: View, dy: View, w: View, bias: View | None, wanted: Sequence[str], **options: Any
) -> list[View | None]:
    w, _, spec = checked_transpose(w, bias, options)
    geometry, layout, convolver = spec.geometry(x.shape), spec.layout, Convolver(program, w, spec.conv, conjugated=True)
    dy = arrays.check_gradient("dy", dy, layout.shape_out(geometry.input_shape), arrays.result_type(x, w, bias))
    dy, dx, dw = layout.view_in(dy), None, None
    if "x" in wanted:
        dx = arrays.gradient_for(program, x)
        convolver.forward(geometry, dy, layout.view_in(dx))
    if "w" in wanted:
        dw = arrays.gradient_for(program, w)
        convolver.weight_gradient(geometry, dy, layout.view_in(x), layout.view_in(dw))
    return [dx, dw, bias_gradient(program, bias, dy) if bias and "bias" in wanted else None]


@documented
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = DEFAULT_LAYOUT,
    algorithm: str = "auto",
    out: Array | None = None,
    axes: Axes = None,
) -> Array:
    """The transpose of `conv`: each element adds a scaled copy of the kernel to the result.

    Along each spatial axis, a length `L` gives `stride * (L - 1) + dilation * (k - 1) + 1 - before - after +
    output_padding`.

    Parameters
    ----------
    {x}
    w : array
        The weights, `(C, M / groups, *kernel)` for `M` channels in the result.
    {bias}
    {stride}
    padding : int, sequence or str, optional
        That of the convolution which is being transposed. Here it is cut off the result. "same" gives a length of `L *
        stride`.
    {dilation}
    {groups}
    output_padding : int or sequence of int, optional
        How much to add to the end of each axis. It is below `max(stride, dilation)`; with a `padding_mode` other than
        "zeros", it is below `stride`.
    output_size : int or sequence of int, optional
        The result's spatial size, in the place of `output_padding`.
    {padding_mode}
    {layout}
    {algorithm}
    {out}
    {axes}

    Returns
    -------
    array
        `(N, M, *sizes)`, in the precision of `x`.

    See Also
    --------
    ConvTranspose, conv, conv_transpose_backward, conv_transpose_shape, unpool

    Examples
    --------
    >>> nbconv.conv_transpose([1.0, 2.0], [1.0, 1.0, 1.0], stride=2, layout="spatial")
    array([1., 1., 3., 2., 2.])
    """
    return run(
        _CONV_TRANSPOSE,
        x,
        w,
        bias,
        stride,
        padding,
        dilation,
        groups,
        output_padding,
        output_size,
        padding_mode,
        layout,
        algorithm,
        out,
        axes,
    )


@documented
def conv_transpose_backward(
    dy: Array,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = DEFAULT_LAYOUT,
    algorithm: str = "auto",
    wrt: str | Iterable[str] = ("x", "w", "bias"),
    axes: Axes = None,
) -> ConvGrads:
    """The gradients of `conv_transpose`, given the gradient of its result.

    Parameters
    ----------
    {dy}
    x : array or tuple of int
        The forward call's data. If the gradient of `w` is not wanted, its shape will do.
    w, bias, stride, padding, dilation, groups, output_padding, output_size, padding_mode, layout, algorithm
        As in `conv_transpose`.
    {wrt}
    axes
        As in `conv_transpose`.

    Returns
    -------
    ConvGrads
        The gradients of `x`, `w` and `bias`, each with its argument's shape.

    See Also
    --------
    conv_transpose, ConvGrads

    Examples
    --------
    >>> nbconv.conv_transpose_backward(np.ones(4), [1.0, 2.0], [3.0, 4.0], stride=2, layout="spatial")
    ConvGrads(x=array([7., 7.]), w=array([3., 3.]), bias=None)
    """
    result: ConvGrads = run(
        _CONV_TRANSPOSE_BACKWARD,
        dy,
        x,
        w,
        bias,
        stride,
        padding,
        dilation,
        groups,
        output_padding,
        output_size,
        padding_mode,
        layout,
        algorithm,
        wrt,
        axes,
    )
    return result


@documented
def conv_transpose_shape(
    x_shape: Sequence[int | None],
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> tuple[int | None, ...]:
    """The shape of the result of `conv_transpose`, or the error that it would raise.

    Parameters
    ----------
    {x_shape}
    w_shape : sequence of int
        The shape of the weights.
    stride, padding, dilation, groups, output_padding, output_size, padding_mode, layout, algorithm
        As in `conv_transpose`.

    Returns
    -------
    tuple
        The shape, with None where it is not known.

    See Also
    --------
    conv_transpose, conv_shape

    Examples
    --------
    >>> nbconv.conv_transpose_shape((None, 64, 16, 20), (64, 32, 4, 4), stride=2, padding=1)
    (None, 32, 32, 40)
    """
    values = (output_padding, output_size, stride, padding, dilation, groups, padding_mode, layout, algorithm)
    options = dict(zip(TRANSPOSE_OPTIONS, values, strict=True))
    spec, shape = _Spec(arrays.known_shape("w_shape", w_shape), **options), arrays.partial_shape("x_shape", x_shape)
    spec.conv.check_input("x", shape, spec.conv.filters)
    batch, _, *lengths = spec.layout.shape_in(shape)
    asked = spec.sizes or [None] * len(lengths)
    sizes = (asked[i] if length is None else spec.axis(i, length).input_size for i, length in enumerate(lengths))
    return spec.layout.shape_out((batch, spec.filters, *sizes))


@documented
class ConvTranspose(PreparedLayer):
    """A transposed convolution with fixed weights, for running many times.

    The weights are copied now, and are packed for the kernels on first use. The layer then takes inputs of any size. It
    can be pickled, and threads may share it. It has no backward pass.

    Parameters
    ----------
    w : array
        The weights, `(C, M / groups, *kernel)` for `M` channels in the result.
    {bias}
    {activation}
    {stride}
    padding : int, sequence or str, optional
        That of the convolution which is being transposed. Here it is cut off the result. "same" gives a length of `L *
        stride`.
    {dilation}
    {groups}
    output_padding : int or sequence of int, optional
        How much to add to the end of each axis. It is below `max(stride, dilation)`; with a `padding_mode` other than
        "zeros", it is below `stride`.
    output_size : int or sequence of int, optional
        The result's spatial size, in the place of `output_padding`.
    {padding_mode}
    {layout}
    {algorithm}

    See Also
    --------
    conv_transpose, Conv

    Examples
    --------
    >>> double = nbconv.ConvTranspose([1.0, 1.0], stride=2, layout="spatial")
    >>> double(np.array([1.0, 2.0]))
    array([1., 1., 2., 2.])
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
        output_padding: PerAxis = 0,
        output_size: PerAxis | None = None,
        padding_mode: str | Sequence[str] = "zeros",
        layout: str = "channels_first",
        algorithm: str = "auto",
    ) -> None:
        self._weights = {"w": snapshot("w", w), "bias": None if bias is None else snapshot("bias", bias)}
        values = (output_padding, output_size, stride, padding, dilation, groups, padding_mode, layout, algorithm)
        options = dict(zip(TRANSPOSE_OPTIONS, values, strict=True))
        w_view, bias_view = views_of(self._weights)
        checked_transpose(w_view, bias_view, options)
        super().__init__(self._weights, activation, options)

    @documented
    def __call__(self, x: Array, out: Array | None = None, *, residual: Array | None = None) -> Array:
        """Compute `activation(conv_transpose(x) + bias + residual)`.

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
        nbconv.conv_transpose

        Examples
        --------
        >>> layer = nbconv.ConvTranspose([1.0, -1.0], stride=2, activation="relu", layout="spatial")
        >>> layer(np.array([1.0, 2.0]))
        array([1., 0., 2., 0.])
        """
        return run(_LAYER, self, x, out, residual)


_CONV_TRANSPOSE_BACKWARD = define(conv_transpose_backward, partial(backward, _plan_backward))
_CONV_TRANSPOSE = define(
    conv_transpose, partial(forward, _plan_forward), gradient=_CONV_TRANSPOSE_BACKWARD, chunked="conv:conv_transpose"
)
_LAYER = define(ConvTranspose.__call__, partial(run_layer, _plan_forward), chunked="conv:conv_transpose")
