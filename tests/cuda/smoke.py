"""The first stage of `make gpu-check`: the versions, then a dense layer and a pool on each library's arrays."""

import subprocess
import sys
import traceback

import numpy as np
import pytest

from tests import backends, reference
from tests.helpers import assert_close, normal


def main():
    subprocess.run([sys.executable, "-m", "nbconv", "info"])
    rng, outcomes = np.random.default_rng(0), []
    x, w = normal(rng, (2, 8, 12, 12), "f4"), normal(rng, (16, 8, 3, 3), "f4")
    for name in (library.values[0] for library in backends.CUDA):
        try:
            gpu = backends.backend_named(name)
            assert_close(gpu.conv(x, w, padding=1), reference.conv(x, w, padding=1))
            np.testing.assert_array_equal(gpu.max_pool(x, 2), x.reshape(2, 8, 6, 2, 6, 2).max((3, 5)))
            outcomes.append("passed")
        except pytest.skip.Exception:
            outcomes.append("not installed with CUDA")
        except Exception:
            traceback.print_exc()
            outcomes.append("failed")
        print(f"{name}: {outcomes[-1]}")
    sys.exit("failed" in outcomes or "passed" not in outcomes)


if __name__ == "__main__":
    main()
