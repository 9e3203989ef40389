"""`Activation`, as kernels apply it."""

from collections.abc import Callable
from typing import Any

from nbconv.core.activation import RELU
from nbconv.cuda.runtime.intrinsics import device_function


def activator(element: Any) -> Callable[[Any, Any], Any]:
    @device_function
    def activated(kind: Any, value: Any) -> Any:
        return element(0) if kind == RELU and value < element(0) else value

    return activated
