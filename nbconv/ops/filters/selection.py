"""What the filters that pick values are: maxima and minima over any footprint, grey morphology, and ranks.

These are kinds, like those of `kinds`.
"""

import math
from typing import Any

import numpy as np

from nbconv.core.filters import MAXIMUM, MINIMUM, RANK, Pass, rank_at
from nbconv.core.shapes import ZEROS, Shape
from nbconv.dispatch import options
from nbconv.ops.filters.arguments import Image, padding_mode, window_size
from nbconv.ops.filters.kinds import DIFFERENCE, Chain, Description, box

Stage = tuple[int, bool]  # a method, and whether its window is mirrored
_EROSION, _DILATION = (MINIMUM, False), (MAXIMUM, True)
# Each operation is one chain of stages, or the first chain's result less the second's.
_OPERATIONS: dict[str, list[list[Stage]]] = {
    "maximum": [[(MAXIMUM, False)]],
    "erosion": [[_EROSION]],
    "dilation": [[_DILATION]],
    "opening": [[_EROSION, _DILATION]],
    "closing": [[_DILATION, _EROSION]],
    "white top-hat": [[], [_EROSION, _DILATION]],
    "black top-hat": [[_DILATION, _EROSION], []],
    "gradient": [[_DILATION], [_EROSION]],
}
_LARGEST_WINDOW = 1 << 22  # elements


def _checked_shape(name: str, shape: Shape, count: int) -> Shape:
    if len(shape) != count or not all(shape):
        raise ValueError(f"{name} must have {count} axes, one for each filtered axis, none empty; got {shape}")
    if math.prod(shape) > _LARGEST_WINDOW:
        raise ValueError(f"{name} must have at most {_LARGEST_WINDOW} elements, got shape {shape}")
    return shape


def _marked(footprint: np.ndarray, count: int) -> np.ndarray:
    _checked_shape("footprint", footprint.shape, count)
    if not footprint.any():
        raise ValueError("footprint is empty: it must be true somewhere")
    return footprint.astype(bool)


def _heights(structure: np.ndarray, marked: np.ndarray) -> np.ndarray:
    if structure.shape != marked.shape:
        raise ValueError(f"structure must have the footprint's shape, {marked.shape}; got {structure.shape}")
    if structure.dtype.kind == "c" or np.isnan(structure[marked]).any():
        raise ValueError("structure must be real, and hold no NaN within the footprint")
    return np.where(marked, structure, 0).astype(float)


def _pass(image: Image, axes: list[int], stage: Stage, marked: np.ndarray, mode: Any, cval: Any, origin: Any) -> Pass:
    if image.dtype.kind == "c":
        raise TypeError(f"input must be real for its values to have an order, got {image.dtype}")
    (method, is_mirrored), mode, fill = stage, padding_mode(mode), image.fill(cval)
    pads = image.pads(axes, marked.shape, origin, is_mirrored)
    footprint = b"" if marked.all() else (np.flip(marked) if is_mirrored else marked).tobytes()
    return Pass(method, tuple(pads), tuple(pads.values()), mode, fill if mode == ZEROS else 0.0, footprint=footprint)


def morphology(
    image: Image,
    axes: Any,
    footprint: np.ndarray | None,
    structure: np.ndarray | None,
    operation: str,
    size: Any,
    *borders: Any,
) -> Description:
    """`borders` are the mode, `cval` and the origin."""
    listed = image.axes(axes)
    if footprint is None and structure is not None:
        footprint = np.ones(_checked_shape("structure", structure.shape, len(listed)), bool)
    if footprint is None and size is None:
        raise ValueError("give a size or a footprint")
    marked = None if footprint is None else _marked(footprint, len(listed))

    def passes(method: int, is_mirrored: bool) -> Chain:
        if marked is None or (structure is None and marked.all()):
            mode, cval, origin = borders
            sizes = size if marked is None else marked.shape
            return box(image, listed, method, sizes, mode, cval, origin, is_mirrored).chains[0]
        one = _pass(image, listed, (method, is_mirrored), marked, *borders)
        if structure is None:
            return (one,)
        heights = _heights(structure, marked)
        return (one._replace(weights=(np.flip(heights) if method == MAXIMUM else -heights).tobytes()),)

    described = tuple(tuple(one for stage in stages for one in passes(*stage)) for stages in _OPERATIONS[operation])
    return Description(described, DIFFERENCE) if len(described) > 1 else Description(described)


def box_morphology(image: Image, axes: Any, *settings: Any) -> Description:
    return morphology(image, axes, None, None, *settings)


def ranked(
    image: Image, axes: Any, footprint: np.ndarray | None, name: str, value: Any, size: Any, *borders: Any
) -> Description:
    """`name` says whether `value` is a rank or a percentile."""
    listed = image.axes(axes)
    if footprint is None and size is None:
        raise ValueError("give a size or a footprint")
    if footprint is None:
        sizes = tuple(window_size(each, 1) for each in options.each_axis("size", size, len(listed)))
        footprint = np.ones(_checked_shape("the window", sizes, len(listed)), bool)
    marked = _marked(footprint, len(listed))
    one, count = _pass(image, listed, (RANK, False), marked, *borders), int(np.count_nonzero(marked))
    if name == "rank":
        rank = options.integer(f"rank, among {count} values,", value, -count, count - 1)
        return Description(((one._replace(rank=rank % count),),))
    percentile = options.real_number(name, value)
    if abs(percentile) > 100:
        raise ValueError(f"percentile must be from -100 to 100, got {value}")
    percentile += 100 * (percentile < 0)
    return Description(((one._replace(rank=int(rank_at(percentile, count)), percentile=percentile),),))
