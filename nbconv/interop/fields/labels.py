"""The operators on xarray's `DataArray`: the labels are taken off, and put on the result. xarray is not imported."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.dispatch.libraries import is_data_array
from nbconv.dispatch.options import layout_named
from nbconv.dispatch.routes import OPERANDS
from nbconv.interop.fields.centres import at_positions, centres
from nbconv.interop.fields.naming import Axes, spatial_axes


def run(name: str, unlabelled: Callable[[Axes, dict[str, Any]], Any], axes: Axes, arguments: dict[str, Any]) -> Any:
    if "dy" in arguments:
        raise TypeError(f"{name} takes no DataArray with axes; pass its .data, and the axes' numbers")
    x, w, out = arguments["x"], arguments.get("w"), arguments["out"]
    if is_data_array(x):
        axes = None if axes is None else spatial_axes(axes, x.shape, x.dims)
        if is_data_array(w):
            arguments = arguments | {"w": _matched(w, x.dims, axes, arguments["layout"])}
        if is_data_array(out) and out.dims != x.dims:
            raise ValueError(f"out must have the dimensions of x, {x.dims}; got {out.dims}")
    bare = {key: value.data if key in OPERANDS and is_data_array(value) else value for key, value in arguments.items()}
    result = unlabelled(axes, bare)
    y, *indices = result if isinstance(result, tuple) else (result,)
    if is_data_array(x) and y is not None:  # It is None while the call is being explained.
        coords = _coordinates(name, x, y.shape, axes, bare)
        y = y if out is not None else _labelled(y, x, coords, x.attrs)
        indices = [_labelled(each, x, coords, {}) for each in indices]
    y = y if out is None else out
    return (y, *indices) if indices else y


def _matched(w: Any, dims: Sequence[Hashable], axes: Shape | None, layout: Any) -> Any:
    """The kernel, with its dimensions in the order of the spatial ones."""
    if axes is None:
        return w.transpose(*dims) if layout_named(layout).bare and set(w.dims) == set(dims) else w
    names = tuple(dims[axis] for axis in axes)
    if set(w.dims) != set(names):
        raise ValueError(f"w must have the dimensions in axes, {names}; got {w.dims}")
    return w.transpose(*names)


def _coordinates(name: str, x: Any, shape: Shape, axes: Shape | None, arguments: dict[str, Any]) -> Any:
    kernel = None if "w" not in arguments else tuple(np.shape(arguments["w"]))
    if axes is None:
        layout = layout_named(arguments["layout"])
        axes, kernel = layout.shape_in(tuple(range(x.ndim)))[2:], kernel and layout.shape_in(kernel)[2:]
    resized = {dim: axis for axis, dim in enumerate(x.dims) if shape[axis] != x.shape[axis]}
    touched = [key for key, coord in x.coords.items() if resized.keys() & set(coord.dims)]
    moved = {key: x.coords[key].variable.to_base_variable() for key in touched}
    lengths = tuple(x.shape[axis] for axis in axes)
    for dim, axis in resized.items():
        for key in [key for key, variable in moved.items() if dim in variable.dims]:
            variable = moved.pop(key)
            if axis in axes:  # Otherwise these are a convolution's channels.
                positions = centres(name, arguments, kernel, lengths, axes.index(axis), shape[axis])
                if (variable := at_positions(variable, dim, positions)) is not None:
                    moved[key] = variable
    # Those that stay keep their indexes.
    return x.coords.to_dataset().drop_dims(list(resized), errors="ignore").assign_coords(moved).coords


def _labelled(array: Array, model: Any, coords: Any, attrs: Any) -> Any:
    labelled = sys.modules["xarray"].DataArray(array, coords, model.dims, attrs=attrs)
    labelled.name = model.name  # Given None, xarray would take a Dask array's own name.
    return labelled
