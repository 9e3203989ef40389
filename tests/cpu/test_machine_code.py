"""The microkernel keeps its sums in registers. A spill, which only some processors get, halves its speed."""

import json
import re

import pytest

from nbconv.cpu.targets import HOST
from nbconv.cpu.tuning import KIND
from tests.processes import python

COMPILE = """
import json, sys
from nbconv.cpu import program
from nbconv.cpu.jit import machine, objects

listings, targets = {}, [machine.TARGET._replace(processor=processor) for processor in sys.argv[1:]]
for name in ("microkernels.dense.multiply", "microkernels.dense.multiply_into",
             "conv.direct.kernels._multiply_sparsely", "conv.direct.dot_products.multiply_by_dots"):
    kernel = objects.OBJECTS[f"nbconv.cpu.{name}.float32"]
    modules, _ = kernel.translated()
    for machine.TARGET in targets:
        module, target_machine = machine.optimised(modules, kernel.symbol)
        listings[f"{name} on {machine.TARGET.processor}"] = target_machine.emit_assembly(module)
print(json.dumps(listings))
"""
# The first of each is what a wheel's kernels are compiled for.
PROCESSORS = {
    "avx2": ["x86-64-v3", "haswell"],
    "avx512": ["x86-64-v4", "znver4", "icelake-server"],
    "neon": ["generic", "neoverse-n1", "apple-m1"],
}
# A jump; a multiplication; and a vector that is stored on the stack, or read from it.
X86 = r"\tj\w+\t", r"vfmadd\w+ps", r"%[yz]mm\d+, (\S*\(%rsp\))", r"\s(\S*\(%rsp\)), %[yz]mm"
ARM = r"\t(?:b|b\.\w+|[ct]bn?z)\t", r"\tfmla\t", *(rf"\t{verb}\w+\tq.*(\[(?:sp|x29).*\])" for verb in ("st", "ld"))


def spills(listing, jump, multiplication, store, load):
    """Places on the stack that the multiplying code both stores to and reads. Finished sums are only stored."""
    code = "".join(block for block in re.split(jump, listing) if len(re.findall(multiplication, block)) >= 8)
    assert code
    return set(re.findall(store, code)) & set(re.findall(load, code))


@pytest.mark.parametrize("level", PROCESSORS)
def test_no_spills(level):
    processors = PROCESSORS[level] + [HOST.processor] * (level == KIND and HOST.has("+fma"))
    listings = json.loads(python("-c", COMPILE, *processors, _NBCONV_LEVEL=level))
    found = {name: spills(listing, *(ARM if level == "neon" else X86)) for name, listing in listings.items()}
    assert found == {name: set() for name in listings}


def test_a_spill_would_be_seen():
    loop = "\tvfmadd231ps\t%ymm1, %ymm2, %ymm3\n" * 8 + "\tvmovups\t%ymm3, 32(%rsp)\n\tvmovups\t32(%rsp), %ymm4\n"
    assert spills(loop, *X86) == {"32(%rsp)"}
