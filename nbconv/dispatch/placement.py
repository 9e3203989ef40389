"""Gathers the arrays of a call that runs on a GPU, and checks that they are all on it."""

from dataclasses import replace

import numpy as np

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array, Kept
from nbconv.core.views import DType, View
from nbconv.dispatch.arrays import StandIn, intake_anywhere, real_type

# Every other array of a prepared layer's call is its own snapshot.
_LAYER_ARGUMENTS = ("x", "x_h", "x_l", "out")


def _place(array: np.ndarray | DeviceArray) -> str:
    if isinstance(array, np.ndarray):
        return "the host"
    return "a GPU" if array.device is None else f"GPU {array.device}"


def _resident(name: str, snapshot: np.ndarray, model: DeviceArray, kept: Kept) -> DeviceArray:
    """A prepared layer's weights, uploaded once for each GPU and precision."""
    from nbconv.cuda.runtime.queues import uploaded

    real = real_type(model.dtype)
    dtype: DType = np.result_type(real, np.complex64) if snapshot.dtype.kind == "c" else real
    key = name, model.device, dtype
    if key not in kept or model.device is None:
        with np.errstate(over="ignore"):
            kept[key] = uploaded(snapshot.astype(dtype), model)
    array: DeviceArray = kept[key]
    return array


def on_one_gpu(arrays: dict[str, Array], kept: Kept | None) -> tuple[dict[str, DeviceArray | None], list[View | None]]:
    """Each array, and its view for planning. A stand-in for a shape has only a view, since it is never read."""
    first = next(iter(arrays))
    given = {
        name: intake_anywhere(name, value)
        for name, value in arrays.items()
        if (name == first or value is not None)
        and not isinstance(value, StandIn)
        and (kept is None or name in _LAYER_ARGUMENTS)
    }
    on_gpu = {name: array for name, array in given.items() if isinstance(array, DeviceArray)}
    leader, model = min(on_gpu.items(), key=lambda item: item[1].device is None)
    for name, array in given.items():
        if isinstance(array, np.ndarray) or array.device not in (None, model.device):
            raise TypeError(
                f"{name} is on {_place(array)}, but {leader} is on {_place(model)}; nbconv never moves data, "
                "so put all arrays on one device"
            )

    placed: dict[str, DeviceArray | None] = {}
    views: list[View | None] = []
    for slot, (name, value) in enumerate(arrays.items()):
        if kept is not None and value is not None and name not in given:
            on_gpu[name] = _resident(name, value, on_gpu[first], kept)
        placed[name] = on_gpu.get(name)
        if name in on_gpu:
            views.append(replace(on_gpu[name].view, slot=slot, offset=0))
        else:
            views.append(None if value is None else View(slot, 0, value.shape, value.strides, value.dtype))
    return placed, views
