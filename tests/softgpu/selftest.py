"""Tests softgpu itself: kernels whose answers are known, and planted faults that it must catch.

usage: python selftest.py [WORD]    (WORD keeps the tests whose name contains it)
"""

import contextlib
import ctypes
import math
import os
import resource
import subprocess
import sys
import tempfile
import traceback
import warnings
from importlib.util import find_spec
from pathlib import Path

MODE = os.environ.get("SOFTGPU_MODE")
if not MODE:
    os.environ["SOFTGPU_DEVICES"] = "2"
    run = [sys.executable, Path(__file__).with_name("run")]
    statuses = [
        subprocess.run([*run, *flag, sys.executable, __file__, *sys.argv[1:]]).returncode
        for flag in ([], ["--late"], ["--count"], ["--null"])
    ]
    sys.exit(any(statuses))

import numpy as np  # noqa: E402
from numba import cuda, float32  # noqa: E402
from numpy.testing import assert_allclose, assert_array_equal  # noqa: E402

warnings.filterwarnings("ignore", "Grid size")
TESTS = []


def checked_in(*modes, needs="numba"):
    return lambda function: TESTS.append((function, modes if find_spec(needs) else ()))


@contextlib.contextmanager
def printed():
    """A list that afterwards holds the lines written to the standard error."""
    lines, saved = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            file.seek(0)
            lines += file.read().splitlines()


@contextlib.contextmanager
def caught(words):
    error = None
    with printed() as lines:
        try:
            yield
        except Exception as raised:
            error = raised
    assert "CUDA_ERROR" in str(error), f"the fault was not caught: {error!r}"
    assert words in "\n".join(lines), f"{words!r} is not in {lines}"


def launched(kernel, blocks, threads, out, *arguments):
    arrays = [cuda.to_device(value) if isinstance(value, np.ndarray) else value for value in (out, *arguments)]
    kernel[blocks, threads](*arrays)
    return arrays[0].copy_to_host()


def ramp(size):
    return np.arange(size, dtype="f4")


@cuda.jit
def add(out, x, y, size):
    i = cuda.grid(1)
    if i < size:
        out[i] = x[i] + y[i]


@cuda.jit
def reverse(out, x, waits):
    tile, i = cuda.shared.array(128, float32), cuda.threadIdx.x
    tile[i] = x[cuda.grid(1)]
    if waits:
        cuda.syncthreads()
    out[cuda.grid(1)] = tile[127 - i]


@cuda.jit
def spread(out, x, step):
    """Both the load and the shared accesses are `step` elements apart."""
    tile, i = cuda.shared.array(1024, float32), cuda.threadIdx.x
    tile[i * step] = x[i * step]
    cuda.syncthreads()
    out[i] = tile[(31 - i) * step]


# Right answers


@checked_in("normal", "count")
def vector_add():
    assert_array_equal(launched(add, 8, 128, ramp(1000), ramp(1000), 2 * ramp(1000), 1000), 3 * ramp(1000))


@checked_in("normal", "count")
def shared_memory_and_barrier():
    assert_array_equal(
        launched(reverse, 3, 128, ramp(384), ramp(384), True), ramp(384).reshape(3, 128)[:, ::-1].ravel()
    )


@checked_in("normal", "count")
def shuffles_and_votes():
    @cuda.jit
    def kernel(out, x):
        i = cuda.grid(1)
        total = x[i]
        for step in (16, 8, 4, 2, 1):
            total += cuda.shfl_xor_sync(-1, total, step)
        out[0, i] = total
        out[1, i] = cuda.shfl_up_sync(-1, x[i], 3)
        out[2, i] = cuda.shfl_down_sync(-1, x[i], 3)
        out[3, i] = cuda.shfl_sync(-1, x[i], 7)
        out[4, i] = cuda.popc(cuda.ballot_sync(-1, i % 4 == 0))

    i = np.arange(64)
    lane, sums = i % 32, i.reshape(2, 32).sum(1).repeat(32)
    want = [sums, np.where(lane < 3, i, i - 3), np.where(lane > 28, i, i + 3), i - lane + 7, 0 * i + 8]
    assert_array_equal(launched(kernel, 1, 64, np.zeros((5, 64)), ramp(64)), want)


@checked_in("normal")
def atomics_and_local_memory():
    @cuda.jit
    def kernel(out, x):
        i, mine = cuda.grid(1), cuda.local.array(8, np.int32)
        for j in range(8):
            mine[j] = 7 - j
        cuda.atomic.add(out, mine[x[i]], 1)

    x = np.random.default_rng(0).integers(0, 8, 512)
    assert_array_equal(launched(kernel, 4, 128, np.zeros(8, "i4"), x), np.bincount(7 - x))


