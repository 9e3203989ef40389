"""MyCaffe's `ConvolutionOctave` and `Interp` layers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

import nbconv
from nbconv.compat._shapes import shape_of
from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.dispatch.arrays import floating, intake_anywhere, sliceable
from nbconv.dispatch.options import PerAxis, integer, layout_named, per_axis, real_number, wanted_gradients
from nbconv.ops.elementwise import copied

__all__ = ["OctaveDiffs", "convolution_octave", "convolution_octave_backward", "convolution_octave_shapes", "interp"]

_BLOB_ORDER = ("hh", "hl", "ll", "lh")


class OctaveDiffs(NamedTuple):
    """The gradients of MyCaffe's octave convolution layer.

    Attributes
    ----------
    bottom_diffs, blob_diffs : list of arrays, or None
        One for each bottom, and one for each blob. A list that was left out of `wrt` is None.

    See Also
    --------
    convolution_octave_backward

    Examples
    --------
    >>> from nbconv.compat import mycaffe
    >>> mycaffe.OctaveDiffs._fields
    ('bottom_diffs', 'blob_diffs')
    """

    bottom_diffs: list[Array] | None
    blob_diffs: list[Array] | None


def _bands(name: str, arrays: Sequence[Any]) -> tuple[Any, Any]:
    if not isinstance(arrays, list | tuple) or len(arrays) not in (1, 2):
        raise ValueError(f"{name} must be a list of the high band and, if there is one, the low band")
    return arrays[0], arrays[1] if len(arrays) == 2 else None


def _low_filters(alpha_out: float, num_output: int) -> int:
    if not 0 <= real_number("alpha_out", alpha_out) < 1:
        raise ValueError(f"alpha_out must be at least 0 and below 1, got {alpha_out}")
    return int(alpha_out * num_output)


def _paths(bottoms: int, has_low_top: bool) -> list[str]:
    return [path for path in _BLOB_ORDER if (path[0] == "h" or bottoms == 2) and (path[1] == "h" or has_low_top)]


def _channels(shapes: Sequence[Any]) -> dict[str, int]:
    for shape in shapes:
        layout_named("channels_first").rank_of("each bottom", shape)
    return {band: integer("a bottom's channels", shape[1], 1, None) for band, shape in zip("hl", shapes, strict=False)}


def convolution_octave_shapes(
    bottom_shapes: Sequence[Sequence[int]],
    *,
    num_output: int,
    kernel_size: PerAxis,
    group: int = 1,
    bias_term: bool = True,
    alpha_in: float = 0.5,
    alpha_out: float = 0.5,
) -> list[Shape]:
    """The shapes of the blobs of MyCaffe's octave convolution layer.

    Parameters
    ----------
    bottom_shapes : list of shapes
        That of the high band and, if there is one, that of the low band.
    num_output : int
        The channels of both tops together.
    kernel_size : int or sequence of int
        The kernel's length: one for all spatial axes, or one for each.
    group : int, optional
        The number of groups, which MyCaffe shares out among the paths by `alpha_in`.
    bias_term : bool, optional
        Whether each weight is followed by a bias.
    alpha_in, alpha_out : float, optional
        The low band's share of the bottoms' channels, and of the tops'.

    Returns
    -------
    list of tuple
        In the order h2h, h2l, l2l, l2h, each a weight and then its bias. Absent paths leave no gap.

    See Also
    --------
    convolution_octave

    Examples
    --------
    >>> from nbconv.compat import mycaffe
    >>> mycaffe.convolution_octave_shapes([(2, 4, 8, 6)], num_output=8, kernel_size=3)
    [(4, 4, 3, 3), (4,), (4, 4, 3, 3), (4,)]
    """
    high_shape, _ = _bands("bottom_shapes", bottom_shapes)
    channels, group = _channels(bottom_shapes), integer("group", group, 1)
    kernel = per_axis("kernel_size", kernel_size, len(high_shape) - 2)
    if not 0 <= real_number("alpha_in", alpha_in) <= 1:
        raise ValueError(f"alpha_in must be from 0 to 1, got {alpha_in}")
    low = _low_filters(alpha_out, integer("num_output", num_output, 1))
    shapes: list[Shape] = []
    for path in _paths(len(bottom_shapes), low > 0):
        inputs, filters = channels[path[0]], low if path[1] == "l" else num_output - low
        groups = {"hh": math.ceil(group - alpha_in * group), "ll": math.ceil(alpha_in * group)}.get(path, group)
        if not groups:
            raise ValueError(f"alpha_in={alpha_in} leaves the {'2'.join(path)} path with no group")
        groups = 1 if (inputs if path == "hh" else filters) % groups else groups
        if inputs % groups or filters % groups:
            raise ValueError(
                f"the {'2'.join(path)} path's {groups} groups must divide its {inputs} inputs and {filters} outputs"
            )
        shapes += [(filters, inputs // groups, *kernel), (filters,)][: 1 + bool(bias_term)]
    return shapes


def _layer(
    bottom: Sequence[Array], blobs: Sequence[Array], bias_term: bool, alpha_out: float
) -> tuple[list[str], nbconv.OctaveWeights, dict[str, Any]]:
    """The paths in the blobs' order, our weights, and the options that the blobs imply."""
    channels, each = _channels([shape_of(band) for band in bottom]), 1 + bool(bias_term)
    paths = _paths(len(bottom), len(blobs) > each * len(bottom))
    if len(blobs) != each * len(paths):
        counts = each * len(bottom), 2 * each * len(bottom)
        raise ValueError(f"blobs must have {counts[0]} entries, or {counts[1]} with a low top; got {len(blobs)}")
    arrays = [intake_anywhere(f"blobs[{number}]", blob) for number, blob in enumerate(blobs)]
    parts, groups = dict(zip(paths, arrays[::each], strict=True)), dict.fromkeys(("hh", "hl", "lh", "ll"), 1)
    for number, path in enumerate(paths):
        w, inputs = parts[path], channels[path[0]]
        if w.ndim < 3 or 0 in w.shape or inputs % w.shape[1]:
            raise ValueError(f"the {'2'.join(path)} weight has shape {w.shape}, which does not fit {inputs} channels")
        groups[path] = inputs // w.shape[1]
        if bias_term:
            bias, name = arrays[2 * number + 1], f"bias_{path[1]}"
            if bias.shape != tuple(parts.get(name, w).shape[:1]):
                raise ValueError(
                    f"the {'2'.join(path)} bias must have one value for each filter, got shape {bias.shape}"
                )
            # Upsampling keeps constants, so two biases act as their sum.
            parts[name] = copied(bias, plus=parts.get(name), dtype=np.result_type(bias.dtype, np.float64))
    low = parts["hl"].shape[0] if "hl" in parts else 0
    if low != (wanted := _low_filters(alpha_out, parts["hh"].shape[0] + low)):
        raise ValueError(f"alpha_out={alpha_out} calls for {wanted} low outputs, but the blobs make {low}")
    return paths, nbconv.OctaveWeights(**parts), {"groups": list(groups.values()), "upsample": "linear"}


