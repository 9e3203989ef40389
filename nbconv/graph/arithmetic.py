"""NumPy's element-wise functions on a graph's values, with NumPy's types.

Formulas compute in floats wherever those are exact. Other integers are the low bits of a result in int64.
Complex arithmetic is spelled out on the two parts.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from nbconv.core import formulas as f
from nbconv.core.formulas import Formula, apply
from nbconv.core.shapes import Shape
from nbconv.core.views import DType
from nbconv.dispatch.arrays import intake, real_type
from nbconv.graph.nodes import (
    Broadcast,
    Map,
    Pair,
    Part,
    Reshape,
    Transpose,
    Value,
    constant,
    inverse,
    made,
    transposed,
)

Operand: TypeAlias = Any  # a `Value`, or a number of Python's or NumPy's
_Table: TypeAlias = dict[str, Callable[..., Formula]]  # by the names of NumPy's functions

BOOL, FLOAT32, FLOAT64, INT64, UINT64 = map(np.dtype, ("?", "f4", "f8", "i8", "u8"))
_SIGN_BIT = -(2**63)
_MOST_SQUARINGS = 4  # A larger power of a float would round too often.


def _is_number(formula: Formula) -> bool:
    return formula.operation == f.CONSTANT and not math.isnan(formula.number)


def _commuting(operation: int) -> Callable[[Formula, Formula], Formula]:
    """A constant goes second, so that a pattern has one form."""
    return lambda a, b: apply(operation, *((b, a) if _is_number(a) else (a, b)))


def _extreme(quick: int, careful: int) -> Callable[[Formula, Formula], Formula]:
    return lambda a, b: _commuting(quick if _is_number(a) or _is_number(b) else careful)(a, b)


def _not(a: Formula) -> Formula:
    return apply(f.EQUAL, a, 0)


def _must_step_down(rest: Formula, b: Formula) -> Formula:
    """Whether a remainder has the other sign than the divisor."""
    return apply(f.WHERE, b, apply(f.LESS, rest, 0), apply(f.LESS, 0, rest))


def _remainder(a: Formula, b: Formula) -> Formula:
    rest = apply(f.REMAINDER, a, b)
    return apply(f.WHERE, _must_step_down(rest, b), rest + b, rest)


def _floor_quotient(a: Formula, b: Formula) -> Formula:
    rest = apply(f.REMAINDER, a, b)
    whole = apply(f.NEAREST, (a - rest) / b) - _must_step_down(rest, b)
    return apply(f.WHERE, apply(f.EQUAL, rest, rest), whole, apply(f.WHERE, _not(b), a / b, rest))


def _hypotenuse(a: Formula, b: Formula) -> Formula:
    """Scaled, so that the squares stay in range."""
    a, b = apply(f.MAGNITUDE, a), apply(f.MAGNITUDE, b)
    longer = apply(f.MAXIMUM, a, b)
    ratio = apply(f.MINIMUM, a, b) / longer
    return apply(f.WHERE, ratio, longer * apply(f.ROOT, ratio * ratio + 1), longer)


def _of(operation: int) -> Callable[..., Formula]:
    return lambda *operands: apply(operation, *operands)


_COMPARISONS: _Table = {
    "less": _of(f.LESS),
    "less_equal": _of(f.AT_MOST),
    "greater": lambda a, b: apply(f.LESS, b, a),
    "greater_equal": lambda a, b: apply(f.AT_MOST, b, a),
    "equal": _of(f.EQUAL),
    "not_equal": lambda a, b: _not(apply(f.EQUAL, a, b)),
    "isnan": lambda a: _not(apply(f.EQUAL, a, a)),
}
_COMMON: _Table = _COMPARISONS | {
    "add": _commuting(f.ADD),
    "subtract": _of(f.SUBTRACT),
    "multiply": _commuting(f.MULTIPLY),
    "negative": lambda a: a * -1,
    "positive": lambda a: a,
    "conjugate": lambda a: a,
    "square": lambda a: a * a,
}
_ON_FLOATS: _Table = _COMMON | {
    "divide": _of(f.DIVIDE),
    "floor_divide": _floor_quotient,
    "remainder": _remainder,
    "power": _of(f.POWER),
    "maximum": _extreme(f.LARGER, f.MAXIMUM),
    "minimum": _extreme(f.SMALLER, f.MINIMUM),
    "absolute": _of(f.MAGNITUDE),
    "fabs": _of(f.MAGNITUDE),
    "hypot": _hypotenuse,
    "sqrt": _of(f.ROOT),
    "exp": _of(f.EXP),
    "log": _of(f.LOG),
    "tanh": _of(f.TANH),
    "expit": _of(f.EXPIT),
    "erf": _of(f.ERF),
}
_ON_INTEGERS: _Table = _COMMON | {
    "floor_divide": _of(f.DIVIDE),
    "remainder": lambda a, b: apply(f.WHERE, _not(b), 0, a - a / b * b),
    "maximum": _of(f.LARGER),
    "minimum": _of(f.SMALLER),
    "absolute": lambda a: apply(f.LARGER, a, a * -1),
}
_ON_BOOLS: _Table = (
    _COMPARISONS
    | dict.fromkeys(("add", "maximum", "bitwise_or", "logical_or"), _of(f.LARGER))
    | dict.fromkeys(("multiply", "minimum", "bitwise_and", "logical_and"), _of(f.SMALLER))
    | dict.fromkeys(("bitwise_xor", "logical_xor"), _COMPARISONS["not_equal"])
    | dict.fromkeys(("invert", "logical_not"), _not)
    | {"absolute": lambda a: a}
)


def unsupported(what: str) -> TypeError:
    return TypeError(f"{what} cannot be used on a traced array; do that outside the fused function")


def mapped(build: Callable[..., Formula], operands: Sequence[Operand], real: DType, dtype: DType) -> Value:
    """A node for `build(*operands)`. Numbers become constants of the formula."""
    arrays = list(dict.fromkeys(each for each in operands if isinstance(each, Value)))
    terms = (f.read(arrays.index(each)) if isinstance(each, Value) else f.constant(each) for each in operands)
    shape = np.broadcast_shapes(*(each.shape for each in arrays))
    return map_node(Map(build(*terms), real), arrays, shape, dtype)


def _turned(x: Value, order: Shape) -> Value:
    """Transposed, after it has been given the axes that broadcasting would add."""
    shape = (1,) * (len(order) - x.ndim) + x.shape
    if x.known is not None:
        return constant(x.known.reshape(shape).transpose(order), is_private=True)
    return transposed(x if shape == x.shape else made(Reshape(), [x], shape, x.dtype), order)


def map_node(operation: Map, operands: Sequence[Value], shape: Shape, dtype: DType) -> Value:
    """If its main operand is transposed, it goes before that, where it can join the step that made the operand."""
    main = max(operands, key=lambda each: (each.size, each.known is None, each.node.number))
    if not isinstance(turn := main.node.operation, Transpose) or main.ndim < len(shape):
        return made(operation, operands, shape, dtype)
    back, axes = inverse(turn.order), tuple(sorted(turn.order[axis] for axis in operation.axes))
    turned = [_turned(each, back) for each in operands]
    return transposed(made(replace(operation, axes=axes), turned, tuple(shape[i] for i in back), dtype), turn.order)


def _bool_real(operands: Sequence[Operand]) -> DType:
    """Any type holds a bool, so take that of a formula which this one could then join."""
    operations = (each.node.operation for each in operands if isinstance(each, Value))
    return next((each.real for each in operations if isinstance(each, Map) and each.real != INT64), FLOAT32)


def bits(x: Value, dtype: DType, skipped: int = 0) -> Value:
    return x if x.dtype == dtype else made(Part(skipped), [x], x.shape, dtype)


def _in_int64(build: Callable[..., Formula], operands: Sequence[Operand], dtype: DType) -> Value:
    wide = [
        cast(each, INT64) if isinstance(each, Value) else (each - _SIGN_BIT) % 2**64 + _SIGN_BIT for each in operands
    ]
    return bits(mapped(build, wide, INT64, INT64), dtype)


def parts(z: Operand) -> tuple[Operand, Operand]:
    """The real and the imaginary parts."""
    if not isinstance(z, Value):
        return z.real, z.imag
    if z.dtype.kind != "c":
        return z, 0
    if isinstance(z.node.operation, Pair):
        return z.node.operands[0], z.node.operands[1]
    real = real_type(z.dtype)
    return bits(z, real), bits(z, real, real.itemsize)


def broadcast(x: Operand, shape: tuple[int, ...], dtype: DType) -> Value:
    x = cast(x, dtype) if isinstance(x, Value) else constant(np.asarray(x).astype(dtype))
    return x if x.shape == shape else made(Broadcast(), [x], shape, dtype)


def paired(both: Sequence[Operand], dtype: DType) -> Value:
    shape = np.broadcast_shapes(*(each.shape for each in both if isinstance(each, Value)))
    return made(Pair(), [broadcast(each, shape, real_type(dtype)) for each in both], shape, dtype)


def cast(x: Value, dtype: DType) -> Value:
    """As `astype`. Floats that an integer type cannot hold wrap round, and NaN gives zero."""
    if x.dtype == dtype:
        return x
    if (known := x.known) is not None and x.dtype.kind != "c":
        with np.errstate(all="ignore"):
            return constant(known.astype(dtype), is_private=True)
    if dtype == BOOL:
        return elementwise(np.not_equal, x, 0)
    if dtype.kind == "c":
        return paired(parts(x), dtype)
    if x.dtype.kind == "c":
        return cast(parts(x)[0], dtype)
    real = np.result_type(real_type(x.dtype), real_type(dtype))
    if dtype.kind == "f" or np.can_cast(x.dtype, dtype):
        return mapped(lambda a: a, [x], real, dtype)
    if x.dtype.kind in "iu":
        return bits(x, dtype) if dtype.itemsize <= x.dtype.itemsize else bits(cast(x, INT64), dtype)

    def whole(a: Formula) -> Formula:
        truncated = apply(f.NEAREST, apply(f.TRUNCATE, a))
        return truncated if dtype.itemsize == 8 else f.wrapped(truncated, dtype)

    return mapped(whole, [x], real, dtype)


def _converted(operand: Operand, dtype: DType) -> Operand:
    """A formula converts what it reads, so most casts need no node."""
    if not isinstance(operand, Value):
        with np.errstate(over="ignore"):
            return np.asarray(operand, dtype).item()
    is_read_as_it_is = operand.dtype.kind == "c" or np.can_cast(operand.dtype, dtype)
    return operand if is_read_as_it_is and (dtype != BOOL or operand.dtype == BOOL) else cast(operand, dtype)


def _type_of(operand: Operand) -> Any:
    """Python's numbers adapt to the arrays' types."""
    return type(operand) if type(operand) in (int, float, complex) else getattr(operand, "dtype", BOOL)


def elementwise(ufunc: Any, *operands: Operand) -> Value:
    name = ufunc.__name__
    if name not in _ON_FLOATS and name not in _ON_BOOLS:
        raise unsupported(name)
    *types, dtype = ufunc.resolve_dtypes((*map(_type_of, operands), None))
    common = BOOL if name.startswith("logical") else intake(f"an operand of {name}", np.empty(0, types[0])).dtype
    if name in _COMPARISONS and common.kind in "iu":
        numbers = [each for each in operands if type(each) is int]
        if any(not np.iinfo(common).min <= each <= np.iinfo(common).max for each in numbers):
            shape = next(each.shape for each in operands if isinstance(each, Value))
            return broadcast(
                ufunc(*(common.type(0) if isinstance(each, Value) else each for each in operands)), shape, BOOL
            )
        if types[0] != types[-1]:
            raise unsupported(f"{name} between int64 and uint64")
    operands = tuple(_converted(each, common) for each in operands)
    if name == "power" and (result := _by_products(operands[0], operands[1], dtype)) is not None:
        return result
    if common.kind == "c":
        return _on_complex(name, operands, common, dtype)
    table = _ON_FLOATS if common.kind == "f" else _ON_BOOLS if common == BOOL else _ON_INTEGERS
    if name not in table or (common == UINT64 and name in ("floor_divide", "remainder")):
        raise unsupported(f"{name} of {common}" + " with an array of exponents" * (name == "power"))
    if common.kind in "iu":
        return _on_integers(name, operands, common, dtype)
    return mapped(table[name], operands, _bool_real(operands) if common == BOOL else real_type(common), dtype)


def _on_integers(name: str, operands: Sequence[Operand], common: DType, dtype: DType) -> Value:
    build, is_product = _ON_INTEGERS[name], name in ("multiply", "square")
    if common.kind == "u" and name == "absolute":
        return cast(operands[0], dtype)
    if common == UINT64 and (dtype == BOOL or name in ("maximum", "minimum")):
        shift = 0 if dtype == BOOL else _SIGN_BIT  # Flipping the highest bit gives them the order of signed numbers.
        return _in_int64(lambda *terms: build(*(each + _SIGN_BIT for each in terms)) + shift, operands, dtype)
    exact_bytes = common.itemsize * (1 + is_product)
    if exact_bytes == 8 or common.itemsize == 8 or name in ("floor_divide", "remainder"):
        return _in_int64(build, operands, dtype)
    real = FLOAT32 if exact_bytes <= 2 else FLOAT64
    if dtype == BOOL or name in ("maximum", "minimum"):
        return mapped(build, operands, real, dtype)
    return mapped(lambda *terms: f.wrapped(build(*terms), dtype), operands, real, dtype)


def _by_products(base: Operand, exponent: Operand, dtype: DType) -> Value | None:
    """A power whose exponent is a small whole number, or a half."""
    if isinstance(exponent, Value) or exponent.imag:
        return None
    base, exponent = cast(base, dtype), exponent.real
    if dtype.kind in "iu" and exponent < 0:
        raise ValueError("integers to negative integer powers are not allowed")
    if exponent == 0.5 and dtype.kind == "f":
        return elementwise(np.sqrt, base)
    if exponent % 1 != 0 or (dtype.kind == "f" and (not -1 <= exponent <= _MOST_SQUARINGS or dtype.itemsize == 2)):
        return None
    if exponent == 0:
        return broadcast(1, base.shape, dtype)
    result = base
    for digit in f"{abs(int(exponent)):b}"[1:]:
        result = elementwise(np.square, result)
        result = elementwise(np.multiply, result, base) if digit == "1" else result
    return elementwise(np.divide, 1, result) if exponent < 0 else result


def _quotient(a: Formula, b: Formula, c: Formula, d: Formula) -> tuple[Formula, Formula]:
    """Scaled, so that the squares stay in range."""
    scale = apply(f.MAXIMUM, apply(f.MAGNITUDE, c), apply(f.MAGNITUDE, d))
    c, d = apply(f.WHERE, scale, c / scale, 1), apply(f.WHERE, scale, d / scale, 0)
    return (a * c + b * d) / (c * c + d * d) / scale, (b * c - a * d) / (c * c + d * d) / scale


# Each takes its operands' parts, and gives its result's.
_ON_COMPLEX: dict[str, Callable[..., tuple[Formula, ...]]] = {
    "add": lambda a, b, c, d: (a + c, b + d),
    "subtract": lambda a, b, c, d: (a - c, b - d),
    "multiply": lambda a, b, c, d: (a * c - b * d, a * d + b * c),
    "divide": _quotient,
    "square": lambda a, b: (a * a - b * b, a * b * 2),
    "negative": lambda a, b: (a * -1, b * -1),
    "positive": lambda a, b: (a, b),
    "conjugate": lambda a, b: (a, b * -1),
    "absolute": lambda a, b: (_hypotenuse(a, b),),
    "equal": lambda a, b, c, d: (apply(f.EQUAL, a, c) * apply(f.EQUAL, b, d),),
    "not_equal": lambda a, b, c, d: (_not(apply(f.EQUAL, a, c) * apply(f.EQUAL, b, d)),),
}


def _on_complex(name: str, operands: Sequence[Operand], common: DType, dtype: DType) -> Value:
    if name not in _ON_COMPLEX:
        raise unsupported(f"{name} of complex numbers")
    real, terms = real_type(common), [part for each in operands for part in parts(each)]

    def result(number: int, dtype: DType) -> Value:
        return mapped(lambda *formulas: _ON_COMPLEX[name](*formulas)[number], terms, real, dtype)

    return paired([result(0, real), result(1, real)], dtype) if dtype.kind == "c" else result(0, dtype)


def where(condition: Operand, if_so: Operand, otherwise: Operand) -> Value:
    dtype = np.result_type(*(each.dtype if isinstance(each, Value) else each for each in (if_so, otherwise)))
    condition = cast(condition if isinstance(condition, Value) else constant(condition), BOOL)
    choices = [_converted(each, dtype) for each in (if_so, otherwise)]
    if dtype.kind == "c":
        both = zip(*map(parts, choices), strict=True)
        return paired(
            [mapped(_of(f.WHERE), [condition, *pair], real_type(dtype), real_type(dtype)) for pair in both], dtype
        )
    if dtype.kind in "iu" and dtype.itemsize == 8:
        return _in_int64(_of(f.WHERE), [condition, *choices], dtype)
    return mapped(_of(f.WHERE), [condition, *choices], real_type(dtype), dtype)


def clip(x: Value, least: Operand = None, most: Operand = None) -> Value:
    """As in NumPy, a whole bound may lie beyond the range of an integer type."""
    if x.dtype.kind in "iu":
        least = None if type(least) is int and least <= np.iinfo(x.dtype).min else least
        most = None if type(most) is int and most >= np.iinfo(x.dtype).max else most
    x = x if least is None else elementwise(np.maximum, x, least)
    return x if most is None else elementwise(np.minimum, x, most)
