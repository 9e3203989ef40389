"""How long a new process takes to its first result.

Compiling is measured in *yardsticks*, so that machines can be compared. One yardstick is the time of a new process that
compiles and runs one small `prange` loop. Each run is set against the yardsticks just before and after it.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.budgets import Budget

ROOT = Path(__file__).parents[1]
ROUNDS = 3
YARDSTICK = """
import numba, numpy as np
@numba.njit(parallel=True)
def add_one(values):
    for i in numba.prange(len(values)):
        values[i] += 1
add_one(np.zeros(100))
"""
START = "import numpy as np, nbconv; ones = lambda *shape: np.ones(shape, 'f4'); "
LAYER = "nbconv.conv(ones(1, 64, 56, 56), ones(64, 64, 3, 3), padding=1)"
POOL = "nbconv.max_pool(ones(8, 64, 112, 112), 3, stride=2)"
GAUSSIAN = "nbconv.ndimage.gaussian_filter(ones(1024, 1024), 2)"
RESIZE = "nbconv.interpolate(ones(1, 3, 512, 512), (1000, 1000), mode='linear')"
OCTAVE = "nbconv.octave_conv(ones(1, 32, 56, 56), ones(1, 32, 28, 28), nbconv.OctaveWeights.split(ones(64, 64, 3, 3)))"
CALLS = [
    ("a 3x3 layer", LAYER, 6),
    ("a 1x1 layer", "nbconv.conv(ones(1, 64, 56, 56), ones(64, 64, 1, 1))", 6),
    ("`conv` of an image", "nbconv.conv(ones(1024, 1024), ones(5, 5), layout='spatial')", 6),
    ("`max_pool`", POOL, 6),
    ("`gaussian_filter`", GAUSSIAN, 6),
    ("`interpolate`", RESIZE, 6),
    ("`octave_conv`", OCTAVE, 8),
]


def _seconds(script, package=ROOT, cache=None):
    with tempfile.TemporaryDirectory() as empty:
        # An environment made without bytecode would otherwise parse all of Numba at every start.
        environment = os.environ | {"NUMBA_CACHE_DIR": cache or empty, "PYTHONDONTWRITEBYTECODE": ""}
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", script], cwd=package, env=environment, check=True)
        return time.perf_counter() - start


def _in_yardsticks(name, script, limit, package=ROOT):
    yardsticks, times = [_seconds(YARDSTICK)], []
    for _ in range(ROUNDS):
        times.append(_seconds(START + script, package))
        yardsticks.append(_seconds(YARDSTICK))
    ratios = [seconds / statistics.mean(yardsticks[i : i + 2]) for i, seconds in enumerate(times)]
    return Budget(f"{name} ({statistics.median(times):.1f} s)", statistics.median(ratios), limit, "yardsticks")


def measure():
    _seconds(YARDSTICK)  # writes the bytecode
    for name, call, limit in CALLS:
        yield _in_yardsticks(f"From source, empty cache: {name}", call, limit)
    for wheel in sorted(ROOT.glob("dist/*.whl"))[-1:]:
        with tempfile.TemporaryDirectory() as installed:
            subprocess.run(
                [sys.executable, "-m", "pip", "-qq", "install", "--no-deps", "-t", installed, wheel], check=True
            )
            script = "; ".join([LAYER, POOL, GAUSSIAN, RESIZE])
            yield _in_yardsticks("From the wheel, empty cache: four operators", script, 2, installed)
    with tempfile.TemporaryDirectory() as cache:
        _, *warm = (_seconds(START + OCTAVE, cache=cache) for _ in range(ROUNDS + 1))
    yield Budget("From source, warm cache: `octave_conv`", statistics.median(warm), 1.5, "s")