def convolution_octave(
    bottom: Sequence[Array],
    blobs: Sequence[Array],
    *,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    dilation: PerAxis = 1,
    bias_term: bool = True,
    alpha_out: float = 0.5,
) -> list[Array]:
    """The forward pass of MyCaffe's octave convolution layer.

    Parameters
    ----------
    bottom : list of arrays
        The high band and, if there is one, the low band.
    blobs : list of arrays
        The weights and biases, as `convolution_octave_shapes` lists them. A weight's shape gives its groups.
    stride, pad, dilation : int or sequence of int, optional
        The layer's settings of those names.
    bias_term : bool, optional
        Whether each weight is followed by a bias.
    alpha_out : float, optional
        The low band's share of the tops' channels. It must agree with the blobs.

    Returns
    -------
    list of arrays
        The tops: the high band and, if there is one, the low band.

    See Also
    --------
    convolution_octave_backward, convolution_octave_shapes, nbconv.octave_conv

    Examples
    --------
    >>> from nbconv.compat import mycaffe
    >>> bottom, blobs = [np.ones((1, 1, 4, 4))], [np.ones((1, 1, 3, 3))] * 2
    >>> [top.shape for top in mycaffe.convolution_octave(bottom, blobs, pad=1, bias_term=False)]
    [(1, 1, 4, 4), (1, 1, 2, 2)]
    """
    bands = _bands("bottom", bottom)
    _, weights, options = _layer(bottom, blobs, bias_term, alpha_out)
    tops = nbconv.octave_conv(*bands, weights, stride=stride, padding=pad, dilation=dilation, **options)
    return [top for top in tops if top is not None]


