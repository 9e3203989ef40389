"""Device arrays as they come, `out=`, prepared layers, and what is refused."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nbconv
from nbconv.cuda.runtime import driver
from tests import reference
from tests.backends import backend_named
from tests.cuda.test_kernels import ON_THE_GPU, SMALL, arguments_for, both_ways
from tests.helpers import assert_close, normal
from tests.operators import FORMS, each_array, leaves

pytestmark = pytest.mark.cuda


@pytest.fixture
def numba():
    return backend_named("numba")


class Exported:
    """A copy of a NumPy view, with the same strides and alignment, that has only the CUDA Array Interface."""

    def __init__(self, view, **extra):
        self._view, (self._low, high) = view, np.lib.array_utils.byte_bounds(view)
        self._low -= self._low % 8
        image = np.zeros(high - self._low + 8, np.uint8)
        self._in(image)[...] = view
        self._memory = backend_named("numba").place(image)
        data = self._memory.device_ctypes_pointer.value + view.ctypes.data - self._low, False
        self.__cuda_array_interface__ = view.__array_interface__ | {"data": data, **extra}

    def _in(self, image):
        view = self._view
        return np.ndarray(view.shape, view.dtype, image, view.ctypes.data - self._low, view.strides)

    def fetch(self):
        return self._in(self._memory.copy_to_host())


ODD_FORMS = [form for name, form in FORMS.items() if name != "read-only"]


@pytest.mark.parametrize("number", range(len(ON_THE_GPU)), ids=list(map(str, ON_THE_GPU)))
def test_strided_arrays_match_clean_ones(numba, rng, number):
    """Each array of a call has another form, and the forms rotate from one operator to the next."""
    operator, forms = ON_THE_GPU[number], iter((ODD_FORMS * 20)[number:])

    def exported(value):
        return Exported(next(forms)(value)) if isinstance(value, np.ndarray) else value

    arrays = operator.arrays(rng, "f4", SMALL)
    y, on_device = (
        getattr(numba, operator.name)(**arguments_for(operator, arrays)),
        each_array(exported, arguments_for(operator, arrays)),
    )
    got = getattr(numba, operator.name)(**on_device)
    got_gradients = getattr(numba, f"{operator.name}_backward")(each_array(exported, y), **on_device)
    for result, want in zip(leaves((got, got_gradients)), both_ways(numba, operator, arrays), strict=True):
        assert_close(result, want, want.dtype)
    if isinstance(y, np.ndarray):
        out = exported(np.full_like(y, np.nan))
        assert getattr(nbconv, operator.name)(**on_device, out=out) is out
        assert_close(out.fetch(), y)


def test_a_broadcast_array_and_a_shape_for_x(numba, rng):
    dy, w = np.broadcast_to(normal(rng, (1, 3, 1), "f2"), (2, 3, 4)), normal(rng, (3, 2, 2))
    dx = numba.conv_backward(Exported(dy), (2, 2, 5), w, wrt="x").x
    assert_close(dx, reference.conv_backward(dy, np.zeros((2, 2, 5)), w)[0], "f2")


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
def test_integer_data(gpu, rng, dtype):
    x, w = rng.integers(-(2**63), 2**63 - 1, (1, 2, 6)).astype(dtype), normal(rng, (2, 2, 3))
    assert_close(gpu.conv(x, w), reference.conv(x, w), "f4" if x.itemsize <= 2 else "f8")
    np.testing.assert_array_equal(gpu.max_pool(x, 2), x.reshape(1, 2, 3, 2).max(-1), strict=True)


@pytest.mark.parametrize("operator", ON_THE_GPU, ids=str)
def test_an_empty_batch(gpu, rng, operator):
    arrays = operator.arrays(rng, "f4", (0, *SMALL[1:]))
    results, zeros = both_ways(gpu, operator, arrays), leaves(each_array(np.zeros_like, arrays))
    assert [len(y) for y in results[: -len(zeros)]] in ([0], [0, 0])
    for gradient, want in zip(results[-len(zeros) :], zeros, strict=True):
        np.testing.assert_array_equal(gradient, want, strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f2", "c16"])
def test_gemm_in_place(numba, rng, dtype):
    a, b, c = (normal(rng, shape, dtype) for shape in [(5, 3), (3, 6), (5, 6)])
    beta, held = 2 - 1j if dtype == "c16" else 2, numba.place(c)
    nbconv.gemm(numba.place(a), numba.place(b), held, beta=beta, out=held[:])
    assert_close(numba.fetch(held), reference.wide(a) @ b + beta * reference.wide(c))


def test_a_layer_uploads_its_snapshot_once(gpu, rng, monkeypatch):
    x, w, bias = normal(rng, (1, 2, 6), "f4"), normal(rng, (3, 2, 2)), normal(rng, 3)
    layer, want = nbconv.Conv(gpu.place(w), bias), reference.conv(x, w, bias)
    assert_close(gpu.wrap(layer)(x), want, "f4")
    assert_close(gpu.wrap(layer)(x.astype("f8")), want, "f8")
    assert_close(gpu.wrap(pickle.loads(pickle.dumps(layer)))(x), want, "f4")
    monkeypatch.setattr(driver, "upload", None)
    assert_close(gpu.wrap(layer)(x), want, "f4")


def test_refusals(numba):
    host = np.ones((1, 2, 4, 4))
    x, w = numba.place(host), numba.place(np.ones((2, 2, 3, 3)))
    for call, error, message in [
        (lambda: nbconv.conv(x, host), TypeError, "w is on the host, but x is on GPU 0"),
        (lambda: nbconv.conv(host, w), TypeError, "x is on the host, but w is on GPU 0"),
        (lambda: nbconv.conv(x, w, [1, 2]), TypeError, "bias is on the host"),
        (lambda: nbconv.conv(None, w), TypeError, "x must be an array"),
        (lambda: nbconv.lrn(x, 3, out=host), TypeError, "out is on the host"),
        (lambda: nbconv.lrn(host, 3, out=x), TypeError, "x is on the host, but out is on GPU 0"),
        (lambda: nbconv.Conv(host)(host, out=x), TypeError, "x is on the host"),
        (lambda: nbconv.lrn(x, 3, out=x), ValueError, "out overlaps x"),
        (lambda: nbconv.lrn(x, 3, out=w), ValueError, "out must have shape"),
        (
            lambda: nbconv.lrn(x, 3, out=Exported(host, data=(w.device_ctypes_pointer.value, True))),
            ValueError,
            "read-only",
        ),
        (lambda: nbconv.lrn(Exported(host, mask=x), 3), TypeError, "has a mask"),
        (lambda: nbconv.lrn(Exported(host, typestr="|V8"), 3), TypeError, "x must hold"),
        (lambda: nbconv.conv(x, w, algorithm="fft"), ValueError, "only on the CPU"),
        (lambda: nbconv.conv(x, w, algorithm="winograd"), ValueError, "only on the CPU"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(("bad", "dtype"), [(16, "i8"), (-1, "i2"), (2**64 - 1, "u8")])
def test_a_bad_index_leaves_out_untouched(numba, bad, dtype):
    indices, out = np.zeros((1, 2, 9, 9), dtype), numba.place(np.ones((1, 2, 4, 4)))
    indices[0, 1, 8, 8] = bad
    with pytest.raises(ValueError, match=f"from 0 to 15, flat within one channel; got {bad}"):
        numba.wrap(lambda x, indices: nbconv.max_unpool(x, indices, 4, out=out))(np.zeros(indices.shape), indices)
    assert numba.fetch(out).all()


def test_cuda_is_untouched_until_needed_and_its_absence_is_explained():
    script = """if True:
        import sys, types, nbconv, nbconv.compat.caffe2
        print([name for name in sys.modules if "cuda" in name and "redirector" not in name and name != "cuda"])
        sys.modules["numba_cuda"] = None
        try:
            nbconv.lrn(types.SimpleNamespace(__cuda_array_interface__={}), 3)
        except ImportError as error:
            print(error)
    """
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert output.startswith("[]\n")
    assert "pip install 'nbconv[cuda12]'" in output
