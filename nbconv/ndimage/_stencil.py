"""Applies a checked filter: in one call of `conv` if that gives SciPy's result, and otherwise tile by tile."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from nbconv.core.shapes import MAX_RANK, ZEROS, Shape, ceil_div
from nbconv.core.tables import border_source
from nbconv.core.views import DType
from nbconv.dispatch.options import padding_modes
from nbconv.ndimage._numbers import fit_float32, truncated, working_type
from nbconv.ndimage._tiles import SHORT_ROW, Pads
from nbconv.ops.conv.plain import conv  # Unrouted, since only host arrays come here.

_TILE_ELEMENTS = 1 << 18
_SMALL = 1 << 16  # elements, up to which the time spent in Python counts


@dataclass(frozen=True, eq=False)
class Stencil:
    """A correlation whose result has its input's shape."""

    weights: np.ndarray  # float64 or complex128
    pads: Pads
    mode: str  # by `conv`'s name for it
    fill: complex  # in place of the zeros of mode "zeros"

    @property
    def modes(self) -> Sequence[str]:
        return [self.mode] * self.weights.ndim

    def with_fill(self, fill: complex) -> "Stencil":
        return replace(self, fill=fill) if self.mode == "zeros" else self

    @cached_property
    def _fits_float32(self) -> bool:
        return fit_float32(self.weights, self.fill)

    @cached_property
    def _has_zeros(self) -> bool:
        return not self.weights.all()

    @cached_property
    def _types_for_conv(self) -> str:
        """The codes of the types that need neither conversion nor a fill."""
        return "" if self.weights.dtype.kind == "c" or self.fill != 0 else "fd" if self._fits_float32 else "d"

    @cached_property
    def _padding(self) -> str | Pads:
        """`conv` finds its plan sooner by a word than by a list."""
        return "same" if all(before == after for before, after in self.pads) else self.pads

    def _is_over_colours(self, x: np.ndarray) -> bool:
        return bool(self.weights.shape[-1] == 1 and x.shape[-1] < SHORT_ROW)

    def in_one_call(self, x: np.ndarray) -> np.ndarray | None:
        """The result with the least overhead, for a small array whose type it keeps; or None."""
        if x.dtype.char not in self._types_for_conv or not 0 < x.size <= _SMALL or self._is_over_colours(x):
            return None
        if self._has_zeros and not np.isfinite(x).all():
            return None
        y: np.ndarray = conv(
            x, self.weights, padding=self._padding, padding_mode=self.mode, layout="spatial", algorithm="direct"
        )
        return y

    def apply(self, x: np.ndarray, out: np.ndarray) -> None:
        w, pads = self.weights, self.pads
        if self._is_over_colours(x):  # Filter them as planes.
            x, out, w = (np.moveaxis(array, -1, 0) for array in (x, out, w))
            pads = [pads[-1], *pads[:-1]]
        if x.dtype.char == out.dtype.char and x.dtype.char in self._types_for_conv:
            _direct(x, w, padding=pads, padding_mode=self.mode, out=out)
            if not self._has_zeros or _input_was_finite(out, w.shape):
                return
        real = working_type(self._fits_float32, x.dtype, out.dtype)
        _apply_in_tiles(replace(self, weights=w, pads=pads), x, out, real)


def _direct(x: np.ndarray, w: np.ndarray, **options: Any) -> np.ndarray:
    return np.asarray(conv(x, w, layout="spatial", algorithm="direct", **options))


def _input_was_finite(y: np.ndarray, kernel: Shape) -> bool:
    """A NaN or inf spoils every output whose window holds it, so windows that just cover the input are enough."""
    samples = [(slice(None, None, size), slice(-1, None)) for size in kernel[:-1]]
    return all(np.isfinite(y[rows].sum()) for rows in itertools.product(*samples))