def convolution_octave_backward(
    top_diffs: Sequence[Array],
    bottom: Sequence[Array],
    blobs: Sequence[Array],
    *,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    dilation: PerAxis = 1,
    bias_term: bool = True,
    alpha_out: float = 0.5,
    wrt: str | Iterable[str] = ("bottom_diffs", "blob_diffs"),
) -> OctaveDiffs:
    """The true gradients of `convolution_octave`.

    MyCaffe's own backward pass overwrites one branch of each bottom's gradient with the other. This one adds the two.

    Parameters
    ----------
    top_diffs : list of arrays
        The gradient of each top.
    bottom, blobs, stride, pad, dilation, bias_term, alpha_out
        As in `convolution_octave`.
    wrt : str or sequence of str, optional
        The names of the gradients to compute. The others are None.

    Returns
    -------
    OctaveDiffs
        The gradients of the bottoms, and of the blobs.

    See Also
    --------
    convolution_octave, OctaveDiffs

    Examples
    --------
    >>> from nbconv.compat import mycaffe
    >>> bottom, blobs = [np.ones((1, 1, 4, 4))], [np.ones((1, 1, 3, 3))] * 2
    >>> top_diffs = [np.ones((1, 1, 4, 4)), np.ones((1, 1, 2, 2))]
    >>> diffs = mycaffe.convolution_octave_backward(top_diffs, bottom, blobs, pad=1, bias_term=False)
    >>> [diff.shape for diff in diffs.blob_diffs]
    [(1, 1, 3, 3), (1, 1, 3, 3)]
    """
    wanted, bands = wanted_gradients(wrt, OctaveDiffs._fields), _bands("bottom", bottom)
    paths, weights, options = _layer(bottom, blobs, bias_term, alpha_out)
    ours = ["x_h", "x_l"] * ("bottom_diffs" in wanted) + ["weights"] * ("blob_diffs" in wanted)
    *dxs, dws = nbconv.octave_conv_backward(
        _bands("top_diffs", top_diffs),
        *bands,
        weights,
        stride=stride,
        padding=pad,
        dilation=dilation,
        wrt=ours,
        **options,
    )
    names = [name for path in paths for name in (path, f"bias_{path[1]}")[: 1 + bool(bias_term)]]
    diffs = dws and [
        copied(getattr(dws, name), dtype=floating(intake_anywhere("blobs", blob).dtype))
        for name, blob in zip(names, blobs, strict=True)
    ]
    return OctaveDiffs(dxs[: len(bottom)] if "bottom_diffs" in wanted else None, diffs)


def interp(
    x: Array,
    *,
    zoom_factor: int | None = None,
    shrink_factor: int | None = None,
    height: int | None = None,
    width: int | None = None,
    pad_beg: int = 0,
    pad_end: int = 0,
) -> Array:
    """MyCaffe's `Interp` layer: crop, and then resize linearly with aligned corners.

    Give exactly one of `zoom_factor`, `shrink_factor`, and `height` with `width`.

    Parameters
    ----------
    x : array
        The data, `(N, C, H, W)`.
    zoom_factor : int, optional
        Turns a cropped length `E` into `E * zoom_factor`.
    shrink_factor : int, optional
        Turns it into `(E - 1) // shrink_factor + 1`.
    height, width : int, optional
        The result's size.
    pad_beg, pad_end : int, optional
        Zero, or less: how much to crop from the beginning and the end of both axes.

    Returns
    -------
    array
        What MyCaffe gives.

    See Also
    --------
    nbconv.interpolate

    Examples
    --------
    >>> from nbconv.compat import mycaffe
    >>> mycaffe.interp(np.array([[[[0.0, 3.0]]]]), height=1, width=4)
    array([[[[0., 1., 2., 3.]]]])
    """
    x = sliceable("x", x)
    layout_named("NCHW").rank_of("x", x.shape)
    start, end = (-integer(name, pad, -max(x.shape), 0) for name, pad in (("pad_beg", pad_beg), ("pad_end", pad_end)))
    if start + end >= min(x.shape[2:]):
        raise ValueError(f"pad_beg={pad_beg} and pad_end={pad_end} leave nothing of size {x.shape[2:]}")
    given = [value is not None for value in (zoom_factor, shrink_factor, height)]
    if sum(given) != 1 or (height is None) != (width is None):
        raise ValueError("give exactly one of zoom_factor, shrink_factor, and height with width")
    x = x[:, :, start : x.shape[2] - end, start : x.shape[3] - end]
    if zoom_factor is not None:
        size = [length * integer("zoom_factor", zoom_factor, 1) for length in x.shape[2:]]
    elif shrink_factor is not None:
        size = [(length - 1) // integer("shrink_factor", shrink_factor, 1) + 1 for length in x.shape[2:]]
    else:
        size = [integer("height", height, 1), integer("width", width, 1)]
    return nbconv.interpolate(x, size, align_corners=True)
