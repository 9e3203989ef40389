"""Translates between an operator's own arguments and results, and a `Call` with its flat arrays."""

import inspect
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import numpy as np

from nbconv.core.program import Array
from nbconv.dispatch.routes import DIFFERENTIABLE, OPERANDS, Operator
from nbconv.interop.transforms.call import FORWARD, GRADIENT, Arrays, Call
from nbconv.interop.transforms.options import frozen
from nbconv.ops.octave.layer import OctaveWeights, named_weights

_BANDS = ("y_h", "y_l")
_OCTAVE_WEIGHTS = tuple(f"weights.{field}" for field in OctaveWeights._fields)


def split(operator: Operator, arguments: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """The arrays that are present, and the options that are not left at their defaults."""
    operands, options, defaults = {}, {}, operator.defaults
    for name, value in arguments.items():
        if name == "weights":
            operands.update({field: part for field, part in named_weights(value).items() if part is not None})
        elif name not in OPERANDS:
            if name not in defaults or value is not defaults[name]:
                options[name] = value
        elif value is not None:
            operands[name] = value
        elif name not in defaults and name != "x_l":
            raise TypeError(f"{name} must be an array, got None")
    return operands, options


def forward_results(operands: Collection[str]) -> tuple[str, ...]:
    """The names of the results that have derivatives."""
    if "x_h" not in operands:
        return ("y",)
    return tuple(y for y in _BANDS if f"weights.h{y[-1]}" in operands or f"weights.l{y[-1]}" in operands)


def forward_call(name: str, operands: Collection[str], options: dict[str, Any], channels_innermost: bool) -> Call:
    constants = tuple([(option, frozen(value)) for option, value in options.items()])
    results = forward_results(operands) + ("indices",) * bool(options.get("return_indices"))
    return Call(name, FORWARD, constants, results, channels_innermost)


def as_returned(results: Arrays) -> Any:
    """A forward call's results, as its operator returns them."""
    if "y" not in results:
        return results.get("y_h"), results.get("y_l")
    return (results["y"], results["indices"]) if "indices" in results else results["y"]


@cache
def parameters_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _nested(operands: Arrays) -> dict[str, Any]:
    if "x_h" not in operands:
        return operands
    nested = {"x_h": operands["x_h"], "x_l": operands.get("x_l")}
    nested["weights"] = OctaveWeights(*map(operands.get, _OCTAVE_WEIGHTS))
    if "dy_h" in operands or "dy_l" in operands:
        nested["dy"] = operands.get("dy_h"), operands.get("dy_l")
    return nested


def _gradients(gradient: Callable[..., Any], wanted: tuple[str, ...], arguments: dict[str, Any]) -> list[Array]:
    if "wrt" not in parameters_of(gradient):
        return [gradient(**arguments)]
    found = gradient(**arguments, wrt=sorted({name.partition(".")[0] for name in wanted}))._asdict()
    if found.get("weights"):
        found |= named_weights(found["weights"])
    return [found[name] for name in wanted]


def _moved(array: Array, source: int, target: int) -> Array:
    if array.ndim < 3:
        return array
    order = list(range(array.ndim))
    order.insert(target % array.ndim, order.pop(source))
    return array.transpose(order) if isinstance(array, np.ndarray) else array.permute(order)


def evaluate(call: Call, operands: Arrays, **more: Any) -> list[Array]:
    """Run a call on arrays whose values are at hand."""
    if call.channels_innermost:
        moved = {name: _moved(array, 1, -1) for name, array in operands.items()}
        results = evaluate(call._replace(channels_innermost=False), moved, layout="channels_last")
        return [_moved(result, -1, 1) for result in results]
    operator, arguments = DIFFERENTIABLE[call.operator], _nested(operands) | dict(call.options) | more
    if call.kind == FORWARD:
        returned = operator.function(**arguments)
        return [each for each in returned if each is not None] if isinstance(returned, tuple) else [returned]
    arguments.pop("return_indices", None)
    if call.kind == GRADIENT:
        assert operator.gradient
        return _gradients(operator.gradient, call.results, arguments)
    assert operator.tangent
    return [operator.tangent(**arguments)]
