"""Intake, the choice of device and stream, and hand-back, with stand-ins for each library's arrays."""

import ctypes
import sys
from collections import namedtuple
from contextlib import contextmanager
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch

import nbconv
from nbconv.cuda.runtime import driver, libraries
from tests import reference
from tests.backends import ON_A_GPU, backend_named
from tests.cuda import stand_ins
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.skipif(ON_A_GPU, reason="the stand-ins lie in host memory")

RNG = np.random.default_rng(0)
X, W = normal(RNG, (2, 2, 12), "f4")[..., ::2], normal(RNG, (3, 2, 2), "f4")
Y = reference.conv(X, W)


@pytest.fixture(autouse=True)
def events(monkeypatch):
    """Each launch and wait, with its device and stream. Both must happen while that device is current."""
    backend_named("numba")
    found, active, launch = [], [], driver.launch

    @contextmanager
    def activated(device):
        active.append(device)
        yield
        active.pop()

    def note(what, device, stream):
        assert active[-1] == device
        found.append((what, device, stream))

    def launch_and_note(kernel, grid, device, stream, job):
        note("launch", device, stream)
        launch(kernel, grid, device, stream, job)

    def upload(values, device, stream):
        assert active[-1] == device
        return driver.cuda.to_device(values)

    monkeypatch.setattr(driver, "activated", activated)
    monkeypatch.setattr(driver, "launch", launch_and_note)
    monkeypatch.setattr(driver, "upload", upload)
    monkeypatch.setattr(driver, "synchronize", lambda device, stream: note("wait", device, stream))
    return found


@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", module := stand_ins.cupy_module({0: 0, 1: 77}))
    return module


@pytest.fixture
def tensor(monkeypatch):
    def empty(shape, dtype, device, allocate=torch.empty):
        assert device == stand_ins.Tensor.device
        return allocate(shape, dtype=dtype).as_subclass(stand_ins.Tensor)

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=50 + device.index))
    return lambda values: torch.from_numpy(values).as_subclass(stand_ins.Tensor)


def values_of(tensor):
    return tensor.as_subclass(torch.Tensor).detach().numpy()


@pytest.fixture
def jax_array(monkeypatch):
    monkeypatch.setattr(jax.numpy, "empty", stand_ins.jax_empty)
    device = namedtuple("Device", "local_hardware_id")(3)
    return lambda values: stand_ins.JaxArray(values, device)


def exported(values, stream):
    return SimpleNamespace(__cuda_array_interface__=stand_ins.interface(values, stream=stream))


@pytest.mark.parametrize(("device", "stream"), [(0, driver.LEGACY_STREAM), (1, 77)])
def test_cupy(cupy, events, device, stream):
    y = nbconv.conv(cupy.ndarray(X, device), cupy.ndarray(W, device))
    assert (type(y), y.device.id) == (cupy.ndarray, device)
    assert_close(y.values, Y)
    assert events == [("launch", device, stream)]


def test_two_gpus_are_refused(cupy, events):
    with pytest.raises(TypeError, match="w is on GPU 0, but x is on GPU 1"):
        nbconv.conv(cupy.ndarray(X, 1), cupy.ndarray(W, 0))
    assert not events


def test_a_layer_follows_its_input_to_each_gpu(cupy, events):
    layer = nbconv.Conv(W)
    for device in (0, 1, 0):
        assert_close(layer(cupy.ndarray(X, device)).values, Y)
    assert [device for _, device, _ in events] == [0, 1, 0]
    assert len(layer._kept) == 2


def test_torch(tensor, events):
    y = nbconv.conv(tensor(X), tensor(W))
    assert type(y) is stand_ins.Tensor
    assert_close(values_of(y), Y)
    assert events == [("launch", 1, 51)]
    version = y._version
    assert nbconv.conv(tensor(X), tensor(-W), out=y) is y
    assert y._version > version
    assert_close(values_of(y), -Y)


def test_a_lazily_conjugated_tensor(tensor):
    x = X * np.complex64(1 + 2j)
    assert_close(values_of(nbconv.conv(tensor(x).conj(), tensor(W))), reference.conv(x.conj(), W))


def test_tensors_that_require_grad(tensor):
    x, w = tensor(X), tensor(W).requires_grad_()
    y = nbconv.conv(x, w)
    assert y.requires_grad
    assert_close(values_of(y), Y)
    with pytest.raises(TypeError, match="w requires grad"):
        nbconv.Conv(w)
    with pytest.raises(TypeError, match="x must hold"):
        nbconv.conv(x.to(torch.bfloat16), w.detach())


def test_jax(jax_array, events):
    x = jax_array(X)
    y = nbconv.conv(x, jax_array(W))
    assert y.devices() == x.devices()
    assert_close(y.values, Y)
    assert events == [("launch", 3, driver.LEGACY_STREAM), ("wait", 3, driver.LEGACY_STREAM)]
    with pytest.raises(ValueError, match="out is read-only"):
        nbconv.conv(x, jax_array(W), out=y)


def test_jax_without_64_bit_types(jax_array):
    with jax.enable_x64(False):
        _, indices = nbconv.max_pool(jax_array(X), 6, return_indices=True)
    np.testing.assert_array_equal(indices.values, X.argmax(-1, keepdims=True).astype("i4"), strict=True)


@pytest.mark.parametrize("shape", [(), (3, 2)])
def test_real_jax_lends_fresh_buffers_of_full_width(shape):
    """On its CPU device, which shares this interface with its GPUs."""
    model = SimpleNamespace(owner=jax.numpy.ones(1))
    with jax.enable_x64(False):
        (first, address), (_, other) = [libraries._JAX.empty(model, 0, shape, np.dtype("i8")) for _ in range(2)]
        assert (first.dtype, address != other) == ("i8", True)
        ctypes.memmove(address, np.full(shape, 7).tobytes(), first.nbytes)
        np.testing.assert_array_equal(libraries._JAX.finished(first), np.full(shape, 7, "i4"), strict=True)


def test_numba_arrays_keep_their_stream(events):
    stream = SimpleNamespace(handle=9)
    x, w = (driver.cuda.to_device(values.copy()).bind(stream) for values in (X, W))
    y = nbconv.conv(x, w)
    assert y.stream is stream
    assert_close(y.copy_to_host(), Y)
    assert events == [("launch", 0, 9)]


@pytest.mark.parametrize(
    ("x_stream", "w_stream", "expected"),
    [
        (None, None, [("launch", 0, 1)]),
        (2, None, [("launch", 0, 2)]),
        (5, 5, [("launch", 0, 5)]),
        (5, 6, [("wait", 0, 6), ("launch", 0, 5), ("wait", 0, 5)]),
    ],
)
def test_the_interfaces_streams(events, x_stream, w_stream, expected):
    assert_close(nbconv.conv(exported(X, x_stream), exported(W, w_stream)).copy_to_host(), Y)
    assert events == expected


def test_a_shape_has_no_say_in_the_library(cupy, tensor, events):
    dy = Y.astype("f4")
    dx = nbconv.conv_backward(tensor(dy), X.shape, cupy.ndarray(W, 1), wrt="x").x
    assert type(dx) is stand_ins.Tensor
    assert_close(values_of(dx), reference.conv_backward(dy, X, W)[0])
    assert events == [("wait", 1, 77), ("launch", 1, 51), ("wait", 1, 51)]
