"""Runs a `Call` through its operator's own function."""

import pkgutil
from typing import Any

import numpy as np

from nbconv.core.program import Array
from nbconv.dispatch.operators import DIFFERENTIABLE, Operator
from nbconv.interop.transforms.call import FORWARD, GRADIENT, Arrays, Call
from nbconv.ops.octave.layer import OctaveWeights, named_weights

_OCTAVE_WEIGHTS = tuple(f"weights.{field}" for field in OctaveWeights._fields)


def derivative_named(name: str) -> Any:
    """An operator's `tangent` or `curvature`."""
    return pkgutil.resolve_name(f"{__package__}.{name}")


def octave_weights(arrays: Arrays) -> OctaveWeights:
    return OctaveWeights(*[arrays.get(name) for name in _OCTAVE_WEIGHTS])


def _nested(operands: Arrays) -> dict[str, Any]:
    if "x_h" not in operands:
        return operands
    nested = {"x_h": operands["x_h"], "x_l": operands.get("x_l")}
    nested["weights"] = octave_weights(operands)
    if "dy_h" in operands or "dy_l" in operands:
        nested["dy"] = operands.get("dy_h"), operands.get("dy_l")
    return nested


def _gradients(gradient: Operator, wanted: tuple[str, ...], arguments: dict[str, Any]) -> list[Array]:
    if "wrt" not in gradient.parameters:
        return [gradient.function(**arguments)]
    found = gradient.function(**arguments, wrt=sorted({name.partition(".")[0] for name in wanted}))._asdict()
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
    return [derivative_named(operator.tangent)(**arguments)]
