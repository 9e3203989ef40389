"""xarray's `Dataset`; matching by name; and every way of marking a missing value."""

import dask.array as da
import numpy as np
import pytest
import xarray
from astropy.utils.masked import Masked
from xarray.testing import assert_allclose, assert_identical

import nbconv
from nbconv import ndimage
from tests.interop.test_fields import OMIT, not_computing

PLANE = ("lat", "lon")


@pytest.fixture
def dataset(rng):
    lat = np.arange(6.0)
    variables = {
        "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
        "tas": (("time", "lat", "lon"), rng.normal(size=(3, 6, 8)), {"units": "K"}),
        "edges": (("lat", "nv"), np.stack([lat - 0.5, lat + 0.5], 1)),
        "height": (("lon", "lat"), rng.normal(size=(8, 6))),
        "time_bnds": (("time", "nv"), np.arange(6).reshape(3, 2)),
        "index": ("time", list("abc")),
    }
    coords = {"time": [0, 2, 4], "lat": ("lat", lat, {"bounds": "edges"}), "lon": np.arange(8) * 45}
    return xarray.Dataset(variables, coords, {"title": "a run"})


CALLS = [
    lambda x: nbconv.avg_pool(x, (2, 4), axes=PLANE, **OMIT),
    lambda x: nbconv.conv(x, np.arange(6.0).reshape(3, 2), axes=PLANE, padding="same"),
    lambda x: nbconv.interpolate(x, (9, 3), axes=PLANE),
    lambda x: ndimage.gaussian_filter(x, (1, 2), axes=PLANE),
    lambda x: ndimage.maximum_filter1d(input=x, size=3, axis="lat"),
    lambda x: ndimage.minimum_filter(x, footprint=np.ones((3, 2)), axes=iter(PLANE)),
    lambda x: ndimage.sobel(x, "lon"),
]


@pytest.mark.parametrize("call", CALLS)
def test_variables_are_mapped_or_kept(dataset, call):
    got = call(dataset)
    is_resized = got.sizes["lat"] != 6
    assert list(got) == [name for name in dataset if name != "edges" or not is_resized]
    assert (got.attrs, "bounds" in got.lat.attrs) == (dataset.attrs, not is_resized)
    for name in got:
        assert_identical(got[name], call(dataset[name]) if name in ("tas", "height") else dataset[name])
    with not_computing():
        lazy = call(dataset.chunk(lat=4))
    assert_allclose(lazy, got)


def test_bounds_that_are_coordinates_and_indices(dataset):
    dataset = dataset.set_coords("edges")
    dataset.lat.encoding["bounds"] = dataset.lat.attrs.pop("bounds")
    y, indices = nbconv.max_pool(dataset, 2, axes="lat", return_indices=True)
    assert "edges" not in y.variables
    assert not y.lat.encoding
    assert list(indices) == ["tas", "height"]
    assert_identical(indices.tas, nbconv.max_pool(dataset.tas, 2, axes="lat", return_indices=True)[1])


def test_what_a_dataset_cannot_do(dataset):
    zonal = dataset.assign(zonal=dataset.tas.mean("lon"))
    assert_identical(ndimage.uniform_filter(zonal, axes=PLANE).zonal, zonal.zonal)
    with pytest.raises(ValueError, match="'zonal' cannot be kept"):
        nbconv.avg_pool(zonal, 2, axes=PLANE)
    with pytest.raises(ValueError, match="'index' cannot be kept"):
        nbconv.avg_pool(dataset, 2, axes="time")
    with pytest.raises(ValueError, match="give the axes by name"):
        ndimage.laplace(dataset)
    assert_identical(ndimage.laplace(dataset[["tas"]]).tas, ndimage.laplace(dataset.tas))
    with pytest.raises(ValueError, match="no variable of numbers along 'depth'"):
        nbconv.avg_pool(dataset, 2, axes="depth")
    with pytest.raises(TypeError, match="the variable 'wave'"):
        nbconv.max_pool(dataset.assign(wave=dataset.tas * 1j), 2, axes="lon")
    for call in (
        lambda: nbconv.avg_pool(dataset, 1, axes="lat", out=dataset),
        lambda: ndimage.laplace(dataset, dataset, axes=PLANE),
        lambda: nbconv.lrn(dataset, 3),
    ):
        with pytest.raises(TypeError, match="a Dataset"):
            call()


