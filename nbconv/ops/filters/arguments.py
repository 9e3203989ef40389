"""SciPy's arguments and their rules."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbconv.core.shapes import CIRCULAR, REFLECT, REPLICATE, SYMMETRIC, ZEROS, Shape
from nbconv.core.views import DType
from nbconv.dispatch import options

Axes: TypeAlias = int | str | Iterable[Hashable] | None
Modes: TypeAlias = str | Sequence[str]

_MODES = {"reflect": SYMMETRIC, "constant": ZEROS, "nearest": REPLICATE, "mirror": REFLECT, "wrap": CIRCULAR}
_MODES |= {"grid-mirror": SYMMETRIC, "grid-constant": ZEROS, "grid-wrap": CIRCULAR}


def is_type(output: Any) -> bool:
    """Whether `output` asks for a new array."""
    return output is None or isinstance(output, type | np.dtype | str)


def has_several(axes: Any) -> bool:
    return bool(np.iterable(axes)) and not isinstance(axes, str)


def padding_mode(mode: Any) -> int:
    return _MODES[options.choice("mode", mode, _MODES)]


def padding_modes(mode: Any, count: int) -> list[int]:
    return list(map(padding_mode, options.each_axis("mode", mode, count)))


def window_size(size: Any, least: int) -> int:
    """As in SciPy, a whole number may be a float."""
    is_whole_float = isinstance(size, float | np.floating) and size.is_integer()
    return options.integer("size", int(size) if is_whole_float else size, least)


def window_pad(size: int, origin: Any, axis: int, is_mirrored: bool) -> tuple[int, int]:
    """How far a window reaches before and after its output."""
    before, after = size // 2, (size - 1) // 2
    shift = options.integer(f"origin, for {size} weights along axis {axis},", origin, -before, after)
    return (after - shift, before + shift) if is_mirrored else (before + shift, after - shift)


class Image(NamedTuple):
    """All that the arguments' meaning depends on."""

    rank: int
    dtype: DType

    def axis(self, axis: Any, name: str = "axis") -> int:
        return options.integer(name, axis, -self.rank, self.rank - 1) % self.rank

    def axes(self, axes: Any) -> list[int]:
        if axes is None:
            return list(range(self.rank))
        listed = [self.axis(axis, "axes") for axis in (axes if has_several(axes) else [axes])]
        if len(set(listed)) < len(listed):
            raise ValueError(f"axes must not repeat, got {axes!r}")
        return listed

    def pads(self, axes: list[int], window: Shape, origin: Any, is_mirrored: bool) -> dict[int, tuple[int, int]]:
        """Of a window whose axes are these, in ascending order. Those along which it has one element are left out."""
        # SciPy gives the origins the order of `axes` only when some axis is left out.
        ordered = axes if len(axes) < self.rank else sorted(axes)
        origins = dict(zip(ordered, options.each_axis("origin", origin, len(axes)), strict=True))
        sizes = zip(sorted(axes), window, strict=True)
        pads = {axis: window_pad(size, origins[axis], axis, is_mirrored) for axis, size in sizes}
        return {axis: pad for axis, pad in pads.items() if any(pad)} or {0: (0, 0)}

    def fill(self, cval: Any) -> complex:
        value = np.asarray(cval)
        if value.ndim or value.dtype.kind not in "biufc":
            raise TypeError(f"cval must be a number, got {cval!r}")
        if value.dtype.kind == "c" and self.dtype.kind != "c":
            raise ValueError(f"cval must be real, as input is; got {cval!r}")
        if value.dtype.kind in "iu":  # A float may not hold it.
            return int(value)
        return complex(value) if value.dtype.kind == "c" else float(value)
