"""Python to LLVM's intermediate code, by Numba's front end.

`njit` would also optimise each helper and make machine code of it, and then do both again inside every caller. Here
nothing is optimised until a kernel has been put together whole, which takes a fraction of the time.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core import compiler, funcdesc, lowering, typed_passes, typing, untyped_passes
from numba.core.compiler_machinery import FunctionPass, LoweringPass, PassManager, register_pass
from numba.core.ir import Assign, Global
from numba.core.registry import cpu_target

from nbconv.cpu.jit.calls import BUILTINS


class _Collector:
    """Stands in for Numba's `CodeLibrary`, and only keeps what it is given."""

    def __init__(self) -> None:
        self.text = ""
        self.declared: list[str] = []  # the names of the functions that it calls
        self.callees: list[Any] = []

    def create_ir_module(self, name: str) -> ir.Module:
        return ir.Module(name)

    def add_ir_module(self, module: ir.Module) -> None:
        self.text, self.declared = str(module), [each.name for each in module.functions if each.is_declaration]

    def add_linking_library(self, library: Any) -> None:
        if getattr(library, "name", "") != "nrt":  # Numba always adds its memory manager, which no kernel uses.
            self.callees.append(library)

    def get_llvm_str(self) -> str:
        return self.text


class Translation(NamedTuple):
    signature: Any
    descriptor: Any  # Numba's, for calling it
    library: Any

    def emit_call(self, builder: ir.IRBuilder, arguments: Any) -> Any:
        context = cpu_target.target_context
        return context.call_internal_no_propagate(builder, self.descriptor, self.signature, arguments)[1]


@register_pass(mutates_CFG=False, analysis_only=False)
class _SwapBuiltins(FunctionPass):
    _name = "nbconv_swap_builtins"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(Assign):
                if isinstance(named := assignment.value, Global) and named.name in BUILTINS:
                    assignment.value = Global(f"kernel_{named.name}", BUILTINS[named.name], named.loc)
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(LoweringPass):
    """Numba's own pass asks LLVM for statistics, and for sizes that only a debugger needs. LLVM may be busy."""

    _name = "nbconv_lowering"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        context, library = state.targetctx.subtarget(get_abi_sizeof=lambda _: None), _Collector()
        typed = state.func_ir, state.typemap, state.return_type, state.calltypes
        descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            *typed, mangler=context.mangler, inline=state.flags.forceinline, noalias=False, abi_tags=[]
        )
        with context.push_code_library(library):
            lowering.Lower(context, library, descriptor, state.func_ir, metadata=state.metadata).lower()
        state.cr = Translation(typing.signature(state.return_type, *state.args), descriptor, library)
        return True


class _Pipeline(compiler.CompilerBase):
    """Only the passes that kernels need. They have no arrays, closures, exceptions or objects to release."""

    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("nbconv")
        for each in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            _SwapBuiltins,
            untyped_passes.IRProcessing,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            _Lowering,
        ):
            passes.add_pass(each)
        passes.finalize()
        return [passes]


@cache
def translated(function: Callable[..., Any], argument_types: tuple[Any, ...], is_inlined: bool = False) -> Translation:
    flags = compiler.Flags()
    flags.error_model, flags.forceinline = "numpy", is_inlined
    contexts = cpu_target.typing_context, cpu_target.target_context
    result: Translation = compiler.compile_extra(*contexts, function, argument_types, None, flags, {}, None, _Pipeline)
    return result


def translated_in_parallel(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Translation:
    """`prange` needs all of Numba's passes."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    result = numba.njit(argument_types, parallel=True, **options)(function).overloads[argument_types]
    return Translation(result.signature, result.fndesc, result.library)


def whole_code(translation: Translation, symbol: str) -> tuple[list[str], set[str]]:
    """The modules of a function and of its helpers, and the names of all that they call.

    The first module defines `symbol`, which C could call.
    """
    context, module = cpu_target.target_context, ir.Module()
    prototype = ir.FunctionType(ir.VoidType(), [context.get_value_type(kind) for kind in translation.signature.args])
    entry = ir.Function(module, prototype, symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    translation.emit_call(builder, entry.args)
    builder.ret_void()
    libraries = [translation.library]
    for library in libraries:
        libraries += [each for each in dict.fromkeys(getattr(library, "callees", ())) if each not in libraries]
    called = {name for library in libraries for name in getattr(library, "declared", ())}
    return [str(module), *(library.get_llvm_str() for library in libraries)], called
