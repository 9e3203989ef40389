"""Lets a filter take an xarray `Dataset`."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

from nbconv.dispatch.libraries import is_dataset
from nbconv.ndimage._arguments import is_type

Filter = TypeVar("Filter", bound=Callable[..., Any])


def takes_datasets(function: Filter) -> Filter:
    """The variables that have all the filtered axes are filtered, and the others are kept."""

    @wraps(function)
    def public(input: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dataset(input):
            return function(input, *args, **kwargs)
        from nbconv.interop.fields import datasets

        call = inspect.signature(function).bind(input, *args, **kwargs)
        call.apply_defaults()
        if not is_type(call.arguments["output"]):
            raise TypeError("output must be a dtype, as input is a Dataset")
        axes = call.arguments.get("axes", call.arguments.get("axis"))
        if isinstance(axes, Iterable) and not isinstance(axes, str):  # An iterator would serve only one variable.
            axes = call.arguments["axes" if "axes" in call.arguments else "axis"] = list(axes)
        filtered = datasets.map_variables(input, axes, lambda field: function(field, *call.args[1:], **call.kwargs))
        return datasets.assembled(input, {name: each.variable for name, each in filtered.items()}, input.coords)

    return cast(Filter, public)
