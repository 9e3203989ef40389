"""Intake, devices, streams, lifetimes and hand-back. Work is held back, so a missing wait gives a wrong answer."""

import ctypes
import gc
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.ndimage

import nbconv
from nbconv.cuda.runtime import cubins, driver, libraries
from nbconv.cuda.runtime.toolkit import cuda
from tests import reference
from tests.cuda.spying import counted
from tests.helpers import assert_close, normal
from tests.processes import words

jax, torch = pytest.importorskip("jax"), pytest.importorskip("torch")
stand_ins = pytest.importorskip("tests.cuda.stand_ins")

pytestmark = pytest.mark.softgpu

RNG = np.random.default_rng(0)
X, W = normal(RNG, (2, 2, 6), "f4"), normal(RNG, (3, 2, 2), "f4")
Y = reference.conv(X, W)


def on(cupy, device, values):
    with cupy.cuda.Device(device) as gpu:
        array = cupy.asarray(values)
        gpu.synchronize()
    return array


def exported(array, stream):
    return Exporter(array, array.__cuda_array_interface__ | {"stream": stream and stream.ptr}, stream)


class Exporter:
    def __init__(self, array, interface, stream):
        self.__cuda_array_interface__, self.kept = interface, (array, stream)


@pytest.mark.parametrize("device", [0, 1])
def test_cupy_on_each_gpu_and_its_current_stream(cupy, device):
    x, w = on(cupy, device, -X), on(cupy, device, W)
    with cupy.cuda.Device(device):
        stream = cupy.cuda.Stream(non_blocking=True).use()
    try:
        nbconv.conv(x, w)
        with cupy.cuda.Device(device):
            x *= -1
        y = nbconv.conv(x, w)
        assert (type(y), y.device.id, cupy.cuda.Device().id) == (cupy.ndarray, device, 0)
        with cupy.cuda.Device(device):
            assert_close(y.get(), Y)
    finally:
        with cupy.cuda.Device(device):
            stream.synchronize()
            cupy.cuda.Stream.null.use()


def test_two_gpus_are_refused(cupy):
    with pytest.raises(TypeError, match="w is on GPU 0, but x is on GPU 1"):
        nbconv.conv(on(cupy, 1, X), on(cupy, 0, W))


def test_a_layer_follows_its_input_to_each_gpu(cupy):
    layer = nbconv.Conv(W)
    for device in (0, 1, 0):
        assert_close(layer(on(cupy, device, X)).get(), Y)
    assert len(layer._kept) == 2


def test_the_first_use_of_another_gpu_leaves_the_context_alone():
    script = """
        import cupy, nbconv, types
        from cuda.bindings.driver import cuCtxGetCurrent
        with cupy.cuda.Device(1):
            x = cupy.ones((1, 1, 4), "f4")
        cupy.ones(1)
        before = int(cuCtxGetCurrent()[1])
        nbconv.conv(x, x)
        foreign = types.SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
        y = nbconv.conv(foreign, foreign)
        print(before != 0, int(cuCtxGetCurrent()[1]) == before)
    """
    assert words("-c", script) == ["True", "True"]


def test_a_fresh_thread_touches_only_the_datas_gpu(cupy):
    x, w = (exported(on(cupy, 1, values), None) for values in (X, W))

    def run():
        return nbconv.conv(x, w), int(driver.api.cuCtxGetCurrent()[1])

    with ThreadPoolExecutor(1) as pool:
        y, context = pool.submit(run).result()
    assert (context, driver.device_of(y.device_ctypes_pointer.value)) == (0, 1)
    with driver.activated(1):
        assert_close(y.copy_to_host(), Y)


def test_other_streams_are_followed_and_then_follow_without_a_wait(cupy):
    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    x, w = on(cupy, 0, X), on(cupy, 0, -W)
    nbconv.conv(exported(x, first), exported(w, second))
    cupy.cuda.Device().synchronize()
    out = on(cupy, 0, np.zeros(Y.shape, "f4"))
    for _ in range(2):
        with second:
            w *= -1
        with counted() as counts:
            nbconv.conv(exported(x, first), exported(w, second), out=exported(out, first))
        with second:
            w *= -1
        second.synchronize()
        assert_close(out.get(first), Y)
    assert counts["waits"] == 0


