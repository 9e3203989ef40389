"""FFT convolution on blocks that are large enough for each of its ways to be the cheapest."""

import math
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from hypothesis import given, settings
from hypothesis import strategies as st

import nbconv
from nbconv import ndimage
from nbconv.cpu.conv import select
from nbconv.cpu.conv.fft import FFT, forward, sizes
from tests.api.test_accuracy import BOUND, gaussian, summed, wild
from tests.helpers import assert_close, normal

BY_FFT = {"layout": "spatial", "algorithm": "fft"}


def plain(x, w):
    """In float64, by the kernels that have no transform."""
    return nbconv.conv(np.float64(x), np.float64(w), padding="same", layout="spatial", algorithm="direct")


@pytest.mark.parametrize(
    "shape",
    [(64,), (4800,), (2 * 32 * 27 * 25,), (2, 32), (30, 96), (250, 160), (1, 18, 64), (6, 45, 32), (4, 3, 5, 2, 32)],
)
def test_every_kind_of_stage(rng, dtype, shape, monkeypatch):
    monkeypatch.setattr(sizes, "block_shape", lambda *_: shape)
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})
    kernel = [min(length // 2 + 1, 300) for length in shape]
    x, w = normal(rng, [length + 3 for length in shape], dtype), normal(rng, kernel, dtype)
    want = scipy.signal.correlate(np.float64(x), np.float64(w), "valid", "fft")
    assert_close(nbconv.conv(x, w, **BY_FFT), want, dtype)
    dy = normal(rng, want.shape, dtype)
    want = scipy.signal.correlate(np.float64(x), np.float64(dy), "valid", "fft")
    assert_close(nbconv.conv_backward(dy, x, w, wrt="w", **BY_FFT).w, want, dtype)


@settings(max_examples=40)
@given(
    st.sampled_from(["f4", "f8"]),
    st.booleans(),
    st.sampled_from([(260, 310), (30, 50, 70), (60_000,)]),
    st.integers(0, 9999),
)
def test_wild_data_under_a_large_kernel(dtype, is_signed, shape, seed):
    rng, kernel = np.random.default_rng(seed), {1: (1001,), 2: (41, 35), 3: (9, 13, 11)}[len(shape)]
    x = wild(rng, shape, dtype, is_signed)
    w = normal(rng, kernel, dtype) if is_signed and seed % 2 else rng.random(kernel, dtype) ** (1 + seed % 3 * 20)
    y, largest = (
        nbconv.conv(x, w, padding="same", **BY_FFT),
        scipy.ndimage.maximum_filter(np.abs(x), kernel, mode="constant"),
    )
    assert (np.abs(y - plain(x, w)) <= BOUND[y.itemsize] * np.abs(w).sum() * largest).all()
    assert is_signed or y.min() >= 0


@pytest.mark.parametrize("is_signed", [False, True])
def test_results_beside_a_mask_keep_their_digits(rng, dtype, is_signed):
    """The kernel's tails fall to 1e-30, so this takes several rounds of smaller and smaller weights."""
    rows, columns = np.indices((420, 400))
    mask, w = (rows - 210) ** 2 + (columns - 190) ** 2 < 110**2, gaussian(129, 8).astype(dtype)
    x = (mask * (normal(rng, mask.shape) if is_signed else 1 + rng.random(mask.shape))).astype(dtype)
    y = nbconv.conv(x, w, padding="same", **BY_FFT)
    assert (np.abs(y - plain(x, w)) <= (5e-4 if dtype == "f4" else 5e-8) * plain(mask, w)).all()


@pytest.mark.parametrize("count", [1, 30, 3000])
def test_point_sources(rng, dtype, count):
    x, w = np.zeros((300, 340), dtype), gaussian(81, 6).astype(dtype)
    x.flat[rng.integers(x.size, size=count)] = rng.uniform(100, 1000, count)
    np.testing.assert_allclose(
        nbconv.conv(x, w, padding="same", **BY_FFT), plain(x, w), rtol=5e-4 if dtype == "f4" else 5e-8
    )


@pytest.mark.parametrize("weights", ["positive", "signed", "with zeros", "with a NaN"])
def test_values_that_are_not_finite(rng, weights):
    x, w = normal(rng, (150, 170), "f4"), rng.random((21, 23), "f4") - 0.5 * (weights == "signed")
    x[:30, :40], x[100:110, 50:60], x[80, 150], x[40:70, 90:130] = np.inf, -np.inf, np.nan, 0
    w[3, 4] = {"with zeros": 0, "with a NaN": np.nan}.get(weights, w[3, 4])
    for part in (x, x[:95]):
        np.testing.assert_allclose(nbconv.conv(part, w, padding="same", **BY_FFT), summed(part, w), atol=1e-4)


@pytest.mark.parametrize(("data", "weights"), [(1e-42, 1e9), (1e9, 1e-42), (1e36, 1e-9), (1e-20, 1e-17)])
def test_numbers_at_the_ends_of_the_range(rng, data, weights):
    x, w = np.float32(normal(rng, (90, 100)) * data), np.float32(normal(rng, (15, 17)) * weights)
    want = plain(x, w)
    assert np.abs(nbconv.conv(x, w, padding="same", **BY_FFT) - want).max() <= 1e-5 * np.abs(want).max()


def test_a_residual_in_place_is_added_once(rng):
    x, w, y = (
        wild(rng, (1, 2, 200, 210), "f4", True),
        normal(rng, (3, 2, 25, 27), "f4"),
        normal(rng, (1, 3, 200, 210), "f4"),
    )
    x[..., :90, :] = 0
    want = np.maximum(nbconv.conv(x, w, padding="same", algorithm="fft") + y + 2, 0)
    nbconv.Conv(w, np.full(3, 2), padding="same", activation="relu", algorithm="fft")(x, y, residual=y)
    np.testing.assert_allclose(y, want, rtol=1e-5, atol=1e-5)


def test_a_plan_takes_care_too_and_keeps_its_spectrum(rng):
    w, x, y = gaussian(41, 5), wild(rng, (200, 220), "f4", False), np.empty((200, 220), "f4")
    fused = nbconv.fuse(lambda x: nbconv.conv(x, w, padding="same", layout="spatial"))
    plan = fused.plan(np.ones_like(x))
    assert "by fft" in "".join(plan._program.describe())
    plan.run(x, y)
    assert np.array_equal(y, fused(x))
    assert sum("fft" in str(key) for key in fused._kept) == 1


def convolved(x, w, **options):
    assert "by fft" in nbconv.explain(ndimage.convolve, x, w, **options)
    return ndimage.convolve(x, w, **options), scipy.ndimage.convolve(x, w, **options)


@pytest.mark.parametrize("mode", ["reflect", "constant", "nearest", "mirror", "wrap"])
def test_a_filter_in_each_mode(rng, dtype, mode):
    got, want = convolved(normal(rng, (90, 120), dtype), normal(rng, (30, 33)), mode=mode, origin=(3, -5))
    assert_close(got, want, dtype)


def test_a_filter_along_one_axis(rng):
    assert_close(*convolved(normal(rng, (9000,)), normal(rng, (900,))))


@pytest.mark.parametrize("fill", [math.nan, math.inf, 1e20])
def test_a_zero_weight_passes_on_nothing(rng, fill):
    x, ring = rng.uniform(1, 2, (140, 150)).astype("f4"), np.abs(np.hypot(*np.indices((41, 41)) - 20) - 14) < 6
    x[60:64, 70:73] = x[5, 140] = fill
    np.testing.assert_allclose(*convolved(x, ring * rng.uniform(1, 2, ring.shape)), rtol=1e-5)


@pytest.mark.parametrize(("data", "output"), [("u2", None), ("i2", None), ("u1", "i4"), ("u2", "u1"), ("?", "u2")])
@pytest.mark.parametrize("weights", ["mean", "signed", "whole"])
def test_integer_results_are_scipys(rng, data, output, weights):
    x = rng.integers(-3000 * (data == "i2"), 3000, (110, 130)).astype(data)
    x[:50, :60], x[60:, 70:] = x.max(), 0  # There the sums are whole but for rounding.
    w = {"mean": gaussian(35, 6), "signed": normal(rng, (35, 35)), "whole": rng.integers(-3, 9, (35, 35))}[weights]
    np.testing.assert_array_equal(*convolved(x, w, output=output), strict=True)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 2), (1, 2, 3)])
def test_direct_convolution_takes_over_where_care_would_be_slower(rng, shape, monkeypatch):
    """Values of every size would take many levels."""
    (groups, channels, filters), sizes_of_rows = shape, 10.0 ** np.linspace(-30, 30, 200)[:, None]
    x, w = (
        np.float32(normal(rng, (1, groups * channels, 200, 210)) * sizes_of_rows),
        normal(rng, (groups * filters, channels, 13, 15)),
    )
    options = {"bias": normal(rng, (len(w),)), "groups": groups}
    want = nbconv.conv(x, w, **options, algorithm="direct")
    monkeypatch.setattr(
        select, "ALGORITHMS", [each._replace(cost=lambda _: 0) if each is FFT else each for each in select.ALGORITHMS]
    )
    monkeypatch.setattr(sizes, "filters_held", lambda *_: 2)
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})
    monkeypatch.setattr(forward, "_directly", spy := Mock(wraps=forward._directly))
    got = nbconv.conv(x, w, **options)
    assert spy.called
    assert (np.abs(got - want) <= 1e-5 * np.abs(want).max(-1, keepdims=True)).all()
