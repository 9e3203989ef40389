"""The separable filters of `nbconv.ndimage`, and all filters on Dask, on xarray and with missing values."""

import inspect
import re
import subprocess
import sys
import tracemalloc
from unittest import mock

import dask.array
import numpy as np
import pytest
import scipy.ndimage
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st

from nbconv import ndimage
from nbconv.ops.filters import operator
from tests.helpers import assert_close, filter_tiles_of, normal
from tests.operators import FORMS

MODES = st.sampled_from(["reflect", "constant", "nearest", "mirror", "wrap"])
SEPARABLE = [name for name in ndimage.__all__ if re.search("1d|gaussian|m_filter|laplace|sobel|prewitt", name)]
EXTREMA = [name for name in SEPARABLE if name.startswith("m")]
MEANS = ["gaussian_filter", "uniform_filter", "uniform_filter1d", "correlate1d", "correlate", "convolve"]
more_examples = settings(max_examples=4 * settings().max_examples)


@st.composite
def calls(draw, names):
    """A function's name, a shape, options drawn for its signature, the size of tiles, and a generator."""
    name, rank = draw(st.sampled_from(names)), draw(st.sampled_from([1, 2, 2, 3, 3, 4]))
    shape = draw(st.lists(st.integers(2, [60, 30, 12, 6][rank - 1]), min_size=rank, max_size=rank, unique=True))
    rng, takes = np.random.default_rng(draw(st.integers(0, 99))), inspect.signature(getattr(ndimage, name)).parameters
    axes = draw(st.none() | st.lists(st.integers(0, rank - 1), min_size=1, unique=True)) if "axes" in takes else None
    count, is_line = len(axes or shape), name.endswith("1d")

    def each(values, count=count):
        return draw(values if is_line else values | st.tuples(*[values] * count))

    size = each(st.integers(1, 7))
    shifts = [draw(st.integers(-(n // 2), (n - 1) // 2)) for n in np.broadcast_to(size, count).tolist()]
    options = {
        "axes": axes,
        "axis": draw(st.integers(-rank, rank - 1)),
        "cval": draw(st.sampled_from([0.0, -2.5, 3.0])),
        "mode": each(MODES),
        "order": each(st.sampled_from([0, 0, 1, 2, 3])),
        "origin": shifts[0] if is_line else draw(st.sampled_from([0, shifts])),
        "sigma": each(st.sampled_from([0.4, 0.9, 1.6] + [0] * (not is_line)), rank if "magnitude" in name else count),
        "size": size,
        "weights": rng.standard_normal(size if is_line else (3, 2, 4, 1)[:count]),
    }
    if name in ("convolve", "correlate"):
        options |= {"mode": draw(MODES), "origin": draw(st.sampled_from([0, -1])) * (count < 4)}
    options = {key: value for key, value in options.items() if key in takes}
    if "sigma" in options:
        options |= draw(st.sampled_from([{}, {"truncate": 2.2}, {"radius": 2}]))
    return name, shape, options, draw(st.sampled_from([20, 150, 1 << 20])), rng


def ours_and_scipys(call, x, **more):
    name, _, options, tile, _ = call
    with filter_tiles_of(tile), np.errstate(invalid="ignore"):
        return [getattr(module, name)(x, **options | more) for module in (ndimage, scipy.ndimage)]


@more_examples
@given(calls(SEPARABLE), st.sampled_from(["ff", "dd", "dd", "fd", "df", "hf", "FF", "DD"]))
def test_floats_and_complex_numbers(call, types):
    # A complex root has two signs, and rounding picks one.
    data, output = types.lower() if call[0] in [*EXTREMA, "gaussian_gradient_magnitude"] else types
    x = normal(call[4], call[1], data) if data != "h" else call[4].integers(-99, 99, call[1], data)
    cval = call[2]["cval"] * (1 - 2j if data in "FD" else 1)
    got, want = ours_and_scipys(call, x, output=np.dtype(output), cval=cval)
    assert got.dtype == want.dtype
    # The accuracy that is promised is relative to the input, since a derivative cancels.
    atol = (1e-12 if output in "dD" else 1e-5) * max(np.abs(x).max(), np.abs(want).max())
    np.testing.assert_allclose(got, want, rtol=0, atol=atol)


@more_examples
@given(calls(SEPARABLE), st.sampled_from("bBhHiq"), st.sampled_from([None, None, "B", "i"]), st.booleans())
def test_integers_are_rounded_between_axes_as_in_scipy(call, data, output, is_flat):
    x = call[4].integers(-100 * data.islower(), 100, call[1]).astype(data)
    if is_flat:
        x[1:] = x.flat[0]
    np.testing.assert_array_equal(*ours_and_scipys(call, x, output=output and np.dtype(output)), strict=True)


def test_every_flat_level_and_a_lone_flat_patch_truncate_as_in_scipy(rng):
    levels, noise = np.arange(0, 65536, 97, "u2")[:, None].repeat(5, 1), rng.integers(65536, size=(90, 70), dtype="u2")
    noise[:60, :12] = levels[-60:, :1]
    for x in (levels, noise):
        np.testing.assert_array_equal(ndimage.gaussian_filter1d(x, 2), scipy.ndimage.gaussian_filter1d(x, 2))


@pytest.mark.parametrize("dtype", ["f4", "u2", "?"])
@pytest.mark.parametrize("name", ["uniform_filter", "maximum_filter", "minimum_filter"])
def test_wide_boxes(rng, name, dtype):
    x = (rng.random((70, 330, 3)) * 1000).astype(dtype) if dtype != "?" else rng.random((70, 330, 3)) < 0.999
    got, want = ours_and_scipys((name, x.shape, {"size": (31, 301, 1)}, 20_000, rng), x)
    np.testing.assert_allclose(got, want, rtol=5e-6 * (dtype == "f4"), strict=True)


@given(calls([name for name in SEPARABLE if name not in EXTREMA and "uniform" not in name]))
def test_nan_reaches_what_it_does_in_scipy(call):
    x = normal(call[4], call[1])
    x.flat[call[4].integers(x.size)] = np.nan
    np.testing.assert_array_equal(*map(np.isnan, ours_and_scipys(call, x)))


@pytest.mark.parametrize("size", [3, 31])
@pytest.mark.parametrize("name", ["uniform_filter", "maximum_filter", "minimum_filter"])
def test_nan_reaches_only_its_boxes(rng, name, size):
    x = normal(rng, (60, 90), "f4")
    x[20, 5] = np.nan
    reached = scipy.ndimage.maximum_filter(np.isnan(x), size)
    np.testing.assert_array_equal(np.isnan(getattr(ndimage, name)(x, size)), reached)


@more_examples
@given(calls(MEANS + EXTREMA), st.sampled_from([0.2, 0.9]), st.booleans(), st.booleans())
def test_missing_values_are_omitted(call, share, is_masked, lacks_fill):
    name, shape, options, tile, rng = call
    options |= (
        {"order": 0} if "order" in options else {"weights": abs(options["weights"])} if "weights" in options else {}
    )
    x, is_missing, cval = normal(rng, shape), rng.random(shape) < share, np.nan if lacks_fill else options["cval"]

    def scipys(values, fill):
        return getattr(scipy.ndimage, name)(values, **options | {"cval": fill})

    neutral = 0 if name in MEANS else -np.inf if "max" in name else np.inf
    want = scipys(np.where(is_missing, neutral, x), neutral if lacks_fill else cval)
    if name in MEANS:
        weight = scipys(1.0 - is_missing, 1.0 - lacks_fill)
        weight[weight < (1e-12 if "uniform" in name else 1e-300)] = np.nan  # SciPy's running sums leave crumbs.
        want *= scipys(np.ones(shape), 1.0) / weight
    data = np.ma.array(x, mask=is_missing) if is_masked else np.where(is_missing, np.nan, x)
    with filter_tiles_of(tile):
        got = getattr(ndimage, name)(data, **options | {"cval": cval}, nan_policy="omit")
    assert type(got) is np.ndarray
    np.testing.assert_allclose(got, np.where(np.isinf(want), np.nan, want), rtol=0, atol=1e-11)


def test_a_tiny_weight_on_the_only_value_present_counts():
    got = ndimage.correlate(np.float32([3, np.nan]), [1e-60, 1], nan_policy="omit")
    np.testing.assert_array_equal(got, [3, 3])


@given(calls([*SEPARABLE, "convolve", "correlate"]), st.sampled_from("dh"), st.integers(2, 9))
def test_dask_arrays(call, dtype, chunk):
    name, shape, options, _, rng = call
    x, function = (30 * normal(rng, shape)).astype(dtype), getattr(ndimage, name)
    chunked = dask.array.from_array(x, [max(chunk, n // 5) for n in shape])
    with dask.config.set(scheduler=mock.Mock(side_effect=AssertionError("computed"))):
        lazy = function(chunked, **options)
    assert (lazy.chunks, lazy.dtype) == (chunked.chunks, x.dtype)
    np.testing.assert_allclose(lazy.compute(scheduler="sync"), function(x, **options), rtol=0, atol=1e-9, strict=True)


@pytest.mark.parametrize("mode", ["wrap", "reflect"])
def test_masked_chunks(rng, mode):
    x = np.ma.masked_greater(normal(rng, (20, 31)), 1)
    chunked = dask.array.from_array(x, 9, asarray=False)
    got = ndimage.gaussian_filter(chunked, 1, mode=mode, nan_policy="omit").compute()
    assert_close(got, ndimage.gaussian_filter(x.filled(np.nan), 1, mode=mode, nan_policy="omit"))
    with pytest.raises(TypeError, match="masked"):
        ndimage.gaussian_filter(chunked, 1)


@pytest.mark.parametrize(("is_lazy", "name"), [(False, "sst"), (True, None)])
def test_data_arrays_keep_their_labels(rng, is_lazy, name):
    x, w = normal(rng, (4, 9, 12)), normal(rng, (3, 5))
    field = xarray.DataArray(x, {"lat": np.arange(9.0)}, ("time", "lat", "lon"), name, {"units": "K"})
    field = field.chunk(lon=5) if is_lazy else field
    kernel = xarray.DataArray(w.T, dims=("lon", "lat"))
    for got, want in [
        (ndimage.gaussian_filter(field, (1, 2), axes=("lon", "lat")), scipy.ndimage.gaussian_filter(x, (0, 2, 1))),
        (ndimage.convolve(field, kernel, axes=("lon", "lat")), scipy.ndimage.convolve(x, w[None])),
        (ndimage.sobel(field, "lat"), scipy.ndimage.sobel(x, 1)),
    ]:
        assert got.chunks == field.chunks
        assert_close(got.values, want)
        xarray.testing.assert_identical(got.copy(data=x), field)
    with pytest.raises(ValueError, match="axes must be one of 'time'"):
        ndimage.laplace(field, axes="depth")
    with pytest.raises(ValueError, match="weights must have the filtered dimensions"):
        ndimage.convolve(field, kernel, axes=("time", "lat"))


def test_neither_xarray_nor_dask_is_imported():
    script = "import sys, nbconv; nbconv.ndimage.uniform_filter([1], 1); print({'xarray', 'dask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(("dtype", "policy"), [("f4", "propagate"), ("u2", "propagate"), ("f4", "omit")])
def test_no_whole_intermediate(rng, dtype, policy):
    x = rng.integers(9999, size=(96, 250, 400), dtype="u2").astype(dtype)
    output = np.empty_like(x)
    ndimage.gaussian_filter(x[:20, :20, :20], 2, nan_policy=policy)
    tracemalloc.start()
    ndimage.gaussian_filter(x, 2, output=output, nan_policy=policy)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.85 * x.nbytes


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["gaussian_filter", "uniform_filter", "maximum_filter", "minimum_filter"])
def test_arrays_as_they_come(rng, name, form):
    x, function, odd = normal(rng, (2, 12, 9, 20), "f4"), getattr(ndimage, name), FORMS[form]
    output = None if form == "read-only" else odd(np.full_like(x, np.nan))
    np.testing.assert_array_equal(function(odd(x), (0, 3, 2, 3), output=output), function(x, (0, 3, 2, 3)))


def test_output_may_be_the_input(rng):
    x = normal(rng, (40, 51))
    want = scipy.ndimage.gaussian_laplace(x, 1)
    with filter_tiles_of(200):
        assert ndimage.gaussian_laplace(x, 1, x) is x
    assert_close(x, want)


def test_a_stencil_is_checked_once_and_is_never_stale(rng):
    x, w = normal(rng, (8, 9)), normal(rng, (3, 3))
    operator._descriptions.clear()
    with mock.patch.object(operator, "describe", wraps=operator.describe) as check:
        for change in (7, 0, 1):
            w[0, 0] += change
            assert_close(ndimage.correlate(x, w), scipy.ndimage.correlate(x, w))
    assert check.call_count == 2


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("gaussian_filter", {"sigma": (1, 2, 3)}, ValueError, "sigma must be one value"),
        ("gaussian_filter", {"sigma": 1, "order": (0, -1)}, ValueError, "order must be at least 0"),
        ("gaussian_filter", {"sigma": 1, "order": 1, "nan_policy": "omit"}, ValueError, "no negative"),
        ("gaussian_filter1d", {"sigma": 0}, ValueError, "sigma must be positive"),
        ("gaussian_laplace", {"sigma": 1, "size": 1}, TypeError, "size"),
        ("laplace", {"nan_policy": "omit"}, ValueError, "no derivatives"),
        ("laplace", {"nan_policy": "raise"}, ValueError, "nan_policy must be one of"),
        ("uniform_filter", {"nan_policy": "omit"}, TypeError, "pass a floating output"),
        ("uniform_filter", {"origin": (0, 2)}, ValueError, "origin"),
        ("uniform_filter", {"input": dask.array.ones((4, 5))}, TypeError, "output must be a dtype"),
        ("maximum_filter", {}, ValueError, "a size or a footprint"),
        ("minimum_filter", {"input": np.ones((4, 5), complex), "size": 3}, TypeError, "must be real"),
        ("sobel", {"axis": 2}, ValueError, "axis must be at most 1"),
        ("correlate", {"weights": mock.Mock(spec=["__cuda_array_interface__"])}, TypeError, "weights is on a GPU"),
    ],
)
def test_refusals_write_nothing(name, options, error, message):
    output = np.full((4, 5), 7)
    with pytest.raises(error, match=message):
        getattr(ndimage, name)(**{"input": np.ones((4, 5)), "output": output} | options)
    assert np.all(output == 7)


@pytest.mark.parametrize("name", ndimage.__all__)
def test_signatures_are_scipys_but_for_nan_policy(name):
    def parameters(module):
        listed = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in listed if p.name != "nan_policy"]

    assert parameters(ndimage) == parameters(scipy.ndimage)
