"""The type that a filter sums in, and how its sums become integers."""

import numpy as np

from nbconv.core.views import DType

_EPSILON = np.finfo(float).eps


def fit_float32(*numbers: np.ndarray | complex) -> bool:
    """Whether none of them would vanish or overflow."""
    sizes, limits = np.abs(np.hstack([np.ravel(each) for each in numbers]).view(float)), np.finfo(np.float32)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return bool(np.all((limits.tiny <= sizes) & (sizes <= limits.max)))


def working_type(weights_fit_float32: bool, *dtypes: DType) -> DType:
    """float32 only if neither the weights, the data nor the result asks for more."""
    return np.dtype(np.float32 if weights_fit_float32 and all(dtype.char in "efF" for dtype in dtypes) else float)


def is_short_integer(dtype: DType) -> bool:
    """Kernels truncate to these as `truncated` does."""
    return dtype.kind in "iu" and dtype.itemsize <= 2


def holds(dtype: DType, fill: complex) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.asarray(fill.real).astype(dtype).item() == fill)


def truncated(sums: np.ndarray, dtype: DType) -> np.ndarray:
    """Ready to be stored as `dtype`. Integers go through a wider type, so that they wrap on any processor."""
    if dtype.kind in "fc":
        return sums
    if dtype.kind == "u" and dtype.itemsize == 8:
        return np.where(sums < 0, sums.astype(np.int64).view(np.uint64), sums.astype(np.uint64))
    whole = sums.astype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    return whole.astype(np.uint8) if dtype.kind == "b" else whole


def mirror_sign(w: np.ndarray) -> int:
    """1 or -1 if SciPy takes the weights after the middle one for those before it, times that; otherwise 0."""
    middle = len(w) // 2
    signs = (1, -1) if len(w) % 2 else ()
    return next((sign for sign in signs if np.all(np.abs(w[:middle] - sign * w[:middle:-1]) <= _EPSILON)), 0)
