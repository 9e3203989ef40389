"""The coordinates of a result: each label says where its value was taken."""

import datetime
from fractions import Fraction

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from xarray.testing import assert_identical

import nbconv
from tests.interop.test_fields import not_computing
from tests.strategies import seeds


def labelled(labels, name="t", **attrs):
    field = xarray.DataArray(np.arange(float(len(labels))), {name: labels}, name)
    field[name].attrs = attrs
    return field


def label_at(labels, position):
    """Exact, linear between elements and beyond the ends."""
    left = min(max(int(position // 1), 0), len(labels) - 2)
    return Fraction(labels[left]) + (Fraction(labels[left + 1]) - Fraction(labels[left])) * (position - left)


@settings(max_examples=60)
@given(seeds, st.integers(2, 20), st.integers(1, 6), st.integers(1, 4), st.integers(1, 3), st.booleans(), st.data())
def test_a_pools_label_is_the_mean_of_its_windows(seed, length, kernel, stride, dilation, ceil_mode, data):
    padding, extent = data.draw(st.integers(0, kernel // 2)), (kernel - 1) * dilation + 1
    assume(length >= extent)
    ticks = np.random.default_rng(seed).integers(1, 10**15, length).cumsum() + 10**18
    field = labelled(ticks.astype("M8[ns]")).assign_coords(depth=("t", (ticks - 10**18) / 1e14))
    got = nbconv.max_pool(
        field, kernel, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode, axes="t"
    )
    assume(got.size != length or stride > 1)
    firsts = np.arange(got.size) * stride - padding
    windows = [range(first, min(first + extent, length + padding), dilation) for first in firsts.tolist()]
    want = [sum(label_at(ticks.tolist(), position) for position in window) / len(window) for window in windows]
    is_coarsen = dilation == 1 and padding == 0 and (stride == kernel or got.size == 1)  # xarray rounds to floats.
    assert max(abs(a - b) for a, b in zip(got.t.values.view("i8").tolist(), want, strict=True)) <= (
        8 if is_coarsen else 1
    )
    np.testing.assert_allclose(got.depth, [float(each - 10**18) / 1e14 for each in want], atol=1e-12)


@pytest.mark.parametrize(("name", "options"), [("adaptive_avg_pool", {}), ("interpolate", {"mode": "conservative"})])
def test_means_of_an_uneven_axis_equal_their_labels(name, options):
    levels = np.array([1000.0, 925, 850, 700, 500, 300, 250, 100, 10])
    for size in (1, 3) if options else (1, 2, 3, 4, 7):
        y = getattr(nbconv, name)(labelled(levels).t, size, axes="t", **options)
        np.testing.assert_allclose(y.t, y.values, rtol=1e-14)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize(("window", "boundary"), [(4, "trim"), (9, "trim"), (7, "trim"), (7, "pad"), (16, "pad")])
def test_pooled_labels_have_the_bits_of_coarsen(rng, dtype, window, boundary):
    coords = {
        "x": (np.arange(3600) / 10).astype(dtype),
        "y": rng.random(20).cumsum().astype(dtype),
        "lon": ("x", (np.arange(3600) / 10).astype(dtype)),
        "time": ("y", pd.date_range("2001-03-04", periods=20, freq="1001ms")),
        "area": (("y", "x"), rng.random((20, 3600)).astype(dtype)),
    }
    field = xarray.DataArray(np.ones((20, 3600)), coords, ("y", "x"))
    want = field.coarsen(x=window, y=window, boundary=boundary).mean()
    assert_identical(nbconv.avg_pool(field, window, axes=("x", "y"), ceil_mode=boundary == "pad"), want)


DAYS = pd.date_range("2021-03-27", periods=4)
TIMES = {
    **{
        calendar: [cftime.datetime(1, 2, 27, calendar=calendar) + datetime.timedelta(day) for day in range(4)]
        for calendar in ("noleap", "360_day")
    },
    "cftime index": xarray.date_range("2000-02-27", periods=4, calendar="julian", use_cftime=True),
    "seconds": np.arange(4).astype("M8[s]"),
    "year 1000": np.datetime64("1000-01-01", "s") + np.arange(4),
    "durations": np.arange(4).astype("m8[s]"),
    "zoned": DAYS.tz_localize("UTC").tz_convert("Europe/Berlin"),  # Summer time begins among these.
}


@pytest.mark.parametrize("kind", TIMES)
@pytest.mark.parametrize(
    ("call", "positions"),
    [
        (lambda x: nbconv.avg_pool(x, 3, axes="t"), [1]),
        (lambda x: nbconv.avg_pool(x, 2, stride=1, axes="t"), [0.5, 1.5, 2.5]),
        (lambda x: nbconv.max_pool(x, 3, axes="t", ceil_mode=True), [1, 3]),
        (lambda x: nbconv.conv(x, [1.0, 1], axes="t"), [0.5, 1.5, 2.5]),
        (lambda x: nbconv.unpool(x, 2, axes="t"), np.arange(-0.25, 3.5, 0.5)),
    ],
)
def test_every_kind_of_time(kind, call, positions):
    field = labelled(TIMES[kind], axis="T")
    got, before = call(field), field.indexes["t"]
    after, step = got.indexes["t"], before[1] - before[0]
    assert [(label - before[0]) / step for label in after] == list(positions)
    assert (type(after), got.t.attrs) == (type(before), {"axis": "T"})
    for detail in ("tzinfo", "calendar"):
        assert str(getattr(after[0], detail, None)) == str(getattr(before[0], detail, None))


def test_model_calendars_as_coarsen_and_in_lazy_coordinates():
    field = labelled(xarray.date_range("2000-02-27", periods=6, calendar="noleap", use_cftime=True))
    field = field.assign_coords(valid=("t", field.t.values))
    assert_identical(nbconv.avg_pool(field.chunk(2), 2, axes="t").compute(), field.coarsen(t=2).mean())


@pytest.mark.parametrize(
    ("labels", "want"),
    [
        (DAYS.date, "2021-03-27T12"),
        (pd.period_range("2021-01", periods=4, freq="D"), "2021-01-02"),
        (pd.period_range("2021-03", periods=4, freq="M"), "2021-03-31T18"),
    ],
)
def test_dates_and_periods_become_times(labels, want):
    assert nbconv.avg_pool(labelled(labels), 2, axes="t").t.values[0] == np.datetime64(want)


def test_labels_that_are_unknown_stay_unknown():
    times = np.array(["2020-01-01", "2020-01-02", "2020-01-03", "NaT"], "M8[s]")
    got = nbconv.conv(labelled(range(4)).assign_coords(seen=("t", times)), [1.0, 1], axes="t").seen
    np.testing.assert_array_equal(got, np.array(["2020-01-01T12", "2020-01-02T12", "NaT"], "M8[s]"), strict=True)


@pytest.mark.parametrize("calendar", ["noleap", "standard"])
def test_times_are_stored_as_they_were_and_without_rounding(calendar):
    stored = labelled(np.arange(4, dtype="i4"), units="days since 2000-01-01", calendar=calendar).to_dataset(name="v")
    got = nbconv.avg_pool(xarray.decode_cf(stored).v, 2, axes="t")
    encoded = xarray.conventions.encode_cf_variable(got.t.variable)
    assert encoded.attrs.items() >= stored.t.attrs.items()
    np.testing.assert_array_equal(encoded, [0.5, 2.5])


def test_distinct_outputs_get_distinct_labels():
    coarse = labelled(np.float32(2**24) - np.arange(4, dtype="f4"))
    np.testing.assert_array_equal(nbconv.unpool(coarse, 2, axes="t").t, 2**24 + 0.25 - np.arange(8) / 2)
    assert nbconv.unpool(labelled(np.arange(4, dtype="f4")), 2, axes="t").t.dtype == "f4"
    with pytest.raises(ValueError, match="'t' cannot tell the outputs apart"):
        nbconv.unpool(labelled(np.arange(4).astype("m8[ns]")), 4, axes="t")


@pytest.mark.parametrize(
    ("name", "attrs", "labels", "want"),
    [
        ("lon", {}, [177, 178, 179, -179, -178, -177], [177.5, -180, -177.5]),
        ("longitude", {}, [357, 358, 359, 1, 2, 3], [357.5, 0, 2.5]),
        ("x", {"units": "degrees_east"}, [3, 2, 1, 358, 357, 356], [2.5, 359.5, 356.5]),
        ("x", {"standard_name": "longitude"}, [78, -279, -278, -277], [79.5, -277.5]),
        ("lon", {"units": "radians"}, [3, 3.1, 3.1, -3], [3.05, 0.05 - np.pi]),
        ("x", {}, [179, -179], [0]),
    ],
)
def test_longitudes(name, attrs, labels, want):
    field = labelled(labels, name, **attrs)
    for got in (nbconv.avg_pool(field, 2, axes=name), nbconv.conv(field, [1.0, 1], stride=2, axes=name)):
        np.testing.assert_allclose(got[name], want, atol=1e-12)


def test_longitudes_away_from_the_jump_keep_their_bits_and_their_order():
    field = labelled(np.roll(np.arange(3600) / 10 - 180, 1002), "lon")
    differs = nbconv.avg_pool(field, 4, axes="lon").lon.values != field.coarsen(lon=4).mean().lon.values
    assert np.flatnonzero(differs).tolist() == [250]
    assert nbconv.unpool(field.sortby("lon"), 2, axes="lon").indexes["lon"].is_monotonic_increasing


def test_lazy_longitudes_round_a_pole_and_beside_gaps():
    y, x = np.mgrid[-7.0:9, -9.0:7] + 0.5
    field = xarray.DataArray(x, {"lon": (("y", "x"), np.degrees(np.arctan2(y, x)))}, ("y", "x"))
    with not_computing():
        got = nbconv.avg_pool(field.chunk(5), 2, axes=("y", "x")).lon
    y, x = y[::2, ::2] + 0.5, x[::2, ::2] + 0.5
    errors = (got.values - np.degrees(np.arctan2(y, x)) + 180) % 360 - 180
    assert abs(errors[np.hypot(x, y) > 0]).max() < 0.5
    gappy = labelled(range(3)).assign_coords(lon=("t", [178, np.nan, -179]))
    assert nbconv.avg_pool(gappy, 3, axes="t").lon == 179.5


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_a_nearest_mode_that_shrinks_copies_labels(mode, size):
    field = labelled(np.arange(7) ** 2).assign_coords(letter=("t", list("abcdefg")))
    got = nbconv.interpolate(field, size, mode=mode, axes="t")
    assert_identical(got, field.isel(t=got.values.astype(int)))


def test_a_stride_moves_labels_even_if_the_length_stays():
    assert nbconv.avg_pool(labelled([0, 10]), 2, padding=1, axes="t").t.values.tolist() == [-5, 15]
