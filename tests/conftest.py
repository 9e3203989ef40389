import gc
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests import backends

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=70, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile("quick")

# The `test` extra installs numba-cuda only on x86-64 Linux, and these tests cannot be imported without it.
collect_ignore = [] if find_spec("numba_cuda") else ["cuda"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_vector_widths.py")  # It is long, so it must not come last.
    for item in items:
        if item.name.startswith("test_example[gpu-"):  # the examples of docs/gpu.md
            item.add_marker(pytest.mark.cuda)
        if item.get_closest_marker("softgpu"):
            item.add_marker(pytest.mark.cuda)
            if not backends.ON_SOFTGPU:
                item.add_marker(pytest.mark.skip(reason="needs tests/softgpu: run `make test-cuda`"))
        if item.get_closest_marker("cuda") and not (backends.ON_A_GPU or backends.ON_SOFTGPU):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA driver: run `make test-cuda`, or `make gpu-check`"))


def pytest_collection_finish():
    """Every full collection would otherwise walk all the tests, and all of PyTorch, JAX and Numba."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture(params=["channels_first", "channels_last"])
def layout(request):
    return request.param


@pytest.fixture(params=backends.ALL)
def backend(request):
    return backends.backend_named(request.param)


@pytest.fixture(params=backends.CUDA)
def gpu(request):
    return backends.backend_named(request.param)