def test_a_result_keeps_a_foreign_stream_alive(cupy):
    x = exported(on(cupy, 0, X), cupy.cuda.Stream(non_blocking=True))
    lender, handle = weakref.ref(x), x.__cuda_array_interface__["stream"]
    y = nbconv.conv(x, exported(on(cupy, 0, W), None))
    del x
    gc.collect()
    assert lender() is not None
    assert y.__cuda_array_interface__["stream"] == handle
    assert_close(y.copy_to_host(), Y)


def test_a_result_in_flight_names_its_stream(cupy):
    y = nbconv.conv(cuda.to_device(X), cuda.to_device(W))
    assert y.__cuda_array_interface__["stream"] == driver.LEGACY_STREAM
    with cupy.cuda.Stream(non_blocking=True):
        assert_close(cupy.asarray(y).get(), Y)


def test_numba_arrays_keep_their_stream():
    stream = cuda.stream()
    y = nbconv.conv(*(cuda.to_device(values, stream=stream) for values in (X, W)))
    assert y.stream is stream
    assert_close(y.copy_to_host(), Y)


def test_tables_and_weights_outlast_their_work(cupy, monkeypatch):
    monkeypatch.setattr("nbconv.dispatch.calls._programs", programs := {})
    x, events = on(cupy, 0, X), []
    with cupy.cuda.Stream(non_blocking=True):
        layer = nbconv.Conv(W)
        y = layer(x)
        gc.collect()
        # Softgpu's own free waits, as CUDA's does not promise to, so the order of the calls is what shows it.
        for name in ("cuCtxSynchronize", "cuMemFree"):
            real = getattr(driver.api, name)
            monkeypatch.setattr(driver.api, name, lambda *args, n=name, f=real: (events.append(n), f(*args))[1])
        del layer
        programs.clear()
        gc.collect()
        assert events == ["cuCtxSynchronize", "cuMemFree"] * 2
        assert_close(y.get(), Y)


@pytest.mark.parametrize("library", ["numba", "cupy"])
def test_a_repeated_call_neither_waits_nor_allocates(cupy, library):
    place = cuda.to_device if library == "numba" else cupy.asarray
    x, w, out = place(X), place(W), place(np.zeros((2, 3, 7), "f4"))
    for _ in range(2):
        with counted() as counts:
            nbconv.conv(x, w, padding=1, padding_mode="reflect", out=out)  # which needs a temporary
    assert [counts[name] for name in ("launches", "allocations", "copies", "waits")] == [2, 0, 0, 0]


def test_streams_do_not_share_temporaries(cupy):
    streams, w = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)], exported(on(cupy, 0, W), None)
    models = [libraries.describe("x", exported(on(cupy, 0, X), stream)) for stream in streams]
    first, second, again = (libraries.NUMBA.scratch(model, 0, 64)[1] for model in [*models, models[0]])
    assert first == again != second
    y = nbconv.conv(models[0].owner, w, padding=9, padding_mode="reflect")  # which needs more
    assert_close(y.copy_to_host(), reference.conv(X, W, padding=9, padding_mode="reflect"))


def test_a_second_process_compiles_nothing():
    script = """
        import sys, cupy, nbconv, nbconv.cuda.runtime.kernels as kernels
        if sys.argv[1:]:
            kernels.Kernel.compiled = None
        x = cupy.ones((1, 1, 4), "f4")
        print(nbconv.conv(x, x).item())
    """
    assert words("-c", script) == words("-c", script, "again") == ["4.0"]


def test_damaged_and_unwritable_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("NBCONV_CUDA_CACHE_DIR", str(tmp_path))
    assert cubins.cached("key", lambda: (b"a\0b", "entry")) == cubins.cached("key", None) == (b"a\0b", "entry")
    (file,) = cubins.folders()[0].iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert cubins.cached("key", lambda: (b"new", "entry")) == cubins.cached("key", None) == (b"new", "entry")
    monkeypatch.setenv("NBCONV_CUDA_CACHE_DIR", str(file))
    assert cubins.cached("key", lambda: (b"unkept", "entry")) == (b"unkept", "entry")


