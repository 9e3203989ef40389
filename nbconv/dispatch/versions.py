"""The oldest release of each optional library that nbconv works with."""

import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec

# The extras in pyproject.toml declare the same floors, and `make test-versions` runs the tests on them.
FLOORS = {"torch": "2.10", "jax": "0.8", "dask": "2025.5", "xarray": "2025.1.2", "onnx": "1.18"}


def _numbers(version: str) -> list[int]:
    """A pre-release counts as its release, since vendors ship such builds of PyTorch."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


@cache
def require(library: str) -> None:
    """Refuse a release that is too old, before it fails in some obscure way."""
    if find_spec(library) is None:
        raise ModuleNotFoundError(f"this needs {library}; install it with: pip install {library}", name=library)
    found, floor = import_module(library).__version__, FLOORS[library]
    if _numbers(found) < _numbers(floor):
        raise ImportError(
            f"nbconv needs {library} {floor} or later, but {found} is installed; "
            f"upgrade it with: pip install '{library}>={floor}'"
        )
