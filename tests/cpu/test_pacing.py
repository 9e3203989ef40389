"""When launches keep to the calling thread. Times are made up, so nothing here depends on the machine's pace."""

import os
from types import SimpleNamespace

import numba
import numpy as np
import pytest

import nbconv
from nbconv.cpu.jit.records import Place
from nbconv.cpu.runtime import table, tasks
from nbconv.cpu.runtime.pacing import Pacer
from nbconv.cpu.runtime.threads import pool
from tests.processes import words
from tests.spies import threads_of_each_drive


def seconds_for(launches, alone, shared, pacer=None, now=0.0):
    """`shared(n)` is how long launch `n` takes on threads."""
    pacer, start = pacer or Pacer(), now
    for number in range(launches):
        if pacer.allows_threads(now, alone, 0):
            now += shared(number)
            pacer.record(now, alone, shared(number))
        else:
            now += alone
    return now - start


@pytest.mark.parametrize("late", [2e-4, 8e-3, 5e-2])
def test_late_threads_cost_little(late):
    assert seconds_for(50_000, 7e-5, lambda n: late) < 50_000 * 7e-5 / 0.85


def test_stray_delays_do_not_end_the_use_of_threads():
    def shared(number):
        return 1e-2 if number % 1000 == 999 else 5e-5

    assert seconds_for(20_000, 1e-4, shared) == pytest.approx(sum(map(shared, range(20_000))))


def test_threads_that_wake_late_are_kept():
    def shared(number):
        return 4e-3 if number < 5 else 5e-5

    assert seconds_for(2000, 1e-4, shared) == pytest.approx(sum(map(shared, range(2000))))


def test_threads_come_back_when_the_machine_is_free():
    pacer = Pacer()
    busy = seconds_for(100_000, 1e-4, lambda n: 8e-3, pacer)
    assert seconds_for(800_000, 1e-4, lambda n: 5e-5, pacer, busy) < 800_000 * 5e-5 * 1.05


def test_a_long_launch_always_gets_threads():
    pacer = Pacer()
    pacer.record(0, 1e-4, 0.1)
    assert [pacer.allows_threads(0.1, alone, 0) for alone in (1e-4, 0.5)] == [False, True]


@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs two threads")
def test_threads_that_lose_are_noticed_though_they_beat_the_estimate(monkeypatch):
    now = [0.0]

    def timed(self, frame, threads, clock):
        now[0] += (taken := 2e-5 if threads == 1 else 5e-5)
        return taken

    monkeypatch.setattr(table.Table, "_timed", timed)
    monkeypatch.setattr(table, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(pool, "pacer", Pacer())
    worker, job = SimpleNamespace(address=lambda real: 1), Place(slot=0, offset=0)
    launch = table.Launch(worker, job, tasks.Workload(10, 10_000, 0, 0), np.dtype("f4"))
    steps = table.Table([launch], 0, ({}, 0), False)
    for _ in range(100_000):
        steps._share(steps._legs[0], None)
    assert now[0] < 100_000 * 2e-5 / 0.85


@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs two threads")
@pytest.mark.parametrize("place", ["claim", "thread_count", "release"])
def test_ctrl_c_at_any_step_leaves_the_threads_usable(monkeypatch, place):
    x, usual = np.ones((8, 8, 200, 200), "f4"), getattr(pool, place)

    def interrupted():
        if place == "claim":
            usual()
        raise KeyboardInterrupt

    monkeypatch.setattr(pool.pacer, "allows_threads", lambda *times: True)
    with monkeypatch.context() as patch:
        patch.setattr(pool, place, interrupted)
        with pytest.raises(KeyboardInterrupt):
            nbconv.max_pool(x, 2)
    used = threads_of_each_drive(monkeypatch.setattr)
    nbconv.max_pool(x, 2)
    assert [threads > 1 for threads in used] == [True]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinities")
def test_an_affinity_that_is_narrowed_later_is_respected():
    script = """
        import os, time
        from nbconv.cpu.runtime.threads import pool
        print(pool.thread_count() == len(os.sched_getaffinity(0)))
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        time.sleep(0.02)
        print(pool.thread_count())
    """
    assert words("-c", script) == ["True", "1"]


def test_fft_in_a_thread_that_outlives_the_main_one():
    script = """
        import threading, numpy as np, nbconv
        def later():
            threading.main_thread().join()
            print(round(nbconv.conv(np.ones(2_000_000), np.ones(99), layout="spatial", algorithm="fft").mean()))
        threading.Thread(target=later).start()
    """
    assert words("-c", script, NUMBA_NUM_THREADS=2) == ["99"]


@pytest.mark.parametrize("listener", ["terminal", "notebook", "log"])
def test_compiling_is_announced_once_and_only_to_a_person(tmp_path, listener):
    script = f"""
        import io, sys
        from nbconv.cpu.jit.objects import addresses_of
        from nbconv.cpu.runtime.driver import DRIVE, WALKER
        sys.stderr = type("Stream", (io.StringIO,), dict(isatty=lambda _: {listener == "terminal"}))()
        if {listener == "notebook"}:
            sys.modules["ipykernel"] = sys
        addresses_of([DRIVE, WALKER])
        print(sys.stderr.getvalue().count("compiling"))
    """
    assert [words("-c", script, NUMBA_CACHE_DIR=tmp_path) for _ in range(2)] == [[str(int(listener != "log"))], ["0"]]
