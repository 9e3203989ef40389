"""The operators on xarray's `DataArray` and `Dataset`: the labels are taken off, and put on the result."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.shapes import Shape
from nbconv.dispatch import named
from nbconv.dispatch.libraries import is_data_array, is_dataset
from nbconv.dispatch.operators import OPERANDS
from nbconv.dispatch.options import layout_named
from nbconv.interop.fields import datasets
from nbconv.interop.fields.coordinates import Moves, moved_coordinates
from nbconv.interop.fields.naming import Axes, spatial_axes
from nbconv.interop.fields.places import places_of

Unlabelled = Callable[[Axes, dict[str, Any]], Any]


class Outcome(NamedTuple):
    """The result for one field, and any indices, as variables: with dimensions and attributes, but no coordinates."""

    variables: list[Any]
    moves: Moves


def run(name: str, unlabelled: Unlabelled, omits: bool, axes: Axes, arguments: dict[str, Any]) -> Any:
    if "dy" in arguments:
        raise TypeError(f"{name} takes no DataArray or Dataset with axes; pass the .data, and the axes' numbers")
    x, out = arguments["x"], arguments["out"]
    on_field = partial(_on_field, name, unlabelled, omits, axes, arguments)
    if is_dataset(x):
        if out is not None:
            raise TypeError("out cannot be used with a Dataset; pass one variable at a time")
        results = _on_dataset(x, axes, on_field)
    elif is_data_array(x):
        variables, moves = on_field(x)
        coords = moved_coordinates(x.coords, moves)
        results = [named.labelled(each, coords, x.name) for each in variables]
    else:
        result = unlabelled(axes, _bare(arguments))
        results = list(result) if isinstance(result, tuple) else [result]
    if not results:  # The call is being explained.
        return None
    y, *indices = results
    y = y if out is None else out
    return (y, *indices) if indices else y


def _bare(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value.data if key in OPERANDS and is_data_array(value) else value for key, value in arguments.items()}


def _on_field(name: str, unlabelled: Unlabelled, omits: bool, axes: Axes, arguments: dict[str, Any], x: Any) -> Outcome:
    axes = None if axes is None else spatial_axes(axes, x.shape, x.dims)
    bare = _bare(named.matched(arguments | {"x": x}, axes))
    bare["x"], attrs = named.with_fill_values_masked("x", x) if omits else (x.data, x.attrs)
    result = unlabelled(axes, bare)
    y, *indices = result if isinstance(result, tuple) else (result,)
    if y is None:  # The call is being explained.
        return Outcome([], {})
    variables = [named.variable(x.dims, y, attrs), *(named.variable(x.dims, each, {}) for each in indices)]
    return Outcome(variables, _moves(name, x, y.shape, axes, bare))


def _on_dataset(dataset: Any, axes: Axes, on_field: Callable[[Any], Outcome]) -> list[Any]:
    outcomes = datasets.map_variables(dataset, axes, on_field)
    first = next(iter(outcomes.values()))
    if not first.variables:
        return []
    kept = datasets.without_bounds(dataset, outcomes, first.moves)
    coords = moved_coordinates(kept.coords, first.moves)
    models = kept, kept[list(outcomes)]  # Only the variables that were mapped have indices.
    return [
        datasets.assembled(model, {key: each.variables[number] for key, each in outcomes.items()}, coords)
        for number, model in enumerate(models[: len(first.variables)])
    ]


def _moves(name: str, x: Any, shape: Shape, axes: Shape | None, arguments: dict[str, Any]) -> Moves:
    kernel = None if "w" not in arguments else tuple(np.shape(arguments["w"]))
    if axes is None:
        layout = layout_named(arguments["layout"])
        axes, kernel = layout.shape_in(tuple(range(x.ndim)))[2:], kernel and layout.shape_in(kernel)[2:]
    lengths = tuple(x.shape[axis] for axis in axes)
    channels = {dim: None for axis, dim in enumerate(x.dims) if axis not in axes and shape[axis] != x.shape[axis]}
    return channels | {
        x.dims[axis]: places
        for number, axis in enumerate(axes)
        if (places := places_of(name, arguments, kernel, lengths, number, shape[axis]))
    }
