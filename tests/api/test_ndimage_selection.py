"""Maxima and minima over footprints, grey morphology and ranks."""

import tracemalloc
from contextlib import contextmanager
from unittest import mock

import dask.array
import numpy as np
import pytest
import scipy.ndimage
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from nbconv import ndimage
from nbconv.cpu.filters import rank_plan, ranks
from tests.helpers import filter_tiles_of
from tests.operators import FORMS
from tests.selection import GREY, NAMES, RANKS, TYPES, calls, plainly, values

more_examples = settings(max_examples=4 * settings().max_examples)
TILES = st.sampled_from([30, 400, 1 << 20])
WAYS = st.sampled_from(["as chosen", "counting", "sliding"])


def disk(radius, rank=2):
    return (np.square(np.indices([2 * radius + 1] * rank) - radius)).sum(0) <= radius**2


@contextmanager
def ranks_by(way):
    cost = {"as chosen": rank_plan._COUNTING, "counting": 1e-9, "sliding": 1e9}[way]
    with (
        mock.patch.dict(ranks.NETWORKS, dict(ranks.NETWORKS) if way == "as chosen" else {}, clear=True),
        mock.patch.multiple(rank_plan, _COUNTING=cost),
        mock.patch("nbconv.cpu.filters.plan._small_recipe", return_value=None),
    ):
        rank_plan.rank_method.cache_clear()
        yield
    rank_plan.rank_method.cache_clear()


@more_examples
@given(calls(), TYPES, TILES)
def test_every_type_is_exact(call, dtype, tile):
    name, shape, options, rng = call
    x = values(rng, shape, dtype)
    with filter_tiles_of(tile):
        assert_array_equal(getattr(ndimage, name)(x, **options), plainly(name, x, **options), strict=True)


@more_examples
@given(calls(RANKS), TYPES, TILES, WAYS)
def test_every_way_of_ranking(call, dtype, tile, way):
    name, shape, options, rng = call
    x = values(rng, shape, dtype)
    with filter_tiles_of(tile), ranks_by(way):
        assert_array_equal(getattr(ndimage, name)(x, **options), plainly(name, x, **options), strict=True)


@more_examples
@given(calls(), st.sampled_from(["f4", "f8"]), st.sampled_from([0.01, 0.7]), st.booleans(), TILES, WAYS)
def test_nan_and_infinity(call, dtype, share, omits, tile, way):
    name, shape, options, rng = call
    x = values(rng, shape, dtype)
    x[rng.random(shape) < 0.1] = rng.choice([np.inf, -np.inf, -0.0])
    x[rng.random(shape) < share] = rng.choice([np.nan, -np.nan])
    options |= {"nan_policy": "omit" if omits and name != "rank_filter" else "propagate"}
    options |= {"cval": rng.choice([np.nan, 0.5])}
    with filter_tiles_of(tile), ranks_by(way):
        assert_array_equal(getattr(ndimage, name)(x, **options), plainly(name, x, **options), strict=True)


@more_examples
@given(calls(), st.sampled_from(["BB", "Bf", "Bh", "hd", "ff", "dd", "ii", "ll", "fd"]), st.booleans())
def test_against_scipy(call, types, has_structure):
    """With values for which its sums do not wrap round. It misreads 1-D footprints, and pads wide windows oddly."""
    name, shape, options, rng = call
    x, window = rng.uniform(60, 190, shape).astype(types[0]), options["footprint"].shape
    if any(size > shape[axis] for size, axis in zip(window, options["axes"], strict=True)):
        options["mode"] = "nearest"
    if has_structure and name in GREY:
        options |= {"structure": rng.uniform(-9, 9, window), "cval": 100}
    # A negative difference of values with heights stops at zero, where SciPy's wraps round.
    output = np.empty(shape, "h" if "structure" in options and types[1] == "B" else types[1])
    shifted = options | {"axes": np.add(options["axes"], 1).tolist()}
    want = getattr(scipy.ndimage, name)(x[None], output=output[None], **shifted)
    want = want if want.dtype == types[1] else want.clip(0).astype("B")
    got = getattr(ndimage, name)(x, output=types[1], **options)
    assert_allclose(got, want[0], atol=1e-4 * ("structure" in options), rtol=0, strict=True)


@given(calls(GREY), st.sampled_from(["u1", "i2", "i4", "f8"]), st.booleans())
def test_heights_stop_at_the_ends_of_a_type(call, dtype, omits):
    name, shape, options, rng = call
    x, options["structure"] = values(rng, shape, dtype), rng.integers(-50, 200, options["footprint"].shape)
    if dtype == "f8":
        x[rng.random(shape) < 0.05], options["nan_policy"] = np.nan, "omit" if omits else "propagate"
    want = plainly(name, np.float64(x), **options)
    want = want if dtype == "f8" else want.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    assert_array_equal(getattr(ndimage, name)(x, **options), want, strict=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8", "f4"])
def test_any_form_of_array(rng, form, dtype):
    x = values(rng, (70, 75, 3), dtype)
    for name, footprint in [("white_tophat", disk(4)), ("median_filter", disk(1)), ("median_filter", disk(9))]:
        options = {"footprint": footprint, "axes": (0, 1)}
        function = getattr(ndimage, name)
        assert_array_equal(function(FORMS[form](x), **options), function(x, **options), strict=True)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "i8"])
