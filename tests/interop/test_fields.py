"""`axes=` and `nan_policy=` on Dask, PyTorch and JAX; and xarray."""

import dask
import dask.array as da
import jax
import numpy as np
import pytest
import torch
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st

import nbconv
from tests import field_reference
from tests.api.test_axes import NAMES, arrays, case
from tests.field_reference import along, assert_matches, gappy
from tests.processes import python

OMIT = {"nan_policy": "omit"}


def not_computing():
    return dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed"))


def chunked(x, rng):
    cuts = (int(rng.integers(length)) for length in x.shape)  # A cut at zero leaves an empty chunk.
    return da.from_array(x, [(cut, length - cut) for cut, length in zip(cuts, x.shape, strict=True)])


@settings(max_examples=40)
@given(arrays(), st.sampled_from(NAMES))
def test_axes_on_dask(drawn, name):
    x, axes, rng = drawn
    arguments, options, expected = case(name, len(axes), rng)
    with not_computing():
        lazy = getattr(nbconv, name)(chunked(x, rng), *arguments, axes=axes, **options)
    assert_matches(lazy.compute(scheduler="sync"), along(axes, expected, x), x.dtype)


OMITTING = [
    ("conv", np.arange(6.0).reshape(2, 3), {"padding": 3, "padding_mode": ("zeros", "circular"), "dilation": 2}),
    ("avg_pool", (2, 3), {"padding": 1, "ceil_mode": True}),
    ("avg_pool", 3, {"padding": 1, "stride": 2, "count_include_pad": False}),
    ("max_pool", 3, {"padding": 1, "stride": (1, 2)}),
    ("adaptive_avg_pool", (1, 5), {}),
    ("adaptive_max_pool", (3, 2), {}),
    ("interpolate", (17, 4), {"antialias": True}),
]


@pytest.mark.parametrize(("name", "argument", "options"), OMITTING)
@pytest.mark.parametrize("is_masked", [False, True])
def test_omitting_on_dask(rng, name, argument, options, is_masked):
    x, function = gappy(rng, (3, 10, 2, 13), "f4", 0.6), getattr(nbconv, name)
    if is_masked:
        x = np.ma.array(rng.integers(-99, 99, x.shape, "i2"), mask=np.isnan(x))
    with not_computing():
        lazy = function(da.from_array(x, (2, 4, 1, 5), asarray=False), argument, axes=(1, 3), **options, **OMIT)
    assert lazy.chunks[::2] == ((2, 1), (1, 1))
    assert_matches(lazy.compute(scheduler="sync"), function(x, argument, axes=(1, 3), **options, **OMIT), "f4")


def test_omitting_with_channels_on_dask(rng):
    x, w, bias = gappy(rng, (2, 6, 11), "f4"), rng.random((9, 2, 3)), rng.random(9)
    lazy = nbconv.conv(da.from_array(x, (1, 3, 4)), w, bias, groups=3, padding=1, **OMIT)
    assert_matches(lazy.compute(scheduler="sync"), field_reference.conv(x, w, bias, [(1, 1)], groups=3), "f4")


def test_indices_gradients_and_empty_batches_on_dask(rng):
    x, w = rng.standard_normal((3, 8, 4)), rng.standard_normal(3)
    lazy, dy = da.from_array(x, 3), rng.standard_normal((3, 6, 4))
    for function in (
        lambda x: nbconv.max_pool(x, 2, axes=1, return_indices=True),
        lambda x: nbconv.conv_backward(dy, x, w, 1.0, axes=1),
        lambda x: [nbconv.conv(x[:0], w, axes=1, **OMIT)],
    ):
        for got, want in zip(function(lazy), function(x), strict=True):
            np.testing.assert_allclose(got.compute(scheduler="sync"), want, atol=1e-12, strict=True)


