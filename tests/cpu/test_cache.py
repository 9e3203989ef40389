"""Finding kernels in the package and in the cache. It is tried on a copy of the package, with a few small kernels."""

import shutil

import pytest

from nbconv.cpu.targets import HOST, LEVELS, Target
from nbconv.cpu.tuning import KIND
from tests.processes import ROOT, finish, start

PROBE = """
import numpy as np
from nbconv.core.shapes import REPLICATE
from nbconv.core.tables import border_source
from nbconv.cpu.jit import objects
from nbconv.cpu.jit.compiler import Thread, Worker, inlined
from nbconv.cpu.jit.records import Reals, Record
from nbconv.cpu.jit.simd import lane_count
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.runtime.threads import pool

helper = inlined(border_source)

class Job(Record):
    out: Reals

@Worker
def probe(job: Job, thread: Thread, task: int) -> None:
    job.out[task] = helper(min(task, 1) * 9, 5, REPLICATE) if task else lane_count(job.out)

compiled, compile_it = [], objects.Object.translated
objects.Object.translated = lambda each: compiled.append(each.function.__name__) or compile_it(each)
pool.pacer.allows_threads = lambda *times: True
out, steps = np.zeros(2, "f4"), Steps(0, np.dtype("f4"))
steps.launch(probe, Job(out=out), Workload(2, 1e6, 0, 0))
steps.run([], None)
print(*sorted(compiled), *out.astype(int))
"""
SHIP = """
from nbconv.cpu import ahead
from nbconv.cpu.runtime import driver
ahead.every_object = lambda: [driver.DRIVE, driver.WALKER, driver.FORK]
ahead.ship()
"""
COMPILED, LOADED = "drive fork probe walk 8 4\n", "8 4\n"


@pytest.fixture
def probe(tmp_path):
    shutil.copytree(ROOT / "nbconv", tmp_path / "nbconv", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "probe.py").write_text(PROBE)
    defaults = {"NUMBA_CACHE_DIR": tmp_path / "cache", "NBCONV_VECTOR_BYTES": 32, "NUMBA_NUM_THREADS": 2}
    defaults["PYTHONPATH"] = tmp_path

    def run(before="", **environment):
        return start("-c", f"{before}\nimport probe", folder=tmp_path, **defaults | environment)

    return run


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_six_processes_start_on_an_empty_cache(probe, tmp_path):
    assert [finish(process).split()[-2:] for process in [probe() for _ in range(6)]] == [["8", "4"]] * 6
    assert finish(probe()) == LOADED
    assert len(list((tmp_path / "cache").rglob("*"))) == 1 + 4


def test_no_writable_folder_or_a_full_disk(probe, tmp_path):
    full = "import resource, sys; sys.dont_write_bytecode = True; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))"
    assert finish(probe(full)) == COMPILED
    assert not files(tmp_path / "cache")
    # Files stand where the folders would be, because permissions do not bind root.
    for blocked in ("home", "nbconv/__pycache__"):
        (tmp_path / blocked).touch()
    assert finish(probe(NUMBA_CACHE_DIR="", XDG_CACHE_HOME=tmp_path / "home")) == COMPILED
    assert finish(probe(NUMBA_CACHE_DIR="", XDG_CACHE_HOME=tmp_path / "other")) == COMPILED
    assert len(files(tmp_path / "other")) == 4


def test_damaged_and_foreign_files_are_replaced(probe, tmp_path):
    assert finish(probe()) == COMPILED
    cut_short, flipped, *swapped = files(tmp_path / "cache")
    cut_short.write_bytes(cut_short.read_bytes()[:100])
    content = bytearray(flipped.read_bytes())
    content[content.index(b"\x7fELF") + 70] ^= 4
    flipped.write_bytes(content)
    for file, other in zip(swapped, [each.read_bytes() for each in swapped[::-1]], strict=True):
        file.write_bytes(other)
    assert [finish(probe()), finish(probe())] == [COMPILED, LOADED]


def test_other_settings_and_versions_have_files_of_their_own(probe):
    assert finish(probe(NUMBA_OPT=0)) == COMPILED
    assert finish(probe()) == COMPILED
    assert finish(probe(NBCONV_VECTOR_BYTES=16)) == COMPILED.replace("8", "4")
    assert finish(probe("import numba; numba.__version__ += '.1'")) == COMPILED
    assert finish(probe(NUMBA_NUM_THREADS=3)) == LOADED


def test_an_edit_in_any_folder_that_kernels_use(probe, tmp_path):
    assert finish(probe()) == COMPILED
    tables = tmp_path / "nbconv/core/tables.py"
    tables.write_text(tables.read_text().replace("0 if position < 0 else length - 1", "77"))
    assert finish(probe()) == COMPILED.replace("4", "77")
    with (tmp_path / "nbconv/cpu/conv/winograd/transforms.py").open("a") as file:
        file.write("EDITED = True\n")
    assert finish(probe()) == COMPILED.replace("4", "77")


def test_kernels_are_compiled_though_the_jit_is_disabled(probe):
    own_function = "import atexit, numba; atexit.register(lambda: print(type(numba.njit(lambda: 0)).__name__))"
    assert finish(probe(own_function, NUMBA_DISABLE_JIT=1)) == COMPILED + "function\n"


@pytest.mark.skipif(KIND not in LEVELS or not HOST.can_run(LEVELS["avx2"]), reason="needs Linux and AVX2")
def test_a_package_that_holds_kernels(probe, tmp_path):
    finish(start("-c", SHIP, folder=tmp_path, _NBCONV_LEVEL="neon"))
    assert finish(probe(NUMBA_CACHE_DIR=tmp_path / "foreign")) == COMPILED
    finish(start("-c", SHIP, folder=tmp_path, _NBCONV_LEVEL="avx2"))
    assert finish(probe(NUMBA_OPT=0)) == "probe 8 4\n"
    assert finish(probe("import numba; numba.__version__ += '.1'")) == "fork probe 8 4\n"
    assert finish(probe(NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c")) == COMPILED


@pytest.mark.parametrize(
    ("triple", "lacks", "can_run"),
    [
        ("x86_64-pc-linux-gnu", "", True),
        ("x86_64-conda-linux-gnu", "", True),
        ("x86_64-unknown-linux-gnu", "+avx512vl", False),
        ("x86_64-apple-darwin23.1", "", False),
        ("x86_64-pc-windows-msvc", "", False),
        ("i686-unknown-linux-gnu", "", False),
    ],
)
def test_which_machines_can_run_a_level(triple, lacks, can_run):
    level = LEVELS["avx512"]
    features = ",".join(each.replace("+", "-") if each == lacks else each for each in level.features.split(","))
    assert Target(triple, "any", features).can_run(level) == can_run


def test_any_arm_on_linux_can_run_its_level():
    """A container may hide the list of features."""
    assert Target("aarch64-unknown-linux-gnu", "generic", "-sve").can_run(LEVELS["neon"])
    assert not Target("arm64-apple-darwin23.1", "apple-m1", "+neon").can_run(LEVELS["neon"])
