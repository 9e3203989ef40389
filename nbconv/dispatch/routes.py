"""Looks at a call's arrays, and sends it down the route for their type. A new type is one row and one module."""

import inspect
import sys
from collections.abc import Callable
from functools import update_wrapper
from importlib import import_module
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from nbconv.dispatch.libraries import is_dask, is_jax_tracer, is_tensor_or_proxy

Function = TypeVar("Function", bound=Callable[..., Any])

# The names of the parameters that take arrays, or tuples of them.
OPERANDS = frozenset(
    ("x", "x_h", "x_l", "cols", "a", "b", "c", "dy", "w", "bias", "weights", "indices", "residual", "out")
)
_PLAIN = frozenset((np.ndarray, type(None), int, bool, float, str))


class Operator(NamedTuple):
    """Unless it has a `tangent`, an operator with a gradient is linear in its data, and in its weights."""

    name: str
    function: Callable[..., Any]  # on arrays whose values are at hand, on the host or a GPU
    defaults: dict[str, Any]  # of its parameters
    gradient: Callable[..., Any] | None
    chunked: str | None  # its form for Dask, as `module:function` in `interop.chunked`
    tangent: Callable[..., Any] | None  # `tangent(tx, x, **options)` is the result's derivative along `tx`
    curvature: Callable[..., Any] | None  # makes its second derivatives, unless they are zero


class Route(NamedTuple):
    takes: Callable[[Any], bool]
    module: str  # has `run(operator, arguments by name)`; it is imported late, and its library with it


ROUTES = (
    Route(is_dask, "nbconv.interop.chunked"),
    Route(is_jax_tracer, "nbconv.interop.jax_primitive"),
    Route(is_tensor_or_proxy, "nbconv.interop.pytorch"),
)

# Those with a gradient, by name, which is all that a framework's graph holds of them.
DIFFERENTIABLE: dict[str, Operator] = {}


def _route_for(arguments: dict[str, Any]) -> Route | None:
    arrays = []
    for name, value in arguments.items():
        if name in OPERANDS and type(value) not in _PLAIN:
            is_bands = isinstance(value, tuple) or (isinstance(value, list) and name in ("dy", "residual", "out"))
            arrays += [part for part in value if type(part) not in _PLAIN] if is_bands else [value]
    for route in ROUTES:
        for array in arrays:
            if route.takes(array):
                return route
    return None


_loaded: set[str] = set()  # `sys.modules` also lists what another thread has only begun to import


def _load(module: str) -> None:
    if module not in _loaded:
        import_module(module)
        _loaded.add(module)


# `torch.compile` cannot trace an import. This is the mark of `torch.compiler.assume_constant_result`: run it instead.
_load._dynamo_marked_constant = True  # type: ignore[attr-defined]


def routed(
    function: Function,
    gradient: Callable[..., Any] | None = None,
    chunked: str | None = None,
    *,
    tangent: Callable[..., Any] | None = None,
    curvature: Callable[..., Any] | None = None,
) -> Function:
    """The public form of a function, or of a prepared layer's `__call__`."""
    parameters = inspect.signature(function).parameters
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    names = frozenset(parameters)
    positional = tuple(name for name, each in parameters.items() if each.kind is not each.KEYWORD_ONLY)
    operands_end = max(position + 1 for position, name in enumerate(positional) if name in OPERANDS)
    operands = slice(int("self" in names), operands_end)
    operator = Operator(function.__name__, function, defaults, gradient, chunked, tangent, curvature)
    if gradient is not None:
        DIFFERENTIABLE[operator.name] = operator

    def unusual(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(positional, args, strict=False)) | kwargs
        arguments, route = defaults | given, _route_for(given)
        is_well_formed = len(given) == len(args) + len(kwargs) and names == set(arguments)
        if route is None or not is_well_formed:
            return function(*args, **kwargs)  # Python itself says what is wrong with a malformed call.
        _load(route.module)
        # Through its package, because `torch.compile` works from an earlier copy of `sys.modules`.
        package, _, module = route.module.rpartition(".")
        return getattr(sys.modules[package], module).run(operator, arguments)

    def public(*args: Any, **kwargs: Any) -> Any:
        # A call on NumPy arrays pays for these two loops, and for no other function.
        for value in args[operands]:
            if type(value) not in _PLAIN:
                return unusual(args, kwargs)
        for name in kwargs:
            if name in OPERANDS and type(kwargs[name]) not in _PLAIN:
                return unusual(args, kwargs)
        return function(*args, **kwargs)

    # Profilers tell functions apart by their code, and so does `torch.compile`, which allows each a few variants.
    public.__code__ = public.__code__.replace(co_name=function.__name__)
    update_wrapper(public, function)
    public.__module__ = "nbconv"  # Pickles name things by their module, and only this name is promised to last.
    return cast(Function, public)
