"""Vector operations that take each lane's bits for an unsigned integer, whatever the vector's type."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nbconv.cpu.jit.simd import emit_splat


def as_integers(builder: Any, vector: Any, value: Any) -> Any:
    return builder.bitcast(value, ir.VectorType(ir.IntType(vector.dtype.bitwidth), vector.lanes))


def _emit(vector: Any, operation: Callable[..., Any]) -> Callable[..., Any]:
    """An operand that is one integer stands for a vector full of its last bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lane = ir.IntType(vector.dtype.bitwidth)
        operands = (
            as_integers(builder, vector, value)
            if kind == vector
            else emit_splat(builder, builder.trunc(value, lane), vector.lanes)
            for value, kind in zip(args, signature.args, strict=True)
        )
        return builder.bitcast(operation(builder, *operands), context.get_value_type(signature.return_type))

    return emit


def _of_two(operation: Callable[..., Any]) -> Any:
    def function(_: Any, vector: Any, other: Any) -> Any:
        return vector(vector, other if other == vector else types.int64), _emit(vector, operation)

    return intrinsic(function)


def emit_larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.icmp_unsigned(">", first, second), first, second)


def emit_smaller(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.icmp_unsigned("<", first, second), first, second)


add, subtract, both, flip = (_of_two(getattr(ir.IRBuilder, name)) for name in ("add", "sub", "and_", "xor"))
larger, smaller = _of_two(emit_larger), _of_two(emit_smaller)
# A vector like the first operand, filled with the second.
filled = _of_two(lambda builder, _, value: value)
# All ones in the lanes where the first operand is below the second, and zeros elsewhere.
below = _of_two(lambda builder, first, second: builder.sext(builder.icmp_unsigned("<", first, second), first.type))
# The second operand in the lanes whose highest bit is set in the first, and zeros elsewhere.
where_negative = _of_two(
    lambda builder, first, second: builder.select(
        builder.icmp_signed("<", first, first.type(None)), second, first.type(None)
    )
)


@intrinsic
def where_below(_: Any, first: Any, second: Any, if_so: Any, otherwise: Any) -> Any:
    def choose(builder: Any, first: Any, second: Any, *choices: Any) -> Any:
        return builder.select(builder.icmp_unsigned("<", first, second), *choices)

    return first(first, second, if_so, otherwise), _emit(first, choose)


@intrinsic
def any_below(_: Any, first: Any, second: Any) -> Any:
    def test(builder: Any, first: Any, second: Any) -> Any:
        lanes = builder.bitcast(builder.icmp_unsigned("<", first, second), ir.IntType(first.type.count))
        return builder.icmp_unsigned("!=", lanes, lanes.type(0))

    return types.boolean(first, second), _emit(first, test)


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    """Of one integer."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])
