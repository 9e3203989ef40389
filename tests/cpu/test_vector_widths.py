"""Other vector widths, and what an import loads."""

import pytest

from nbconv.cpu.tuning import VECTOR_BYTES
from tests.processes import words

KERNEL_TESTS = [f"tests/cpu/test_{name}.py" for name in ("conv_kernels", "winograd", "memory_safety")]
KERNEL_TESTS += [f"tests/api/test_{name}.py" for name in ("octave", "operators")]
# These two algorithms have no vector code of their own.
ONLY_KERNELS = [*KERNEL_TESTS, "-k", "not fft and not (im2col and test_conv_kernels)"]


NARROWER, WIDER = sorted({16, 32, 64} - {VECTOR_BYTES})


@pytest.mark.parametrize("width", [WIDER, pytest.param(NARROWER, marks=pytest.mark.slow)])
def test_kernels_at_another_vector_width(width):
    script = "import sys, pytest, nbconv.cpu.tuning as t; print(t.VECTOR_BYTES); sys.exit(pytest.main(sys.argv[1:]))"
    printed = words("-c", script, "-q", "-p", "no:cacheprovider", *ONLY_KERNELS, NBCONV_VECTOR_BYTES=width)
    assert printed[0] == str(width)


def test_importing_loads_no_heavy_library():
    script = "import sys, nbconv; print(*{'numba', 'scipy', 'torch', 'jax', 'dask'} & set(sys.modules))"
    assert words("-c", script) == []
