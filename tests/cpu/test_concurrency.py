"""Threads, forks, other thread pools and Ctrl-C, each in a process of its own."""

import os
import signal
import sys

import numpy as np
import pytest

import nbconv
from tests.helpers import normal
from tests.processes import ROOT, finish, start, words
from tests.spies import threads_of_each_drive

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
every_layer = pytest.mark.parametrize("layer", ["omp", "workqueue"])

WORK = """
import hashlib, multiprocessing, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import nbconv

rng = np.random.default_rng(0)
x, w = rng.standard_normal((4, 32, 40, 40), "f4"), rng.standard_normal((32, 32, 3, 3), "f4")
shared = nbconv.Conv(w)

def digest(_=None):
    y = shared(x)
    results = y, *nbconv.conv_backward(y, x, w)[:2], nbconv.max_pool(x, 2)
    return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()

def in_a_fork():
    if os.fork() == 0:
        signal.alarm(600)
        print(digest(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.fixture(scope="module")
def alone():
    return words("-c", WORK + "print(digest())", NUMBA_NUM_THREADS=1)


@every_layer
def test_threads_forks_and_process_pools_give_the_bits_of_one_thread(alone, layer, tmp_path):
    script = """
if __name__ == "__main__":
    with ThreadPoolExecutor(8) as threads:
        print(*threads.map(digest, range(32)), flush=True)
        busy = threads.map(digest, range(32))
        in_a_fork()
        print(*busy, flush=True)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(2) as processes:
            print(*processes.map(digest, range(4)), flush=True)
    import numba
    assert numba.threading_layer() == os.environ["NUMBA_THREADING_LAYER"]
"""
    (tmp_path / "work.py").write_text(WORK + script)
    printed = words(tmp_path / "work.py", NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=5, PYTHONPATH=".")
    assert printed == alone * (32 + 1 + 32 + 8)


@every_layer
def test_beside_pytorch(alone, layer):
    script = """
import torch
torch.set_num_threads(3)
torch.ones(1000, 1000).sin()
in_a_fork()  # as a data loader's worker is: PyTorch's OpenMP threads have run, and ours have not
print(digest(), torch.get_num_threads(), flush=True)
torch.ones(1000, 1000).sin()
print(digest(), flush=True)
in_a_fork()
"""
    assert words("-c", WORK + script, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2) == [
        *alone * 2,
        "3",
        *alone * 2,
    ]


def test_a_fork_while_another_thread_compiles(alone):
    script = """
import threading, time
import nbconv.cpu.program
from numba.core.compiler_lock import global_compiler_lock

def compiling():
    with global_compiler_lock:
        has_begun.set()
        time.sleep(0.5)

has_begun = threading.Event()
threading.Thread(target=compiling).start()
has_begun.wait()
in_a_fork()
"""
    assert words("-c", WORK + script) == alone


def test_set_num_threads_is_honoured():
    script = """
import numba
from nbconv.cpu.runtime import table
from tests.spies import threads_of_each_drive

used = threads_of_each_drive()
table.pool.pacer.allows_threads = lambda *times: True
for count in (1, 3, 4):
    used.clear()
    numba.set_num_threads(count)
    digest()
    print(max(used))
"""
    assert words("-c", WORK + script, NUMBA_NUM_THREADS=4) == ["1", "3", "4"]


def test_ctrl_c_ends_a_call_that_would_take_hours():
    script = """
        import signal, threading, numpy as np, nbconv
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts out ignoring it.
        ones = lambda *shape: np.broadcast_to(np.ones(shape[1:], "f4"), shape)
        run = lambda n: nbconv.conv_backward(ones(n, 64, 510, 510), ones(n, 64, 512, 512), ones(64, 64, 3, 3), wrt="w")
        run(1)
        threading.Timer(0.5, print, ["running"], dict(flush=True)).start()
        try:
            run(10**6)
        except KeyboardInterrupt:
            print("interrupted", run(1).w.min() > 0)
    """
    process = start("-c", script)
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    assert finish(process).split() == ["interrupted", "True"]


@pytest.mark.parametrize(("algorithm", "groups"), [("direct", 1), ("winograd", 1), ("direct", 16)])
def test_slices_and_rounds_do_not_change_the_bits(rng, monkeypatch, algorithm, groups):
    x, w = normal(rng, (37, 16, 181, 130), "f4"), normal(rng, (16, 16 // groups, 3, 3), "f4")
    launches, results, drives = [], [], threads_of_each_drive(monkeypatch.setattr)
    for cycles in (1e12, 1):
        for module in ("runtime.table", "conv.split"):
            monkeypatch.setattr(f"nbconv.cpu.{module}.SLICE_CYCLES", cycles)
        monkeypatch.setattr("nbconv.dispatch.calls._programs", {})
        drives.clear()
        results.append(tuple(nbconv.conv_backward(x, x, w, padding=1, groups=groups, algorithm=algorithm)))
        launches.append(len(drives))
    np.testing.assert_equal(*results)
    assert launches[1] > launches[0]


@every_layer
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_call_from_inside_the_users_own_parallel_loop(layer, is_warm):
    script = f"""
import numba
image = rng.standard_normal((700, 700), "f4")

def total():
    return float(nbconv.ndimage.gaussian_filter(image, 2).sum() + nbconv.conv(x, w).sum())

@numba.njit
def through_python():
    with numba.objmode(result="float64"):
        result = total()
    return result

@numba.njit(parallel=True)
def loop(totals):
    for index in numba.prange(len(totals)):
        totals[index] = through_python()
    return totals

if {is_warm}:
    total()
print(*loop(np.zeros(6)), total())
"""
    totals = words("-c", WORK + script, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2)
    assert totals == totals[-1:] * 7


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="reads /proc")
@pytest.mark.parametrize(("method", "in_parent"), [("fork", False), ("forkserver", False), ("fork", True)])
def test_openmp_that_is_loaded_after_a_fork_keeps_its_threads(method, in_parent, tmp_path):
    pytest.importorskip("torch")
    script = tmp_path / "script.py"
    script.write_text(f"""
import multiprocessing, os, signal

def threads():
    signal.alarm(200)
    import numpy, torch, nbconv
    from nbconv.cpu.runtime.threads import pool
    nbconv.max_pool(numpy.ones((4, 32, 40, 40), "f4"), 2)
    return pool.thread_count(), pool.claim()

if __name__ == "__main__":
    if {in_parent}:
        import torch
        torch.ones(1000, 1000).sum()
    with multiprocessing.get_context("{method}").Pool(1) as processes:
        count, may_share = processes.apply_async(threads).get(200)
    print(count if may_share else 1, min(len(os.sched_getaffinity(0)), 2))
""")
    threads, cores = words(script, NUMBA_THREADING_LAYER="omp", NUMBA_NUM_THREADS=2, PYTHONPATH=ROOT)
    assert threads == ("1" if in_parent else cores)


def test_a_large_node_cuts_work_no_finer_than_a_small_one_can_bear():
    script = """
        import os, numpy as np, nbconv
        os.cpu_count = lambda: int(os.environ["CORES"])
        x, w = np.empty((8, 64, 56, 56), "f4"), np.empty((64, 64, 3, 3), "f4")
        print(nbconv.explain(nbconv.conv_backward, x, x, w, padding=1))
    """
    assert words("-c", script, CORES=192) == words("-c", script, CORES=8)
