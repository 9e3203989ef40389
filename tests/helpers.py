import math
from contextlib import contextmanager
from unittest import mock

import numpy as np

import nbconv
from nbconv.cpu.filters import plan

# norm(result - reference) / norm(reference), by bytes in a real number
TOLERANCE = {2: 1e-3, 4: 5e-6, 8: 1e-13}


def assert_close(got, want, dtype=None):
    if want is None:
        assert got is None
        return
    assert got.shape == want.shape
    assert dtype is None or got.dtype == dtype
    # A lone sum may cancel to nearly nothing, so small arrays are held to the size of their terms.
    scale = max(np.linalg.norm(want.ravel()), 8 if want.size < 16 else 0)
    assert np.linalg.norm((got - want).ravel()) <= TOLERANCE[got.real.itemsize] * scale


def normal(rng, shape, dtype=np.float64):
    values = rng.standard_normal(shape)
    return np.asarray(values + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else values, dtype)


def _moved(value, source, target):
    if isinstance(value, tuple | list):
        parts = [_moved(part, source, target) for part in value]
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    return np.moveaxis(value, source, target).copy() if np.ndim(value) > 2 else value


def in_layout(layout, function, *arrays, **options):
    """Call `function` in a layout, though its arguments and results here are channels first."""
    if layout == "channels_first":
        return function(*arrays, **options)
    return _moved(function(*_moved(arrays, 1, -1), layout=layout, **options), -1, 1)


def conv_work(x_shape, w_shape, options):
    """How many multiplications a convolution has, and some for each element."""
    return math.prod(nbconv.conv_shape(x_shape, w_shape, **options)) * math.prod(w_shape[1:]) + 4 * math.prod(x_shape)


def inner(first, second):
    """The real inner product of two arrays, or of two tuples of them."""
    if isinstance(first, tuple | list):
        return sum(inner(a, b) for a, b in zip(first, second, strict=True) if a is not None)
    return np.vdot(first, second).real


@contextmanager
def filter_tiles_of(elements):
    """Make the CPU's filters cut their work into tiles whose planes have about so many elements."""
    with (
        mock.patch("nbconv.cpu.filters.plan._LARGEST_PLANES", 4 * elements),
        mock.patch.object(plan, "_small_recipe", plan._small_recipe if elements > 100_000 else lambda *_: None),
        mock.patch("nbconv.dispatch.calls._programs", {}),
    ):
        yield
