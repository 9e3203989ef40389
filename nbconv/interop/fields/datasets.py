"""Says which variables of an xarray `Dataset` an operator works on, and puts the results together."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, TypeVar

from nbconv.dispatch.options import is_sequence
from nbconv.interop.fields.coordinates import BOUNDS

Result = TypeVar("Result")


def _cell_bounds(dataset: Any) -> set[Hashable]:
    """Those that a CF attribute names, and those with the usual names, since attributes are easily lost."""
    names: set[Hashable] = {f"{name}_{ending}" for name in dataset.coords for ending in ("bnds", "bounds")}
    for variable in dataset.variables.values():
        names |= {str(notes[key]) for notes in (variable.attrs, variable.encoding) for key in BOUNDS if key in notes}
    return names & set(dataset.variables)


def map_variables(dataset: Any, axes: Any, function: Callable[[Any], Result]) -> dict[Hashable, Result]:
    """Call `function` on each variable that holds numbers and has all of `axes`."""
    bounds = _cell_bounds(dataset)
    fields = {
        name: field
        for name, field in dataset.data_vars.items()
        if name not in bounds and field.ndim and field.dtype.kind in "biufc"
    }
    named = list(axes) if is_sequence(axes) else [axes]
    if all(isinstance(axis, str) for axis in named):
        fields = {name: field for name, field in fields.items() if set(named) <= set(field.dims)}
    elif len({field.dims for field in fields.values()}) > 1:
        found = ", ".join(f"{name!r} has {field.dims}" for name, field in fields.items())
        raise ValueError(f"give the axes by name, since the variables differ in their dimensions: {found}")
    if not fields:
        raise ValueError(f"the Dataset has no variable of numbers along {axes!r}; it has {tuple(dataset.dims)}")
    results = {}
    for name, field in fields.items():
        try:
            results[name] = function(field)
        except (TypeError, ValueError) as error:
            error.add_note(f"This concerns the variable {name!r} of the Dataset.")
            raise
    return results


def without_bounds(dataset: Any, mapped: Collection[Hashable], changed: Collection[Hashable]) -> Any:
    """Drop the cell bounds along the `changed` dimensions, and check that no other variable is left behind there."""
    bounds, stale = _cell_bounds(dataset), []
    for name, variable in dataset.variables.items():
        along = [dim for dim in variable.dims if dim in changed]
        if along and name in bounds:
            stale.append(name)
        elif along and name in dataset.data_vars and name not in mapped:
            raise ValueError(
                f"the variable {name!r} cannot be kept, since its dimension {along[0]!r} changes; nor can it be "
                "mapped, since it lacks one of the axes or holds no numbers. Drop it, or make it a coordinate"
            )
    return dataset.drop_vars(stale)


def assembled(dataset: Any, variables: Mapping[Hashable, Any], coords: Any) -> Any:
    """A Dataset like `dataset`, in which `variables` take the place of those with their names."""
    in_order = {name: variables.get(name, dataset.variables[name]) for name in dataset.data_vars}
    result = type(dataset)(in_order, coords, dataset.attrs)
    result.encoding = {key: value for key, value in dataset.encoding.items() if key == "unlimited_dims"}
    return result
