"""The mean, maximum and minimum of a box around each element."""

from typing import Any

from nbconv.core.program import Array
from nbconv.dispatch import options
from nbconv.dispatch.options import PerAxis
from nbconv.ndimage._arguments import Axes, Modes, fill_value, padding_modes, window_pad
from nbconv.ndimage._datasets import takes_datasets
from nbconv.ndimage._image import Image
from nbconv.ndimage._passes import Pass, Statistic
from nbconv.ndimage._separable import Chain


@takes_datasets
def uniform_filter(
    input: Array,
    size: PerAxis = 3,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The mean of a box, as `scipy.ndimage.uniform_filter` gives it.

    `size`, `mode` and `origin` are each one value, or one for each of `axes`. The rest is as in `correlate`.
    """
    return _box("mean", Image(input, nan_policy), size, output, mode, cval, origin, axes)


@takes_datasets
def maximum_filter(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The maximum of a box, as `scipy.ndimage.maximum_filter` gives it. A box that holds a NaN gives NaN.

    A `footprint` may stand in for `size` if it is true throughout. The rest is as in `uniform_filter`.
    """
    image = Image(input, nan_policy)
    listed = image.axes(axes)
    return _box("maximum", image, _size(image, size, footprint, listed), output, mode, cval, origin, listed)


@takes_datasets
def minimum_filter(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The minimum of a box, as `scipy.ndimage.minimum_filter` gives it. A box that holds a NaN gives NaN.

    A `footprint` may stand in for `size` if it is true throughout. The rest is as in `uniform_filter`.
    """
    image = Image(input, nan_policy)
    listed = image.axes(axes)
    return _box("minimum", image, _size(image, size, footprint, listed), output, mode, cval, origin, listed)


@takes_datasets
def uniform_filter1d(
    input: Array,
    size: int,
    axis: int | str = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """`uniform_filter` along one axis."""
    image, size = Image(input, nan_policy), options.integer("size", size, 1)
    return _box("mean", image, size, output, mode, cval, origin, image.axis(axis))


@takes_datasets
def maximum_filter1d(
    input: Array,
    size: int,
    axis: int | str = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """`maximum_filter` along one axis."""
    image, size = Image(input, nan_policy), options.integer("size", size, 1)
    return _box("maximum", image, size, output, mode, cval, origin, image.axis(axis))


@takes_datasets
def minimum_filter1d(
    input: Array,
    size: int,
    axis: int | str = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """`minimum_filter` along one axis."""
    image, size = Image(input, nan_policy), options.integer("size", size, 1)
    return _box("minimum", image, size, output, mode, cval, origin, image.axis(axis))


def _size(image: Image, size: Any, footprint: Array | None, axes: list[int]) -> Any:
    if (size is None) == (footprint is None):
        raise ValueError("give either size or footprint")
    if footprint is None:
        return size
    box = image.window("footprint", footprint, axes)
    if not (box.size and box.all()):
        raise ValueError("footprint must be a box, true throughout; other shapes are not supported")
    return box.shape


def _box(
    statistic: Statistic, image: Image, size: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any
) -> Array:
    if statistic != "mean" and image.dtype.kind == "c":
        raise TypeError(f"input must be real to have a {statistic}, got {image.dtype}")
    axes, fill = image.axes(axes), fill_value(cval, image.dtype)
    sizes, origins = options.per_axis("size", size, len(axes), least=0), options.each_axis("origin", origin, len(axes))
    passes = [
        Pass.along(axis, image.rank, statistic, window_pad(length, shift, axis), border, fill)
        for axis, length, shift, border in zip(axes, sizes, origins, padding_modes(mode, len(axes)), strict=True)
        if length > 1
    ]
    return image.filtered(Chain(image.rank, passes), output)
