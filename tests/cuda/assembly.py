"""Compiles kernels the way a launch does, but with no GPU, and reads the machine code.

`python -m tests.cuda.assembly [name ...]` prints what each variant uses.
"""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.metadata import files
from types import SimpleNamespace
from unittest import mock

import numpy as np

import nbconv.cuda
from nbconv.core.views import View
from nbconv.cuda.runtime.kernels import Kernel, is_record
from nbconv.cuda.runtime.launches import Launch, Work

ARCHITECTURES = {"sm_80": (8, 0, ""), "sm_90": (9, 0, "a")}  # as Numba names them for these devices


def every_kernel():
    modules = (importlib.import_module(m.name) for m in pkgutil.walk_packages(nbconv.cuda.__path__, "nbconv.cuda."))
    found = {value: None for module in modules for value in vars(module).values() if isinstance(value, Kernel)}
    return {kernel.build(kernel.variants[0]).__name__: kernel for kernel in found}


def without_a_driver():
    """Numba asks the device only for its compute capability, and to load the result."""
    device, patches = SimpleNamespace(compute_capability=(8, 0), id=0), ExitStack()
    patches.enter_context(mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device))
    patches.enter_context(
        mock.patch("numba.cuda.cudadrv.devices.get_context", return_value=SimpleNamespace(device=device))
    )
    patches.enter_context(mock.patch("numba.cuda.dispatcher._Kernel.bind"))
    return patches


def _tool(name):
    return next(file.locate() for file in files(f"nvidia-cuda-{name}") if file.stem == name)


def _main_loop(instructions):
    """The opcodes of the shortest loop among those with the most multiply-adds."""
    loops = [
        [opcode for place, opcode, _ in instructions if int(target[1], 16) <= place <= address]
        for address, name, operands in instructions
        if name == "BRA" and (target := re.search(r"0x(\w+)", operands)) and int(target[1], 16) < address
    ]
    return max(loops, key=lambda loop: (loop.count("FFMA") + loop.count("DFMA"), -len(loop)), default=[])


def describe(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([_tool("cuobjdump"), "-res-usage", file.name], text=True)
        command = [_tool("nvdisasm"), "--print-code", "--no-dataflow", file.name]
        listing = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    instructions, labels, pending = [], {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            pending.append(label[1])
        elif found := re.match(r"\s+/\*(\w+)\*/\s+(?:@\S+\s+)?(\w+)(.*);", line):
            labels |= dict.fromkeys(pending, f"0x{found[1]}")
            instructions.append((int(found[1], 16), found[2], found[3]))
            pending = []
    instructions = [
        (a, name, re.sub(r"\.L_\w+", lambda m: labels.get(m[0], ""), rest)) for a, name, rest in instructions
    ]
    loop = _main_loop(instructions)
    return {
        "registers": max(map(int, re.findall(r"REG:(\d+)", usage))),
        "stack": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "spills": sum(name in ("LDL", "STL") for _, name, _ in instructions),
        "float64": sum(name in ("DADD", "DMUL", "DFMA", "DSETP") or ".F64" in rest for _, name, rest in instructions),
        "loop": len(loop),
        "ffma": loop.count("FFMA"),
    }


def packed_bytes(kernel, variant, is_batch):
    """The size of the parameters that a launch of a blank job packs."""

    def blank(annotation):
        if is_record(annotation):
            return annotation._make(map(blank, annotation.__annotations__.values()))
        return None if variant.resolve(annotation)[0] else 1

    batch = [Work(blank(kernel.build(variant).__annotations__["job"]), 1)] * (1 + is_batch)
    with mock.patch("nbconv.cuda.runtime.launches.fits_narrow_indices", return_value=variant.index is np.int32):
        launch = Launch(
            kernel, variant.element, variant.option, batch, lambda table: View.contiguous(0, 0, (1,), table.dtype)
        )
    return launch.parameter_bytes


def declared_bytes(ptx):
    total = 0
    for bits in re.findall(r"\.param \.[a-z](\d+)", re.search(r"\.entry[^(]*\(([^)]*)\)", ptx)[1]):
        total += -total % (int(bits) // 8) + int(bits) // 8
    return total


def forms(kernel):
    """Each listed variant; and as batches, the largest of each type."""
    largest = {
        (variant.element, variant.index): variant for variant in sorted(kernel.variants, key=lambda v: repr(v.option))
    }
    batches = [variant for variant in largest.values() if kernel.takes_batches and variant.index is np.int32]
    return [(variant, False) for variant in kernel.variants] + [(variant, True) for variant in batches]


def report(names):
    for name, kernel in every_kernel().items():
        for variant, is_batch in forms(kernel) if name in names or not names else ():
            with without_a_driver():
                compiled = kernel.compiled(variant, is_batch)
            labels = {"kernel": name, "element": variant.element.__name__, "index": variant.index.__name__}
            labels |= {"option": variant.option, "batch": is_batch, "packed": packed_bytes(kernel, variant, is_batch)}
            for architecture, capability in ARCHITECTURES.items():
                cubin = bytes(compiled.library.get_cubin(cc=capability).code)
                declared = declared_bytes(compiled.inspect_asm(capability))
                yield labels | {"architecture": architecture, "declared": declared} | describe(cubin)


if __name__ == "__main__":
    for row in report(sys.argv[1:]):
        print(json.dumps(row), flush=True)
