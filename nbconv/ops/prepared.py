"""What prepared layers share: their snapshot of the weights, the fused activation, and pickling."""

import operator
from typing import Any, TypeAlias

from nbconv.core.activation import LEAKY_RELU, NO_ACTIVATION, RELU, RELU6, SILU, Activation
from nbconv.core.program import Array, Epilogue, Kept
from nbconv.core.views import DType, View
from nbconv.dispatch.arrays import host_copy, same_elements
from nbconv.dispatch.calls import Planner, call
from nbconv.dispatch.options import Layout, choice, is_sequence, real_number

ActivationOption: TypeAlias = str | tuple[str, float] | None

_PICKLE_FORMAT = 1
_ACTIVATIONS = {
    "relu": Activation(RELU),
    "relu6": Activation(RELU6),
    "leaky_relu": Activation(LEAKY_RELU, 0.01),
    "silu": Activation(SILU),
}


def snapshot(name: str, weights: Array) -> Array:
    """It is kept on the host, from where it can be pickled, and reach any GPU."""
    return host_copy(name, weights)


def _plain_activation(activation: Any) -> ActivationOption:
    if isinstance(activation, tuple | list) and len(activation) == 2:
        return str(choice("an activation with a slope", activation[0], ("leaky_relu",))), real_number(
            "its slope", activation[1]
        )
    return None if activation is None else str(choice("activation", activation, _ACTIVATIONS))


def checked_activation(activation: ActivationOption, result: DType) -> Activation:
    if activation is None:
        return NO_ACTIVATION
    if result.kind == "c":
        raise TypeError(f"activation {activation!r} needs a real result, but this one is {result}")
    return _ACTIVATIONS[activation] if isinstance(activation, str) else Activation(LEAKY_RELU, activation[1])


def checked_residual(name: str, residual: View | None, result: View) -> View | None:
    if residual and residual.shape != result.shape:
        raise ValueError(f"{name} must have the result's shape {result.shape}, got {residual.shape}")
    if residual and residual.is_complex != result.is_complex:
        raise TypeError(
            f"{name} must be {'complex' if result.is_complex else 'real'}, as the result is; got {residual.dtype}"
        )
    return residual


def fused(layout: Layout, y: View, bias: View | None, residual: View | None, activation: ActivationOption) -> Epilogue:
    residual = checked_residual("residual", residual, y)
    return Epilogue(
        bias=bias, residual=residual and layout.view_in(residual), activation=checked_activation(activation, y.dtype)
    )


def _plain(option: Any) -> Any:
    """An immutable copy, in built-in types, of an option that has passed its checks."""
    if is_sequence(option):
        return tuple(map(_plain, option))
    return None if option is None else str(option) if isinstance(option, str) else operator.index(option)


class PreparedLayer:
    """Pickles as its constructor's arguments. Packed weights suit only one machine, and are never stored."""

    _weights: dict[str, Any]

    def __init__(self, weights: dict[str, Any], activation: ActivationOption, options: dict[str, Any]) -> None:
        activation = _plain_activation(activation)
        options = {name: _plain(option) for name, option in options.items()}
        self._arguments = {**weights, "activation": activation, **options}
        self._options = {"prepared": True, "activation": activation, **options}
        self._kept: Kept = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _PICKLE_FORMAT, "arguments": self._arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError(
                f"this layer was pickled in format {state['format']} by a newer nbconv; upgrade to load it"
            )
        type(self).__init__(self, **state["arguments"])


def run_layer(planner: Planner, /, self: PreparedLayer, x: Array, out: Array | None, residual: Array | None) -> Array:
    in_place = same_elements(residual, out)
    arrays = {"x": x, **self._weights, "residual": None if in_place else residual, "out": out}
    return call(planner, arrays, self._options | {"adds_to_out": True} if in_place else self._options, self._kept)[0]