def test_refusals_on_dask():
    x = da.ones((3, 8), chunks=2)
    with not_computing():
        with pytest.raises(TypeError, match=r"w.compute\(\)"):
            nbconv.conv(x, da.ones(3), axes=1, **OMIT)
        with pytest.raises(TypeError, match="out cannot"):
            nbconv.avg_pool(x, 2, axes=1, out=np.ones((3, 4)), **OMIT)
        with pytest.raises(ValueError, match="unknown chunk sizes"):
            nbconv.avg_pool(x[x[:, 0] > 0], 2, axes=1)
        with pytest.raises(TypeError, match="cannot be explained"):
            nbconv.explain(nbconv.avg_pool, x, 2, axes=1)


def smoothed(x, w):
    return nbconv.max_pool(nbconv.conv(x, w, 0.5, axes=(2, 0), padding="same"), 2, axes=-1)


def test_autograd_and_compiling(rng):
    x, w = rng.standard_normal((4, 2, 3, 4), "f4"), rng.standard_normal((2, 3), "f4")
    y, inner = smoothed(x, w), nbconv.conv(x, w, 0.5, axes=(2, 0), padding="same")
    dy = nbconv.max_pool_backward(np.ones_like(y), inner, 2, axes=-1)
    want = nbconv.conv_backward(dy, x, w, axes=(2, 0), padding="same")[:2]
    assert_matches(smoothed(torch.from_numpy(x), w).numpy(), y, "f4")
    for function in (smoothed, torch.compile(smoothed, fullgraph=True, backend="eager")):
        tensors = [torch.tensor(array, requires_grad=True) for array in (x, w)]
        got = function(*tensors)
        assert got.is_contiguous()
        assert_matches(got.detach().numpy(), y, "f4")
        for gradient, expected in zip(torch.autograd.grad(got.sum(), tensors), want, strict=True):
            assert_matches(gradient.numpy(), expected, "f4")
    for gradient, expected in zip(jax.jit(jax.grad(lambda *a: smoothed(*a).sum(), (0, 1)))(x, w), want, strict=True):
        assert_matches(np.asarray(gradient), expected, "f4")


def test_omitting_is_forward_only(rng):
    x = gappy(rng, (2, 3, 8), "f4")
    want, tensor = nbconv.avg_pool(x, 2, **OMIT), torch.tensor(x, requires_grad=True)
    with torch.no_grad():
        assert_matches(nbconv.avg_pool(tensor, 2, **OMIT).numpy(), want, "f4")
    assert isinstance(nbconv.avg_pool(jax.numpy.asarray(x), 2, axes=2, **OMIT), jax.Array)
    for call in (
        lambda: nbconv.avg_pool(tensor, 2, **OMIT),
        lambda: nbconv.conv(x, torch.ones(2, requires_grad=True), axes=2, **OMIT),
        lambda: jax.grad(lambda x: nbconv.avg_pool(x, 2, axes=2, **OMIT).sum())(x),
    ):
        with pytest.raises(TypeError, match="forward only"):
            call()


@pytest.fixture
def sst(rng):
    lat, lon = np.arange(-75.0, 90, 15), np.arange(0, 360, 20)
    coords = {
        "time": np.datetime64("2020-01-01", "ns") + np.arange(4) * np.timedelta64(1, "D"),
        "lat": ("lat", lat, {"units": "degrees_north"}),
        "lon": lon,
        "zone": ("lat", list("abcdefghijk")),
        "plane": (("lon", "lat"), np.add.outer(lon, 2 * lat)),
        "depth": 5,
    }
    return xarray.DataArray(gappy(rng, (4, 11, 18), "f4"), coords, ("time", "lat", "lon"), "sst", {"units": "K"})


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("windows", [{"lat": 4, "lon": 4}, {"lon": 3, "time": 2}])
def test_pools_are_xarrays_coarsen(sst, is_lazy, windows):
    coarse = (sst.drop_vars("zone") if "lat" in windows else sst).coarsen(windows, boundary="pad")
    for pool, want in ((nbconv.avg_pool, coarse.mean()), (nbconv.max_pool, coarse.max())):
        with not_computing():
            field = sst.chunk(lon=7) if is_lazy else sst
            got = pool(field, list(windows.values()), axes=list(windows), ceil_mode=True, **OMIT)
        assert (got.name, got.attrs, got.lat.attrs) == ("sst", sst.attrs, sst.lat.attrs)
        assert (got.chunks is not None) == is_lazy
        assert set(got.xindexes) == {"time", "lat", "lon"}
        xarray.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.parametrize("name", ["sst", None])
