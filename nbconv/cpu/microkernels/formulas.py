"""Interprets formulas. Each register is a strip of reals, short enough that all stay in the first cache."""

import math

import numpy as np

from nbconv.core import formulas
from nbconv.core.formulas import (
    ADD,
    AT_MOST,
    DIVIDE,
    EQUAL,
    ERF,
    EXP,
    EXPIT,
    INSTRUCTION_WORDS,
    LARGER,
    LESS,
    LOG,
    MAGNITUDE,
    MAXIMUM,
    MINIMUM,
    MULTIPLY,
    NEAREST,
    POWER,
    ROOT,
    SMALLER,
    SUBTRACT,
    TANH,
    TRUNCATE,
    WHERE,
    WRAP,
    Formula,
)
from nbconv.core.views import DType
from nbconv.cpu.jit import simd
from nbconv.cpu.jit.compiler import inlined, kernel, on_demand
from nbconv.cpu.jit.records import Ints, Link, Reals, Record, address_value, item_size, pointer_at, words_at
from nbconv.cpu.jit.simd import Vector, lane_count, load, store, zeros
from nbconv.cpu.microkernels import functions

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
    first_rare: int  # This operation and all later ones go to a routine.
    rare_operation: Link


def code_for(results: tuple[Formula, ...], arrays: int, real: DType) -> Code:
    """Under int64, it is for the kernels of float64, whose registers then hold the integers' bits."""
    code, is_whole = formulas.encoded(results, arrays), real.kind == "i"
    with np.errstate(over="ignore"):
        constants = np.array(code.constants, real)
    has_rare = (code.instructions[:, 0] >= MAXIMUM).any()
    return Code(
        arrays=arrays,
        constant_count=len(constants),
        constants=constants.view(float) if real == np.int64 else constants,
        instruction_count=len(code.instructions),
        instructions=code.instructions,
        results=code.results,
        registers=code.registers,
        first_rare=0 if is_whole else MAXIMUM,
        rare_operation=_on_integers if is_whole else _rare_operation if has_rare else None,
    )


@kernel
def set_up(code: Code, strips: Reals, registers: Ints) -> None:
    """List each register's address, and fill in the constants. The caller may point the arrays' registers elsewhere."""
    for number in range(code.registers):
        registers[number] = address_value(strips + number * STRIP)
    for number in range(code.constant_count):
        strip, constant = strips + (code.arrays + number) * STRIP, code.constants[number]
        for i in range(STRIP):
            strip[i] = constant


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
        return simd.larger(a, load(b))
    if operation == SMALLER:
        return simd.smaller(a, load(b))
    if operation == LESS:
        return simd.is_less(a, load(b))
    if operation == AT_MOST:
        return simd.is_at_most(a, load(b))
    if operation == EQUAL:
        return simd.is_equal(a, load(b))
    if operation == ROOT:
        return simd.sqrt(a)
    if operation == NEAREST:
        return simd.where_nan(a, zeros(b), simd.nearest(a))
    if operation == WRAP:
        return simd.wrapped(a, b[0], c[0])
    return simd.where_nonzero(simd.is_less(zeros(b), a), load(b), load(c))


@inlined
def _for_each_vector(operation: int, count: int, target: Reals, a: Reals, b: Reals, c: Reals) -> None:
    for i in range(0, count, lane_count(a)):
        store(target + i, _result(operation, load(a + i), b + i, c + i))


@inlined
def _rare_result(operation: int, a: Vector, b: Reals) -> Vector:
    if operation == MAXIMUM:
        return simd.maximum(a, load(b))
    if operation == MINIMUM:
        return simd.where_nan(load(b), load(b), simd.smaller(a, load(b)))
    if operation == MAGNITUDE:
        return simd.magnitude(a)
    if operation == TRUNCATE:
        return simd.truncated(a)
    return simd.power(a, load(b)) if operation == POWER else simd.remainder(a, load(b))


@on_demand
def _rare_operation(operation: int, count: int, target: Reals, a: Reals, b: Reals, c: Reals) -> None:
    lanes = lane_count(a)
    if operation == EXP:
        for i in range(0, count, lanes):
            store(target + i, functions.exp(load(a + i), a))
    elif operation == EXPIT:
        for i in range(0, count, lanes):
            store(target + i, functions.over_one_plus_exp(zeros(a) + 1.0, load(a + i), a))
    elif operation == LOG:
        for i in range(0, count, lanes):
            store(target + i, functions.log(load(a + i), a))
    elif operation == TANH:
        for i in range(0, count, lanes):
            store(target + i, functions.tanh(load(a + i), a))
    elif operation == ERF and item_size(a) == 4:
        for i in range(0, count, lanes):
            store(target + i, functions.single_erf(load(a + i), a))
    elif operation == ERF:
        for i in range(count):
            target[i] = math.erf(a[i])
    else:
        for i in range(0, count, lanes):
            store(target + i, _rare_result(operation, load(a + i), b + i))


@inlined
def _whole_result(operation: int, a: int, b: int, c: int) -> int:
    if operation == ADD:
        return a + b
    if operation == SUBTRACT:
        return a - b
    if operation == MULTIPLY:
        return a * b
    if operation == DIVIDE:
        return -a if b == -1 else a // b
    if operation == LARGER:
        return max(a, b)
    if operation == SMALLER:
        return min(a, b)
    if operation == WHERE:
        return b if a > 0 else c
    return int(a < b if operation == LESS else a <= b if operation == AT_MOST else a == b)


@on_demand
def _on_integers(operation: int, count: int, target: Reals, a: Reals, b: Reals, c: Reals) -> None:
    first, second, third = words_at(address_value(a)), words_at(address_value(b)), words_at(address_value(c))
    for i in range(count):
        words_at(address_value(target))[i] = _whole_result(operation, first[i], second[i], third[i])


@kernel
def interpret(code: Code, registers: Ints, count: int, last_target: int, like: Reals) -> None:
    """On the first `count` reals of each register, rounded up to whole vectors.

    The last instruction writes to the address `last_target`, unless that is 0.
    """
    for number in range(code.instruction_count):
        words = code.instructions + number * INSTRUCTION_WORDS
        is_diverted = last_target != 0 and number == code.instruction_count - 1
        operation, target = words[0], pointer_at(last_target if is_diverted else registers[words[1]], like)
        a, b = pointer_at(registers[words[2]], like), pointer_at(registers[words[3]], like)
        c = pointer_at(registers[words[4]], like)
        if operation >= code.first_rare:
            _rare_operation(code.rare_operation, operation, count, target, a, b, c)
        elif operation == ADD:  # A constant takes the choice out of the loop.
            _for_each_vector(ADD, count, target, a, b, c)
        elif operation == MULTIPLY:
            _for_each_vector(MULTIPLY, count, target, a, b, c)
        elif operation == SUBTRACT:
            _for_each_vector(SUBTRACT, count, target, a, b, c)
        elif operation == LARGER:
            _for_each_vector(LARGER, count, target, a, b, c)
        else:
            _for_each_vector(operation, count, target, a, b, c)
