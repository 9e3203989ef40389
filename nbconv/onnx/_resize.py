"""ONNX's Resize. Each axis becomes a table of taps, which is left to `interpolate` if one of its modes has the same."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nbconv.core import tables
from nbconv.core.program import Array
from nbconv.core.tables import Taps
from nbconv.onnx._table import Flag, Known, translates
from nbconv.ops.interpolate import interpolate, resample, resizing

_Coordinates: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn"
]
_Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_LONGEST_RESULT = 1 << 24  # along one axis, whose table is made whole
_HALF = Fraction(1, 2)


class _Axis(NamedTuple):
    length: int
    size: int
    scale: Fraction

    def positions(self, coordinates: _Coordinates) -> np.ndarray:
        """Of the outputs, among the inputs. One division makes each, so that a tie is exact."""
        step, first = 1 / self.scale, Fraction(0)
        if coordinates == "align_corners":
            step = Fraction(self.length - 1, max(self.size - 1, 1))
        elif coordinates == "half_pixel_symmetric":
            first = (self.length - 1 - (self.size - 1) * step) / 2
        elif coordinates == "half_pixel" or (coordinates == "pytorch_half_pixel" and self.size > 1):
            first = step / 2 - _HALF
        elif coordinates == "tf_half_pixel_for_nn":
            first = step / 2
        common = math.lcm(step.denominator, first.denominator)
        return (np.arange(self.size) * float(step * common) + float(first * common)) / common


def _meant(scale: float) -> Fraction:
    """The simple fraction that float32 has rounded, such as a third."""
    simple = Fraction(scale).limit_denominator(1000)
    return simple if np.float32(simple) == np.float32(scale) else Fraction(scale)


def _axes(lengths: Sequence[int], scales: Any, sizes: Any, policy: str) -> list[_Axis]:
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(lengths):
        raise ValueError(f"it needs either {len(lengths)} scales or as many sizes, but has {scales} and {sizes}")
    if scales:
        factors = list(map(_meant, scales))
        sizes = [math.floor(length * factor) for length, factor in zip(lengths, factors, strict=True)]
    else:
        factors = [
            Fraction(size, length) if length else Fraction(1) for size, length in zip(sizes, lengths, strict=True)
        ]
        if policy != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * len(lengths)
            sizes = [math.floor(length * factors[0] + _HALF) for length in lengths]
    if any(size != length and not 1 <= size <= _LONGEST_RESULT for size, length in zip(sizes, lengths, strict=True)):
        raise ValueError(f"it resizes {tuple(lengths)} to {tuple(sizes)}, but sizes are from 1 to {_LONGEST_RESULT}")
    return list(map(_Axis, lengths, sizes, factors))


def _nearest(axis: _Axis, positions: np.ndarray, rounding: _Rounding) -> Taps:
    goes_up = rounding in ("round_prefer_floor", "ceil")
    shift = 0.5 * rounding.startswith("round")
    sources = np.ceil(positions - shift) if goes_up else np.floor(positions + shift)
    return Taps.from_entries(axis.length, axis.size, np.arange(axis.size), sources.clip(0, axis.length - 1), 1)


def _filtered(axis: _Axis, positions: np.ndarray, slope: float | None, antialias: int, exclude_outside: int) -> Taps:
    """Cubic with this slope, or else linear."""
    widening = max(float(1 / axis.scale), 1) if antialias else 1
    radius = math.ceil(widening * (1 if slope is None else 2))
    sources = np.floor(positions) + np.arange(1 - radius, radius + 1)[:, None]
    distances, inside = np.abs(sources - positions) / widening, sources.clip(0, axis.length - 1)
    weights = tables.triangle(distances) if slope is None else tables.keys_cubic(distances, slope)
    weights = weights * (sources == inside) if exclude_outside else weights
    return Taps.from_entries(axis.length, axis.size, np.arange(axis.size), inside, weights / weights.sum(axis=0))


def _are_alike(ours: Any, theirs: Taps) -> bool:
    taps = np.concatenate([each.owners * each.input_size + each.sources for each in (ours, theirs)])
    differences = np.bincount(np.unique(taps, return_inverse=True)[1], np.concatenate([ours.weights, -theirs.weights]))
    return bool(np.abs(differences).max() < 1e-9)


def _resized(x: Array, maps: Sequence[Taps], mode: str, layout: str) -> Array:
    lengths, sizes = tuple(each.input_size for each in maps), [each.output_size for each in maps]
    if mode == "nearest":
        choices = [("nearest", False, False), ("nearest-exact", False, False)]
    else:
        choices = [(mode, False, False), (mode, True, False), (mode, False, True)]
    for ours, corners, antialias in choices:
        if all(map(_are_alike, resizing(lengths, sizes, None, ours, corners, antialias), maps)):
            options: Any = {"mode": ours, "align_corners": corners, "antialias": antialias}
            return interpolate(x, sizes, dtype=x.dtype, layout=layout, **options)
    return resample(x, maps, only_picks=mode == "nearest", layout=layout)


@translates("Resize")
def resize(
    x: Array,
    roi: Array = None,  # Only tf_crop_and_resize, which is refused, uses this and the extrapolation_value.
    scales: Known = None,
    sizes: Known = None,
    *,
    antialias: Flag = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: _Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: _Rounding = "round_prefer_floor",
) -> Array:
    numbers = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    maps: dict[int, Taps] = {}
    for number, axis in zip(
        numbers, _axes([x.shape[i] for i in numbers], scales, sizes, keep_aspect_ratio_policy), strict=True
    ):
        if axis.scale == 1:
            continue
        positions = axis.positions(coordinate_transformation_mode)
        if mode == "nearest":
            maps[number] = _nearest(axis, positions, nearest_mode)
        else:
            slope = cubic_coeff_a if mode == "cubic" else None
            maps[number] = _filtered(axis, positions, slope, antialias, exclude_outside)
    if not maps:
        return x
    if x.ndim > 2 and maps.keys().isdisjoint({0, 1}):
        layout, spatial = "channels_first", range(2, x.ndim)
    elif x.ndim > 2 and maps.keys().isdisjoint({0, x.ndim - 1}):
        layout, spatial = "channels_last", range(1, x.ndim - 1)
    else:
        layout, spatial = "spatial", range(x.ndim)
    return _resized(x, [maps.get(number) or tables.identity(x.shape[number]) for number in spatial], mode, layout)
