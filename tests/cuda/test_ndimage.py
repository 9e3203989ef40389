"""`nbconv.ndimage` on CUDA arrays, against SciPy."""

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given, settings
from hypothesis import strategies as st

import nbconv
from nbconv import ndimage
from tests import selection
from tests.backends import backend_named
from tests.cuda.spying import counted
from tests.helpers import normal

pytestmark = pytest.mark.cuda

MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
SHAPE = (13, 22)
WEIGHTS = np.array([[0.1, 0.3, 0.05, 0.2], [0.15, 0.02, 0.4, 0.07], [0.6, 0.11, 0.09, 0.33]])
CROSS = np.array([[0, 1, 0], [1, 2.5, 1], [0, 1, 0]])
CALLS = {
    "convolve": {"weights": WEIGHTS, "origin": (1, -1)},
    "convolve1d": {"weights": WEIGHTS[0], "axis": 0, "origin": -2},
    "correlate": {"weights": CROSS},
    "correlate1d": {"weights": np.full(5, 0.2), "origin": 1},
    "gaussian_filter": {"sigma": (0.6, 1.1)},
    "gaussian_filter1d": {"sigma": 0.8, "order": 1},
    "gaussian_gradient_magnitude": {"sigma": 0.7},
    "gaussian_laplace": {"sigma": 0.7},
    **{name: {"footprint": CROSS, "origin": (1, 0)} for name in [*selection.GREY, "median_filter"]},
    "percentile_filter": {"percentile": 30, "size": (3, 4)},
    "rank_filter": {"rank": -2, "size": 3},
    "laplace": {},
    "maximum_filter": {"size": (3, 4), "origin": (-1, 1)},
    "maximum_filter1d": {"size": 5},
    "minimum_filter": {"footprint": np.ones((2, 3), bool)},
    "minimum_filter1d": {"size": 4, "axis": 0},
    "prewitt": {"axis": 0},
    "sobel": {},
    "uniform_filter": {"size": (3, 6), "origin": (0, 2)},
    "uniform_filter1d": {"size": 7},
}


@pytest.fixture
def on_cupy():
    return backend_named("cupy")


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr("nbconv.cuda.filters.plan._TILE_BYTES", 512)
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})


def assert_same(got, want):
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        scale = np.abs(want).max(initial=1, where=np.isfinite(want))
        np.testing.assert_allclose(got, want, rtol=0, atol=30 * np.finfo(want.dtype).eps * scale, strict=True)


def check(gpu, name, x, **options):
    with np.errstate(invalid="ignore"):
        want = getattr(scipy.ndimage, name)(x, **options)
    assert_same(gpu.wrap(getattr(ndimage, name))(x, **options), want)


def patchy(rng, dtype, shape=SHAPE):
    """Half of it is flat, where a smoothed value is whole but for rounding."""
    x = rng.integers(-99 * (np.dtype(dtype).kind == "i"), 120, shape).astype(dtype)
    x[: len(x) // 2] = 7 * np.arange(1, 3).repeat(shape[-1] // 2)
    return x


@pytest.mark.parametrize("name", ndimage.__all__)
def test_every_filter(gpu, rng, name):
    for x in (normal(rng, SHAPE, "f4"), patchy(rng, "i2")):
        check(gpu, name, x, **CALLS[name])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["convolve", "gaussian_filter", "minimum_filter", "gaussian_laplace"])
def test_modes_across_tiles(on_cupy, small_tiles, rng, name, mode):
    check(on_cupy, name, patchy(rng, "u1", (16, 22)), mode=mode, cval=40.5, **CALLS[name])


@pytest.mark.parametrize("mode", MODES)
def test_windows_longer_than_the_axes(on_cupy, rng, mode):
    check(on_cupy, "uniform_filter", normal(rng, (1, 2, 4), "f4"), size=(3, 7, 13), mode=mode, cval=2)


