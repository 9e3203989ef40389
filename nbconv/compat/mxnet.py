"""MXNet's `Deconvolution`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import nbconv
from nbconv.compat._shapes import shape_of
from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.dispatch.options import LARGEST_SIZE, integer, is_sequence, layout_named, per_axis

__all__ = ["deconvolution", "deconvolution_backward", "deconvolution_shape"]

_UNKNOWN = -1


class _Layer(NamedTuple):
    weight: Shape
    bias: Shape | None
    output: Shape
    options: dict[str, Any]

    def checked(self, weight: Array, bias: Array | None) -> dict[str, Any]:
        if shape_of(weight) != self.weight:
            raise ValueError(f"weight must have shape {self.weight}, got {shape_of(weight)}")
        if (bias is None) != (self.bias is None):
            raise ValueError(f"bias must be {'given' if self.bias else 'None'} when no_bias is {not self.bias}")
        return self.options


def _layer(
    data_shape: Sequence[int],
    kernel: Any,
    num_filter: Any,
    stride: Any,
    dilate: Any,
    pad: Any,
    adj: Any,
    target_shape: Any,
    num_group: Any,
    no_bias: bool,
    layout: str | None,
) -> _Layer:
    rank = len(kernel) if is_sequence(kernel) else 1
    order = layout_named("channels_first" if layout is None else layout)
    if order.bare or order.rank_of("data", data_shape) != rank:
        raise ValueError(
            f"data must have a batch, channels and {rank} spatial axes, as kernel has; got {tuple(data_shape)}"
        )
    batch, channels, *lengths = order.shape_in(
        tuple(integer("each size of data", n, _UNKNOWN, None) for n in data_shape)
    )

    def read(name: str, value: Any, default: int) -> Shape:
        is_unset = value is None or (is_sequence(value) and not len(value))
        return per_axis(name, default if is_unset else value, rank, default, LARGEST_SIZE)

    kernel, stride, dilate = per_axis("kernel", kernel, rank), read("stride", stride, 1), read("dilate", dilate, 1)
    groups, filters = integer("num_group", num_group, 1), integer("num_filter", num_filter, 1)
    if filters % groups or max(channels, 0) % groups:
        raise ValueError(f"num_group must divide the {channels} input channels and num_filter={filters}, got {groups}")
    targets = read("target_shape", target_shape, 0)
    if any(targets):
        along = zip(lengths, kernel, stride, dilate, targets, strict=True)
        spare = [0 if n == _UNKNOWN else s * (n - 1) + d * (k - 1) + 1 - target for n, k, s, d, target in along]
        if min(spare) < 0:
            raise ValueError(f"target_shape {targets} is {-min(spare)} larger than the deconvolution can make")
        pad, adj = [(total + 1) // 2 for total in spare], [total % 2 for total in spare]
    pad, adj = read("pad", pad, 0), read("adj", adj, 0)
    if any(extra >= step for extra, step in zip(adj, stride, strict=True)):
        raise ValueError(f"adj must be below stride {stride}, got {adj}" + " from target_shape" * any(targets))

    options: dict[str, Any] = {
        "stride": stride,
        "dilation": dilate,
        "padding": pad,
        "output_padding": adj,
        "groups": groups,
    }
    known = groups if channels == _UNKNOWN else channels
    shape = (None, known, *(None if n == _UNKNOWN else n for n in lengths))
    made = nbconv.conv_transpose_shape(shape, (known, filters // groups, *kernel), **options)[2:]
    sizes = (size or target or _UNKNOWN for size, target in zip(made, targets, strict=True))
    weight, output = order.shape_out((channels, filters // groups, *kernel)), order.shape_out((batch, filters, *sizes))
    return _Layer(weight, None if no_bias else (filters,), output, options | {"layout": order.name})


def deconvolution(
    data: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    kernel: Sequence[int],
    num_filter: int,
    stride: Sequence[int] = (),
    dilate: Sequence[int] = (),
    pad: Sequence[int] = (),
    adj: Sequence[int] = (),
    target_shape: Sequence[int] = (),
    num_group: int = 1,
    no_bias: bool = True,
    layout: str | None = None,
) -> Array:
    """MXNet's `Deconvolution`, which is a transposed convolution.

    Parameters
    ----------
    data : array
        The data, by default `(N, C, *spatial)`.
    weight : array
        The weights, `(C, num_filter / num_group, *kernel)`.
    bias : array, optional
        One value for each filter. It needs `no_bias=False`.
    kernel : sequence of int
        The kernel's length along each spatial axis.
    num_filter : int
        The number of channels in the result.
    stride, dilate, pad : sequence of int, optional
        The stride, the dilation, and how much to cut from both ends of each axis.
    adj : sequence of int, optional
        How much to add to the end of each axis. It is below `stride`.
    target_shape : sequence of int, optional
        The result's spatial size. If any entry is not zero, it decides `pad` and `adj`.
    num_group : int, optional
        The channels are divided into so many groups, which do not mix.
    no_bias : bool, optional
        Whether there is no bias, as by default.
    layout : str, optional
        A name such as "NCHW" or "NHWC".

    Returns
    -------
    array
        What MXNet gives.

    See Also
    --------
    deconvolution_backward, deconvolution_shape, nbconv.conv_transpose

    Examples
    --------
    >>> from nbconv.compat import mxnet
    >>> mxnet.deconvolution(np.array([[[1.0, 2.0]]]), np.ones((1, 1, 2)), kernel=(2,), num_filter=1, stride=(2,))
    array([[[1., 1., 2., 2.]]])
    """
    layer = _layer(
        shape_of(data), kernel, num_filter, stride, dilate, pad, adj, target_shape, num_group, no_bias, layout
    )
    return nbconv.conv_transpose(data, weight, bias, **layer.checked(weight, bias))


def deconvolution_backward(
    dy: Array,
    data: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    kernel: Sequence[int],
    num_filter: int,
    stride: Sequence[int] = (),
    dilate: Sequence[int] = (),
    pad: Sequence[int] = (),
    adj: Sequence[int] = (),
    target_shape: Sequence[int] = (),
    num_group: int = 1,
    no_bias: bool = True,
    layout: str | None = None,
    wrt: str | Iterable[str] = ("x", "w", "bias"),
) -> nbconv.ConvGrads:
    """The gradients of `deconvolution`.

    Parameters
    ----------
    dy : array
        The gradient of the forward call's result.
    data, weight, bias, kernel, num_filter, stride, dilate, pad, adj, target_shape, num_group, no_bias, layout
        As in `deconvolution`.
    wrt : str or sequence of str, optional
        The names of the gradients to compute. The others are None.

    Returns
    -------
    nbconv.ConvGrads
        The gradients of `data`, `weight` and `bias`, as the fields `x`, `w` and `bias`.

    See Also
    --------
    deconvolution

    Examples
    --------
    >>> from nbconv.compat import mxnet
    >>> dy, data, weight = np.ones((1, 1, 3)), np.ones((1, 1, 2)), np.ones((1, 1, 2))
    >>> mxnet.deconvolution_backward(dy, data, weight, kernel=(2,), num_filter=1).w
    array([[[2., 2.]]])
    """
    layer = _layer(
        shape_of(data), kernel, num_filter, stride, dilate, pad, adj, target_shape, num_group, no_bias, layout
    )
    return nbconv.conv_transpose_backward(dy, data, weight, bias, wrt=wrt, **layer.checked(weight, bias))


def deconvolution_shape(
    data_shape: Sequence[int],
    *,
    kernel: Sequence[int],
    num_filter: int,
    stride: Sequence[int] = (),
    dilate: Sequence[int] = (),
    pad: Sequence[int] = (),
    adj: Sequence[int] = (),
    target_shape: Sequence[int] = (),
    num_group: int = 1,
    no_bias: bool = True,
    layout: str | None = None,
) -> tuple[Shape, Shape | None, Shape]:
    """The shapes that MXNet infers for a `Deconvolution`.

    Parameters
    ----------
    data_shape : sequence of int
        The shape of the data. -1 stands for a length that is not known.
    kernel, num_filter, stride, dilate, pad, adj, target_shape, num_group, no_bias, layout
        As in `deconvolution`.

    Returns
    -------
    weight, bias, output : tuple of int
        The three shapes. That of the bias is None under `no_bias`.

    See Also
    --------
    deconvolution, nbconv.conv_transpose_shape

    Examples
    --------
    >>> from nbconv.compat import mxnet
    >>> mxnet.deconvolution_shape((-1, 8, 5, 5), kernel=(4, 4), stride=(2, 2), pad=(1, 1), num_filter=3)
    ((8, 3, 4, 4), None, (-1, 3, 10, 10))
    """
    return _layer(data_shape, kernel, num_filter, stride, dilate, pad, adj, target_shape, num_group, no_bias, layout)[
        :3
    ]