def test_smoothing_keeps_every_label_and_matches_the_kernel_by_name(sst, rng, name):
    sst.name, w = name, rng.random((3, 5))
    options = {"padding": "same", "padding_mode": ("replicate", "circular")} | OMIT
    want = field_reference.conv(sst.values[:, None], w[None, None], None, [(1, 1), (2, 2)], options["padding_mode"])
    for field, kernel in ((sst, w), (sst.chunk(lat=4), xarray.DataArray(w.T, dims=("lon", "lat")))):
        got = nbconv.conv(field, kernel, axes=("lat", "lon"), **options)
        xarray.testing.assert_identical(got.copy(data=sst.values), sst)
        assert_matches(got.values, want[:, 0], "f4")


@pytest.mark.parametrize(
    ("name", "argument", "options", "inside"),
    [
        ("conv", [0.25] * 4, {"stride": 2, "dilation": 2, "padding": [(3, 1)]}, slice(2, -1)),
        ("conv_transpose", [0.25, 0.75, 0.75, 0.25], {"stride": 2, "padding": "same"}, slice(1, -1)),
        ("avg_pool", 4, {"stride": 3, "ceil_mode": True}, slice(None)),
        ("adaptive_avg_pool", 7, {}, slice(None)),
        ("interpolate", 40, {}, slice(1, -1)),
        ("interpolate", 7, {"align_corners": True}, slice(None)),
    ],
)
def test_a_ramp_stays_equal_to_its_coordinate(sst, name, argument, options, inside):
    y = getattr(nbconv, name)(sst.lon.astype(float), argument, axes="lon", **options)
    assert y.size != sst.lon.size
    np.testing.assert_allclose(y.values[inside], y.lon.values[inside], atol=1e-10)


def test_coordinates_go_on_beyond_the_ends(sst):
    y = nbconv.unpool(sst, 2, axes=("time", "lon"))
    np.testing.assert_array_equal(y.lon, np.arange(-5, 350, 10))
    np.testing.assert_array_equal(y.time[:2], np.array(["2019-12-31T18", "2020-01-01T06"], "M8[ns]"))
    assert "time" not in nbconv.unpool(sst[:1], 2, axes="time").coords  # One time gives no spacing.


def test_layouts_indices_and_out_of_a_data_array(sst):
    y = nbconv.conv(sst, np.ones((2, 11, 3)))
    assert set(y.coords) == {"time", "lon", "depth"}
    np.testing.assert_array_equal(y.lon, sst.lon[1:-1])
    y, indices = nbconv.max_pool(sst, 2, axes="lon", return_indices=True)
    np.testing.assert_array_equal(np.take_along_axis(sst.values, indices.values, 2), y)
    assert indices.coords.equals(y.coords)
    out = xarray.zeros_like(y)
    assert nbconv.max_pool(sst, 2, axes="lon", out=out) is out
    xarray.testing.assert_identical(out, y)


def test_refusals_of_names(sst):
    with pytest.raises(ValueError, match="axes must name dimensions"):
        nbconv.avg_pool(sst, 2, axes="latitude")
    with pytest.raises(ValueError, match="w must have the dimensions"):
        nbconv.conv(sst, xarray.DataArray([1], dims="lat"), axes="lon")
    with pytest.raises(ValueError, match="out must have the dimensions"):
        nbconv.avg_pool(sst, 1, axes="lon", out=sst.rename(lon="x"))
    with pytest.raises(TypeError, match="takes no DataArray"):
        nbconv.avg_pool_backward(sst, sst, 1, axes="lon")


def test_no_library_is_imported():
    script = "import sys, nbconv; nbconv.explain(nbconv.avg_pool, [1.0], 1, axes=0, nan_policy='omit'); "
    assert python("-c", script + "print({'xarray', 'dask', 'torch', 'jax'} & set(sys.modules))").strip() == "set()"
