"""LLVM's intermediate code to an object file, and object files into this process."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import binding

from nbconv.cpu.targets import HOST, TARGET, Target


def _machine(target: Target) -> Any:
    """With the settings that Numba's own code is loaded under."""
    if target != HOST:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    relocation = "static" if target.triple.startswith("x86") else "pic" if target.triple.startswith("p") else "default"
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.processor, target.features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


def optimised(modules: Sequence[str], symbol: str) -> tuple[Any, Any]:
    """One module that offers only `symbol`, and the machine that it is for."""
    machine, whole = _machine(TARGET), binding.parse_assembly("")
    whole.triple, whole.data_layout = TARGET.triple, str(machine.target_data)
    for module in map(binding.parse_assembly, modules):
        module.triple, module.data_layout = whole.triple, whole.data_layout
        whole.link_in(module)
    for value in (*whole.functions, *whole.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(whole, passes)
    return whole, machine


def object_file(modules: Sequence[str], symbol: str) -> bytes:
    whole, machine = optimised(modules, symbol)
    return bytes(machine.emit_object(whole))


@cache
def _engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(HOST))


def load(files: dict[str, bytes]) -> dict[str, int]:
    """Takes object files by their symbols, and returns the addresses. They may call each other and earlier ones."""
    for code in files.values():
        _engine().add_object_file(binding.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return {symbol: _engine().get_function_address(symbol) for symbol in files}
