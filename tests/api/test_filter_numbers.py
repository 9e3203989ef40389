"""Numbers that a filter must get exactly, and calls at the limits of its windows and axes."""

import dask.array
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

import nbconv
from nbconv import ndimage
from tests.backends import backend_named
from tests.helpers import assert_close, normal

LIMITS = np.finfo(np.float32)
LEVELS = [0.1, 1, -101325.7, 1e-42, LIMITS.min, LIMITS.max]
DERIVATIVES = [
    ("sobel", {}),
    ("prewitt", {"axis": 0}),
    ("laplace", {}),
    ("gaussian_filter", {"sigma": 1.3, "order": (0, 1)}),
    ("gaussian_filter", {"sigma": 2, "order": (3, 2)}),
    ("gaussian_gradient_magnitude", {"sigma": 1.3}),
    ("correlate", {"weights": [[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]}),
]
MEANS = [
    ("gaussian_filter", {"sigma": 2}),
    ("gaussian_filter", {"sigma": (0.3, 11)}),
    ("uniform_filter", {"size": (3, 7)}),
    ("uniform_filter", {"size": (23, 10)}),
    ("correlate1d", {"weights": [0.3, 0.1, 0.6]}),
    ("convolve", {"weights": np.full((3, 3), 1 / 9)}),
]


@pytest.fixture(params=["host", pytest.param("cupy", marks=pytest.mark.cuda)])
def run(request):
    def on_either(name, x, **options):
        function = getattr(ndimage, name)
        return (function if request.param == "host" else backend_named("cupy").wrap(function))(x, **options)

    return on_either


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("name", "options"), DERIVATIVES)
def test_flat_ground_has_no_slope(run, name, options, dtype):
    for level in LEVELS:
        assert not run(name, np.full((8, 9), level, dtype), **options).any()


@pytest.mark.parametrize(("name", "options"), MEANS)
def test_a_mean_gives_flat_ground_exactly(run, name, options):
    for level in LEVELS:
        x = np.full((4, 5), level, "f4")
        np.testing.assert_array_equal(run(name, x, **options), x)


@pytest.mark.parametrize("name", ["sobel", "laplace", "gaussian_gradient_magnitude"])
def test_an_offset_does_not_swamp_a_slope(run, name):
    i, j = np.indices((30, 41))
    x, options = (101325 + 0.02 * i + 0.03 * j).astype("f4"), {"sigma": 1.5} if "gaussian" in name else {}
    want = getattr(scipy.ndimage, name)(x.astype(float), **options)
    np.testing.assert_allclose(run(name, x, **options), want, rtol=0, atol=1e-6 * np.abs(want).max())


def test_wide_derivatives_keep_a_slope_beside_an_offset():
    x = (101325 + np.tensordot([0.02, 0.03, 0.05], np.indices((9, 11, 14)), 1)).astype("f4")
    want = scipy.ndimage.gaussian_gradient_magnitude(x.astype(float), 6)
    np.testing.assert_allclose(ndimage.gaussian_gradient_magnitude(x, 6), want, rtol=1e-6)


@given(st.sampled_from(MEANS[:4]), st.sampled_from(LEVELS[:5]), st.sampled_from([1e-3, 0.5]), st.integers(0, 99))
def test_a_mean_stays_within_its_window(call, level, share, seed):
    (name, options), rng, level = call, np.random.default_rng(seed), np.float32(level)
    lower = np.nextafter(level, 0, dtype="f4") if seed % 2 else np.float32(0)
    x = np.where(rng.random((40, 130)) < share, lower, level)
    size = options.get("size") or [2 * int(4 * sigma + 0.5) + 1 for sigma in np.broadcast_to(options["sigma"], 2)]
    y = getattr(ndimage, name)(x, **options)
    assert np.all((scipy.ndimage.minimum_filter(x, size) <= y) & (y <= scipy.ndimage.maximum_filter(x, size)))


def test_a_wide_gaussian_of_one_point_is_accurate_everywhere(run):
    x = np.zeros(401, "f4")
    x[200] = 1
    want = scipy.ndimage.gaussian_filter(x.astype(float), 40)
    np.testing.assert_allclose(run("gaussian_filter", x, sigma=40), want, rtol=3e-7)


@pytest.mark.parametrize(("name", "options"), MEANS[::2] + DERIVATIVES[:4])
def test_infinities_give_what_they_do_in_float64(run, name, options):
    x = np.ones((21, 25), "f4")
    x[2, 3], x[15, 20] = np.inf, -np.inf
    if name == "uniform_filter":  # SciPy's running sum would spoil the rest of each line.
        want = scipy.ndimage.correlate(x.astype(float), np.ones(options["size"])) / np.prod(options["size"])
    else:
        with np.errstate(invalid="ignore"):
            want = getattr(scipy.ndimage, name)(x.astype(float), **options)
    got = run(name, x, **options)
    np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))
    np.testing.assert_allclose(got[np.isinf(want)], want[np.isinf(want)])


