"""The coordinates of a result, from those of the input and the places that its values were taken from."""

import sys
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from nbconv.interop.fields import longitudes, times
from nbconv.interop.fields.places import Copies, Means, Places

# For each dimension that an operator changes. None stands for a convolution's channels, which lie nowhere.
Moves = Mapping[Hashable, Places | None]

# Attributes that name the variable which holds a coordinate's cell bounds.
BOUNDS = ("bounds", "climatology")
# What a file said of the old labels' cells, range, packing and chunks.
_OUTDATED = frozenset(
    (
        *(*BOUNDS, "actual_range", "scale_factor", "add_offset", "_Unsigned"),
        *("chunks", "chunksizes", "preferred_chunks", "shards", "original_shape"),
    )
)


def moved_coordinates(coords: Any, moves: Moves) -> Any:
    """Those that are not along a changed dimension keep their indexes. Those that have no new value are dropped."""
    moved = {}
    for name, coord in coords.items():
        along = {dim: places for dim, places in moves.items() if dim in coord.dims}
        if along and (variable := _moved(name, coord.variable.to_base_variable(), along)) is not None:
            moved[name] = _described(variable, coord.variable)
    return coords.to_dataset().drop_dims(list(moves), errors="ignore").assign_coords(moved).coords


def _moved(name: Hashable, variable: Any, moves: Moves) -> Any:
    between: dict[Hashable, Places] = {}
    for dim, places in moves.items():
        if places is None or (places.length == 1 and places.centres.any()):  # One label gives no spacing.
            return None
        if isinstance(places, Copies) or places.length == 1:
            variable = variable.isel({dim: places.anchors})
        else:
            between[dim] = places
    if not between:
        return variable
    if _has_kind(variable, "bcSTUV"):
        return None
    if variable.dtype == object and variable.chunks is not None:
        variable = variable.compute()  # Only its values can say whether they are times.
    moved = _coarsened(variable, between)
    if moved is None or _merges_labels(variable, moved, between):
        moved = _between_labels(variable, between)
    if moved is None:
        return None
    if _merges_labels(variable, moved, between):
        raise ValueError(
            f"the coordinate {name!r} cannot tell the outputs apart, as {variable.dtype} is too coarse for labels "
            "between its own; replace it by numbers that start near zero, or drop it"
        )
    turn = longitudes.turn_of(name, variable)
    return moved if turn is None else _across_the_jump(variable, moved, between, turn)


def _has_kind(variable: Any, kinds: str) -> bool:
    return isinstance(variable.dtype, np.dtype) and variable.dtype.kind in kinds


def _coarsened(variable: Any, moves: Mapping[Hashable, Places]) -> Any:
    """By xarray's own arithmetic, where it has these windows: xarray aligns two results only on equal bits."""
    pools = {dim: places for dim, places in moves.items() if isinstance(places, Means) and places.coarsen_boundary}
    boundaries = {dim: places.coarsen_boundary for dim, places in pools.items()}
    can_coarsen = _has_kind(variable, "iufmM") or (times.has_calendar(variable) and "pad" not in boundaries.values())
    if len(pools) < len(moves) or not can_coarsen:
        return None
    return variable.coarsen({dim: places.kernel for dim, places in pools.items()}, "mean", boundaries)


def _along(variable: Any, dim: Hashable, function: Callable[[np.ndarray], Any], size: int, dtype: Any) -> Any:
    """Apply a function of the last axis, lazily if the variable is lazy."""
    return (
        sys.modules["xarray"]
        .apply_ufunc(
            function,
            variable,
            input_core_dims=[[dim]],
            output_core_dims=[[dim]],
            exclude_dims={dim},
            dask="parallelized",
            output_dtypes=[dtype],
            dask_gufunc_kwargs={"output_sizes": {dim: size}, "allow_rechunk": True},
        )
        .transpose(*variable.dims)
    )


def _numbers_at(places: Places, numbers: np.ndarray) -> Any:
    numbers = numbers.astype(float)
    with np.errstate(invalid="ignore"):  # An infinite label has no neighbourhood.
        return numbers[..., places.anchors] + places.rises(numbers) / places.divisors


def _between_labels(variable: Any, moves: Mapping[Hashable, Places]) -> Any:
    """None for labels that are neither numbers nor times."""
    if not _has_kind(variable, "iufmM"):
        if (converted := times.as_numpy_times(variable)) is None:
            return None
        plain, restore = converted
        return type(variable)(variable.dims, restore(_between_labels(type(variable)(variable.dims, plain), moves).data))
    moved = variable
    for dim, places in moves.items():
        if _has_kind(variable, "mM"):
            function = partial(times.times_at, places, variable.chunks is None)
            moved = _along(moved, dim, function, len(places.anchors), moved.dtype)
        else:
            moved = _along(moved, dim, partial(_numbers_at, places), len(places.anchors), float)
    if _has_kind(variable, "f") and not _merges_labels(variable, moved.astype(variable.dtype), moves):
        return moved.astype(variable.dtype)
    return moved


def _merges_labels(before: Any, after: Any, moves: Mapping[Hashable, Places]) -> bool:
    """Whether rounding gave one label to two places on an axis that rises or falls throughout."""
    if before.ndim > 1 or before.chunks is not None or (labels := after.to_index()).is_unique:
        return False
    (places,), index = moves.values(), before.to_index()
    is_ordered = index.is_unique and (index.is_monotonic_increasing or index.is_monotonic_decreasing)
    return bool(is_ordered and labels.nunique() < len(np.unique(places.centres)))


def _across_the_jump(variable: Any, plain: Any, moves: Mapping[Hashable, Places], turn: float) -> Any:
    """Mend the `plain` labels of a longitude. Without a jump they stay as they are, and so stay in order."""
    has_jump, mended = False, variable
    for dim in moves:
        smooth = _along(variable, dim, partial(longitudes.unwrapped, turn), variable.sizes[dim], float)
        has_jump = (abs(smooth - variable) > turn / 2).any() | has_jump
    if variable.chunks is None and not has_jump:
        return plain
    # One dimension at a time, because a grid that holds a pole cannot be unwrapped as a whole.
    for dim, places in moves.items():
        smooth = _along(mended, dim, partial(longitudes.unwrapped, turn), variable.sizes[dim], float)
        pooled = _coarsened(smooth, {dim: places})
        mended = _between_labels(smooth, {dim: places}) if pooled is None else pooled
    turns = (plain - mended) / turn
    is_far_from_jump = abs(turns - np.rint(turns)) < 1e-6
    mended = longitudes.wrapped(plain.astype(float).where(is_far_from_jump, mended), variable, turn)
    return mended.astype(plain.dtype).where(has_jump, plain)


def _described(moved: Any, model: Any) -> Any:
    """With the model's attributes and encoding, as far as they still hold."""
    moved = moved.copy(deep=False)
    moved.attrs = {key: value for key, value in model.attrs.items() if key not in (*BOUNDS, "actual_range")}
    moved.encoding = {key: value for key, value in model.encoding.items() if key not in _OUTDATED}
    if "dtype" in moved.encoding and _has_kind(moved, "iuf"):
        moved.encoding["dtype"] = moved.dtype
    elif "dtype" in moved.encoding and " since " in (units := moved.encoding.get("units", "")):
        # A file's integers would cut off half a day. Nanoseconds are whole, and too many for a float.
        moved.encoding["dtype"] = np.dtype(np.int64 if units.startswith("nano") else np.float64)
    return moved
