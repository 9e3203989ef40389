"""Python to LLVM's intermediate code, by Numba's front end.

`njit` would also optimise each helper and make machine code of it, and then do both again inside every caller. Here
nothing is optimised until a kernel has been put together whole, which takes a fraction of the time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target


class _Collector:
    """Stands in for Numba's `CodeLibrary`, and only keeps what it is given."""

    recorded_timings = None

    def __init__(self) -> None:
        self.text = ""
        self.callees: list[Any] = []
        self._reload_init: set[Any] = set()

    def create_ir_module(self, name: str) -> ir.Module:
        return ir.Module(name)

    def add_ir_module(self, module: ir.Module) -> None:
        self.text = str(module)

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def get_llvm_str(self) -> str:
        return self.text


class _Pipeline(compiler.CompilerBase):
    """Only the passes that kernels need. They have no arrays, closures, exceptions or objects to release."""

    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("nbconv")
        for each in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(each)
        passes.finalize()
        return [passes]


@contextmanager
def jit_enabled() -> Iterator[None]:
    """`NUMBA_DISABLE_JIT` is meant for the user's own functions. Kernels use addresses, and cannot run as Python."""
    usual, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = usual


class Translation(NamedTuple):
    signature: Any
    descriptor: Any  # Numba's, for calling it
    library: Any

    def emit_call(self, builder: ir.IRBuilder, arguments: Any) -> Any:
        context = cpu_target.target_context
        return context.call_internal_no_propagate(builder, self.descriptor, self.signature, arguments)[1]


@cache
def translated(function: Callable[..., Any], argument_types: tuple[Any, ...], is_inlined: bool = False) -> Translation:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model, flags.forceinline = "numpy", is_inlined
    contexts = cpu_target.typing_context, cpu_target.target_context
    result = compiler.compile_extra(*contexts, function, argument_types, None, flags, {}, _Collector(), _Pipeline)
    return Translation(result.signature, result.fndesc, result.library)


def translated_in_parallel(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Translation:
    """`prange` needs all of Numba's passes."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    result = numba.njit(argument_types, parallel=True, **options)(function).overloads[argument_types]
    return Translation(result.signature, result.fndesc, result.library)


def whole_code(translation: Translation, symbol: str) -> list[str]:
    """The modules of a function and of all that it calls. The first defines `symbol`, which C could call."""
    context, module = cpu_target.target_context, ir.Module()
    prototype = ir.FunctionType(ir.VoidType(), [context.get_value_type(kind) for kind in translation.signature.args])
    entry = ir.Function(module, prototype, symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    translation.emit_call(builder, entry.args)
    builder.ret_void()
    libraries = [translation.library]
    for library in libraries:
        libraries += [each for each in dict.fromkeys(getattr(library, "callees", ())) if each not in libraries]
    return [str(module), *(library.get_llvm_str() for library in libraries)]
