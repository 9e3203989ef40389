"""Filters on xarray's `DataArray` and `Dataset`. A filter keeps every label, so only names need translating."""

from functools import partial
from typing import Any

from array_api_compat import array_namespace

from nbconv.dispatch import named, options
from nbconv.dispatch.libraries import is_data_array, is_dataset
from nbconv.dispatch.operators import Operator, run_routed
from nbconv.interop.fields import datasets
from nbconv.ops.filters.arguments import Image, has_several, is_type
from nbconv.ops.filters.operator import omits


def run(operator: Operator, arguments: dict[str, Any]) -> Any:
    given, along = arguments["input"], arguments["along"]
    along = list(along) if has_several(along) else along  # An iterator would serve only one variable.
    on_field = partial(_on_field, operator, arguments | {"along": along})
    if not is_dataset(given):
        return on_field(given)
    if not is_type(arguments["output"]):
        raise TypeError("output must be a dtype, as input is a Dataset")
    filtered = datasets.map_variables(given, along, on_field)
    if any(field is None for field in filtered.values()):  # The call is being explained.
        return None
    return datasets.assembled(given, {name: field.variable for name, field in filtered.items()}, given.coords)


def _on_field(operator: Operator, arguments: dict[str, Any], field: Any) -> Any:
    dims, along, windows, output = field.dims, arguments["along"], arguments["windows"], arguments["output"]
    given_dims, is_named = dims, any(isinstance(axis, str) for axis in (along if has_several(along) else ()))

    def number(axis: Any) -> Any:
        names = [dim for dim in dims if isinstance(dim, str)]
        return dims.index(options.choice("axes", axis, names)) if isinstance(axis, str) else axis

    along = list(map(number, along)) if has_several(along) else number(along)
    if windows:
        listed = Image(field.ndim, field.dtype).axes(along)
        if "footprint" in windows and (is_named or any(map(is_data_array, windows.values()))):
            # SciPy takes a window's axes now in the order of `axes`, and now in the array's. So make those the same.
            moved = dict(zip(sorted(listed), listed, strict=True))
            dims, along = tuple(dims[moved.get(axis, axis)] for axis in range(field.ndim)), sorted(listed)
            field = field.transpose(*dims, transpose_coords=False)
        order = [dims[axis] for axis in sorted(listed)]
        windows = {name: named.in_order(name, each, order, "the filtered dimensions") for name, each in windows.items()}
    is_omitting = omits(arguments["policy"])
    data, attrs = named.with_fill_values_masked("input", field) if is_omitting else (field.data, field.attrs)
    target = named.in_order("output", output, dims, "the dimensions of input")
    if dims != given_dims and not (is_type(output) or is_data_array(output)):
        target = array_namespace(output).permute_dims(output, tuple(map(given_dims.index, dims)))
    y = run_routed(operator, arguments | {"input": data, "output": target, "along": along, "windows": windows})
    if y is None or not is_type(output):
        return None if y is None else output
    return named.labelled(named.variable(dims, y, attrs).transpose(*given_dims), field.coords, field.name)
