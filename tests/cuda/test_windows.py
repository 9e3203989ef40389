"""The kernels with unrolled or computed windows; means; and how many launches and tables a call takes."""

import numpy as np
import pytest

from nbconv.cuda.runtime import launches
from nbconv.dispatch import calls
from tests import reference
from tests.cpu.test_conv_kernels import check
from tests.cuda.spying import names
from tests.helpers import assert_close, in_layout, inner, normal

pytestmark = pytest.mark.usefixtures("launched")


@pytest.fixture
def unrolled(monkeypatch):
    """However small the arrays are."""
    monkeypatch.setattr("nbconv.cuda.patches.LEAST_OUTPUTS", 1)
    monkeypatch.setattr("nbconv.cuda.patches._LEAST_FILL", 0)


@pytest.fixture(params=["by arithmetic", "by tables"])
def either_kernel(request, monkeypatch):
    if request.param == "by tables":
        monkeypatch.setattr("nbconv.cuda.resample.windows.described", lambda *_: None)


@pytest.mark.parametrize(
    ("dtype", "x_shape", "w_shape", "options"),
    [
        ("f4", (2, 5, 17, 19), (5, 1, 3, 3), {"groups": 5, "padding": 1}),
        ("f4", (1, 2, 7, 9), (6, 1, 3, 3), {"groups": 2, "padding": [(4, 0), (0, 3)]}),
        ("f4", (1, 1, 7, 9, 6), (1, 1, 2, 3, 3), {"padding": 2, "stride": (2, 1, 1), "dilation": (3, 1, 1)}),
        ("f4", (1, 1, 33, 15), (1, 1, 5, 5), {"padding": "same"}),
        ("f8", (2, 3, 18, 11), (3, 1, 3, 2), {"groups": 3, "stride": 2, "padding": 1}),
    ],
)
def test_depthwise(gpu, rng, launched, unrolled, layout, dtype, x_shape, w_shape, options):
    check(gpu, rng, layout, dtype, x_shape, w_shape, **options)
    assert names(launched)[0] == "depthwise"


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_non_finite_values_reach_only_their_windows(gpu, rng, launched, unrolled, poison):
    x, w = normal(rng, (1, 2, 9, 7), "f4"), normal(rng, (2, 1, 3, 3), "f4")
    x[0, 1, 8, 6] = x[0, 0, 1, 1] = poison
    with np.errstate(invalid="ignore"):
        want = np.maximum(reference.conv(x, w, padding=1, groups=2), 0)
    np.testing.assert_allclose(gpu.Conv(w, padding=1, groups=2, activation="relu")(x), want, atol=1e-5)
    reached = reference.interpolate(~np.isfinite(x) * 1.0, (18, 14), "linear") > 0
    np.testing.assert_array_equal(~np.isfinite(gpu.interpolate(x, (18, 14))), reached)
    assert names(launched) == ["depthwise", "periodic"]


@pytest.mark.parametrize("shape", [(2, 3, 9, 11), (1, 2, 3, 5, 4)])
@pytest.mark.parametrize("align_corners", [False, True])
def test_doubling(gpu, rng, launched, unrolled, layout, shape, align_corners):
    x, size = normal(rng, shape, "f4"), tuple(2 * length for length in shape[2:])
    y = in_layout(layout, gpu.interpolate, x, size=size, align_corners=align_corners)
    assert_close(y, reference.interpolate(x, size, "linear", align_corners), "f4")
    dx = in_layout(layout, gpu.interpolate_backward, y, x, size=size, align_corners=align_corners)
    assert inner(dx, x) == pytest.approx(inner(y, y), rel=1e-5)
    assert names(launched) == ["periodic"] * 2


@pytest.mark.parametrize(("shape", "stride"), [((2, 3, 19, 12), 2), ((1, 2, 4, 9, 5), 1)])
def test_short_pools(gpu, rng, launched, unrolled, layout, shape, stride):
    x, options, rank = normal(rng, shape, "f4"), {"kernel_size": 3, "stride": stride, "padding": 1}, len(shape) - 2
    windows = reference.pool_windows(shape, [3] * rank, [stride] * rank, [(1, 1)] * rank, [1] * rank, False)
    assert_close(in_layout(layout, gpu.avg_pool, x, **options), reference.avg_pool(x, windows, True), "f4")
    assert (gpu.avg_pool(np.full(shape, 65521, "f4"), count_include_pad=False, **options) == 65521).all()
    x.flat[::37] = np.nan
    np.testing.assert_array_equal(
        in_layout(layout, gpu.max_pool, x - 9, **options), reference.max_pool(x - 9, windows)[0]
    )
    assert set(names(launched)) == {"periodic"}


