"""What operators and filters alike do with a `DataArray`: match others to it by name, and read its fill values."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.dispatch.arrays import floating
from nbconv.dispatch.libraries import is_dask, is_data_array, is_on_gpu
from nbconv.dispatch.options import layout_named

_FILL_VALUES = ("_FillValue", "missing_value")
# Operands whose axes are those of the data, though their lengths may differ. The first that is named sets the order.
_LIKE_DATA = ("x", "x_h", "x_l", "dy", "indices", "residual", "out")


def variable(dims: Sequence[Hashable], array: Array, attrs: Any) -> Any:
    return sys.modules["xarray"].Variable(dims, array, attrs)


def labelled(variable: Any, coords: Any, name: Hashable) -> Any:
    result = sys.modules["xarray"].DataArray(variable, coords, variable.dims, attrs=variable.attrs)
    result.name = name  # Given None, xarray would take a Dask array's own name.
    return result


def in_order(name: str, value: Any, dims: Sequence[Hashable], described: str) -> Any:
    """A view of a `DataArray` with its dimensions in the order `dims`. Any other array is taken as it is."""
    if not is_data_array(value):
        return value
    if set(value.dims) != set(dims):
        raise ValueError(f"{name} must have {described}, {tuple(dims)}; got {value.dims}")
    return value if value.dims == tuple(dims) else value.transpose(*dims)


def _sharing_order(value: Any, dims: Sequence[Hashable], slots: Sequence[int]) -> Any:
    """Put any of `dims` that a `DataArray` has in its slot. Its other dimensions fill the rest, in their own order."""
    if type(value) in (tuple, list):
        return type(value)(_sharing_order(part, dims, slots) for part in value)
    if not is_data_array(value) or value.ndim != len(dims):
        return value
    placed = {slot: dims[slot] for slot in slots if dims[slot] in value.dims}
    others = (dim for dim in value.dims if dim not in placed.values())
    order = tuple([placed[slot] if slot in placed else next(others) for slot in range(value.ndim)])
    return value if order == value.dims else value.transpose(*order)


def matched(arguments: dict[str, Any], axes: Shape | None = None) -> dict[str, Any]:
    """An operator's arguments, with the dimensions of each `DataArray` in the order of the data's."""
    data = next((name for name in _LIKE_DATA if is_data_array(arguments.get(name))), None)
    if data is None:
        return arguments
    dims, arguments = arguments[data].dims, dict(arguments)
    for name in arguments.keys() & _LIKE_DATA:
        arguments[name] = _sharing_order(arguments[name], dims, range(len(dims)))
    if axes is not None:
        arguments["out"] = in_order("out", arguments["out"], dims, "the dimensions of x")
    if axes is not None and "w" in arguments:
        arguments["w"] = in_order("w", arguments["w"], [dims[axis] for axis in axes], "the dimensions in axes")
    elif is_data_array(arguments.get("w")):
        spatial = layout_named(arguments["layout"]).shape_in(tuple(range(len(dims))))[2:]
        arguments["w"] = _sharing_order(arguments["w"], dims, spatial)
    return arguments


def _fill_values(name: str, field: Any) -> dict[str, np.ndarray]:
    """By attribute, in the field's own type. Those that it cannot hold are left out, as is NaN."""
    found = {}
    for key in field.attrs.keys() & _FILL_VALUES:
        given = np.ravel([] if field.attrs[key] is None else field.attrs[key])
        try:
            given = given if given.dtype.kind in "biufc" else given.astype(float)
        except (TypeError, ValueError):
            raise ValueError(f"the attribute {key} of {name} must hold numbers, got {field.attrs[key]!r}") from None
        with np.errstate(all="ignore"):
            stored = given.astype(field.dtype)
        is_held = np.isfinite(stored) | (stored == given) if field.dtype.kind in "fc" else stored == given
        if is_held.any():
            found[key] = stored[is_held]
    return found


def _masked(chunk: Array, fill_values: np.ndarray) -> Array:
    mask = chunk == fill_values[0]
    for value in fill_values[1:]:
        mask |= chunk == value
    if is_on_gpu(chunk):  # CuPy has no masked arrays.
        return np.where(mask, floating(chunk.dtype).type(np.nan), chunk)
    return np.ma.masked_array(chunk, mask)


def with_fill_values_masked(name: str, field: Any) -> tuple[Array, dict[Hashable, Any]]:
    """The array that a `DataArray` holds; and its attributes, less those that marked values which are now masked."""
    found = _fill_values(name, field) if field.dtype.kind in "biufc" else {}
    data, attrs = field.data, {key: value for key, value in field.attrs.items() if key not in found}
    if not found:
        return data, attrs
    values = np.concatenate(list(found.values()))
    if is_dask(data):
        return data.map_blocks(_masked, fill_values=values, meta=_masked(data._meta, values)), attrs
    return _masked(data, values), attrs
