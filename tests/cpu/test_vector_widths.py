"""Other vector widths and caches, and what an import loads."""

import pytest

from nbconv.cpu.tuning import VECTOR_BYTES, Caches, reported_caches
from tests.processes import words

KERNEL_TESTS = [f"tests/cpu/test_{name}.py" for name in ("conv_kernels", "zero_skipping", "winograd", "memory_safety")]
KERNEL_TESTS += [f"tests/api/test_{name}.py" for name in ("octave", "operators")]
# These two algorithms have no vector code of their own.
ONLY_KERNELS = [*KERNEL_TESTS, "-k", "not (im2col and test_conv_kernels)"]


NARROWER, WIDER = sorted({16, 32, 64} - {VECTOR_BYTES})


OTHER_PROCESSOR = """
import sys, pytest
from nbconv.cpu import tuning
tuning.TUNING = tuning.TUNING._replace(caches=tuning.Caches(48 << 10, 1280 << 10))
print(tuning.VECTOR_BYTES)
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.parametrize("width", [WIDER, pytest.param(NARROWER, marks=pytest.mark.slow)])
def test_kernels_at_another_vector_width(width):
    printed = words("-c", OTHER_PROCESSOR, "-q", "-p", "no:cacheprovider", *ONLY_KERNELS, NBCONV_VECTOR_BYTES=width)
    assert printed[0] == str(width)


@pytest.mark.parametrize(
    ("first", "second", "sharers", "want"),
    [
        ("48K", "2048K", "00000001,00000001", Caches(48 << 10, 1 << 20)),
        ("128K", "16384K", "1", Caches(64 << 10, 2 << 20)),
        ("0K", "0K", "0", Caches(32 << 10, 256 << 10)),
        ("", "1024K", "1", Caches()),
    ],
)
def test_the_caches_that_linux_lists(tmp_path, first, second, sharers, want):
    assert reported_caches(tmp_path) == Caches()
    for number, cache in enumerate([(1, "Data", first), (1, "Instruction", "40K"), (2, "Unified", second)]):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, text in zip(("level", "type", "size", "shared_cpu_map"), (*cache, sharers), strict=True):
            (folder / name).write_text(f"{text}\n")
    assert reported_caches(tmp_path) == want


def test_importing_loads_no_heavy_library():
    script = "import sys, nbconv; print(*{'numba', 'scipy', 'torch', 'jax', 'dask'} & set(sys.modules))"
    assert words("-c", script) == []
