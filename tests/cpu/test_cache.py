"""The compile cache, tried on a copy of the package with one small kernel, which is quick to compile."""

import shutil

import pytest

from tests.processes import ROOT, finish, start

PROBE = """
import numpy as np
from numba.core import event
from nbconv.cpu.jit.compiler import Thread, Worker, inlined
from nbconv.cpu.jit.records import Reals, Record
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.jit.simd import lane_count
from nbconv.cpu.runtime.steps import Steps
from nbconv.core.shapes import REPLICATE
from nbconv.core.tables import border_source

helper = inlined(border_source)

class Job(Record):
    out: Reals

@Worker
def probe(job: Job, thread: Thread, task: int) -> None:
    job.out[0], job.out[1] = lane_count(job.out), helper(9, 5, REPLICATE)

out, steps = np.zeros(2, "f4"), Steps(0, np.dtype("f4"))
with event.install_recorder("numba:run_pass") as passes:
    steps.launch(probe, Job(out=out), Workload(1, 1, 0, 0))
    steps.run([], None)
print("compiled" if passes.buffer else "loaded", *out.astype(int))
"""
COMPILED, LOADED = "compiled 8 4\n", "loaded 8 4\n"


@pytest.fixture
def probe(tmp_path):
    shutil.copytree(ROOT / "nbconv", tmp_path / "nbconv", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "probe.py").write_text(PROBE)
    defaults = {"NUMBA_CACHE_DIR": tmp_path / "cache", "NBCONV_VECTOR_BYTES": 32, "PYTHONPATH": tmp_path}
    return lambda **environment: start("probe.py", folder=tmp_path, **defaults | environment)


def test_eight_processes_start_on_an_empty_cache(probe):
    assert [finish(process).split()[1:] for process in [probe() for _ in range(8)]] == [["8", "4"]] * 8
    assert finish(probe()) == LOADED


def test_no_writable_folder(probe, tmp_path):
    # Files stand where the folders would be, because permissions do not bind root.
    for blocked in ("cache", "__pycache__", "nbconv/cpu/runtime/__pycache__"):
        (tmp_path / blocked).touch()
    assert finish(probe(HOME=tmp_path / "cache", XDG_CACHE_HOME=tmp_path / "cache")) == COMPILED
    assert not list(tmp_path.rglob("*.nbi"))


def flip_a_bit_of_the_machine_code(data):
    at = data.find(b"\x7fELF") + 70
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


def test_damaged_files_are_replaced(probe, tmp_path):
    assert finish(probe()) == COMPILED
    for pattern, damage in [("*.nbi", lambda data: data[:100]), ("*.nbc", flip_a_bit_of_the_machine_code)]:
        for file in tmp_path.rglob(pattern):
            file.write_bytes(damage(file.read_bytes()))
        assert [finish(probe()), finish(probe())] == [COMPILED, LOADED]


def test_another_vector_width_and_an_edited_helper(probe, tmp_path):
    assert finish(probe()) == COMPILED
    assert finish(probe(NBCONV_VECTOR_BYTES=16)) == "compiled 4 4\n"
    assert finish(probe()) == LOADED
    tables = tmp_path / "nbconv/core/tables.py"
    tables.write_text(tables.read_text().replace("0 if position < 0 else length - 1", "77"))
    assert finish(probe()) == "compiled 8 77\n"


@pytest.mark.parametrize("source", ["cpu/conv/winograd/transforms.py", "core/program.py"])
def test_an_edit_in_any_folder_that_kernels_use(probe, tmp_path, source):
    assert finish(probe()) == COMPILED
    with (tmp_path / "nbconv" / source).open("a") as file:
        file.write("EDITED = True\n")
    assert finish(probe()) == COMPILED
