"""Sends a call to Dask or autograd. Intake signals such an array by raising, so other calls pay for no search."""

import inspect
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from nbconv.libraries import IsChunked, RequiresGrad

Operator = Callable[..., Any]


def _by_name(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(operator).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def routed(operator: Operator, backward: Operator | None = None) -> Operator:
    """For a function, with its gradient if it has one; or for a prepared layer's `__call__`."""

    @wraps(operator)
    def public(*args: Any, **kwargs: Any) -> Any:
        try:
            return operator(*args, **kwargs)
        except IsChunked:
            gradient = None
        except RequiresGrad:
            if backward is None:
                raise
            gradient = backward
        arguments = _by_name(operator, args, kwargs)
        if gradient:
            return import_module("nbconv.interop.autograd").attached(operator, gradient, arguments)
        chunked = import_module("nbconv.interop.chunked")
        if "self" in arguments:
            return chunked.run_layer(arguments.pop("self"), arguments)
        return chunked.run(operator, arguments)

    return public
