"""What the rest of the package knows of the arrays that `fuse` traces."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.core.views import DType


class Symbolic:
    """An array that has a shape and a type, but no values yet. A call that is given one is recorded, and not run."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @abstractmethod
    def record(self, planner: Callable[..., Any], arrays: dict[str, Array], options: dict[str, Any]) -> list[Array]:
        """As `calls.call`."""


def is_symbolic(value: Any) -> bool:
    return isinstance(value, Symbolic)