def test_each_toolkit_has_cubins_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("NBCONV_CUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cubins, "_fingerprint", cubins._fingerprint.__wrapped__)
    for version, made, loaded in (((13, 0), b"a", b"a"), ((12, 9), b"b", b"b"), ((13, 0), b"c", b"a")):
        monkeypatch.setattr(cuda.runtime, "get_version", lambda version=version: version)
        assert cubins.cached("key", lambda made=made: (made, "entry"))[0] == loaded


def test_a_capture_is_refused_before_any_work(cupy, monkeypatch):
    # Freeing the tables of other tests' plans would count as waiting.
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})
    gc.collect()
    x, w, stream = on(cupy, 0, X), on(cupy, 0, W), cupy.cuda.Stream(non_blocking=True)
    nbconv.conv(x, w)
    calls = (
        lambda: nbconv.conv(x, w),
        lambda: nbconv.conv(exported(x, None), exported(w, stream)),
        lambda: nbconv.Conv(W)(x),
        lambda: nbconv.avg_pool(x, 2, axes=0, nan_policy="omit"),
        lambda: nbconv.ndimage.uniform_filter(x, 3),
    )
    with stream:
        driver.api.cuStreamBeginCapture(stream.ptr, driver.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        for call in calls:
            with counted() as counts, pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
                call()
            assert (counts["launches"], counts["copies"], counts["waits"]) == (0, 0, 0)
        driver.api.cuStreamEndCapture(stream.ptr)
        assert_close(nbconv.conv(x, w).get(), Y)


@pytest.fixture
def tensors(cupy, monkeypatch):
    """Makes tensors on GPU 1, and reads them on PyTorch's stream there."""
    with cupy.cuda.Device(1):
        stream, memory = cupy.cuda.Stream(non_blocking=True), {}

    def make(values):
        array = on(cupy, 1, values)
        memory[array.data.ptr] = array
        return stand_ins.tensor_over(array)

    def empty(shape, dtype, device):
        assert device == stand_ins.Tensor.device
        return make(torch.zeros(shape, dtype=dtype).numpy())

    def read(tensor):
        with cupy.cuda.Device(1):
            return memory[tensor.data_ptr()].get(stream)

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "current_stream", {1: SimpleNamespace(cuda_stream=stream.ptr)}.__getitem__)
    yield SimpleNamespace(make=make, read=read)
    stream.synchronize()


def test_torch(tensors):
    x = tensors.make(np.repeat(X, 2, -1))[..., ::2]
    y = nbconv.conv(x, tensors.make(W))
    assert type(y) is stand_ins.Tensor
    assert_close(tensors.read(y), Y)
    version = y._version
    assert nbconv.conv(x, tensors.make(-W), out=y) is y
    assert y._version > version
    assert_close(tensors.read(y), -Y)


def test_a_lazily_conjugated_tensor_is_resolved(tensors):
    x = X * np.complex64(1 + 2j)
    described = libraries.describe("x", torch.from_numpy(x).as_subclass(stand_ins.Tensor).conj())
    np.testing.assert_array_equal(described.outline(), x.conj())  # This one lies on the host.


def test_tensors_that_require_grad(tensors):
    x, w = tensors.make(X), tensors.make(W).requires_grad_()
    y = nbconv.conv(x, w)
    assert y.requires_grad
    assert_close(tensors.read(y), Y)
    with pytest.raises(TypeError, match="w requires grad"):
        nbconv.Conv(w)