def test_every_operand_is_matched_by_name(rng):
    dims = ("n", "c", *PLANE)
    x, dy = (xarray.DataArray(rng.normal(size=(2, 2, 6, 6)), dims=dims) for _ in range(2))
    w = xarray.DataArray(rng.normal(size=(2, 2, 3, 3)), dims=("filter", "c", *PLANE))
    pooled, indices = nbconv.max_pool(x, 2, return_indices=True)
    box = xarray.DataArray(np.ones((2, 3)), dims=PLANE)

    def written(call, order):
        out = order(xarray.zeros_like(x)).copy()
        assert call(out) is out
        return out.transpose(*dims)

    calls = [
        lambda order: nbconv.conv(x, order(w)),
        lambda order: nbconv.conv_backward(order(dy), x, order(w), padding=1).x,
        lambda order: nbconv.max_unpool(pooled, order(indices), (6, 6)),
        lambda order: nbconv.Conv(w.values, padding=1)(x, residual=order(dy)),
        lambda order: ndimage.maximum_filter(x, footprint=order(box), axes=PLANE),
        lambda order: ndimage.minimum_filter(x, footprint=order(box), axes=PLANE[::-1]),
        lambda order: written(lambda out: nbconv.conv(x, w, padding=1, out=out), order),
        lambda order: written(lambda out: nbconv.avg_pool(x, 3, stride=1, padding=1, axes="lat", out=out), order),
        lambda order: written(lambda out: ndimage.sobel(x, output=out), order),
    ]
    for call in calls:
        np.testing.assert_array_equal(call(lambda a: a.transpose(..., "lon", "lat")), call(lambda a: a))
    want = ndimage.minimum_filter(x.values, (2, 3), axes=(2, 3))
    np.testing.assert_array_equal(calls[5](lambda a: a), want)


VALUES, MISSING = np.array([100, 100, 100, -9999, 40, -9999, 60, 80]), np.array([0, 0, 0, 1, 0, 1, 0, 0], bool)
OMITTING = [
    lambda x: nbconv.avg_pool(x, 4, axes=0, **OMIT),
    lambda x: nbconv.max_pool(x, 1, axes=0, **OMIT),
    lambda x: nbconv.conv(x, np.ones(3), axes=0, **OMIT),
    lambda x: nbconv.interpolate(x, 5, axes=0, **OMIT),
    lambda x: nbconv.avg_pool(x, 4, layout="spatial", **OMIT),
    lambda x: ndimage.uniform_filter(x, 3, output=float, **OMIT),
    lambda x: ndimage.minimum_filter(x, 3, output=float, **OMIT),
]
MARKS = {
    "NumPy's mask": lambda x: np.ma.masked_array(x, MISSING),
    "astropy's mask": lambda x: Masked(x, MISSING),
    "Dask's mask": lambda x: da.ma.masked_array(da.from_array(x, 3), MISSING),
    "NumPy's mask in Dask": lambda x: da.from_array(np.ma.masked_array(x, MISSING), 3),
    "astropy's mask in Dask": lambda x: da.from_array(Masked(x, MISSING), 3, name=False, asarray=False),
    "a mask that Dask does not declare": lambda x: da.from_array(x, 3).map_blocks(
        np.ma.masked_equal, -9999, meta=np.empty(0, x.dtype)
    ),
    "_FillValue": lambda x: xarray.DataArray(x, attrs={"_FillValue": -9999}),
    "missing_value": lambda x: xarray.DataArray(x, attrs={"missing_value": [1e20, -9999.0]}).chunk(3),
}


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("dtype", ["f8", "i4"])
@pytest.mark.parametrize("call", OMITTING)
def test_every_mark_is_the_same_as_nan(mark, dtype, call):
    got = call(MARKS[mark](VALUES.astype(dtype)))
    if got.dtype.kind == "i":  # Such a Dask array has promised integers, which cannot hold the NaN.
        with pytest.raises(TypeError, match="declares plain integers"):
            got.compute()
    else:
        np.testing.assert_allclose(got, call(np.where(MISSING, np.nan, VALUES)), rtol=1e-12)


def test_fill_values_in_the_fields_own_type():
    def mean(values, dtype, **attrs):
        return nbconv.avg_pool(xarray.DataArray(np.array(values, dtype), attrs=attrs), 2, axes=0, **OMIT)

    got = mean([3, 1e20], "f4", _FillValue=1e20, units="K")
    assert (got.item(), got.attrs) == (3, {"units": "K"})
    assert mean([3, 241], "u1", _FillValue=-9999).item() == 122  # -9999 would wrap to 241.
    assert mean([3, -9], "f8", _FillValue=np.nan, missing_value="-9").item() == 3
    with pytest.raises(ValueError, match="missing_value of x must hold numbers"):
        mean([3, 1], "f8", missing_value="none")
