"""`Activation`, as kernels apply it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.activation import IDENTITY, LEAKY_RELU, RELU6, SILU
from nbconv.cuda.runtime.intrinsics import device_function
from nbconv.cuda.runtime.kernels import Element, Unsigned

_SILU_VANISHES = -800  # below which it is zero, even for minus infinity


class Activating(NamedTuple):
    """The fields of an `Activation`, in a job."""

    kind: Unsigned = IDENTITY
    slope: Element = 0


def activator(element: Any) -> Callable[[Activating, Any], Any]:
    is_integer = element is np.int64

    @device_function
    def activated(activation: Activating, value: Any) -> Any:
        if is_integer or activation.kind == IDENTITY:  # No layer has an integer result.
            return value
        if activation.kind == SILU:
            numerator = element(_SILU_VANISHES) if value < element(_SILU_VANISHES) else value
            return element(numerator / (element(1) + math.exp(-value)))
        if value < element(0):
            return activation.slope * value if activation.kind == LEAKY_RELU else element(0)
        return element(6) if activation.kind == RELU6 and value > element(6) else value

    return activated