def test_bfloat16_is_computed_in_float32(tensors, monkeypatch):
    def on_gpu(values):
        bits = torch.from_numpy(values).bfloat16().view(torch.int16)
        return tensors.make(bits.numpy()).view(torch.bfloat16)

    def on_host(tensor):
        return torch.from_numpy(tensors.read(tensor)).view(torch.bfloat16).float().numpy()

    # The casts are PyTorch's own kernels.
    monkeypatch.setattr(stand_ins.Tensor, "float", lambda tensor: tensors.make(on_host(tensor)))
    monkeypatch.setattr(stand_ins.Tensor, "bfloat16", lambda tensor: on_gpu(tensors.read(tensor)))
    x, w = on_gpu(X), on_gpu(W)
    y = nbconv.conv(x, w)
    assert y.dtype is torch.bfloat16
    np.testing.assert_allclose(on_host(y), reference.conv(on_host(x), on_host(w)), rtol=2**-8)
    for refusing in (nbconv.Conv(W), nbconv.ndimage.laplace):
        with pytest.raises(TypeError, match="must hold"):
            refusing(x)


def test_filters_of_tensors(tensors):
    x = tensors.make(X)
    y = nbconv.ndimage.sobel(x)
    assert type(y) is stand_ins.Tensor
    assert_close(tensors.read(y), scipy.ndimage.sobel(X))
    version = x._version
    assert nbconv.ndimage.laplace(x, output=x) is x
    assert x._version > version
    assert_close(tensors.read(x), scipy.ndimage.laplace(X))
    with pytest.raises(TypeError, match="input requires grad"):
        nbconv.ndimage.sobel(x.requires_grad_())


def test_a_shape_has_no_say_in_the_library(cupy, tensors):
    dy = Y.astype("f4")
    dx = nbconv.conv_backward(tensors.make(dy), X.shape, on(cupy, 1, W), wrt="x").x
    assert type(dx) is stand_ins.Tensor
    assert_close(tensors.read(dx), reference.conv_backward(dy, X, W)[0])


@pytest.fixture
def jax_array(cupy, monkeypatch):
    placed, defaults = namedtuple("Device", "local_hardware_id")(1), []

    def empty(shape, dtype, device):
        assert defaults.pop() == device == placed
        return stand_ins.JaxArray(on(cupy, 1, np.zeros(shape, jax.dtypes.canonicalize_dtype(dtype))), device)

    monkeypatch.setattr(jax.numpy, "empty", empty)
    monkeypatch.setattr(jax, "default_device", lambda device: defaults.append(device) or cupy.cuda.Device(1))
    return lambda values: stand_ins.JaxArray(on(cupy, 1, values), placed)


def test_jax(cupy, jax_array):
    x = jax_array(X)
    y = nbconv.conv(x, jax_array(W))
    assert y.devices() == x.devices()
    with cupy.cuda.Device(1):  # JAX's streams wait for no other.
        assert_close(y.values.get(cupy.cuda.Stream(non_blocking=True)), Y)
    with pytest.raises(ValueError, match="out is read-only"):
        nbconv.conv(x, jax_array(W), out=y)


def test_filters_of_jax_arrays(jax_array):
    y = nbconv.ndimage.sobel(jax_array(X))
    assert_close(y.values.get(), scipy.ndimage.sobel(X))
    with pytest.raises(ValueError, match="output is read-only"):
        nbconv.ndimage.sobel(jax_array(X), output=y)


def test_jax_without_64_bit_types(jax_array):
    with jax.enable_x64(False):
        _, indices = nbconv.max_pool(jax_array(X), 6, return_indices=True)
    np.testing.assert_array_equal(indices.values.get(), X.argmax(-1, keepdims=True).astype("i4"), strict=True)


@pytest.mark.parametrize("shape", [(), (3, 2)])
def test_real_jax_lends_fresh_buffers_of_full_width(shape):
    """On its CPU device, which shares this interface with its GPUs."""
    model = SimpleNamespace(owner=jax.numpy.ones(1))
    with jax.enable_x64(False):
        (first, address), (_, other) = [libraries._JAX.empty(model, 0, shape, np.dtype("i8")) for _ in range(2)]
        assert (first.dtype, address != other) == ("i8", True)
        ctypes.memmove(address, np.full(shape, 7).tobytes(), first.nbytes)
        np.testing.assert_array_equal(libraries._JAX.finished(first), np.full(shape, 7, "i4"), strict=True)
