"""Looks at a call's arrays, and sends it down the route for their type. A new type is one row and one module."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from importlib import import_module
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from array_api_compat import is_dask_array

from nbconv.dispatch.libraries import is_watched

Function = TypeVar("Function", bound=Callable[..., Any])

# The names of the parameters that take arrays, or tuples of them.
OPERANDS = frozenset(("x", "x_h", "x_l", "cols", "a", "b", "c", "dy", "w", "bias", "weights", "indices", "out"))
_PLAIN = frozenset((np.ndarray, type(None), int, bool, float, str))


class Operator(NamedTuple):
    function: Callable[..., Any]  # on arrays whose values are at hand, on the host or a GPU
    gradient: Callable[..., Any] | None
    chunked: str | None  # its form for Dask, as `module:function` in `interop.chunked`


class Route(NamedTuple):
    takes: Callable[[Any], bool]
    module: str  # has `run(operator, arguments by name)`; it is imported late, and its library with it


ROUTES = (
    Route(is_dask_array, "nbconv.interop.chunked"),
    Route(is_watched, "nbconv.interop.autograd"),
)


def _unusual_arrays(arguments: Iterable[tuple[str, Any]]) -> Iterator[Any]:
    for name, value in arguments:
        if name in OPERANDS and type(value) not in _PLAIN:
            is_bands = isinstance(value, tuple) or (isinstance(value, list) and name == "dy")
            yield from (part for part in (value if is_bands else [value]) if type(part) not in _PLAIN)


def routed(function: Function, gradient: Callable[..., Any] | None = None, chunked: str | None = None) -> Function:
    """The public form of a function, or of a prepared layer's `__call__`."""
    operator, signature = Operator(function, gradient, chunked), inspect.signature(function)
    names = tuple(signature.parameters)

    @wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        arrays = list(_unusual_arrays([*zip(names, args, strict=False), *kwargs.items()]))
        for route in ROUTES:
            if arrays and any(map(route.takes, arrays)):
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                return import_module(route.module).run(operator, dict(bound.arguments))
        return function(*args, **kwargs)

    public.__module__ = "nbconv"  # Pickles name things by their module, and only this name is promised to last.
    return cast(Function, public)
