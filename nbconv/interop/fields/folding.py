"""`axes=` through each library's own transposition and reshaping, which its autograd and its compiler see.

The batch axes are folded into one, an ordinary call is made, and its results are unfolded.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from array_api_compat import is_jax_array

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.dispatch import arrays, libraries
from nbconv.interop.fields.naming import Axes, batch_axes, check_kernel, spatial_axes
from nbconv.ops.conv.plain import ConvGrads
from nbconv.ops.elementwise import copied

# `reshape(array, shape)` between the batch axes as they come and `(N, 1)`, either way.
Reshape = Callable[[Array, Shape], Array]


def _taken(name: str, value: Any) -> Array:
    is_own = libraries.is_tensor_or_proxy(value) or libraries.is_dask(value) or libraries.is_jax_tracer(value)
    if isinstance(value, (int, float, complex)):  # `torch.compile` can trace neither the intake nor a union of these.
        return np.asarray(value)
    return value if is_own or type(value) is np.ndarray or is_jax_array(value) else arrays.intake_anywhere(name, value)


def _permuted(array: Array, order: Shape) -> Array:
    if libraries.is_tensor_or_proxy(array):
        return array.permute(order)
    if isinstance(array, DeviceArray):
        view = array.view.transpose(*order)
        return replace(array, shape=view.shape, strides=view.strides)
    return array.transpose(order)


def _reshaped(array: Array, shape: Shape) -> Array:
    return copied(array, shape=shape) if isinstance(array, DeviceArray) else array.reshape(shape)


def _returned(array: Array, model: Any) -> Array:
    """In C order, as every result is, and of the model's type."""
    if libraries.is_tensor_or_proxy(array):
        return array.contiguous()
    if isinstance(array, np.ndarray):
        return libraries.like(model, np.asarray(array, order="C"))
    return copied(array) if isinstance(array, DeviceArray) else array


def run(
    ordinary: Callable[[dict[str, Any]], Any], axes: Axes, arguments: dict[str, Any], rebatched: Reshape = _reshaped
) -> Any:
    """For an operator or its `_backward`."""
    given, folded = arguments["x"], arguments | {"layout": "channels_first"}
    is_shape = "dy" in arguments and arrays.is_shape(given)
    model, names = arguments["dy"] if is_shape else given, ("dy",) if is_shape else ("x", "dy")
    data = {name: _taken(name, arguments[name]) for name in names if name in arguments}
    if arguments.get("indices") is not None:
        data["indices"] = _taken("indices", arguments["indices"])
    shape = arrays.known_shape("x", given) if is_shape else data["x"].shape
    spatial = spatial_axes(axes, shape)
    batch = batch_axes(spatial, len(shape))
    order, sizes = (*batch, *spatial), [shape[axis] for axis in batch]

    def fold(shape: Shape) -> Shape:
        return (math.prod(sizes), 1, *[shape[axis] for axis in spatial])

    def unfolded(result: Array) -> Array:
        if result is None:
            return None
        whole = _taken("the result", rebatched(_taken("the result", result), (*sizes, *result.shape[2:])))
        return _returned(_permuted(whole, tuple([order.index(axis) for axis in range(len(order))])), model)

    def shaped_as(gradient: Array, name: str) -> Array:
        if gradient is None:
            return None
        return _returned(_reshaped(_taken("the result", gradient), weights[name].shape), model)

    for name, array in data.items():
        if array.ndim != len(shape) or [array.shape[axis] for axis in batch] != sizes:
            raise ValueError(
                f"{name} must be as long as x, {tuple(shape)}, but along axes; got shape {tuple(array.shape)}"
            )
        folded[name] = rebatched(_permuted(array, order), fold(array.shape))
    if is_shape:
        folded["x"] = fold(shape)
    if "w" in arguments:
        weights = {
            name: _taken(name, arguments[name]) for name in ("w", "bias") if name == "w" or folded[name] is not None
        }
        check_kernel(weights["w"], weights.get("bias"), spatial)
        for name, array in weights.items():
            folded[name] = _reshaped(array, (1, 1, *array.shape) if name == "w" else (1,))

    result = ordinary(folded)
    if isinstance(result, ConvGrads):
        return ConvGrads(unfolded(result.x), shaped_as(result.w, "w"), shaped_as(result.bias, "bias"))
    return tuple([unfolded(each) for each in result]) if isinstance(result, tuple) else unfolded(result)
