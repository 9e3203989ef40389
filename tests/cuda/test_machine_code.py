"""Every variant of every kernel, compiled and assembled for real GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.assembly import ARCHITECTURES, every_kernel, forms

KERNELS = every_kernel()


@pytest.mark.parametrize("name", KERNELS)
def test_machine_code(name):
    done = subprocess.run(
        [sys.executable, "-m", "tests.cuda.assembly", name],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    rows = list(map(json.loads, done.stdout.splitlines()))
    assert len(rows) == len(forms(KERNELS[name])) * len(ARCHITECTURES)
    for row in rows:
        assert row["registers"] > 0, row
        assert row["stack"] == row["spills"] == 0, row
        assert (row["float64"] > 0) == (row["element"] == "float64" or row["option"] in ("long sum", "long spread")), (
            row
        )
        assert row["packed"] == row["declared"] > 0, row
        if name == "tiled" and row["element"] == "float32":
            assert row["ffma"] == 8 * row["option"][0], row  # so the loop that was found is the whole step
            assert row["ffma"] >= 0.7 * row["loop"], row
