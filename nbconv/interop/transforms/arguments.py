"""Translates between the arguments and results of an operator or its `_backward`, and a `Call` with its flat arrays.

`torch.compile` traces all of this but `as_call`.
"""

from collections.abc import Collection
from typing import Any

from array_api_compat import array_namespace

from nbconv.dispatch.operators import DIFFERENTIABLE, OPERANDS, Operator
from nbconv.dispatch.options import wanted_gradients
from nbconv.interop.transforms.call import DATA, FORWARD, GRADIENT, RESULT_GRADIENTS, Arrays, Call, Zeros
from nbconv.interop.transforms.derivatives import forward_results, values_read
from nbconv.interop.transforms.evaluation import octave_weights
from nbconv.interop.transforms.options import frozen_option
from nbconv.ops.conv.plain import ConvGrads
from nbconv.ops.gemm import GemmGrads
from nbconv.ops.octave.layer import OctaveGrads, checked_pair, named_weights

_BACKWARD = "_backward"
_MAY_BE_SHAPES = DATA | {"b", "c"}
# A `_backward` that is not listed returns a bare array.
_GRADIENT_TUPLES: dict[str, Any] = {
    "conv_backward": ConvGrads,
    "conv_transpose_backward": ConvGrads,
    "gemm_backward": GemmGrads,
    "octave_conv_backward": OctaveGrads,
}


def can_be_transformed(operator: Operator, arguments: dict[str, Any]) -> bool:
    return operator.name.removesuffix(_BACKWARD) in DIFFERENTIABLE and arguments.get("out") is None


def _is_shape(name: str, value: Any) -> bool:
    """Its sizes may be symbolic."""
    if name not in _MAY_BE_SHAPES or not isinstance(value, tuple):
        return False
    return not any(isinstance(size, (float, complex, tuple, list)) or getattr(size, "ndim", 0) for size in value)


def _present(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if array is not None}


def split(operator: Operator, arguments: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """The arrays that are present; and the options that are not left at their defaults, with any shape for an array."""
    operands, options, defaults = {}, {}, operator.defaults
    for name, value in arguments.items():
        if name not in OPERANDS:
            if name not in defaults or value is not defaults[name]:
                options[name] = value
        elif name == "weights":
            operands.update(_present(named_weights(value)))
        elif name == "dy" and "x_h" in arguments:
            operands.update(_present(dict(zip(("dy_h", "dy_l"), checked_pair("dy", value), strict=True))))
        elif "dy" in arguments and _is_shape(name, value):
            options[name] = tuple(value)
        elif value is not None:
            operands[name] = value
        elif name not in defaults and name != "x_l":
            raise TypeError(f"{name} must be an array, got None")
    if "wrt" in options:
        options["wrt"] = wanted_gradients(options["wrt"], _GRADIENT_TUPLES[operator.name]._fields)
    return operands, options


def result_names(function: str, operands: Collection[str], options: dict[str, Any]) -> tuple[str, ...]:
    if function in DIFFERENTIABLE:
        return forward_results(operands) + ("indices",) * bool(options.get("return_indices"))
    fields = options.get("wrt", _GRADIENT_TUPLES[function]._fields) if function in _GRADIENT_TUPLES else DATA
    return tuple([name for name in (*operands, *options) if name.partition(".")[0] in fields])


def _stand_in_type(name: str, operands: Arrays) -> Any:
    """Where a gradient is given a shape, it has the type of `dy`."""
    dy = next(array for key, array in operands.items() if key in RESULT_GRADIENTS)
    is_kind = array_namespace(dy).isdtype
    is_complex = any(is_kind(array.dtype, "complex floating") for array in operands.values())
    if not is_kind(dy.dtype, "complex floating" if is_complex else "real floating"):
        raise TypeError(f"under a transform, {name} can be a shape only if dy has the gradient's type; pass an array")
    return dy.dtype


def as_call(function: str, operands: Arrays, options: dict[str, Any], channels_innermost: bool) -> tuple[Call, Arrays]:
    """The call, and `Zeros` for each operand that was given as a shape."""
    results = result_names(function, operands, options)
    constants = tuple(
        [(key, frozen_option(key, value)) for key, value in options.items() if key not in OPERANDS and key != "wrt"]
    )
    if function in DIFFERENTIABLE:
        return Call(function, FORWARD, constants, results, channels_innermost), {}
    forward = Call(function.removesuffix(_BACKWARD), FORWARD, constants, ())
    stand_ins = {name: Zeros(options[name], _stand_in_type(name, operands)) for name in options if name in OPERANDS}
    for name in stand_ins:
        # Indices spare a max pool its search.
        if name in values_read(forward, stand_ins, results) and "indices" not in operands:
            raise TypeError(f"the gradient of {' and '.join(results)} needs the array {name}, not its shape")
    return forward.of_kind(GRADIENT, results), stand_ins


def as_returned(function: str, results: Arrays) -> Any:
    if function == "octave_conv":
        return results.get("y_h"), results.get("y_l")
    if function == "octave_conv_backward":
        has_weights = any(name.startswith("weights") for name in results)
        return OctaveGrads(results.get("x_h"), results.get("x_l"), octave_weights(results) if has_weights else None)
    if function in _GRADIENT_TUPLES:
        return _GRADIENT_TUPLES[function](*[results.get(name) for name in _GRADIENT_TUPLES[function]._fields])
    arrays = tuple(results.values())
    return arrays if len(arrays) > 1 else arrays[0]
