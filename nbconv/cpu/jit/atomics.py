"""What the driver needs and Numba lacks: atomic operations on the word at an address, and calls through a pointer."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nbconv.cpu.jit.records import WORD
from nbconv.cpu.targets import TARGET

_INT = types.int64


@intrinsic
def acquire(_: Any, address: Any) -> Any:
    """Read a word. What its writer stored earlier is then visible too."""
    return _INT(_INT), lambda context, builder, _, args: builder.load_atomic(
        builder.inttoptr(args[0], WORD.as_pointer()), "acquire", 8
    )


@intrinsic
def add_and_release(_: Any, address: Any, value: Any) -> Any:
    return _INT(_INT, _INT), lambda context, builder, _, args: builder.atomic_rmw(
        "add", builder.inttoptr(args[0], WORD.as_pointer()), args[1], "seq_cst"
    )


@intrinsic
def swap_if_equal(_: Any, address: Any, expected: Any, value: Any) -> Any:
    """Returns whether the word held `expected`, and so now holds `value`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        outcome = builder.cmpxchg(builder.inttoptr(args[0], WORD.as_pointer()), args[1], args[2], "monotonic")
        return builder.extract_value(outcome, 1)

    return types.boolean(_INT, _INT, _INT), emit


@intrinsic
def relax(_: Any) -> Any:
    """Tells an x86 core that this loop only waits, so that the core's other thread runs faster."""

    def emit(context: Any, builder: Any, *_: Any) -> None:
        if TARGET.triple.startswith("x86_64"):
            prototype = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, prototype, "llvm.x86.sse2.pause"), [])

    return types.void(), emit


@intrinsic
def call_address(_: Any, function: Any, first: Any, second: Any, third: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        prototype = ir.FunctionType(ir.VoidType(), [WORD] * 3)
        builder.call(builder.inttoptr(args[0], prototype.as_pointer()), args[1:])

    return types.void(*[_INT] * 4), emit
