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
    """If any entry of `target_shape` is not zero, it decides `pad` and `adj`."""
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
    """The gradients of `deconvolution`, as `ConvGrads(x, w, bias)`."""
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
    """The shapes of the weight, the bias (None with `no_bias`) and the output. An unknown size is -1."""
    return _layer(data_shape, kernel, num_filter, stride, dilate, pad, adj, target_shape, num_group, no_bias, layout)[
        :3
    ]