def test_long_indices_in_patches(gpu, rng, launched, unrolled, monkeypatch):
    monkeypatch.setattr(launches, "LARGEST_NARROW_INDEX", 0)
    x, w = normal(rng, (1, 2, 9, 7), "f4"), normal(rng, (2, 1, 3, 3), "f4")
    assert_close(gpu.conv(x, w, padding=1, groups=2), reference.conv(x, w, padding=1, groups=2))
    assert_close(gpu.interpolate(x, (18, 14)), reference.interpolate(x, (18, 14), "linear"))
    assert [(name, variant.index) for name, variant, _ in launched] == [("depthwise", np.int64), ("periodic", np.int64)]


@pytest.mark.parametrize("size", [(7,), (127,), (257,), (100_003,), (11, 11), (301, 299), (7, 9, 41), (3, 5, 7, 11)])
def test_the_mean_of_equal_whole_numbers_is_exact(gpu, either_kernel, size):
    values = np.array([1, 3, 255, 40_961, 65_535], "u2").reshape(1, -1, *[1] * len(size))
    x = np.broadcast_to(values, (1, 5, *size))
    np.testing.assert_array_equal(gpu.adaptive_avg_pool(x, 1), values.astype("f4"), strict=True)
    assert (gpu.avg_pool(x[:, :1] > 0, size, stride=1, padding=1, count_include_pad=False) == 1).all()


@pytest.mark.parametrize("shared", [False, True])
def test_a_long_mean_is_accurate(gpu, rng, either_kernel, dtype, shared, monkeypatch):
    if not shared:
        monkeypatch.setattr("nbconv.cuda.resample.windows._BUSY_THREADS", 1)
        monkeypatch.setattr("nbconv.cuda.resample.separable._LONG_WINDOW", 10**9)
    x = np.full((1, 4, 300_001), 0.1, dtype)
    x[0, 1], x[0, 2], x[0, 3, 5] = 1 + rng.random(300_001), np.finfo(dtype).max / 2, np.inf
    want = [x[0, 0, 0], x[0, 1].mean(dtype=np.longdouble), x[0, 2, 0], np.inf]
    np.testing.assert_allclose(gpu.adaptive_avg_pool(x, 1).ravel(), want, rtol=5e-6 if dtype == "f4" else 1e-13)


def test_wide_windows_need_no_tables(gpu, rng):
    x = normal(rng, (1, 1, 3000), "f4")
    windows = np.lib.stride_tricks.sliding_window_view(reference.wide(x[0, 0]), 2001)
    y = gpu.avg_pool(x, 2001, stride=1)
    assert_close(y[0, 0], windows.mean(-1))
    assert_close(gpu.avg_pool_backward(y, x, 2001, stride=1)[0, 0], np.convolve(y[0, 0], np.ones(2001) / 2001))
    np.testing.assert_array_equal(gpu.max_pool(x, 2001, stride=1)[0, 0], windows.max(-1))
    want = np.bincount(np.arange(1000) + windows.argmax(-1), minlength=3000)
    np.testing.assert_array_equal(gpu.max_pool_backward(np.ones_like(y), x, 2001, stride=1)[0, 0], want)
    assert [len(program._table_bytes) for program, _ in calls._programs.values()] == [0] * 4


def test_the_gradient_of_maxima_takes_two_launches(gpu, rng, launched, layout, monkeypatch):
    monkeypatch.setattr("nbconv.core.tiling._PLANE_ELEMENTS", 1)
    x, dy = rng.integers(3, size=(3, 2, 9, 8)).astype("f4"), normal(rng, (3, 2, 5, 4), "f4")
    _, indices = reference.max_pool(x, reference.pool_windows(x.shape, (3, 3), (2, 2), [(1, 1)] * 2, (1, 1), False))
    want = np.zeros((6, 72))
    np.add.at(want, (np.arange(6)[:, None], indices.reshape(6, -1)), dy.reshape(6, -1))
    got = in_layout(layout, gpu.max_pool_backward, dy, x, kernel_size=3, stride=2, padding=1)
    assert_close(got, want.reshape(x.shape))
    assert len(launched) == 2


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride", "kernels"),
    [
        ((2, 9, 6, 7), (9, 10, 3, 3), 2, ["tiled"]),
        ((1, 3, 3, 4, 3), (3, 9, 2, 2, 2), 2, ["tiled"]),
        ((1, 200, 5, 6), (200, 9, 3, 3), 2, ["tiled", "thin"]),
        ((2, 3, 5, 4), (3, 3, 4, 5), 3, ["thin"]),
    ],
)
def test_all_phases_share_their_launches(gpu, rng, launched, layout, x_shape, w_shape, stride, kernels):
    x, w, bias = (normal(rng, shape, "f4") for shape in (x_shape, w_shape, w_shape[1:2]))
    y = in_layout(layout, gpu.conv_transpose, x, w, bias, stride=stride)
    want = reference.conv_backward(x, np.zeros(y.shape), w, stride=stride)[0]
    assert_close(y, want + bias.reshape(-1, *[1] * (x.ndim - 2)), "f4")
    assert names(launched) == kernels
