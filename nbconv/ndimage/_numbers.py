"""The type that a filter sums in, and how its sums become integers."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nbconv.core.views import DType

_EPSILON = np.finfo(float).eps
_MANY_TIES = 1 / 8  # of a tile, beyond which it is faster to sum all of it again than to pick them out


def fit_float32(*numbers: np.ndarray | complex) -> bool:
    """Whether none of them would vanish or overflow."""
    sizes, limits = np.abs(np.hstack([np.ravel(each) for each in numbers]).view(float)), np.finfo(np.float32)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return bool(np.all((limits.tiny <= sizes) & (sizes <= limits.max)))


def working_type(weights_fit_float32: bool, *dtypes: DType) -> DType:
    """float32 only if neither the weights, the data nor the result asks for more."""
    return np.dtype(np.float32 if weights_fit_float32 and all(dtype.char in "efF" for dtype in dtypes) else float)


def truncated(sums: np.ndarray, dtype: DType) -> np.ndarray:
    """Ready to be stored as `dtype`. Integers go through a wider type, so that they wrap on any processor."""
    if dtype.kind in "fc":
        return sums
    if dtype.kind == "u" and dtype.itemsize == 8:
        return np.where(sums < 0, sums.astype(np.int64).view(np.uint64), sums.astype(np.uint64))
    whole = sums.astype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    return whole.astype(np.uint8) if dtype.kind == "b" else whole


def settle_ties(block: np.ndarray, w: np.ndarray, axis: int, largest: float, sums: np.ndarray) -> None:
    """Add again, with SciPy's roundings, the sums so near a whole number that their last bits decide the truncation.

    Every flat region of a smoothed image is such a case. No value in `block` is beyond `largest` in size.
    """
    doubt = 2 * len(w) * _EPSILON * np.abs(w).sum() * largest
    gaps = np.rint(sums)
    np.abs(np.subtract(gaps, sums, out=gaps), out=gaps)
    if gaps.min() > doubt:
        return
    is_tie = (gaps <= doubt) & (np.abs(sums) + doubt >= 1)  # Either side of zero truncates to zero.
    count, windows = np.count_nonzero(is_tie), sliding_window_view(block, len(w), axis)
    if count > _MANY_TIES * sums.size:
        sums[...] = _ordered_sum(lambda tap: windows[..., tap], w)
    elif count:
        ties = np.unravel_index(np.flatnonzero(is_tie), sums.shape)
        sums[ties] = _ordered_sum(lambda tap: windows[..., tap][ties], w)


def mirror_sign(w: np.ndarray) -> int:
    """1 or -1 if SciPy takes the weights after the middle one for those before it, times that; otherwise 0."""
    middle = len(w) // 2
    signs = (1, -1) if len(w) % 2 else ()
    return next((sign for sign in signs if np.all(np.abs(w[:middle] - sign * w[:middle:-1]) <= _EPSILON)), 0)


def _ordered_sum(under: Callable[[int], np.ndarray], w: np.ndarray) -> np.ndarray:
    """The middle and then pairs from the ends inwards, if the weights mirror; otherwise the last and then the rest."""
    middle, last = len(w) // 2, len(w) - 1
    if sign := mirror_sign(w):
        join = np.add if sign > 0 else np.subtract
        pairs = (join(under(i), under(last - i)) * w[i] for i in range(middle))
        return np.asarray(sum(pairs, under(middle) * w[middle]))
    return np.asarray(sum((under(i) * w[i] for i in range(last)), under(last) * w[last]))
