"""Applies a checked filter: in one call of `conv` if that gives SciPy's result, and otherwise tile by tile."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.api import conv
from nbconv.core.shapes import MAX_RANK, ZEROS, Shape, ceil_div
from nbconv.core.tables import border_source
from nbconv.core.views import DType
from nbconv.dispatch.options import padding_modes

_TILE_ELEMENTS = 1 << 18
_SHORT_ROW = 16  # rows shorter than this waste the kernel's vectors


class Stencil(NamedTuple):
    """A correlation whose result has its input's shape."""

    weights: np.ndarray  # float64 or complex128
    pads: Sequence[tuple[int, int]]
    mode: str  # by `conv`'s name for it
    fill: complex  # in place of the zeros of mode "zeros"


def apply(stencil: Stencil, x: np.ndarray, out: np.ndarray) -> None:
    if not x.size:
        return
    w, pads, mode, fill = stencil
    if w.shape[-1] == 1 and x.shape[-1] < _SHORT_ROW:  # Filter a picture's colours as planes.
        x, out, w = (np.moveaxis(array, -1, 0) for array in (x, out, w))
        pads = [pads[-1], *pads[:-1]]
    with np.errstate(all="ignore"):
        real = _working_type(stencil, x.dtype, out.dtype)
        if x.dtype.char == out.dtype.char == real.char and w.dtype.kind == "f" and fill == 0:
            _direct(x, w, padding=pads, padding_mode=mode, out=out)
            if w.all() or _input_was_finite(out, w.shape):
                return
        _apply_in_tiles(Stencil(w, pads, mode, fill), x, out, real)


def _direct(x: np.ndarray, w: np.ndarray, **options: Any) -> np.ndarray:
    return np.asarray(conv(x, w, layout="spatial", algorithm="direct", **options))


def _working_type(stencil: Stencil, *dtypes: DType) -> DType:
    """float32 only if neither the data nor the result asks for more, and no weight would vanish or overflow."""
    if all(dtype.char in "efF" for dtype in dtypes):
        sizes, limits = np.abs(np.append(stencil.weights, stencil.fill).view(float)), np.finfo(np.float32)
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        if np.all((limits.tiny <= sizes) & (sizes <= limits.max)):
            return np.dtype(np.float32)
    return np.dtype(np.float64)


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
        out[tile] = _truncated(sums, out.dtype)


def _tile_shape(shape: Shape, kernel: Shape) -> list[int]:
    """Halve the axis that is longest beside its halo, but favour long rows."""
    extents, least = list(shape), [*kernel[:-1], max(kernel[-1], 4 * _SHORT_ROW)]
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


def _truncated(sums: np.ndarray, dtype: DType) -> np.ndarray:
    """Ready to be stored as `dtype`. Integers go through a wider type, so that they wrap on any processor."""
    if dtype.kind in "fc":
        return sums
    if dtype.kind == "u" and dtype.itemsize == 8:
        return np.where(sums < 0, sums.astype(np.int64).view(np.uint64), sums.astype(np.uint64))
    whole = sums.astype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    return whole.astype(np.uint8) if dtype.kind == "b" else whole
