"""Threads, forks, vector widths and the compile cache: mostly in processes of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numba
import numpy as np
import pytest

import nbconv
from nbconv.cpu.target import VECTOR_BYTES
from tests.helpers import normal

ROOT = Path(__file__).parent.parent
KERNEL_TESTS = ["tests/test_conv_kernels.py", "tests/test_octave.py", "tests/test_operators.py"]


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("width", sorted({16, 32, 64} - {VECTOR_BYTES}))
def test_kernels_at_another_vector_width(width):
    script = "import sys, pytest, nbconv.cpu.target as t; print(t.VECTOR_BYTES); sys.exit(pytest.main(sys.argv[1:]))"
    output = python("-c", script, "-q", "-p", "no:cacheprovider", *KERNEL_TESTS, NBCONV_VECTOR_BYTES=str(width))
    assert output.startswith(f"{width}\n")


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_any_thread_count_gives_the_same_bits(rng, algorithm):
    weights = nbconv.OctaveWeights.split(normal(rng, (70, 40, 3, 3), "f4"), normal(rng, 70, "f4"))
    inputs = normal(rng, (3, 20, 50, 61), "f4"), normal(rng, (3, 20, 25, 31), "f4")
    results, most = [], numba.get_num_threads()
    try:
        for threads in (1, most, most):
            numba.set_num_threads(threads)
            ys = nbconv.octave_conv(*inputs, weights, algorithm=algorithm)
            results.append((ys, tuple(nbconv.octave_conv_backward(ys, *inputs, weights, algorithm=algorithm))))
    finally:
        numba.set_num_threads(most)
    np.testing.assert_equal(results[1:], [results[0]] * 2)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_concurrent_callers_and_a_fork(layer):
    script = """
        import os
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, nbconv

        rng = np.random.default_rng(0)
        x, w = rng.standard_normal((4, 32, 40, 40), "f4"), rng.standard_normal((32, 32, 3, 3), "f4")
        want = nbconv.conv(x, w)
        same = lambda _: np.array_equal(nbconv.conv(x, w), want)
        with ThreadPoolExecutor(8) as pool:
            print(all(pool.map(same, range(64))), flush=True)
        if os.fork() == 0:
            os._exit(not same(0))
        print(os.wait()[1])
    """
    assert python("-c", textwrap.dedent(script), NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="5").split() == [
        "True",
        "0",
    ]


def test_the_disk_cache_is_used_and_survives_damage(tmp_path):
    script = """
        from numba.core import event
        from nbconv.cpu import compiler, runtime

        with event.install_recorder("numba:run_pass") as passes:
            compiler.compile_driver(runtime._drive, False)
        print("compiled" if passes.buffer else "loaded")
    """

    def start():
        return python("-c", textwrap.dedent(script), NUMBA_CACHE_DIR=str(tmp_path)).strip()

    assert [start(), start()] == ["compiled", "loaded"]
    for file in tmp_path.rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:100])
    assert [start(), start()] == ["compiled", "loaded"]


def test_importing_loads_no_heavy_library():
    script = "import sys, nbconv; print(*{'numba', 'scipy', 'torch', 'jax', 'dask'} & set(sys.modules))"
    assert python("-c", script).split() == []