def _apply_in_tiles(stencil: Stencil, x: np.ndarray, out: np.ndarray, real: DType) -> None:
    w, factor = stencil.weights, 1.0
    keeps_order = out.dtype.kind in "biu" and w.ndim < MAX_RANK and np.any(w % 1)
    if out.dtype.kind in "biu":
        # Truncation makes the last bit count. SciPy rounds each product and our kernels do not,
        # which is all the same for powers of two. So take out what else the weights have in common.
        mantissas = np.unique(np.abs(np.frexp(w[w != 0])[0]))
        if len(mantissas) == 1 and 0.5 < mantissas[0] < 1:
            w, factor = w / mantissas[0], mantissas[0]
    extents = _tile_shape(x.shape, w.shape)
    dtype = np.result_type(real, np.complex64) if x.dtype.kind == "c" else real
    block = np.empty([extent + size - 1 for extent, size in zip(extents, w.shape, strict=True)], dtype)
    # The last tile along an axis overlaps its neighbour, so that all share one plan.
    starts = ([*range(0, n - extent, extent), n - extent] for n, extent in zip(x.shape, extents, strict=True))
    for corner in itertools.product(*starts):
        _gather(stencil, x, corner, block)
        if factor != 1:
            block *= factor
        tile = tuple(slice(start, start + extent) for start, extent in zip(corner, extents, strict=True))
        # The kernel takes the taps of the last two axes by columns. A unit axis between them keeps SciPy's order.
        sums = _sums(block[..., None, :], w[..., None, :])[..., 0, :] if keeps_order else _sums(block, w)
        out[tile] = truncated(sums, out.dtype)


def _tile_shape(shape: Shape, kernel: Shape) -> list[int]:
    """Halve the axis that is longest beside its halo, but favour long rows."""
    extents, least = list(shape), [*kernel[:-1], max(kernel[-1], 4 * SHORT_ROW)]
    while math.prod(extents) > _TILE_ELEMENTS:
        axis = max(range(len(shape)), key=lambda axis: (extents[axis] - 1) / least[axis])
        extents[axis] = ceil_div(extents[axis], 2)
    return extents


def _pieces(start: int, count: int, length: int, mode: int) -> Iterator[tuple[slice, slice | None, np.ndarray | None]]:
    """Cut `count` positions along an axis at the input's edges.

    Yields where a piece goes, the input that it copies (None for the fill), and in what order if not as it lies.
    """
    first, stop = max(start, 0), min(start + count, length)
    yield slice(first - start, stop - start), slice(first, stop), None
    for border in filter(None, (range(start, first), range(stop, start + count))):
        target = slice(border.start - start, border.stop - start)
        if mode == ZEROS:
            yield target, None, None
        else:
            sources = np.array([border_source(position, length, mode) for position in border])
            yield target, slice(sources.min(), sources.max() + 1), sources - sources.min()


def _gather(stencil: Stencil, x: np.ndarray, corner: Shape, block: np.ndarray) -> None:
    """Fill `block` with all that the tile at `corner` reads."""
    starts = [start - before for start, (before, _) in zip(corner, stencil.pads, strict=True)]
    for pieces in itertools.product(*map(_pieces, starts, block.shape, x.shape, padding_modes(stencil.mode, x.ndim))):
        target, source, orders = zip(*pieces, strict=True)
        if None in source:
            block[target] = stencil.fill
            continue
        part = x[source]
        for axis, order in enumerate(orders):
            part = part if order is None else part.take(order, axis)
        block[target] = part


def _sums(block: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Complex numbers go by parts, as in SciPy, so that a zero part of a weight is skipped too."""
    if w.dtype.kind == "c":
        first, second = _sums(block, w.real), _sums(block, w.imag)
        return _complex(first.real - second.imag, first.imag + second.real)
    if block.dtype.kind == "c":
        return _complex(_sums(block.real, w), _sums(block.imag, w))
    return _direct(block, w) if w.all() or np.isfinite(block).all() else _skipping_zeros(block, w)


def _skipping_zeros(block: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Zero weights must not pass on a NaN or inf. So sum without those, then count them under the other weights."""
    is_bad, signs = ~np.isfinite(block), np.sign(w)
    count, bad_signs = _direct(is_bad.astype(block.dtype), np.abs(signs)), np.nan_to_num(np.sign(block[is_bad]))
    values = block.copy()
    values[is_bad] = bad_signs  # Not zero, which an infinite weight would turn into NaN.
    sums, is_reached = _direct(values, w), count > 0
    balance = _direct(values * is_bad, signs)[is_reached] if bad_signs.any() else 0
    # Only infinities, whose products all have one sign, add up to an infinity.
    sums[is_reached] += np.where(np.abs(balance) == count[is_reached], balance * np.inf, np.nan)
    return sums


def _complex(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    """Multiplying by 1j would spread a NaN from one part to the other."""
    joined = real.astype(np.result_type(real, np.complex64))
    joined.imag = imaginary
    return joined
