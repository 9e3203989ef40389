"""An array's description for kernels, and the reading and writing of one element of any type and byte order."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nbconv.cpu.jit.compiler import inlined, kernel
from nbconv.cpu.jit.records import WORD, Ints, Link, Place, Record

FLOAT, SIGNED, UNSIGNED, BOOL = range(4)
_INT64_SIGN = -(1 << 63)


class Operand(Record):
    place: Place
    strides: Ints  # in bytes, for every axis but the channels
    channel_stride: int
    native: bool  # holds the kernel's own type, so vector loads and stores work
    paired: bool  # real and imaginary parts alternate, and `channel_stride` leads to the next pair
    native_parts: bool  # would be native, were it not paired
    kind: int
    size: int
    swapped: bool
    is_large: bool  # too large to be in a core's own caches
    converter: Link  # unless it is native


def _each_size(builder: Any, address: Any, size: Any) -> Any:
    """Emit one branch for each element size, yielding the address as a pointer to such an integer."""
    for count in (1, 2, 4, 8):
        with builder.if_then(builder.icmp_signed("==", size, WORD(count))):
            yield ir.IntType(8 * count), builder.inttoptr(address, ir.IntType(8 * count).as_pointer())


def _in_order(builder: Any, bits: Any, swapped: Any) -> Any:
    return bits if bits.type.width == 8 else builder.select(swapped, builder.bswap(bits), bits)


@intrinsic
def _read_bits(_: Any, address: Any, size: Any, swapped: Any) -> Any:
    """An element's bits, sign-extended."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        result = cgutils.alloca_once_value(builder, WORD(0))
        for _, pointer in _each_size(builder, args[0], args[1]):
            builder.store(builder.sext(_in_order(builder, builder.load(pointer, align=1), args[2]), WORD), result)
        return builder.load(result)

    return types.int64(types.int64, types.int64, types.boolean), emit


@intrinsic
def _write_bits(_: Any, address: Any, size: Any, swapped: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        for integer, pointer in _each_size(builder, args[0], args[1]):
            builder.store(_in_order(builder, builder.trunc(args[3], integer), args[2]), pointer, align=1)

    return types.void(types.int64, types.int64, types.boolean, types.int64), emit


# Numba has no float16 on the CPU.
_HALF_INFINITY, _HALF_NAN, _HALF_SIGN = 0x7C00, 0x7E00, 0x8000
_HALF_REBIAS = (1023 - 15) << 10
_HALF_SHIFT = 52 - 10


@inlined
def _from_half(bits: int) -> float:
    magnitude = bits & (_HALF_SIGN - 1)
    if magnitude >= _HALF_INFINITY:
        value = math.inf if magnitude == _HALF_INFINITY else math.nan
    elif magnitude < 1 << 10:
        value = magnitude * 2.0**-24
    else:
        value = float(np.int64((magnitude + _HALF_REBIAS) << _HALF_SHIFT).view(np.float64))
    return -value if bits & _HALF_SIGN else value


@inlined
def _to_half(value: float) -> int:
    """Round to nearest, ties to even."""
    sign = _HALF_SIGN if np.float64(value).view(np.int64) < 0 else 0
    magnitude = abs(value)
    if not magnitude < 65520.0:
        return sign | (_HALF_INFINITY if magnitude >= 65520.0 else _HALF_NAN)
    if magnitude < 2.0**-14:
        # Next to 2**28, a float64's last bit is worth a subnormal half's.
        return sign | int(np.float64(magnitude + 2.0**28).view(np.int64)) & 0x7FF
    bits = int(np.float64(magnitude).view(np.int64))
    bits += (1 << _HALF_SHIFT - 1) - 1 + (bits >> _HALF_SHIFT & 1)
    return sign | (bits >> _HALF_SHIFT) - _HALF_REBIAS


@inlined
def read_bits(array: Operand, address: int, size: int) -> int:
    """An element's bits; for an integer that fits in int64, its value. `size` is the array's, or a constant."""
    bits = int(_read_bits(address, size, array.swapped))
    return bits & (1 << 8 * size) - 1 if array.kind == UNSIGNED and size < 8 else bits


@inlined
def write_bits(array: Operand, address: int, bits: int) -> None:
    _write_bits(address, array.size, array.swapped, bits)


@kernel
def read_element(array: Operand, address: int) -> float:
    bits = read_bits(array, address, array.size)
    if array.kind == SIGNED:
        return float(bits)
    if array.kind == UNSIGNED:
        return float(np.uint64(bits))
    if array.kind == BOOL:
        return 1.0 if bits else 0.0
    if array.size == 8:
        return float(np.int64(bits).view(np.float64))
    if array.size == 4:
        return float(np.int32(bits).view(np.float32))
    return _from_half(bits)


@kernel
def read_rank(array: Operand, address: int) -> int:
    """An integer that orders as the element does, exactly, with NaN above all."""
    if array.kind in (SIGNED, UNSIGNED):
        return read_bits(array, address, array.size) ^ (_INT64_SIGN if array.kind == UNSIGNED else 0)
    value = read_element(array, address)
    magnitude = ~_INT64_SIGN if value != value else int(np.float64(abs(value)).view(np.int64))
    return -magnitude if value < 0 else magnitude


@kernel
def write_element(array: Operand, address: int, value: float) -> None:
    """An integer is truncated and wraps round, except that it stops at the largest of 64 bits."""
    if array.kind != FLOAT and value >= 2.0**63:
        bits = ~_INT64_SIGN if array.kind == SIGNED else -1 if value >= 2.0**64 else int(value - 2.0**64)
    elif array.kind != FLOAT:
        bits = int(value)
    elif array.size == 8:
        bits = int(np.float64(value).view(np.int64))
    elif array.size == 4:
        bits = int(np.float32(value).view(np.int32))
    else:
        bits = _to_half(np.float64(value))
    write_bits(array, address, bits)
