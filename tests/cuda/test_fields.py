"""xarray and Dask over CuPy, with `axes=` and `nan_policy=`."""

import numpy as np
import pytest

import nbconv
from tests.cuda.test_reach import fetched
from tests.field_reference import assert_matches, gappy

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_data_array_stays_on_the_gpu(cupy, rng, is_lazy):
    xarray, da = pytest.importorskip("xarray"), pytest.importorskip("dask.array")
    x, w = gappy(rng, (3, 8, 10), "f4"), rng.random((3, 2))
    data = da.from_array(cupy.asarray(x), (2, 5, 6), asarray=False, name=False) if is_lazy else cupy.asarray(x)
    field = xarray.DataArray(data, {"lon": np.arange(10)}, ("time", "lat", "lon"))
    options = {"stride": 2, "padding": "same", "padding_mode": ("zeros", "circular"), "nan_policy": "omit"}
    got = nbconv.conv(field, cupy.asarray(w), axes=("lat", "lon"), **options)
    assert_matches(
        fetched(cupy, got.data) if is_lazy else got.data.get(), nbconv.conv(x, w, axes=(1, 2), **options), "f4"
    )
    np.testing.assert_array_equal(got.lon, np.arange(0.5, 10, 2))


@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_devices_are_not_mixed(cupy, nan_policy):
    x = np.ones((3, 4), "f4")
    for arrays in ((cupy.asarray(x), x[0]), (x, cupy.asarray(x[0]))):
        with pytest.raises(TypeError, match="never moves data"):
            nbconv.conv(*arrays, axes=1, nan_policy=nan_policy)
