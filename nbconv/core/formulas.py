"""Element-wise arithmetic as data. One kernel in each back end interprets it, so a formula compiles nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.views import DType, View

# Operations on up to three operands a, b and c:
#   LARGER, SMALLER        keep a NaN in a
#   MAXIMUM, MINIMUM       keep a NaN in either
#   NEAREST                the nearest whole number; a tie goes to the even one, and NaN to zero
#   WRAP                   a, plus the multiple of c that brings it into [b, b + c)
#   WHERE                  b if a > 0, or else c
#   LESS, AT_MOST, EQUAL   one if so, or else zero
#   REMAINDER              has the sign of a
READ, CONSTANT, ADD, SUBTRACT, MULTIPLY, DIVIDE, LARGER, SMALLER, WHERE, LESS, AT_MOST, EQUAL = range(12)
# Only those above work on 64-bit integers. There they wrap round, and DIVIDE rounds down, or gives 0 if b is 0.
ROOT, NEAREST, WRAP = range(12, 15)
# Only fused functions need the rest, so the CPU compiles them apart.
MAXIMUM, MINIMUM, MAGNITUDE, TRUNCATE, EXP, EXPIT, LOG, TANH, ERF, POWER, REMAINDER = range(15, 26)
# A GPU's kernel has room for so many in one formula.
MOST_ARRAYS, MOST_REGISTERS = 8, 24
INSTRUCTION_WORDS = 5  # the operation, the register that it writes, and the three that it reads


@dataclass(frozen=True)
class Formula:
    operation: int
    operands: tuple["Formula", ...] = ()
    number: float = 0  # a constant, or which array to read

    def __add__(self, other: "Formula | float") -> "Formula":
        return apply(ADD, self, other)

    def __sub__(self, other: "Formula | float") -> "Formula":
        return apply(SUBTRACT, self, other)

    def __mul__(self, other: "Formula | float") -> "Formula":
        return self if other == 1 else apply(MULTIPLY, self, other)

    def __truediv__(self, other: "Formula | float") -> "Formula":
        return apply(DIVIDE, self, other)


def read(number: int) -> Formula:
    """An element of the array with this number."""
    return Formula(READ, (), number)


def constant(number: float) -> Formula:
    return Formula(CONSTANT, (), number if isinstance(number, int) else float(number))


def apply(operation: int, *operands: Formula | float) -> Formula:
    return Formula(operation, tuple(each if isinstance(each, Formula) else constant(each) for each in operands))


def substituted(formula: Formula, arrays: Sequence[Formula]) -> Formula:
    """With these formulas in the places of the arrays that it reads."""
    if formula.operation == READ:
        return arrays[int(formula.number)]
    return Formula(formula.operation, tuple(substituted(each, arrays) for each in formula.operands), formula.number)


def total(terms: Sequence[Formula]) -> Formula:
    return reduce(add, terms) if terms else Formula(CONSTANT)


def integer_range(dtype: DType) -> tuple[float, float]:
    """The least value of an integer type, and how many values it has. A bool counts as the byte that holds it."""
    count = 2.0 ** (8 * dtype.itemsize)
    return -count / 2 if dtype.kind == "i" else 0.0, count


def wrapped(value: Formula, dtype: DType) -> Formula:
    return apply(WRAP, value, *integer_range(dtype))


def rounded(value: Formula, dtype: DType) -> Formula:
    """The nearest integer that `dtype` can hold."""
    least, count = integer_range(dtype)
    return apply(SMALLER, apply(LARGER, apply(NEAREST, value), least), least + count - 1)


def real_terms(terms: Sequence[tuple[Any, View]], imaginary: bool) -> list[tuple[float, View]]:
    """The real factors and views that make up one part of the complex `sum(factor * view)`."""
    parts = []
    for factor, view in terms:
        for view_part in (False, True)[: 1 + view.is_complex]:
            turned = factor * 1j if view_part else factor
            if weight := turned.imag if imaginary else turned.real:
                parts.append((weight, view.part(view_part)))
    return parts


class Code(NamedTuple):
    """Formulas as instructions on numbered registers. The first hold the arrays' elements, and the next constants."""

    constants: tuple[float, ...]
    instructions: np.ndarray
    results: tuple[int, ...]  # the register of each formula
    registers: int


@lru_cache(maxsize=256)
def encoded(formulas: tuple[Formula, ...], arrays: int) -> Code:
    """A part that occurs twice is computed once, and a register is used again once its value is needless."""
    parts: dict[Formula, None] = {}

    def visit(formula: Formula) -> None:
        if formula not in parts:
            for operand in formula.operands:
                visit(operand)
            parts[formula] = None

    for formula in formulas:
        visit(formula)
    constants = [part for part in parts if part.operation == CONSTANT]
    registers = {part: number for number, part in enumerate([*map(read, range(arrays)), *constants])}
    last_users = {operand: part for part in parts for operand in part.operands}
    count, instructions = len(registers), []
    free: list[int] = []
    for part in (part for part in parts if part.operands):
        spent = {each for each in part.operands if each.operands and last_users[each] == part and each not in formulas}
        free += sorted(registers[each] for each in spent)
        registers[part], count = (free.pop(), count) if free else (count, count + 1)
        sources = [registers[operand] for operand in part.operands]
        instructions.append([part.operation, registers[part], *(sources * 3)[:3]])
    return Code(
        tuple(part.number for part in constants),
        np.array(instructions, np.int64).reshape(-1, INSTRUCTION_WORDS),
        tuple(registers[formula] for formula in formulas),
        count,
    )
