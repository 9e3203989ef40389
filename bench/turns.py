"""A pytest plugin with which two processes time each benchmark in turns, so that both meet the machine at one pace."""

import math
import time
import timeit
from functools import partial

import pytest

LEAST_CALLS = 3  # in a turn
_PAUSE_SECONDS = 0.002


def _wait_until_idle():
    """This process' threads spin for a while after a call, and would slow the other's turn."""
    for _ in range(100):
        start = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - start < _PAUSE_SECONDS / 2:
            return


class Turns:
    """The processes, `side` 0 and 1, share a barrier. They go in the order 0 1 1 0, which cancels a steady drift."""

    def __init__(self, side, barrier, turns, seconds):
        self._side, self._barrier, self._turns, self._seconds = side, barrier, turns, seconds

    def _schedule(self):
        """Yields whenever it is this side's turn."""
        for slot in range(2 * self._turns):
            self._barrier.wait()
            if (slot + 1) // 2 % 2 == self._side:
                yield
                _wait_until_idle()
        self._barrier.wait()

    def _time(self, benchmark, schedule, call):
        calls = max(LEAST_CALLS, math.ceil(self._seconds / timeit.timeit(call, number=1)))
        benchmark.extra_info["turns"] = self._turns
        _wait_until_idle()
        rounds = (None for _ in schedule for _ in range(calls))
        return benchmark.pedantic(call, setup=partial(next, rounds), rounds=self._turns * calls)

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        schedule, benchmark = self._schedule(), pyfuncitem.funcargs["benchmark"]
        pyfuncitem.funcargs["benchmark"] = partial(self._time, benchmark, schedule)
        try:
            return (yield)
        finally:
            pyfuncitem.funcargs["benchmark"] = benchmark
            for _ in schedule:  # A benchmark that fails here must not leave the other side waiting.
                pass
