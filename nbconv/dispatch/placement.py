"""Gathers the arrays of a call that runs on a GPU, and checks that they are all on it."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
from array_api_compat import is_cupy_array

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array, Kept
from nbconv.core.views import DType, View
from nbconv.dispatch.arrays import StandIn, intake, intake_anywhere, real_type

_SNAPSHOTS = ("w", "bias", "weights")  # in a prepared layer's call
_WIDEST_REAL = 8  # bytes

# Types seen so far whose arrays are always on a GPU, and never masked, lazy or watched; and how to describe one.
PLAIN_GPU_TYPES: dict[type, Callable[[Array], DeviceArray]] = {}


def place_of(array: np.ndarray | DeviceArray) -> str:
    if isinstance(array, np.ndarray):
        return "the host"
    return "a GPU" if array.device is None else f"GPU {array.device}"


def _resident(name: str, snapshot: np.ndarray, model: DeviceArray, kept: Kept) -> DeviceArray:
    """A prepared layer's weights, uploaded once for each GPU and precision."""
    key = name, model.device, real_type(model.dtype)
    if key not in kept or model.device is None:
        from nbconv.cuda.runtime.queues import uploaded

        dtype: DType = np.result_type(key[2], np.complex64) if snapshot.dtype.kind == "c" else key[2]
        with np.errstate(over="ignore"):
            kept[key] = uploaded(snapshot.astype(dtype), model)
    array: DeviceArray = kept[key]
    return array


def _taken_in(name: str, value: Array) -> np.ndarray | DeviceArray:
    array = intake_anywhere(name, value)
    if isinstance(array, DeviceArray) and is_cupy_array(value) and type(value).__module__ == "cupy":
        PLAIN_GPU_TYPES[type(value)] = array.library.describe
    return array


def _check_together(given: dict[str, np.ndarray | DeviceArray]) -> None:
    on_gpu = {name: array for name, array in given.items() if isinstance(array, DeviceArray)}
    leader, model = min(on_gpu.items(), key=lambda item: item[1].device is None)
    for name, array in given.items():
        if isinstance(array, np.ndarray) or array.device not in (None, model.device):
            raise TypeError(
                f"{name} is on {place_of(array)}, but {leader} is on {place_of(model)}; nbconv never moves data, "
                "so put all arrays on one device"
            )


def on_one_gpu(arrays: dict[str, Array], kept: Kept | None) -> tuple[list[DeviceArray | None], list[Hashable]]:
    """Each array, and all of it that a plan depends on. A stand-in for a shape is never read, so it gives None."""
    given: dict[str, Array] = {}
    devices = set()
    for name, value in arrays.items():
        if value is None and (given or name != next(iter(arrays))):
            continue
        if (kept is None or name.partition(".")[0] not in _SNAPSHOTS) and not isinstance(value, StandIn):
            describe = PLAIN_GPU_TYPES.get(type(value))
            given[name] = array = describe(value) if describe else _taken_in(name, value)
            devices.add(array.device)  # NumPy's is "cpu".
    if len(devices) > 1:
        _check_together(given)

    placed: list[DeviceArray | None] = []
    key: list[Hashable] = []
    for name, value in arrays.items():
        found = given.get(name)
        if found is None and kept is not None and value is not None:
            found = _resident(name, value, next(iter(given.values())), kept)
        placed.append(found)
        if found is None:
            key.append(None if value is None else (value.shape, value.strides, value.dtype))
        else:
            key.append((found.shape, found.strides, found.dtype, found.address % _WIDEST_REAL))
    return placed, key


def views_on_gpu(arrays: dict[str, Array], placed: list[DeviceArray | None]) -> list[View | None]:
    views: list[View | None] = []
    for slot, ((name, value), array) in enumerate(zip(arrays.items(), placed, strict=True)):
        if array is None:
            views.append(None if value is None else View(slot, 0, value.shape, value.strides, value.dtype))
        else:
            intake(name, np.empty(0, array.dtype))  # The plain types have had no check of theirs.
            views.append(replace(array.view, slot=slot, offset=0))
    return views
