"""The microkernel keeps its sums in registers. A spill, which only some processors get, halves its speed."""

import itertools
import platform
import re
import shutil
import subprocess

import pytest
from llvmlite import binding

from nbconv.cpu.tuning import FEATURES
from tests.processes import python

COMPILE = """
import sys, numba
from importlib import import_module
from pathlib import Path
from llvmlite import binding
from nbconv.cpu.jit import compiler
from nbconv.cpu import program

for routine in compiler._routines:
    binding.add_symbol(compiler._symbol(routine, numba.float32), 1)  # Nothing is run.
for name in sys.argv[2:]:
    module, attribute = name.rsplit(".", 1)
    function = getattr(import_module(f"nbconv.cpu.{module}"), attribute)
    compiled = compiler._compile_native(getattr(function, "_function", function), numba.float32).cres
    Path(sys.argv[1], name).write_bytes(compiled.library._get_compiled_object())
    Path(sys.argv[1], f"{name}.ll").write_text(compiled.library.get_llvm_str())
"""
AVX2 = "+avx2,+fma,+f16c"
PROCESSORS = {"haswell": AVX2, "znver4": f"{AVX2},+avx512f", "icelake-server": f"{AVX2},+avx512f"}
KERNELS = ["microkernels.dense.multiply", "conv.direct.kernels._forward", "conv.direct.planar._forward"]


def multiplying_code(file):
    """The runs of instructions between two jumps that multiply."""
    listing = subprocess.run(["objdump", "-d", "--no-show-raw-insn", file], capture_output=True, text=True).stdout
    return "".join(block for block in re.split(r"\tj\w+ ", listing) if len(re.findall(r"vfmadd\w+ps", block)) >= 8)


def spills(code):
    """Places on the stack that it both stores vectors in and reads them from. Finished sums are only stored."""
    return set(re.findall(r"%[yz]mm\d+,(\S*\(%rsp\))", code)) & set(re.findall(r"\s(\S*\(%rsp\)),%[yz]mm", code))


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs x86-64 and objdump")
@pytest.mark.parametrize("processor", ["this one", *PROCESSORS])
def test_no_spills(tmp_path, processor):
    settings = (
        {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": PROCESSORS[processor]} if processor in PROCESSORS else {}
    )
    if not settings and "+fma" not in FEATURES.split(","):
        pytest.skip("this processor has no fused multiply-add")
    python("-c", COMPILE, tmp_path, *KERNELS, NUMBA_CACHE_DIR=tmp_path, NBCONV_VECTOR_BYTES="", **settings)
    for kernel in KERNELS:
        code = multiplying_code(tmp_path / kernel)
        assert code
        assert not spills(code)


AS_NEON = """
from nbconv.cpu import tuning
tuning.TUNING = tuning.ROWS["neon"]
tuning.TILE_ROWS = tuning.TUNING.tile_rows
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for Arm on x86-64")
def test_no_spills_on_arm(tmp_path):
    python("-c", AS_NEON + COMPILE, tmp_path, *KERNELS, NUMBA_CACHE_DIR=tmp_path, NBCONV_VECTOR_BYTES=16)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    for kernel, processor in itertools.product(KERNELS, ["neoverse-n1", "apple-m1"]):
        machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(processor, opt=3)
        module = binding.parse_assembly((tmp_path / f"{kernel}.ll").read_text())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        blocks = re.split(r"\n\t(?:b|b\.\w+|[ct]bn?z)\t", machine.emit_assembly(module))
        code = "".join(block for block in blocks if block.count("\tfmla\t") >= 8)
        assert code
        stored, loaded = (set(re.findall(rf"\t{verb}\w+\tq.*(\[(?:sp|x29).*\])", code)) for verb in ("st", "ld"))
        assert not stored & loaded
