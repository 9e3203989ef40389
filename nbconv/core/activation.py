"""What is applied to a layer's result as it is stored. Each back end's kernels have one function that does the same."""

from typing import Any, NamedTuple

import numpy as np

IDENTITY, RELU, RELU6, LEAKY_RELU, SILU = range(5)
_SILU_VANISHES = -800  # below which it is zero, even for minus infinity


class Activation(NamedTuple):
    """Every kind keeps NaN."""

    kind: int = IDENTITY
    slope: float = 0.0  # of a leaky ReLU, below zero

    def __bool__(self) -> bool:
        return self.kind != IDENTITY

    def of(self, values: np.ndarray) -> Any:
        if self.kind in (RELU, RELU6):
            return np.clip(values, 0, 6 if self.kind == RELU6 else None)
        if self.kind == LEAKY_RELU:
            return np.where(values < 0, self.slope * values, values)
        if self.kind == SILU:
            return np.maximum(values, _SILU_VANISHES) / (1 + np.exp(-values))
        return values


NO_ACTIVATION = Activation()
