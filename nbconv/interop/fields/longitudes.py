"""Labels that are longitudes, which jump by a whole turn at some meridian."""

import math
import re
from collections.abc import Hashable
from typing import Any

import numpy as np


def turn_of(name: Hashable, variable: Any) -> float | None:
    """A whole turn in the variable's units, if it is a longitude by its CF attributes or by its name."""
    units = str(variable.attrs.get("units", "degrees")).lower()
    is_longitude = (
        str(name).lower() in ("lon", "longitude")
        or str(variable.attrs.get("standard_name")) in ("longitude", "grid_longitude")
        or re.fullmatch(r"degrees?[_ ]?e(ast)?", units)
    )
    if not is_longitude or variable.dtype.kind not in "iuf":
        return None
    return 2 * math.pi if units.startswith("rad") else 360.0


def unwrapped(turn: float, longitudes: np.ndarray) -> Any:
    """Without jumps along the last axis. Unlike `numpy.unwrap`, it looks past a NaN."""
    positions = np.where(np.isnan(longitudes), 0, np.arange(longitudes.shape[-1]))
    latest = np.take_along_axis(longitudes, np.maximum.accumulate(positions, axis=-1), -1).astype(float)
    jumps = np.nan_to_num(np.rint(np.diff(latest, prepend=latest[..., :1]) / turn))
    return longitudes - turn * jumps.cumsum(-1)


def wrapped(longitudes: Any, model: Any, turn: float) -> Any:
    """In the range that `model` uses: from 0, from half a turn below that, or else from its own least value.

    Both are variables, which may be lazy. Values in the range keep their bits.
    """
    least, most = model.min().astype(float), model.max().astype(float)
    slack = turn * 1e-7  # for the rounding of pi
    start = least.where((least < -turn / 2 - slack) | (most > turn / 2 + slack), -turn / 2)
    start = start.where((least < 0) | (most > turn + slack), 0)
    return longitudes - turn * np.floor((longitudes - start) / turn)
