"""Pooling and resizing of images as they are stored: integers, and colours side by side."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nbconv
from tests import reference
from tests.backends import sampled
from tests.selection import values

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 150))


def planes(image):
    return np.moveaxis(image, -1, 0)[None]


@given(SIZES, SIZES, st.integers(1, 9), st.sampled_from(["linear", "cubic"]), st.booleans(), st.data())
def test_resizing(shape, size, colours, mode, antialias, data):
    dtype, rng = data.draw(st.sampled_from(["u1", "i1", "u2", ">u2", "i2", "u4", "f4", "f8"])), np.random.default_rng(0)
    native = np.dtype(dtype).newbyteorder("=")
    x = values(rng, (*shape, colours), native.str).astype(dtype)
    want = reference.interpolate(planes(x), size, mode, antialias=antialias)
    slack = 2e-6 * np.abs(np.float64(x)).max() * (1 if native.char in "fBbHh" else 1e-6)
    if native.kind != "f":
        want, slack = want.clip(np.iinfo(native).min, np.iinfo(native).max), slack + 0.5
    options = {"mode": mode, "antialias": antialias, "dtype": native}
    for got in (
        planes(nbconv.interpolate(x, size, axes=(0, 1), **options)),
        nbconv.interpolate(planes(x).copy(), size, **options),
    ):
        assert got.dtype == native
        assert_allclose(np.float64(got), want, atol=slack, rtol=0)


@pytest.mark.parametrize("colours", [1, 3, 40])
@pytest.mark.parametrize("step", [1, 2])
def test_nan_and_overshoot_into_any_integer_array(rng, colours, step):
    x = rng.choice([-300.0, 2.5, 3.5, 300.0, np.nan, np.inf], (70, 90, colours))
    out = np.empty((70, 90 * step, colours * step), "i1")[:, ::step, ::step]
    nbconv.avg_pool(x, 1, axes=(0, 1), dtype="i1", out=out)
    assert_array_equal(out, np.nan_to_num(x).clip(-128, 127).round())


@given(SIZES, st.integers(2, 5), st.integers(1, 3), st.integers(1, 3), st.sampled_from(["u1", "u2", "f4"]))
def test_pooling_colours(shape, colours, kernel, stride, dtype):
    x = values(np.random.default_rng(0), (shape[0] + 2, shape[1] + 2, colours), dtype)
    windows = reference.pool_windows(planes(x).shape, [kernel] * 2, [stride] * 2, [(0, 0)] * 2, [1, 1], False)
    got = planes(nbconv.max_pool(x, kernel, stride=stride, axes=(0, 1)))
    assert_array_equal(got, reference.max_pool(planes(x), windows)[0], strict=True)
    got = planes(nbconv.avg_pool(x, kernel, stride=stride, axes=(0, 1)))
    assert_allclose(got, reference.avg_pool(planes(x), windows), rtol=1e-6, atol=1e-6)


@sampled(
    dtype=st.sampled_from(["?", "u1", "i2", "i4", "i8", "u8"]),
    kernel=st.tuples(st.integers(1, 7), st.integers(1, 9)),
    share=st.sampled_from([0, 0.5, 1]),
)
def test_sliding_maxima_of_integers_are_exact(backend, dtype, kernel, share):
    x, padding = (
        values(np.random.default_rng(0), (2, 3, 9, 13), dtype),
        [(int(share * (k - 1)), k // 2) for k in kernel],
    )
    windows = reference.pool_windows(x.shape, kernel, [1, 1], padding, [1, 1], False)
    got = backend.max_pool(x, kernel, stride=1, padding=padding)
    assert_array_equal(got, reference.max_pool(x, windows)[0], strict=True)
