"""The floors of the optional libraries."""

import re
import tomllib

import pytest

from nbconv.dispatch import versions
from tests.processes import ROOT, python

DASK, LABELLED = "dask.array.ones((1, 1, 4))", "xarray.DataArray(np.ones((1, 1, 4)))"
CALLS = {
    "torch": [
        "import nbconv.nn",
        "nbconv.avg_pool(torch.ones(1, 1, 4), 2)",
        "nbconv.avg_pool(torch.ones(4), 2, axes=0)",
        "nbconv.ndimage.laplace(torch.ones(4))",
    ],
    "jax": ["jax.jit(lambda x: nbconv.avg_pool(x, 2))(np.ones((1, 1, 4)))"],
    "dask.array": [
        f"nbconv.avg_pool({DASK}, 2)",
        f"nbconv.avg_pool({DASK}, 2, axes=2)",
        f"nbconv.ndimage.laplace({DASK})",
    ],
    "xarray": [f"nbconv.avg_pool({LABELLED}, 2)", f"nbconv.ndimage.laplace({LABELLED})"],
}


def test_the_extras_declare_the_floors_that_are_checked():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name: extras[name][0].partition(">=")[2] for name in versions.FLOORS} == versions.FLOORS


@pytest.mark.parametrize("module", CALLS)
def test_every_way_in_names_the_floor(module):
    library = module.partition(".")[0]
    script = f"""
        import numpy as np, nbconv, {module}
        {library}.__version__ = "0.1.9"
        for call in {CALLS[module]}:
            try:
                exec(call)
            except ImportError as error:
                print(error)
    """
    message = f"nbconv needs {library} {versions.FLOORS[library]} or later, but 0.1.9 is installed"
    assert python("-c", script).count(message) == len(CALLS[module])


def test_versions_are_compared_as_numbers(monkeypatch):
    monkeypatch.setitem(versions.FLOORS, "pytest", "2.10")
    for version in ("2.10.0", "2.10.0a0+git1234", "2.100.0+cpu", "10.0"):
        monkeypatch.setattr(pytest, "__version__", version)
        versions.require.__wrapped__("pytest")
    monkeypatch.setattr(pytest, "__version__", "2.9.11")
    with pytest.raises(ImportError, match=r"but 2\.9\.11 is"):
        versions.require.__wrapped__("pytest")


def test_pytorchs_private_names_stand_in_one_file():
    private = re.compile(r"""\b(torch|forward_ad|"torch"\])(\.[a-z_]+)*\._[A-Za-z]""")
    files = [path.name for path in (ROOT / "nbconv").rglob("*.py") if private.search(path.read_text())]
    assert files == ["torch_internals.py"]
