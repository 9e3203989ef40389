"""Reads `axes=`, and checks the bare kernel that goes with it."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from nbconv.core.shapes import MAX_RANK, Shape
from nbconv.dispatch.options import integer, is_sequence

Axes: TypeAlias = Any  # None; or a number or a name, or a sequence of those


def _number(axis: Any, rank: int, dims: Sequence[Hashable]) -> int:
    if not isinstance(axis, str):
        return integer(f"each of axes, as x has {rank},", axis, -rank, rank - 1) % rank
    if not dims:
        raise TypeError(f"axes can hold names only if x is an xarray.DataArray, got {axis!r}; pass numbers")
    if axis not in dims:
        raise ValueError(f"axes must name dimensions of x, {tuple(dims)}; got {axis!r}")
    return dims.index(axis)


def spatial_axes(axes: Axes, shape: Sequence[int], dims: Sequence[Hashable] = ()) -> Shape:
    """Their numbers, from zero, for an `x` of this shape."""
    if not len(shape):
        raise ValueError("x must have at least one axis, got a scalar")
    numbers = tuple([_number(axis, len(shape), dims) for axis in (axes if is_sequence(axes) else [axes])])
    if not 1 <= len(numbers) <= MAX_RANK or len(set(numbers)) < len(numbers):
        raise ValueError(f"axes must hold 1 to {MAX_RANK} different axes, got {axes!r}")
    for number in numbers:
        if shape[number] == 0:
            raise ValueError(f"x has shape {tuple(shape)}, but only the batch may be empty, not axis {number}")
    return numbers


def batch_axes(spatial: Shape, rank: int) -> Shape:
    return tuple([axis for axis in range(rank) if axis not in spatial])


def check_kernel(w: Any, bias: Any, spatial: Shape) -> None:
    if w.ndim != len(spatial) or 0 in w.shape:
        raise ValueError(
            f"w must be a bare kernel, with {len(spatial)} axes as in axes, none empty; got shape {tuple(w.shape)}"
        )
    if bias is not None and tuple(bias.shape) not in ((), (1,)):
        raise ValueError(f"with axes, bias must be one number, got shape {tuple(bias.shape)}")
