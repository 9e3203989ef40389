"""The kinds of kernel, and how they call each other."""

from array import array
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nbconv.core.views import DType
from nbconv.cpu.jit.calls import Function, make_callable
from nbconv.cpu.jit.objects import Object, addresses_of, declare
from nbconv.cpu.jit.records import WORD, Ints, Link, Reals, Record
from nbconv.cpu.jit.translation import translated

Job = TypeVar("Job", bound=Record)

_ITEMS = "uint8", "uint16", "float32", "float64"  # one type for each size
_ANY_SIZE: set[Callable[..., None]] = set()


def kernel(function: Function, is_inlined: bool = False) -> Function:
    """Let kernels call a function. Its code becomes a part of theirs."""

    def emit_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        callee = translated(function, signature.args, is_inlined)
        context.add_linking_libs([callee.library])
        return callee.emit_call(builder, args)

    return make_callable(function, lambda arguments: translated(function, arguments, is_inlined).signature, emit_call)


def inlined(function: Function) -> Function:
    """As `kernel`, for a small function in a hot loop."""
    return kernel(function, True)


def any_size(function: Function) -> Function:
    """Have a worker or routine compiled with bytes and 16-bit words in the place of its reals too.

    It may only move its reals, or work on their bits. Integers of 32 and 64 bits then lie in the floats' place.
    """
    _ANY_SIZE.add(function)
    return function


def _item_of(arguments: Any) -> str:
    pointers = (each for each in arguments if isinstance(each, types.CPointer))
    return str(next(each.dtype.name for each in pointers if each.dtype.name in _ITEMS))


def _number(real: DType) -> int:
    return real.itemsize.bit_length() - 1


class _Separate:
    """A function that is compiled apart from its callers, on first use, for each type of real."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.objects = {real: declare(function, real) for real in _ITEMS[0 if function in _ANY_SIZE else 2 :]}
        self.addresses = array("q", [0] * len(_ITEMS))  # 0 until it is linked

    def address(self, real: DType) -> int:
        return self.addresses[_number(real)]

    def for_call(self, arguments: Any) -> Object:
        return Object(self.function, _item_of(arguments))


def link(needs: Iterable[tuple[_Separate, DType]], others: Iterable[Object] = ()) -> None:
    """Give these functions their addresses. Compiling many at once is faster than one by one."""
    if missing := [(function, real) for function, real in needs if not function.address(real)]:
        addresses = addresses_of([*(function.objects[real.name] for function, real in missing), *others])
        for (function, real), address in zip(missing, addresses, strict=False):
            function.addresses[_number(real)] = address


def _prototype(args: Any) -> Any:
    return ir.FunctionType(ir.VoidType(), [arg.type for arg in args])


def routine(function: Function) -> Function:
    """A large kernel that is compiled once, and linked by name to all that call it.

    It takes at least one `Reals`, and returns nothing.
    """
    object_for = _Separate(function).for_call

    def emit_call(context: Any, builder: Any, signature: Any, args: Any) -> None:
        symbol = object_for(signature.args).symbol
        builder.call(cgutils.get_or_insert_function(builder.module, _prototype(args), symbol), args)

    return make_callable(function, lambda arguments: types.void(*object_for(arguments).argument_types), emit_call)


class on_demand(_Separate):
    """A routine that only some plans run. It is not compiled until a job names it, in a field that is a `Link`.

    A kernel calls it with that field as an extra first argument. The field may also name another such routine with the
    same parameters, which is then the one that runs.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        make_callable(self, lambda given: types.void(given[0], *self.for_call(given).argument_types), self._emit_call)

    def __call__(self, link: Link, *arguments: Any) -> None:
        raise TypeError("only a kernel can call a routine")

    def _emit_call(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.load(builder.gep(args[0], [WORD(_ITEMS.index(_item_of(signature.args)))]))
        builder.call(builder.inttoptr(address, _prototype(args[1:]).as_pointer()), args[1:])


class Thread(Record):
    """What a worker has to work with, besides its job."""

    buffers: Ints  # the address in each of the program's slots; setting entry -1 raises the alarm
    reals: Reals  # scratch
    ints: Ints
    ahead: Ints  # addresses that are worth fetching
    staged: Ints  # -1 when the thread starts on a job; the worker notes there what its scratch holds


class Worker(_Separate, Generic[Job]):
    """A serial kernel `(job, thread, task)` that does one task."""

    def __init__(self, function: Callable[[Job, Thread, int], None]) -> None:
        self.name = f"{function.__module__.removeprefix('nbconv.cpu.')}.{function.__name__.lstrip('_')}"
        super().__init__(function)
