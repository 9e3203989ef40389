"""What prepared layers share: their snapshot of the weights, the fused activation, and pickling."""

import operator
from typing import Any

from nbconv.core.activation import NO_ACTIVATION, RELU, Activation
from nbconv.core.program import Array, Kept
from nbconv.core.views import DType
from nbconv.dispatch.arrays import host_copy
from nbconv.dispatch.options import choice, is_sequence

_PICKLE_FORMAT = 1


def snapshot(name: str, weights: Array) -> Array:
    """It is kept on the host, from where it can be pickled, and reach any GPU."""
    return host_copy(name, weights)


def checked_activation(activation: str | None, result: DType) -> Activation:
    if activation and result.kind == "c":
        raise TypeError(f"activation {activation!r} needs a real result, but this one is {result}")
    return Activation(RELU) if activation else NO_ACTIVATION


def _plain(option: Any) -> Any:
    """An immutable copy, in built-in types, of an option that has passed its checks."""
    if is_sequence(option):
        return tuple(map(_plain, option))
    return None if option is None else str(option) if isinstance(option, str) else operator.index(option)


class PreparedLayer:
    """Pickles as its constructor's arguments. Packed weights suit only one machine, and are never stored."""

    def __init__(self, weights: dict[str, Any], activation: str | None, options: dict[str, Any]) -> None:
        activation = None if activation is None else _plain(choice("activation", activation, ("relu",)))
        options = {name: _plain(option) for name, option in options.items()}
        self._arguments = {**weights, "activation": activation, **options}
        self._settings = (activation, *options.values())
        self._kept: Kept = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _PICKLE_FORMAT, "arguments": self._arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError(
                f"this layer was pickled in format {state['format']} by a newer nbconv; upgrade to load it"
            )
        type(self).__init__(self, **state["arguments"])
