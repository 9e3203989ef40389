"""Every variant of every kernel, compiled and assembled for real GPUs."""

import pytest

from tests.cuda.assembly import ARCHITECTURES, every_kernel, forms, report

KERNELS = every_kernel()


@pytest.mark.parametrize("name", KERNELS)
def test_machine_code(name):
    rows = list(report([name]))
    assert len(rows) == len(forms(KERNELS[name])) * len(ARCHITECTURES)
    for row in rows:
        assert row["registers"] > 0, row
        assert row["stack"] == row["spills"] == 0, row
        is_long = row["option"] in ("long sum", "long spread")
        assert (row["float64"] > 0) == (row["element"] == "float64" or is_long), row
        assert row["packed"] == row["declared"] > 0, row
        if name == "tiled" and row["element"] == "float32":
            assert row["ffma"] == 8 * row["option"][0], row  # so the loop that was found is the whole step
            assert row["ffma"] >= 0.7 * row["loop"], row
