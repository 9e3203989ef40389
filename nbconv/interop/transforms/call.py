"""A call as a framework's graph holds it: a flat list of named arrays in, another out, and constant options."""

import ast
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbconv.core.program import Array
from nbconv.interop.transforms.options import Options, from_literal, to_literal

# What a call computes: the operator; its `_backward`; or the derivative along `tx` of one that is not linear.
FORWARD, GRADIENT, TANGENT = "forward", "gradient", "tangent"

# An operand's name gives its role. A linear operator is `product(DATA, WEIGHTS) + ADDENDS`, where `product` is linear
# in each of its arguments.
DATA = frozenset(("x", "x_h", "x_l", "cols", "a"))
WEIGHTS = frozenset(("w", "b", "weights.hh", "weights.hl", "weights.lh", "weights.ll"))
ADDENDS = frozenset(("bias", "c", "weights.bias_h", "weights.bias_l"))
RESULT_GRADIENTS = frozenset(("dy", "dy_h", "dy_l"))
PER_SAMPLE = DATA | RESULT_GRADIENTS | {"tx", "indices"}

_TEXT_FORMAT = 1


class Zeros(NamedTuple):
    """An array of zeros that takes no memory. It also stands for one whose values are not read."""

    shape: tuple[Any, ...]  # a size may be symbolic
    dtype: Any  # the framework's

    @classmethod
    def like(cls, array: Array) -> "Zeros":
        return cls(array.shape, array.dtype)

    def in_numpy(self) -> np.ndarray:
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)


Arrays: TypeAlias = dict[str, Array]  # by name; any may be `Zeros`


class Call(NamedTuple):
    operator: str
    kind: str
    options: Options
    results: tuple[str, ...]  # a gradient has the name of its operand
    # Whether arrays whose axes are channels first are taken, and made, with their channels last in memory.
    channels_innermost: bool = False

    def of_kind(self, kind: str, results: tuple[str, ...]) -> "Call":
        return Call(self.operator, kind, self.options, results, self.channels_innermost)


# Runs a call within a framework, which can transform it in turn.
Apply: TypeAlias = Callable[[Call, Arrays], Arrays]


def to_text(call: Call, operands: tuple[str, ...]) -> str:
    """Exported programs store this. Unlike the tuple, it also tells 1 from 1.0 and from True."""
    options = {name: to_literal(name, value) for name, value in call.options}
    return repr((_TEXT_FORMAT, call.operator, call.kind, operands, call.results, options, call.channels_innermost))


@lru_cache(maxsize=1024)
def from_text(text: str) -> tuple[Call, tuple[str, ...]]:
    """The call, and the names of its operands."""
    version, *fields = ast.literal_eval(text)
    if version > _TEXT_FORMAT:
        raise ValueError(f"this call was stored in format {version} by a newer nbconv; upgrade to run it")
    operator, kind, operands, results, literals, channels_innermost = fields
    options = tuple((name, from_literal(value)) for name, value in literals.items())
    return Call(operator, kind, options, results, channels_innermost), operands
