"""`Plan.run`, from Python and inside Numba's functions."""

import numba
import numpy as np
import pytest

import nbconv
from tests.backends import CUDA, backend_named
from tests.graph.compositions import assert_same
from tests.helpers import normal
from tests.operators import read_only, unaligned
from tests.spies import threads_of_each_drive

STENCIL = np.array([[0, 0.1, 0], [0.1, 0.6, 0.1], [0, 0.1, 0]])


def plain_step(u):
    return nbconv.conv(u, STENCIL, padding=1, padding_mode="circular", layout="spatial") + 0.01 * u * (1 - u)


step = nbconv.fuse(plain_step)


@numba.njit
def run_compiled(plan, u, v):
    plan.run(u, v)


@numba.njit
def solve(plan, u, v, count):
    for _ in range(count):
        plan.run(u, v)
        plan.run(v, u)


@numba.njit(parallel=True)
def run_each(plan, us, vs):
    for i in numba.prange(len(us)):
        plan.run(us[i], vs[i])


RUNNERS = pytest.mark.parametrize("run", [nbconv.Plan.run, run_compiled], ids=["python", "njit"])


@pytest.mark.parametrize("shape", [(9, 14), (500, 600)])
def test_a_solver(rng, shape):
    want = u = rng.random(shape)
    for _ in range(6):
        want = plain_step(want)
    solve(step.plan(u), u, np.empty_like(u), 3)
    assert_same(u, want)


def test_inside_prange_it_stays_on_the_calling_thread(rng, monkeypatch):
    us, vs = rng.random((6, 500, 600)), np.empty((6, 500, 600))
    plan = step.plan(us[0])
    drives = threads_of_each_drive(monkeypatch.setattr)
    run_each(plan, us, vs)
    assert not drives
    assert_same(list(vs), list(map(plain_step, us)))
    run_compiled(plan, us[0], vs[0])
    assert drives


def test_without_the_gil_and_as_a_closed_over_plan(rng):
    u, v = rng.random((500, 600)), np.empty((500, 600))
    plan = step.plan(u)
    numba.njit(nogil=True)(lambda u, v: plan.run(u, v))(u, v)
    assert_same(v, plain_step(u))


@RUNNERS
def test_arrays_that_do_not_fit_are_refused_and_nothing_is_written(rng, run):
    memory = rng.random((2, 6, 8))
    (u, v), plan = memory, step.plan(memory[0])
    before, overlapping = memory.copy(), memory.reshape(12, 8)[5:11]
    for error, words, arrays in [
        (ValueError, "shape", (u[:5], v)),
        (ValueError, "shape", (u, v[:5])),
        (ValueError, "strides", (u[::-1], v)),
        (ValueError, "align", (unaligned(u), v)),
        (TypeError, "dtype", (u, v.view("i8"))),
        (ValueError, "read-only", (u, read_only(v))),
        (ValueError, "overlaps", (u, u)),
        (ValueError, "overlaps", (u, overlapping)),
    ]:
        with pytest.raises(error, match=words):
            run(plan, *arrays)
    with pytest.raises(TypeError, match="run takes"):
        run(nbconv.fuse(lambda a, b: a + b).plan(u, u), u, v)
    assert np.array_equal(memory, before)


def test_inside_prange_a_misfit_is_an_error_too(rng):
    us, vs = rng.random((4, 6, 8)), np.zeros((4, 6, 9))
    with pytest.raises((ValueError, SystemError)):
        run_each(step.plan(us[0]), us, vs)
    assert not vs.any()


NEEDING_PYTHON = {
    "FFT": lambda x: nbconv.conv(x, np.hanning(201)[:, None] * np.hanning(99), layout="spatial"),
    "BLAS": lambda x: nbconv.gemm(np.broadcast_to(x, (20, *x.shape)).reshape(-1, 400), x[:4], trans_b=True),
    "a weight gradient": lambda x: (
        nbconv.conv_backward(*[x.reshape(3, 32, 25, 50)] * 2, (np.ones((32, 32, 3, 3), "f4")), padding=1).w
    ),
    "faint weights": lambda x: nbconv.conv(x, np.array([[1e-6, 1.0]]), layout="spatial", nan_policy="omit"),
    "indices": lambda x: nbconv.max_unpool(*nbconv.max_pool(x[None], 2, return_indices=True), 400),
}


@pytest.mark.parametrize("name", NEEDING_PYTHON)
def test_steps_that_would_need_python_have_native_forms(rng, name):
    xs, function = normal(rng, (1, 300, 400), "f4"), NEEDING_PYTHON[name]
    want = function(xs[0]).reshape(2, -1)
    ys = np.empty((1, *want.shape), want.dtype)
    run_each(nbconv.fuse(lambda x: function(x).reshape(2, -1)).plan(xs[0]), xs, ys)
    assert_same(ys[0], want)


@RUNNERS
def test_a_bad_index_is_refused(run):
    indices, y = np.array([[0, 3]]), np.zeros((1, 4))
    plan = nbconv.fuse(lambda indices: nbconv.max_unpool(np.ones((1, 2)), indices, (1, 4), layout="spatial")).plan(
        indices
    )
    with pytest.raises(ValueError, match="indices"):
        run(plan, indices + 1, y)
    assert not y.any()


@pytest.mark.parametrize("library", CUDA)
def test_a_plan_for_a_gpu_runs_from_python(rng, library):
    gpu, u = backend_named(library), rng.random((9, 14))
    on_gpu, result = gpu.place(u), gpu.place(np.zeros_like(u))
    plan = step.plan(on_gpu)
    plan.run(on_gpu, result)
    assert_same(gpu.fetch(result), plain_step(u))
    with pytest.raises(ValueError, match="overlaps"):
        plan.run(on_gpu, on_gpu)
    with pytest.raises(TypeError, match="on a GPU"):
        plan.run(u, u.copy())
