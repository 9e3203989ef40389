"""Caffe2's `Conv` and `ConvGradient`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import nbconv
from nbconv.compat._shapes import shape_of
from nbconv.core.program import Array
from nbconv.dispatch.arrays import is_shape, sliceable
from nbconv.dispatch.options import choice, integer, layout_named, per_axis

__all__ = ["conv", "conv_backward"]

_LAYOUTS = {"NCHW": "channels_first", "NHWC": "channels_last"}
_EXPLICIT, _VALID, _SAME = range(3)


def _translate(
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    group: int,
    order: str,
    legacy_pad: int,
    **given: tuple[Any, Any],
) -> tuple[dict[str, Any], list[int]]:
    """Our options, and how much to cut from the start of each axis of `X`. `given` has each scalar with its list."""
    layout = layout_named(_LAYOUTS[choice("order", order, _LAYOUTS)])
    rank, legacy_pad = layout.rank_of("filter", w_shape), integer("legacy_pad", legacy_pad, _EXPLICIT, _SAME)
    kernel = layout.shape_in(w_shape)[2:]

    def read(name: str, default: Any, count: int = rank, least: int = 1) -> tuple[int, ...]:
        scalar, each = given[name]
        if scalar is not None and each is not None:
            raise ValueError(f"give {name} or {name}s, not both")
        if each is not None and np.shape(each) != (count,):
            raise ValueError(f"{name}s must have {count} entries, got {each!r}")
        return per_axis(name, next(value for value in (scalar, each, default) if value is not None), count, least)

    if read("kernel", kernel) != kernel:
        raise ValueError(f"the kernel is given as {read('kernel', kernel)}, but filter has kernel {kernel}")
    strides, dilations, pads = read("stride", 1), read("dilation", 1), read("pad", 0, 2 * rank, 0)
    if legacy_pad != _EXPLICIT and any(value is not None for value in given["pad"]):
        raise ValueError(f"legacy_pad={legacy_pad} decides the padding, so pad and pads must not be given")
    options: dict[str, Any] = {"stride": strides, "dilation": dilations, "groups": group, "layout": layout.name}
    if legacy_pad != _SAME:
        return options | {"padding": list(zip(pads[:rank], pads[rank:], strict=True))}, []
    if max(dilations) > 1:
        raise ValueError(f"legacy_pad=2 (SAME) allows no dilation, got {dilations}")
    options["padding"] = "same"
    nbconv.conv_shape(x_shape, w_shape, **options)
    # Where the windows leave elements unread, Caffe2's padding goes negative, which centres them.
    along = list(zip(layout.shape_in(x_shape)[2:], kernel, strides, strict=True))
    needed = [size - 1 - (length - 1) % stride for length, size, stride in along]
    options["padding"] = [(max(total, 0) // 2, (max(total, 0) + 1) // 2) for total in needed]
    cuts = [max(-total, 0) // 2 for total in needed]
    return options, list(layout.shape_out((0, 0, *cuts))) if any(cuts) else []


def _cut(x: Array, cuts: list[int]) -> Array:
    if not cuts:
        return x
    if is_shape(x):
        return tuple(size - cut for size, cut in zip(x, cuts, strict=True))
    return sliceable("X", x)[tuple(slice(cut, None) for cut in cuts)]


def conv(
    X: Array,
    filter: Array,
    bias: Array | None = None,
    *,
    kernels: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    order: str = "NCHW",
    legacy_pad: int = 0,
    kernel: int | None = None,
    stride: int | None = None,
    pad: int | None = None,
    dilation: int | None = None,
) -> Array:
    """Caffe2's `Conv`.

    Parameters
    ----------
    X : array
        The data, in the given `order`.
    filter : array
        The weights: `(M, C / group, *kernel)`, or `(M, *kernel, C / group)` in order "NHWC".
    bias : array, optional
        One value for each of the `M` filters.
    kernels, strides, dilations : sequence of int, optional
        One for each spatial axis. The kernel's size may be left out, since `filter` has it.
    pads : sequence of int, optional
        The padding at the beginning of each axis, and then that at the end of each.
    group : int, optional
        The channels are divided into so many groups, which do not mix.
    order : {"NCHW", "NHWC"}, optional
        Whether the channels come first or last, for any number of spatial axes.
    legacy_pad : {0, 1, 2}, optional
        Explicit padding, VALID or SAME. The last two take no pads, and SAME takes no dilation.
    kernel, stride, pad, dilation : int, optional
        One value for all axes, in the place of the list.

    Returns
    -------
    array
        What Caffe2 gives.

    See Also
    --------
    conv_backward, nbconv.conv

    Examples
    --------
    >>> from nbconv.compat import caffe2
    >>> caffe2.conv(np.ones((1, 2, 6, 7)), np.ones((3, 2, 3, 3)), pads=[1, 0, 1, 2], stride=2).shape
    (1, 3, 3, 4)
    """
    options, cuts = _translate(
        shape_of(X),
        shape_of(filter),
        group,
        order,
        legacy_pad,
        kernel=(kernel, kernels),
        stride=(stride, strides),
        pad=(pad, pads),
        dilation=(dilation, dilations),
    )
    return nbconv.conv(_cut(X, cuts), filter, bias, **options)


def conv_backward(
    dY: Array,
    X: Array,
    filter: Array,
    bias: Array | None = None,
    *,
    kernels: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    order: str = "NCHW",
    legacy_pad: int = 0,
    kernel: int | None = None,
    stride: int | None = None,
    pad: int | None = None,
    dilation: int | None = None,
    wrt: str | Iterable[str] = ("x", "w", "bias"),
) -> nbconv.ConvGrads:
    """Caffe2's `ConvGradient`.

    Parameters
    ----------
    dY : array
        The gradient of the result of `conv`.
    X, filter, bias, kernels, strides, pads, dilations, group, order, legacy_pad, kernel, stride, pad, dilation
        As in `conv`.
    wrt : str or sequence of str, optional
        The names of the gradients to compute. The others are None.

    Returns
    -------
    nbconv.ConvGrads
        The gradients of `X`, `filter` and `bias`, as the fields `x`, `w` and `bias`.

    See Also
    --------
    conv, nbconv.conv_backward

    Examples
    --------
    >>> from nbconv.compat import caffe2
    >>> caffe2.conv_backward(np.ones((1, 1, 2)), np.ones((1, 1, 3)), np.ones((1, 1, 2))).x
    array([[[1., 2., 1.]]])
    """
    options, cuts = _translate(
        shape_of(X),
        shape_of(filter),
        group,
        order,
        legacy_pad,
        kernel=(kernel, kernels),
        stride=(stride, strides),
        pad=(pad, pads),
        dilation=(dilation, dilations),
    )
    gradients = nbconv.conv_backward(dY, _cut(X, cuts), filter, bias, wrt=wrt, **options)
    if cuts and gradients.x is not None:
        # The columns of a kernel of 1 are the padded array.
        padding = [(cut, 0) for cut in layout_named(options["layout"]).shape_in(tuple(cuts))[2:]]
        return gradients._replace(x=nbconv.im2col(gradients.x, 1, padding=padding, layout=options["layout"]))
    return gradients