def test_five_axes_each_with_its_own_mode(on_cupy, rng):
    x = normal(rng, (3, 4, 2, 5, 3), "f4")
    check(on_cupy, "maximum_filter", x, size=(2, 3, 2, 3, 2), mode=MODES, cval=1)
    check(on_cupy, "sobel", x, axis=3, mode=MODES, cval=1)


def test_a_long_signal(on_cupy, rng):
    x = normal(rng, (20_000,), "f4")
    x[77] = np.nan
    check(on_cupy, "correlate1d", x, weights=[1, 0, -2, 0.5])


def test_a_long_sum_in_float32_stays_accurate(on_cupy):
    disc = np.hypot(*np.ogrid[-30:31, -30:31]) <= 30
    check(on_cupy, "correlate", np.full((2, 3), 1.1, "f4"), weights=disc, mode="nearest")


def test_every_flat_level_truncates_as_in_scipy(on_cupy):
    levels = np.arange(0, 65536, 97, "u2")[:, None].repeat(3, 1)
    check(on_cupy, "gaussian_filter1d", levels, sigma=2)
    check(on_cupy, "correlate", levels, weights=np.full((1, 10), 0.1))
    check(on_cupy, "uniform_filter1d", levels, size=49)


def test_types_of_integers(on_cupy, rng):
    check(on_cupy, "sobel", patchy(rng, "u1"))
    check(on_cupy, "gaussian_filter", patchy(rng, "u2"), sigma=1, output=np.float32)
    check(on_cupy, "gaussian_filter", 9 * normal(rng, SHAPE, "f4"), sigma=0, output=np.int8)
    check(on_cupy, "uniform_filter", rng.random(SHAPE) < 0.9)
    check(on_cupy, "white_tophat", patchy(rng, "u1"), size=3, output=np.int16, mode="constant", cval=7.5)
    check(on_cupy, "median_filter", patchy(rng, "i2"), size=3, output=np.float32)
    check(on_cupy, "grey_opening", patchy(rng, "i2"), structure=10 * WEIGHTS.round(1) // 1)
    check(on_cupy, "gaussian_gradient_magnitude", rng.integers(2**31, size=SHAPE, dtype="u4"), sigma=1)


def test_float16_is_rounded_once(on_cupy, rng):
    x = normal(rng, SHAPE, "f4").astype("f2")
    got, exact = on_cupy.wrap(ndimage.gaussian_filter)(x, 1), scipy.ndimage.gaussian_filter(x.astype(float), 1)
    assert got.dtype == "f2"
    assert np.all(np.abs(got - exact) <= np.spacing(np.abs(got)).astype(float) / 2 + 1e-6)


def test_complex_numbers(on_cupy, rng):
    x, weights = normal(rng, SHAPE, "F"), WEIGHTS + 1j * WEIGHTS[::-1]
    check(on_cupy, "correlate", x, weights=weights, mode="constant", cval=1 - 2j)
    check(on_cupy, "convolve", x.real, weights=weights)
    check(on_cupy, "gaussian_laplace", x, sigma=1, mode="constant", cval=1 - 2j)
    check(on_cupy, "gaussian_gradient_magnitude", x, sigma=1)
    promoted = on_cupy.wrap(ndimage.sobel)(x.real, output=np.complex64)  # which SciPy refuses
    assert_same(promoted, scipy.ndimage.sobel(x.real).astype("F"))


def test_a_nan_reaches_only_its_windows(on_cupy, rng):
    x = normal(rng, SHAPE, "f4")
    x[0, 3], x[7, 9] = np.nan, np.inf
    check(on_cupy, "correlate", x, weights=CROSS)
    check(on_cupy, "gaussian_filter", x, sigma=0.5)
    reached = scipy.ndimage.maximum_filter(np.isnan(x), 3)
    np.testing.assert_array_equal(np.isnan(on_cupy.wrap(ndimage.minimum_filter)(x, 3)), reached)


def gappy(rng, dtype="f4"):
    x = normal(rng, SHAPE, dtype)
    x[rng.random(SHAPE) < 0.2] = x[2:9, 4:14] = np.nan
    return x


def omitting(name, x, cval=0, **options):
    """The definition, in SciPy's terms."""
    run, is_present, has_fill = getattr(scipy.ndimage, name), ~np.isnan(x), not np.isnan(cval)
    neutral = {"maximum_filter": -np.inf, "minimum_filter": np.inf}.get(name, 0)
    values = run(np.where(is_present, x, neutral), cval=cval if has_fill else neutral, **options)
    if neutral:
        return np.where(values == neutral, np.nan, values)
    weight, whole = run(1.0 * is_present, cval=float(has_fill), **options), run(np.ones(x.shape), cval=1, **options)
    return (values * whole / np.where(weight > 1e-9, weight, np.nan)).astype(x.dtype)


@pytest.mark.parametrize(("mode", "cval"), [("wrap", 0), ("constant", 0.5), ("constant", np.nan)])
@pytest.mark.parametrize("name", ["correlate", "gaussian_filter", "uniform_filter", "maximum_filter", "minimum_filter"])
def test_missing_values(on_cupy, small_tiles, rng, name, mode, cval):
    x, options = gappy(rng), CALLS[name] | {"mode": mode, "cval": cval}
    assert_same(on_cupy.wrap(getattr(ndimage, name))(x, nan_policy="omit", **options), omitting(name, x, **options))


def test_a_complex_value_is_missing_if_either_part_is(on_cupy, rng):
    x = gappy(rng, "F")
    x.imag[11, :4] = np.nan
    with np.errstate(invalid="ignore"):
        want = omitting("uniform_filter", x)
    assert_same(on_cupy.wrap(ndimage.uniform_filter)(x, nan_policy="omit"), want)


def test_output_may_be_strided_or_the_input(cupy, small_tiles, rng):
    x = normal(rng, SHAPE, "f4")
    given, want = cupy.asarray(x), scipy.ndimage.uniform_filter(x)
    wide = cupy.asarray(np.full((2 * SHAPE[1], SHAPE[0]), 7, "f4"))
    output = wide.T[::-1, ::2]
    assert ndimage.uniform_filter(given[::-1], output=output) is output
    assert_same(wide.get()[::2].T, want)
    assert np.all(wide.get()[1::2] == 7)
    assert ndimage.uniform_filter(given, output=given) is given
    assert_same(given.get(), want)


def test_filters_that_differ_only_in_their_weights_do_not_share_a_plan(on_cupy, rng):
    for weights in (WEIGHTS, -WEIGHTS):
        check(on_cupy, "correlate", normal(rng, SHAPE, "f4"), weights=weights)


def test_an_empty_image(gpu):
    assert gpu.wrap(ndimage.gaussian_filter)(np.empty((0, 4), "u1"), 1).shape == (0, 4)


@pytest.mark.softgpu
def test_a_repeated_call_neither_copies_nor_waits(cupy, rng):
    x, output = cupy.asarray(gappy(rng)), cupy.empty(SHAPE, "f4")
    for _ in range(2):
        with counted() as counts:
            ndimage.gaussian_filter(x, 1, output=output, mode="constant", cval=float("nan"), nan_policy="omit")
    assert counts["launches"] > 0
    assert [counts[name] for name in ("allocations", "copies", "waits")] == [0, 0, 0]


@pytest.mark.softgpu
def test_the_second_gpu(cupy, rng):
    x = patchy(rng, "i2")
    with cupy.cuda.Device(1):
        given = cupy.asarray(x)
    y = ndimage.laplace(given)
    assert y.device.id == 1
    assert_same(y.get(), scipy.ndimage.laplace(x))
    with pytest.raises(TypeError, match="output is on GPU 0, but input is on GPU 1"):
        ndimage.laplace(given, output=cupy.empty(SHAPE))


def test_refusals_launch_nothing(cupy, launched):
    x = cupy.empty(SHAPE, "f4")
    with pytest.raises(TypeError, match="output is on the host, but input is on GPU"):
        ndimage.sobel(x, output=np.empty(SHAPE))
    with pytest.raises(TypeError, match=r"output is on GPU \d, but input is on the host"):
        ndimage.sobel(np.empty(SHAPE), output=x)
    with pytest.raises(ValueError, match="share memory"):
        ndimage.sobel(x, output=cupy.broadcast_to(cupy.empty(SHAPE[1]), SHAPE))
    with pytest.raises(TypeError, match="byte order"):
        ndimage.sobel(x, output=x.dtype.newbyteorder())
    assert not launched


@pytest.mark.parametrize("name", ["gaussian_filter", "gaussian_gradient_magnitude"])
def test_dask_over_cupy(cupy, rng, name):
    x, options = patchy(rng, "i2"), CALLS[name] | {"mode": ("nearest", "wrap")}
    chunked = pytest.importorskip("dask.array").from_array(cupy.asarray(x), (7, 11), asarray=False, name=False)
    lazy = getattr(ndimage, name)(chunked, **options)
    assert (type(lazy._meta), lazy.chunks) == (cupy.ndarray, chunked.chunks)
    assert_same(lazy.compute().get(), getattr(scipy.ndimage, name)(x, **options))


def test_xarray_over_cupy(cupy, rng):
    x, latitudes = gappy(rng), np.linspace(-60, 60, SHAPE[0])
    sst = pytest.importorskip("xarray").DataArray(cupy.asarray(x), {"lat": latitudes}, ("lat", "lon"), "sst")
    smooth = ndimage.gaussian_filter(sst, 1, axes="lon", nan_policy="omit")
    assert (type(smooth.data), smooth.name, list(smooth.lat)) == (cupy.ndarray, "sst", list(latitudes))
    assert_same(smooth.data.get(), omitting("gaussian_filter", x, sigma=1, axes=1))


@pytest.mark.parametrize("dtype", ["i2", "f2", "f4"])
def test_fill_values_of_xarray_over_cupy(cupy, dtype):
    values, xarray = np.array([100, 100, 100, -999], dtype), pytest.importorskip("xarray")
    fields = (xarray.DataArray(x, attrs={"_FillValue": -999}) for x in (cupy.asarray(values), values))
    on_gpu, on_host = (nbconv.avg_pool(field, 4, axes=0, nan_policy="omit") for field in fields)
    assert (on_gpu.data.get().tolist(), on_gpu.dtype) == ([100], on_host.dtype)


@pytest.mark.parametrize("mode", ["wrap", "mirror", "constant"])
def test_runs_of_like_tiles(on_cupy, small_tiles, rng, mode):
    check(on_cupy, "gaussian_gradient_magnitude", normal(rng, (61, 75), "f4"), sigma=0.5, mode=mode, cval=2)


@settings(max_examples=60)
@given(selection.calls(longest=(40, 15, 7, 5, 5)), selection.TYPES, st.booleans(), st.booleans())
def test_filters_that_pick_values(call, dtype, is_odd, is_tiled):
    name, shape, options, rng = call
    x, gpu = selection.values(rng, shape, dtype), backend_named("cupy")
    if dtype in ("f4", "f8"):
        x[rng.random(shape) < 0.1] = np.nan
        options["nan_policy"] = "omit" if is_odd and name != "rank_filter" else "propagate"
        if name in selection.GREY:
            options["structure"] = rng.standard_normal(options["footprint"].shape).astype(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbconv.cuda.filters.plan._TILE_BYTES", 512 if is_tiled else 1 << 20)
        got = gpu.wrap(getattr(ndimage, name))(x, **options)
    np.testing.assert_array_equal(got, selection.plainly(name, x, **options), strict=True)
