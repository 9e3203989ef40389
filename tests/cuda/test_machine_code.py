"""Every variant of every kernel, compiled and assembled for real GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.assembly import ARCHITECTURES, every_kernel

KERNELS = every_kernel()


@pytest.mark.parametrize("name", KERNELS)
def test_machine_code(name):
    done = subprocess.run(
        [sys.executable, "-m", "tests.cuda.assembly", name],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    rows = list(map(json.loads, done.stdout.splitlines()))
    assert len(rows) == len(KERNELS[name].variants) * len(ARCHITECTURES)
    for row in rows:
        assert row["registers"] > 0, row
        assert row["stack"] == row["spills"] == 0, row
        assert (row["float64"] > 0) == (row["element"] == "float64"), row
        assert row["launched"] == row["declared"] != [], row
        if name == "tiled" and row["element"] == "float32":
            assert row["ffma"] == 8 * row["option"], row  # so the loop that was found is the whole step
            assert row["ffma"] >= 0.7 * row["loop"], row
