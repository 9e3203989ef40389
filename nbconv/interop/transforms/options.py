"""Options as constants: safe from the caller's later changes, and fit to be written into a graph."""

import cmath
import numbers
import operator
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from nbconv.dispatch.options import is_sequence
from nbconv.ops.rounding import dtype_named

Options: TypeAlias = tuple[tuple[str, Any], ...]

_CONSTANTS = frozenset((int, str, bool, float, complex, type(None)))


def frozen(value: Any) -> Any:
    """An immutable copy. What no operator would take is left as it is, for the operator to refuse."""
    # A NumPy scalar keeps its type, which decides gemm's precision and a scale factor's rounding.
    if type(value) in _CONSTANTS or isinstance(value, np.number | np.bool_):
        return value
    if is_sequence(value):
        return tuple([entry if type(entry) is int else frozen(entry) for entry in value])
    if isinstance(value, str):
        return str.__str__(value)
    with suppress(TypeError):
        return operator.index(value)  # This also fixes a symbolic size at its present value.
    return float(value) if isinstance(value, numbers.Real) else value


def frozen_option(name: str, value: Any) -> Any:
    """Each library spells types in its own way, so a graph holds their names."""
    return dtype_named(value).name if name == "dtype" and value is not None else frozen(value)


def to_literal(name: str, value: Any) -> Any:
    """A frozen option, in types that `ast.literal_eval` reads."""
    if isinstance(value, tuple):
        return tuple(to_literal(name, entry) for entry in value)
    if isinstance(value, np.number | np.bool_):
        return {value.dtype.name: to_literal(name, value.item())}
    if type(value) not in _CONSTANTS:
        raise TypeError(f"{name} must be a constant made of numbers and strings, got {value!r}")
    if isinstance(value, float | complex) and not cmath.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return value


def from_literal(literal: Any) -> Any:
    if isinstance(literal, dict):
        ((dtype, number),) = literal.items()
        return np.dtype(dtype).type(number)
    return tuple(map(from_literal, literal)) if isinstance(literal, tuple) else literal
