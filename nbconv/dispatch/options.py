"""Reads the options that operators share, in every form that users may give them."""

import cmath
import numbers
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from nbconv.core.shapes import CIRCULAR, MAX_RANK, REFLECT, REPLICATE, SYMMETRIC, ZEROS, Shape
from nbconv.core.views import View

PerAxis: TypeAlias = int | Sequence[int] | np.integer[Any] | np.ndarray
Padding: TypeAlias = str | PerAxis | Sequence[int | Sequence[int]]
Axes: TypeAlias = int | str | Sequence[int | str] | None
Pads: TypeAlias = tuple[tuple[int, int], ...] | Literal["same", "full"]

# An object of its own, so that a call with `axes` can tell it from a layout that was asked for.
DEFAULT_LAYOUT = "_".join(["channels", "first"])

# For kernels, strides, dilations and padding: far past any use, and safe to multiply in 64 bits.
LARGEST_OPTION = 1 << 24
# For a size that is asked for along one axis, which needs a table of that length.
LARGEST_SIZE = 1 << 28

_MODES = {"zeros": ZEROS, "reflect": REFLECT, "symmetric": SYMMETRIC, "replicate": REPLICATE, "circular": CIRCULAR}
_MODES |= {"constant": ZEROS, "edge": REPLICATE, "wrap": CIRCULAR}


def integer(name: str, value: Any, least: int, most: int | None = LARGEST_OPTION) -> int:
    try:
        # A Dask scalar would be computed here, behind the caller's back.
        if isinstance(value, bool | np.bool_) or hasattr(value, "__dask_graph__"):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, got {number}")
    return number


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def each_axis(name: str, value: Any, rank: int) -> Sequence[Any]:
    if not is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(f"{name} must be one value or one for each of the {rank} spatial axes, got {value!r}")
    return list(value)


def per_axis(name: str, value: Any, rank: int, least: int = 1, most: int | None = LARGEST_OPTION) -> Shape:
    return tuple(integer(name, entry, least, most) for entry in each_axis(name, value, rank))


def sizes_argument(name: str, value: Any, rank: int) -> Shape:
    return per_axis(name, value, rank, most=LARGEST_SIZE)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def is_finite(number: Any) -> bool:
    try:
        return cmath.isfinite(number)
    except OverflowError:
        return False


def real_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if not is_finite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if isinstance(value, str) and value in allowed:
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def pads(padding: Any, rank: int) -> Pads:
    def pair(entry: Any) -> tuple[int, int]:
        if is_sequence(entry) and len(entry) != 2:
            raise ValueError(f"each entry of padding must be an integer or (before, after), got {entry!r}")
        before, after = entry if is_sequence(entry) else (entry, entry)
        return integer("padding", before, 0), integer("padding", after, 0)

    if isinstance(padding, str):
        if choice("padding", padding, ("valid", "same", "full")) != "valid":
            return "same" if padding == "same" else "full"
        padding = 0
    if rank == 1 and is_sequence(padding) and len(padding) == 2 and not any(map(is_sequence, padding)):
        raise ValueError(
            f"padding has one entry for each axis; for before and after on one axis, pass [{tuple(padding)}]"
        )
    return tuple(map(pair, each_axis("padding", padding, rank)))


def padding_modes(padding_mode: Any, rank: int) -> Shape:
    return tuple(_MODES[choice("padding_mode", name, _MODES)] for name in each_axis("padding_mode", padding_mode, rank))


def wanted_gradients(wrt: str | Iterable[str], fields: Collection[str]) -> tuple[str, ...]:
    if not isinstance(wrt, Iterable):
        raise TypeError(f"wrt must hold names from {tuple(fields)}, got {wrt!r}")
    return tuple([choice("wrt", name, fields) for name in ([wrt] if isinstance(wrt, str) else wrt)])


class Layout(NamedTuple):
    """Turns the user's order of axes into `(N, C, *spatial)` and back, without copying."""

    name: str
    channels_last: bool = False
    bare: bool = False
    fixed_rank: int | None = None

    def rank_of(self, name: str, shape: Sequence[int | None]) -> int:
        """The number of spatial axes in a shape."""
        others = 0 if self.bare else 2
        least, most = self.fixed_rank or 1, self.fixed_rank or MAX_RANK
        if not least <= len(shape) - others <= most:
            counts = f"{least + others}" if least == most else f"{least + others} to {most + others}"
            hint = '; a bare image or volume takes layout="spatial"' if len(shape) < 3 and not self.bare else ""
            raise ValueError(f"{name} must have {counts} axes in layout {self.name!r}, got shape {tuple(shape)}{hint}")
        return len(shape) - others

    def shape_in(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.channels_last:
            return (shape[0], shape[-1], *shape[1:-1])
        return (1, 1, *shape) if self.bare else shape

    def shape_out(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.channels_last:
            return (shape[0], *shape[2:], shape[1])
        return shape[2:] if self.bare else shape

    def view_in(self, view: View) -> View:
        if self.channels_last:
            return view.moveaxis(-1, 1)
        return view[None, None] if self.bare else view


_LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("channels_first"),
        Layout("channels_last", channels_last=True),
        Layout("spatial", bare=True),
        *(Layout(f"NC{axes}", fixed_rank=len(axes)) for axes in ("W", "HW", "DHW")),
        *(Layout(f"N{axes}C", channels_last=True, fixed_rank=len(axes)) for axes in ("W", "HW", "DHW")),
    )
}


def layout_named(layout: Any) -> Layout:
    if isinstance(layout, str) and layout.upper() in _LAYOUTS:
        layout = layout.upper()
    return _LAYOUTS[choice("layout", layout, _LAYOUTS)]
