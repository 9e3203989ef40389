"""What kernels need and Numba lacks: wide and guarded loads, casts and atomics on raw pointers, and unrolling."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from nbconv.cuda.runtime.toolkit import cuda

# isort: split
from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_GLOBAL_MEMORY = 1  # an address space


def device_function(function: Function) -> Function:
    """Let kernels call a function."""
    return cast(Function, cuda.jit(device=True, forceinline=True)(function))


@intrinsic
def _pointer_to(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), generate


def shared_memory(size: int, dtype: Any) -> Any:
    """A function that gives a pointer to a block's shared memory, aligned for wide loads."""
    return device_function(lambda: _pointer_to(cuda.shared.array(size, dtype, alignment=16)))


@intrinsic
def advanced(typing: Any, pointer: Any, count: Any) -> Any:
    """A pointer to global memory, some elements further on, in one instruction."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if count != types.int32:
            return builder.gep(args[0], [args[1]])
        # The optimiser would widen the count before a loop, and then spend two instructions and registers on it.
        address = builder.ptrtoint(args[0], ir.IntType(64))
        code = f"mad.wide.s32 $0, $1, {pointer.dtype.bitwidth // 8}, $2;"
        prototype = ir.FunctionType(address.type, [args[1].type, address.type])
        moved = builder.asm(prototype, code, "=l,r,l", [args[1], address], False)
        on_device = builder.inttoptr(moved, ir.PointerType(args[0].type.pointee, _GLOBAL_MEMORY))
        return builder.addrspacecast(on_device, args[0].type)

    return pointer(pointer, count), generate


@intrinsic
def load4(typing: Any, pointer: Any, start: Any) -> Any:
    """Four elements at once. The first must lie at a multiple of 16 bytes."""
    four = types.UniTuple(pointer.dtype, 4)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(pointer.dtype), 4)
        loaded = builder.load(builder.bitcast(builder.gep(args[0], [args[1]]), vector.as_pointer()), align=16)
        lanes = [builder.extract_element(loaded, ir.IntType(32)(lane)) for lane in range(4)]
        return context.make_tuple(builder, four, lanes)

    return four(pointer, start), generate


@intrinsic
def store_wide(typing: Any, pointer: Any, start: Any, values: Any) -> Any:
    """Two or four elements at once. The first must lie at a multiple of their size, or of 16 bytes."""
    count = len(values)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.Constant(ir.VectorType(context.get_data_type(pointer.dtype), count), ir.Undefined)
        for lane in range(count):
            vector = builder.insert_element(vector, builder.extract_value(args[2], lane), ir.IntType(32)(lane))
        target = builder.bitcast(builder.gep(args[0], [args[1]]), vector.type.as_pointer())
        builder.store(vector, target, align=min(16, count * pointer.dtype.bitwidth // 8))
        return context.get_dummy_value()

    return types.none(pointer, start, types.UniTuple(pointer.dtype, count)), generate


@intrinsic
def typed(typing: Any, pointer: Any, offset: Any, dtype: Any) -> Any:
    """A pointer of another type, some bytes past a pointer to bytes."""
    result = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.gep(args[0], [args[1]]), context.get_value_type(result))

    return result(pointer, offset, dtype), generate


@intrinsic
def multiply_high(typing: Any, first: Any, second: Any) -> Any:
    """The upper half of the product of two unsigned integers of one width."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        double = ir.IntType(2 * first.bitwidth)
        product = builder.mul(builder.zext(args[0], double), builder.zext(args[1], double))
        return builder.trunc(builder.lshr(product, double(first.bitwidth)), args[0].type)

    return first(first, first), generate


def _atomic(operation: str) -> Any:
    def update(typing: Any, pointer: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, builder.gep(args[0], [args[1]]), args[2], "monotonic")

        return pointer.dtype(pointer, index, pointer.dtype), generate

    return intrinsic(update)


atomic_exchange, atomic_max = _atomic("xchg"), _atomic("max")


def unrolled(count: int, body: Any) -> Any:
    """A function that calls `body(number, *arguments)` for each number below `count`, given that tuple.

    The compiler would leave so long a loop rolled, and move the local arrays that it indexes to the stack.
    """

    def repeat(typing: Any, arguments: Any) -> Any:
        function = typing.resolve_value_type(body)
        called = typing.resolve_function_type(function, (types.int64, *arguments), {})

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            call = context.get_function(function, called)
            values = [builder.extract_value(args[0], position) for position in range(len(arguments))]
            for number in range(count):
                call(builder, [context.get_constant(types.int64, number), *values])
            return context.get_dummy_value()

        return types.none(arguments), generate

    return intrinsic(repeat)


def _guarded_load(builder: Any, comparison: str, pointer: Any, first: Any, second: Any, otherwise: Any) -> Any:
    real, bits = ("f", 32) if otherwise.type == ir.FloatType() else ("d", 64)
    integer = "r" if first.type.width == 32 else "l"
    test = f"setp.{comparison}.u{first.type.width} p, $2, $3"
    code = f"{{ .reg .pred p; {test}; mov.f{bits} $0, $4; @p ld.global.f{bits} $0, [$1]; }}"
    values = [builder.ptrtoint(pointer, ir.IntType(64)), first, second, otherwise]
    prototype = ir.FunctionType(otherwise.type, [value.type for value in values])
    return builder.asm(prototype, code, f"={real},l,{integer},{integer},{real}", values, False)


@intrinsic
def load_if_below(typing: Any, pointer: Any, position: Any, limit: Any, otherwise: Any) -> Any:
    """`pointer[0] if 0 <= position < limit else otherwise`, for floats in global memory, with no branch."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _guarded_load(builder, "lt", *args)

    return pointer.dtype(pointer, position, position, pointer.dtype), generate


@intrinsic
def load_unless(typing: Any, pointer: Any, bits: Any, otherwise: Any) -> Any:
    """Likewise, `otherwise if bits else pointer[0]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _guarded_load(builder, "eq", args[0], args[1], args[1].type(0), args[2])

    return pointer.dtype(pointer, bits, pointer.dtype), generate


@intrinsic
def job_of_block(typing: Any, job: Any, words: Any) -> Any:
    """One job of a batch. There is a word for each field: an integer's value, or how far a pointer is from `job`'s."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        numbers = itertools.count()

        def read(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                parts = [read(part, builder.extract_value(value, place)) for place, part in enumerate(kind)]
                return context.make_tuple(builder, kind, parts)
            word = builder.load(builder.gep(args[1], [ir.IntType(64)(next(numbers))]))
            if isinstance(kind, types.CPointer):
                return builder.gep(value, [word])
            return context.cast(builder, word, types.int64, kind) if isinstance(kind, types.Integer) else value

        return read(job, args[0])

    return job(job, words), generate
