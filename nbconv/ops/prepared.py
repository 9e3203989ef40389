"""What prepared layers share: their snapshot of the weights, the fused activation, and pickling."""

from typing import Any

from nbconv.arrays import intake
from nbconv.options import choice
from nbconv.primitives import Array, DType

_PICKLE_FORMAT = 1


def snapshot(name: str, weights: Array | None) -> Array | None:
    return None if weights is None else intake(name, weights).copy()


def wants_relu(activation: str | None, result: DType) -> bool:
    if activation and result.kind == "c":
        raise TypeError(f"activation {activation!r} needs a real result, but this one is {result}")
    return activation == "relu"


class PreparedLayer:
    """Pickles as its constructor's arguments, in plain types. Packed weights suit one machine, and are never stored."""

    def __init__(self, activation: str | None, arguments: dict[str, Any]) -> None:
        self._activation = None if activation is None else str(choice("activation", activation, ("relu",)))
        self._arguments = {**arguments, "activation": self._activation}

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _PICKLE_FORMAT, "arguments": self._arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError(
                f"this layer was pickled in format {state['format']} by a newer nbconv; upgrade to load it"
            )
        type(self).__init__(self, **state["arguments"])
