"""The JIT options, and the ways in which kernels are compiled and call each other."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any, Generic, TypeVar, cast, get_type_hints

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, register_jitable

from nbconv.core.views import DType
from nbconv.cpu.jit.cache import KernelCache, fingerprint
from nbconv.cpu.jit.records import Ints, Reals, Record, numba_type

Function = TypeVar("Function", bound=Callable[..., Any])
Job = TypeVar("Job", bound=Record)

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_INNER_OPTIONS = {**_OPTIONS, "_nrt": False, "no_cpython_wrapper": True}


def kernel(function: Function) -> Function:
    """Let kernels call a function. Unlike `njit`, this does not compile it anew for each constant argument."""
    return cast(Function, register_jitable(no_cfunc_wrapper=True, **_INNER_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """As `kernel`, for a small function in a hot loop."""
    return cast(Function, register_jitable(forceinline=True, no_cfunc_wrapper=True, **_INNER_OPTIONS)(function))


class _Notice(event.Listener):
    """Tells a person who is waiting, once, why. A program's log is left alone."""

    is_due = True

    def on_start(self, _: Any) -> None:
        if self.is_due and sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            print(
                "nbconv: compiling kernels, which takes some seconds. Later runs load them from disk.", file=sys.stderr
            )
        self.is_due = False

    def on_end(self, _: Any) -> None:
        pass


NOTICE = _Notice()


def _compile(function: Any, signature: Any, variant: str, options: dict[str, Any]) -> Any:
    # A name of its own gives each variant its own index file, so racing processes write equal bytes.
    renamed = FunctionType(function.__code__, function.__globals__, function.__name__)
    renamed.__qualname__ = f"{function.__name__}_{variant}_{fingerprint()}"
    dispatcher = numba.njit(**options)(renamed)
    with suppress(RuntimeError):
        dispatcher._cache = KernelCache(renamed)
    with event.install_listener("numba:compile", NOTICE):
        dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


@cache
def compile_driver(function: Callable[..., None], parallel: bool) -> Callable[..., None]:
    """Compile a function of integers that Python calls."""
    signature = types.void(*[types.int64] * function.__code__.co_argcount)
    return cast(
        Callable[..., None],
        _compile(function, signature, "parallel" if parallel else "serial", {**_OPTIONS, "parallel": parallel}),
    )


def _signature(function: Callable[..., None], real: types.Float) -> Any:
    hints = get_type_hints(function, include_extras=True)
    return types.void(*(numba_type(hint, real) for name, hint in hints.items() if name != "return"))


@cache
def _compile_native(function: Callable[..., None], real: types.Float) -> Any:
    """Compile a function for C callers. The result has its `address`, and keeps its code alive."""
    signature = _signature(function, real)
    dispatcher = _compile(function, signature, real.name, _INNER_OPTIONS)
    return types.CompileResultWAP(dispatcher.get_compile_result(signature))


def _symbol(function: Callable[..., None], real: types.Float) -> str:
    return f"{function.__module__}.{function.__name__}.{real}"


_routines: list[Callable[..., None]] = []


def routine(function: Function) -> Function:
    """A large kernel that is compiled once and linked by name.

    Numba would otherwise optimise a copy of it inside every caller, and every caller's caller.
    It takes at least one `Reals`, returns nothing, and comes after any routine that it calls.
    """

    def real_among(arguments: Any) -> Any:
        return next(a.dtype for a in arguments if isinstance(a, types.CPointer) and isinstance(a.dtype, types.Float))

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return _signature(function, real_among(arguments))

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, args: Any) -> None:
        prototype = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
        name = _symbol(function, real_among(signature.args))
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), args)

    infer_global(function, types.Function(Typing))
    _routines.append(function)
    return function


class Thread(Record):
    """What a worker has to work with, besides its job."""

    buffers: Ints  # the address in each of the program's slots; setting entry -1 raises the alarm
    reals: Reals  # scratch
    ints: Ints
    ahead: Ints  # addresses that are worth fetching
    staged: Ints  # -1 when the thread starts on a job; the worker notes there what its scratch holds


class Worker(Generic[Job]):
    """A serial kernel `(job, thread, task)` that does one task. It is compiled on first use, for each floating type."""

    def __init__(self, function: Callable[[Job, Thread, int], None]) -> None:
        self.name = f"{function.__module__.removeprefix('nbconv.cpu.')}.{function.__name__.lstrip('_')}"
        self._function = function
        self._addresses: dict[DType, int] = {}
        WORKERS.append(self)

    def address(self, real: DType) -> int:
        if real not in self._addresses:
            scalar = numba.from_dtype(real)
            with global_compiler_lock:
                for function in _routines:
                    binding.add_symbol(_symbol(function, scalar), _compile_native(function, scalar).address)
                self._addresses[real] = _compile_native(self._function, scalar).address
        return self._addresses[real]


WORKERS: list[Worker[Any]] = []