@checked_in("normal")
def arithmetic():
    @cuda.jit
    def reals(out, x):
        i = cuda.grid(1)
        out[0, i], out[1, i], out[2, i] = math.exp(x[i]), math.log(x[i]), math.sin(x[i])
        out[3, i], out[4, i], out[5, i] = x[i] ** -x[0], math.sqrt(x[i]), math.floor(x[i]) / x[i]

    @cuda.jit
    def integers(out, x, y):
        i = cuda.grid(1)
        out[0, i], out[1, i], out[2, i] = x[i] // y[i], x[i] % y[i], x[i] * y[i]
        out[3, i], out[4, i], out[5, i] = x[i] >> (i & 63), min(x[i], y[i]), np.int8(x[i])

    for dtype, tolerance in (("f4", 1e-6), ("f8", 1e-14)):
        x = np.linspace(0.75, 20, 64, dtype=dtype)
        want = [np.exp(x), np.log(x), np.sin(x), x ** -x[0], np.sqrt(x), np.floor(x) / x]
        assert_allclose(launched(reals, 1, 64, np.zeros((6, 64), dtype), x), want, tolerance)
    x, y = np.random.default_rng(0).integers(-(2**62), 2**62, (2, 64))
    y >>= np.arange(64) % 50
    want = [x // y, x % y, x * y, x >> np.arange(64), np.minimum(x, y), x.astype("i1")]
    assert_array_equal(launched(integers, 1, 64, np.zeros((6, 64), "i8"), x, y), want)


@checked_in("normal", "late")
def streams_and_events():
    stream, event = cuda.stream(), cuda.event()
    x, out = cuda.to_device(ramp(64), stream), cuda.device_array(64, "f4", stream=stream)
    add[1, 64, stream](out, x, x, 64)
    event.record(stream)
    event.synchronize()
    assert_array_equal(out.copy_to_host(), 2 * ramp(64))


@checked_in("normal")
def huge_allocations_cost_little():
    x = cuda.device_array(2**30 + 32, "f4")[2**30 :]
    x.copy_to_device(ramp(32))
    assert_array_equal(launched(add, 1, 32, ramp(32), x, x, 32), 2 * ramp(32))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**21  # KiB


# Planted faults


@checked_in("normal")
def write_out_of_bounds():
    with caught("writes 4 bytes at offset 400 of an allocation of 400 bytes"):
        launched(add, 1, 128, ramp(100), ramp(128), ramp(128), 101)


@checked_in("normal")
def read_out_of_bounds():
    with caught("reads 4 bytes at offset 400 of an allocation of 400 bytes"):
        launched(add, 1, 128, ramp(128), ramp(100), ramp(128), 101)


@checked_in("normal")
def shared_memory_out_of_bounds():
    with caught("of 4096 bytes of shared memory"):
        launched(spread, 1, 32, ramp(32), ramp(2048), 34)


@checked_in("normal")
def missing_barrier():
    with caught("with no barrier between"):
        launched(reverse, 1, 128, ramp(128), ramp(128), False)


@checked_in("normal")
def missing_barrier_before_reuse():
    @cuda.jit
    def kernel(out, rounds):
        tile, i = cuda.shared.array(64, float32), cuda.threadIdx.x
        for turn in range(rounds):
            tile[i] = turn
            cuda.syncthreads()
            out[i] += tile[63 - i]

    with caught("with no barrier between"):
        launched(kernel, 1, 64, ramp(64), 2)


@checked_in("normal")
def shuffle_that_some_lanes_miss():
    @cuda.jit
    def kernel(out):
        i = cuda.threadIdx.x
        if i < 16:
            out[i] = cuda.shfl_xor_sync(-1, out[i], 1)
        cuda.syncthreads()

    with caught("deadlock"):
        launched(kernel, 1, 32, ramp(32))


def exported(address, size):
    interface = {"version": 3, "data": (address, False), "typestr": "<f4", "shape": (size,)}
    return cuda.from_cuda_array_interface(interface)


@checked_in("normal")
def misaligned_load():
    x = cuda.to_device(ramp(64))
    with caught("misaligned"):
        launched(add, 1, 32, ramp(32), exported(x.__cuda_array_interface__["data"][0] + 2, 32), x, 32)


@checked_in("normal")
def use_after_free():
    x = cuda.to_device(ramp(32))
    stale = exported(x.__cuda_array_interface__["data"][0], 32)
    del x
    cuda.current_context().memory_manager.deallocations.clear()  # Numba frees in batches.
    with caught("a freed allocation"):
        launched(add, 1, 32, ramp(32), stale, stale, 32)


@checked_in("normal")
def unwritten_memory_is_nan():
    assert np.isnan(launched(add, 1, 32, ramp(32), cuda.device_array(32, "f4"), ramp(32), 32)).all()


@checked_in("normal")
def memory_of_another_device():
    with cuda.gpus[1]:
        x = cuda.to_device(ramp(32))
    with caught("of 128 bytes on device 1"):
        launched(add, 1, 32, ramp(32), x, x, 32)


@checked_in("late")
def missing_wait_between_streams():
    for waits in (False, True):
        first, second, event = cuda.stream(), cuda.stream(), cuda.event()
        x, doubled, out = (cuda.to_device(values) for values in (ramp(32), 0 * ramp(32), 0 * ramp(32)))
        add[1, 32, first](doubled, x, x, 32)
        if waits:
            event.record(first)
            event.wait(second)
        add[1, 32, second](out, doubled, x, 32)
        second.synchronize()
        assert_array_equal(out.copy_to_host(), (3 if waits else 1) * ramp(32))


# CuPy, and through it the instructions that Numba does not emit


@checked_in("normal", "late", needs="cupy")
def cupy_arrays_and_streams():
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        y = cupy.asarray(ramp(300))[::-1] * 2
        assert y.sum().get() == 299 * 300
        y += 1
    assert y.get()[-1] == (MODE == "normal")
    stream.synchronize()
    assert y.get()[-1] == 1


def raw(parameters, body, out, *arguments):
    """Runs CUDA C in one warp."""
    import cupy

    arrays = [cupy.asarray(value) if isinstance(value, np.ndarray) else value for value in (out, *arguments)]
    source = f'extern "C" __global__ void kernel({parameters}) {{ int i = threadIdx.x; {body} }}'
    cupy.RawKernel(source, "kernel")((1,), (32,), tuple(arrays))
    return arrays[0].get()


@checked_in("normal", needs="cupy")
def asynchronous_copies():
    body = """
        __shared__ float tile[32];
        unsigned target = __cvta_generic_to_shared(tile + i);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" :: "r"(target), "l"(x + i), "r"(i < 30 ? 4 : 0));
        if (waits) asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        out[i] = tile[31 - i];
    """
    launch = "float *out, float *x, long waits", body, ramp(32), ramp(30)
    assert_array_equal(raw(*launch, 1), [0, 0, *ramp(30)[::-1]])
    with caught("has been waited for"):
        raw(*launch, 0)


@checked_in("normal", needs="cupy")
def tensor_cores_in_tf32():
    body = """
        int g = i / 4, t = i % 4;
        float *top = c + 8 * g + 2 * t, *low = top + 64;
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(top[0]), "+f"(top[1]), "+f"(low[0]), "+f"(low[1])
            : "r"(a[8 * g + t]), "r"(a[8 * g + t + 64]), "r"(a[8 * g + t + 4]), "r"(a[8 * g + t + 68]),
              "r"(b[8 * t + g]), "r"(b[8 * t + g + 32]));
    """
    a, b, c = (np.random.default_rng(rows).integers(-9, 9, (rows, 8)).astype("f4") for rows in (16, 8, 16))
    assert_array_equal(raw("float *c, unsigned *a, unsigned *b", body, c, a, b), a @ b + c)


# Counts


def counted(*launch):
    with printed() as lines:
        launched(*launch)
    return [[float(word) for word in part.split()] for part in lines[-1].split("|")[1:]]


@checked_in("count")
def sectors_and_conflicts():
    assert counted(spread, 1, 32, ramp(32), ramp(1024), 1)[1:] == [[4, 100], [4, 100], [2, 0]]
    assert counted(spread, 1, 32, ramp(32), ramp(1024), 2)[1:] == [[8, 50], [4, 100], [2, 2]]
    assert counted(spread, 1, 32, ramp(32), ramp(1024), 32)[1:] == [[32, 12.5], [4, 100], [2, 62]]


@checked_in("count")
def share_of_multiplications():
    @cuda.jit
    def kernel(out, rounds):
        total = x = out[cuda.threadIdx.x]
        for _ in range(rounds):
            total = total * x + x
        out[cuda.threadIdx.x] = total

    with printed() as lines:
        launched(kernel, 1, 64, np.zeros(64, "f4"), 1000)
    words = lines[-1].split()
    assert abs(float(words[4]) * float(words[6]) / 100 - 2000) < 10


@checked_in("null")
def launches_are_counted_and_do_nothing():
    totals = (ctypes.c_uint64 * 5).in_dll(ctypes.CDLL("libcuda.so.1"), "softgpu_totals")
    before = totals[0]
    assert_array_equal(launched(add, 1, 32, ramp(32), ramp(32), ramp(32), 32), ramp(32))
    assert totals[0] == before + 1


def main(word=""):
    chosen, failed = [function for function, modes in TESTS if MODE in modes and word in function.__name__], 0
    for function in chosen:
        try:
            function()
        except Exception:
            failed += 1
            print(f"FAILED {function.__name__}\n{traceback.format_exc()}", flush=True)
    print(f"{MODE}: {len(chosen) - failed} passed, {failed} failed", flush=True)
    return failed > 0


sys.exit(main(*sys.argv[1:]))
