"""Interprets formulas. Each register is a strip of reals, short enough that all stay in the first cache."""

import numpy as np

from nbconv.core import formulas
from nbconv.core.formulas import (
    ADD,
    DIVIDE,
    INSTRUCTION_WORDS,
    LARGER,
    MULTIPLY,
    NEAREST,
    ROOT,
    SMALLER,
    SUBTRACT,
    WRAP,
    Formula,
)
from nbconv.core.views import DType
from nbconv.cpu.jit.compiler import inlined, kernel
from nbconv.cpu.jit.records import Ints, Reals, Record, address_value, pointer_at
from nbconv.cpu.jit.simd import (
    Vector,
    lane_count,
    larger,
    load,
    nearest,
    smaller,
    sqrt,
    store,
    where_larger,
    where_nan,
    wrapped,
    zeros,
)

STRIP = 512  # reals


class Code(Record):
    """As in `core.formulas`."""

    arrays: int
    constant_count: int
    constants: Reals
    instruction_count: int
    instructions: Ints
    results: Ints
    registers: int


def code_for(results: tuple[Formula, ...], arrays: int, real: DType) -> Code:
    code = formulas.encoded(results, arrays)
    with np.errstate(over="ignore"):
        constants = code.constants.astype(real)
    return Code(
        arrays=arrays,
        constant_count=len(constants),
        constants=constants,
        instruction_count=len(code.instructions),
        instructions=code.instructions,
        results=code.results,
        registers=code.registers,
    )


@kernel
def set_up(code: Code, strips: Reals, registers: Ints) -> None:
    """List each register's address, and fill in the constants. The caller may point the arrays' registers elsewhere."""
    for number in range(code.registers):
        registers[number] = address_value(strips + number * STRIP)
    for number in range(code.constant_count):
        for i in range(0, STRIP, lane_count(strips)):
            store(strips + ((code.arrays + number) * STRIP + i), zeros(strips) + code.constants[number])


@inlined
def _result(operation: int, a: Vector, b: Reals, c: Reals) -> Vector:
    if operation == ADD:
        return a + load(b)
    if operation == MULTIPLY:
        return a * load(b)
    if operation == SUBTRACT:
        return a - load(b)
    if operation == DIVIDE:
        return a / load(b)
    if operation == LARGER:
        return larger(a, load(b))
    if operation == SMALLER:
        return smaller(a, load(b))
    if operation == ROOT:
        return sqrt(a)
    if operation == NEAREST:
        return where_nan(a, zeros(b), nearest(a))
    if operation == WRAP:
        return wrapped(a, b[0], c[0])
    return where_larger(larger(zeros(b), a), zeros(b), load(b), load(c))


@kernel
def interpret(code: Code, registers: Ints, count: int, like: Reals) -> None:
    """On the first `count` reals of each register, rounded up to whole vectors."""
    for number in range(code.instruction_count):
        words = code.instructions + number * INSTRUCTION_WORDS
        operation, target = words[0], pointer_at(registers[words[1]], like)
        a, b = pointer_at(registers[words[2]], like), pointer_at(registers[words[3]], like)
        c = pointer_at(registers[words[4]], like)
        for i in range(0, count, lane_count(like)):
            store(target + i, _result(operation, load(a + i), b + i, c + i))