@pytest.mark.parametrize(
    ("shape", "size"), [((61, 150), (23, 19)), ((9000,), 2001), ((400, 5), (301, 1)), ((7, 5), 41)]
)
def test_wide_medians(rng, dtype, shape, size):
    window = np.broadcast_to(size, len(shape))
    options = {"footprint": np.ones(window, bool), "mode": "reflect", "cval": 0, "origin": 0, "axes": range(len(shape))}
    for x in (values(rng, shape, dtype), (np.indices(shape).sum(0) % 2).astype(dtype)):
        assert_array_equal(ndimage.median_filter(x, size), plainly("median_filter", x, **options), strict=True)


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"rank_filter", "percentile_filter"}))
def test_a_size_is_a_box_and_large_arrays_are_tiled(rng, name):
    x = values(rng, (700, 900, 3), "u1")
    for options in ({"size": (4, 3, 1)}, {"footprint": disk(1)[..., None], "mode": "wrap"}):
        assert_array_equal(getattr(ndimage, name)(x, **options), getattr(scipy.ndimage, name)(x, **options))


def test_a_fill_that_no_float_holds():
    x, most = np.array([2**64 - 3, 2**64 - 2], "u8"), 2**64 - 1
    assert_array_equal(ndimage.grey_erosion(x, 3, mode="constant", cval=most), x[[0, 0]], strict=True)


def test_masked_integers():
    x = np.ma.array([5, 900, 7, 1, 3], mask=[0, 1, 0, 0, 0], dtype="u2")
    assert_array_equal(ndimage.median_filter(x, 3, output="f4", nan_policy="omit"), [5, 7, 7, 3, 3])


@given(calls(longest=(60, 25, 9, 6, 5)), TYPES)
def test_dask(call, dtype):
    name, shape, options, rng = call
    x = values(rng, shape, dtype)
    lazy = getattr(ndimage, name)(dask.array.from_array(x, [max(n // 3, 3) for n in shape]), **options)
    assert_array_equal(lazy.compute(scheduler="synchronous"), plainly(name, x, **options), strict=True)


def test_named_axes_give_the_window_their_order(rng):
    field = xarray.DataArray(
        values(rng, (3, 12, 14), "u2"), dims=("t", "y", "x"), coords={"x": np.arange(14)}, name="a"
    )
    footprint, structure = rng.random((3, 4)) < 0.7, rng.integers(9, size=(3, 4))
    got = ndimage.median_filter(field, (5, 2), axes=("x", "y"))
    xarray.testing.assert_identical(got, field.copy(data=scipy.ndimage.median_filter(field.data, (1, 2, 5))))
    want = ndimage.grey_opening(field.data, footprint=footprint, structure=structure, axes=(1, 2))
    named = {"footprint": xarray.DataArray(footprint, dims=("y", "x")), "structure": structure.T, "axes": ("x", "y")}
    assert_array_equal(ndimage.grey_opening(field.chunk(y=5), **named), want)
    assert_array_equal(ndimage.grey_opening(field, output=np.empty_like(want), **named), want)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("median_filter", {}, ValueError, "size or a footprint"),
        ("grey_opening", {}, ValueError, "size or a footprint"),
        ("median_filter", {"footprint": np.zeros((3, 3))}, ValueError, "empty"),
        ("white_tophat", {"footprint": np.zeros((3, 3)), "structure": np.ones((3, 3))}, ValueError, "empty"),
        ("maximum_filter", {"footprint": np.ones((0, 3))}, ValueError, "none empty"),
        ("minimum_filter", {"footprint": np.ones(3)}, ValueError, "2 axes"),
        ("median_filter", {"size": 0}, ValueError, "at least 1"),
        ("median_filter", {"size": 100_000}, ValueError, "at most 4194304 elements"),
        ("median_filter", {"size": 3, "origin": 2}, ValueError, "origin"),
        ("median_filter", {"size": 3, "mode": ("wrap", "wrap")}, TypeError, "mode"),
        ("rank_filter", {"size": 3, "rank": 9}, ValueError, "among 9 values"),
        ("rank_filter", {"size": 3, "rank": -10}, ValueError, "among 9 values"),
        ("rank_filter", {"size": 3, "rank": 1.0}, TypeError, "integer"),
        ("rank_filter", {"size": 3, "rank": 1, "nan_policy": "omit"}, ValueError, "omit"),
        ("percentile_filter", {"size": 3, "percentile": 101}, ValueError, "percentile"),
        ("percentile_filter", {"size": 3, "percentile": np.nan}, ValueError, "percentile"),
        ("grey_erosion", {"structure": np.ones((2, 2)), "footprint": np.ones((3, 3))}, ValueError, "shape"),
        ("grey_erosion", {"structure": np.full((2, 2), np.nan)}, ValueError, "NaN"),
        ("median_filter", {"size": 3, "input": np.ones((4, 4), complex)}, TypeError, "real"),
    ],
)
def test_refusals(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(ndimage, name)(**{"input": np.ones((4, 5))} | options)


def test_a_footprint_overrides_a_size():
    with pytest.warns(UserWarning, match="ignoring size") as caught:
        assert_array_equal(ndimage.maximum_filter([1, 2, 3], 3, [1]), [1, 2, 3])
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "footprint"),
    [
        ("white_tophat", (200, 400, 500), "u2", disk(6, 3)),
        ("grey_closing", (4000, 5000), "f4", disk(50)),
        ("median_filter", (700, 900), "f8", disk(30)),
    ],
)
def test_scratch_is_small(name, shape, dtype, footprint):
    x, out = np.zeros((2, *shape), dtype)
    getattr(ndimage, name)(x[:9], footprint=footprint)
    tracemalloc.start()
    getattr(ndimage, name)(x, footprint=footprint, output=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20