@pytest.mark.parametrize("name", ["sobel", "prewitt", "laplace"])
def test_derivatives_of_bools(run, rng, name):
    x = rng.random((9, 12, 7)) < 0.5
    np.testing.assert_array_equal(run(name, x), getattr(scipy.ndimage, name)(x).view("u1") != 0, strict=True)


@pytest.mark.parametrize("dtype", ["i8", "u8", ">i8"])
def test_extrema_of_64_bit_integers_are_exact(rng, dtype):
    limits = np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max, (30, 17), dtype[-2:]).astype(dtype)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((5, 5), (1, 1)), constant_values=7), (11, 3))
    for function, want in (
        (ndimage.maximum_filter, windows.max((2, 3))),
        (ndimage.minimum_filter, windows.min((2, 3))),
    ):
        np.testing.assert_array_equal(function(x, (11, 3), mode="constant", cval=7), want)


@pytest.mark.parametrize("weight", [1e-4, 1e-12, 1e-20])
@pytest.mark.parametrize("value", [1e-30, 3e-38, 1e30])
def test_small_products_survive_omission(run, value, weight):
    x, w = np.float32([value, np.nan, value]), [weight, 1, weight]
    np.testing.assert_allclose(run("correlate", x, weights=w, nan_policy="omit")[1], value * sum(w), rtol=1e-6)
    np.testing.assert_allclose(nbconv.conv(x, w, layout="spatial", nan_policy="omit"), value * sum(w), rtol=1e-6)


def test_no_weight_gives_nan_on_integers_too():
    x = np.arange(5, dtype="i2")
    assert np.isnan(nbconv.conv(x, np.zeros(3), layout="spatial", nan_policy="omit")).all()
    assert np.isnan(ndimage.correlate(x, np.zeros(3), float, nan_policy="omit")).all()
    y = nbconv.conv(x[None, None], [[[1, 2]], [[0, 0]]], nan_policy="omit")
    np.testing.assert_array_equal(y, [[[2, 5, 8, 11], [np.nan] * 4]])


@pytest.mark.parametrize("mode", ["reflect", "mirror", "wrap", "nearest", "constant"])
@pytest.mark.parametrize(("name", "statistic"), [("uniform_filter", np.mean), ("minimum_filter", np.min)])
def test_windows_many_times_as_long_as_their_axes(run, rng, name, statistic, mode):
    x, numpys = normal(rng, (3, 5)), {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}.get(mode, mode)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((39, 1), (0, 58)), numpys), (41, 59))
    assert_close(run(name, x, size=(41, 59), origin=(19, -29), mode=mode), statistic(windows, (2, 3)))


def test_any_number_of_batch_axes_and_sizes_that_are_floats(run, rng):
    x, axes = normal(rng, (2, 3, 1, 4, 2, 5, 3, 2), "f4"), (1, 3, 4, 5, 6)
    assert_close(run("uniform_filter", x, size=3.0, axes=axes), scipy.ndimage.uniform_filter(x, 3, axes=axes))
    assert_close(run("gaussian_filter1d", x, sigma=1, axis=5), scipy.ndimage.gaussian_filter1d(x, 1, 5))


@pytest.mark.parametrize("colours", [3, 20, 70])
@pytest.mark.parametrize("mode", ["mirror", "wrap", "constant"])
def test_colours_in_any_order_of_memory(rng, colours, mode):
    x, options = normal(rng, (19, 150, colours), "f4"), {"sigma": (1, 3, 0), "mode": mode, "cval": 2}
    want = ndimage.gaussian_filter(x, **options)
    assert_close(want, scipy.ndimage.gaussian_filter(x, **options))
    for same in (np.asfortranarray(x), x[..., ::-1].copy()[..., ::-1]):
        np.testing.assert_array_equal(ndimage.gaussian_filter(same, output=np.empty_like(same), **options), want)


def test_chunks_whose_terms_wrap_differently(rng):
    x, options = normal(rng, (23, 30)), {"sigma": 1.5, "mode": ("wrap", "mirror")}
    lazy = ndimage.gaussian_laplace(dask.array.from_array(x, ((3, 0, 11, 9), 4)), **options)
    np.testing.assert_array_equal(lazy.compute(), ndimage.gaussian_laplace(x, **options))


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("gaussian_filter", {"sigma": 1e308}, ValueError, "truncate . sigma must be from 0 to 8388607"),
        ("gaussian_laplace", {"sigma": 1, "truncate": 1e308}, ValueError, "truncate . sigma must be"),
        ("gaussian_filter", {"sigma": 1, "order": 2**24}, ValueError, "order must be at most 100"),
        ("gaussian_filter1d", {"sigma": 1e-200, "order": 2}, ValueError, "the weights overflow"),
        ("uniform_filter", {"size": 2.5}, TypeError, "size must be an integer"),
        ("uniform_filter", {"size": 2**30}, ValueError, "size must be at most"),
        ("sobel", {"input": np.ones((2,) * 6)}, ValueError, "at most 5 axes can be filtered"),
    ],
)
def test_limits_are_refused_at_once(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(ndimage, name)(**{"input": np.ones((4, 5))} | options)
