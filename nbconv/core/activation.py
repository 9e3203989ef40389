"""What is applied to a layer's result as it is stored. Each back end's kernels have one function that does the same."""

from typing import NamedTuple

import numpy as np

IDENTITY, RELU = range(2)


class Activation(NamedTuple):
    """Every kind keeps NaN."""

    kind: int = IDENTITY

    def __bool__(self) -> bool:
        return self.kind != IDENTITY

    def of(self, values: np.ndarray) -> np.ndarray:
        return np.maximum(values, 0) if self.kind == RELU else values


NO_ACTIVATION = Activation()
