"""Labels that are times. Every kind is turned into NumPy's, moved in whole ticks, and turned back."""

import datetime
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from nbconv.interop.fields.places import Places

_FINER_UNITS = {"s": "ms", "ms": "us", "us": "ns"}
_HALF_BITS = 32
_ROUNDING = 1e-6  # of a tick


def times_at(places: Places, may_refine: bool, times: np.ndarray) -> Any:
    """Along the last axis. If it `may_refine`, a label that falls between two ticks makes the unit finer."""
    # A float cannot hold all of a time's bits, but it can hold either half.
    high, low = np.divmod(times.view(np.int64), 1 << _HALF_BITS)
    rises = places.rises(np.where(np.isnat(times), np.nan, high)) * 2.0**_HALF_BITS + places.rises(low.astype(float))
    anchors, offsets, (unit, _) = times[..., places.anchors], rises / places.divisors, np.datetime_data(times.dtype)
    while may_refine and unit in _FINER_UNITS and (abs(offsets - np.rint(offsets)) > _ROUNDING).any():
        if (abs(anchors.view(np.int64).astype(float)) + abs(offsets) >= 2.0**63 / 1000).any():
            break
        unit = _FINER_UNITS[unit]
        anchors, offsets = anchors.astype(f"{times.dtype.char}8[{unit}]"), offsets * 1000
    return anchors + np.rint(offsets).astype(f"m8[{unit}]")


def _elements(variable: Any) -> Any:
    """Flat, as an index of pandas where possible: `values` may drop a time zone, or make an object of each time."""
    return variable.to_index() if variable.ndim == 1 else np.ravel(variable.values)


def has_calendar(variable: Any) -> bool:
    """Whether it holds cftime's dates."""
    return bool(variable.dtype == object and variable.size and hasattr(_elements(variable)[0], "calendar"))


def as_numpy_times(variable: Any) -> tuple[np.ndarray, Callable[[np.ndarray], Any]] | None:
    """The times that a variable holds as objects or in a type of pandas, and the way back. None if it holds others."""
    pandas, elements = sys.modules["pandas"], _elements(variable)  # xarray has imported pandas.
    if isinstance(elements, pandas.MultiIndex):
        return None
    sample = next(iter(elements[~pandas.isna(elements)][:1]), None)
    if hasattr(sample, "calendar"):
        spans = (np.asarray(elements, object) - sample).astype("m8[us]").reshape(variable.shape)
        return spans, lambda moved: sample + moved.astype("m8[us]").astype(object)
    if isinstance(sample, pandas.Period):  # A mean of periods is no period, so each stands for its middle.
        periods = pandas.PeriodIndex(elements)
        index = periods.start_time + ((periods + 1).start_time - periods.start_time) / 2
    elif isinstance(sample, datetime.timedelta):
        index = pandas.to_timedelta(elements)
    elif isinstance(sample, datetime.date):
        index = pandas.to_datetime(elements, utc=True, cache=False).tz_localize(None)
    else:
        return None
    zone = getattr(sample, "tzinfo", None)

    def in_zone(times: np.ndarray) -> Any:
        zoned = pandas.DatetimeIndex(times.ravel(), tz="UTC").tz_convert(zone)
        return zoned if times.ndim == 1 else np.asarray(zoned, object).reshape(times.shape)

    return index.to_numpy().reshape(variable.shape), np.asarray if zone is None else in_zone
