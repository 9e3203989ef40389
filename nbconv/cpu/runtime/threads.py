"""Says when Numba's threads may be used, and how many.

Its workqueue layer aborts on concurrent or nested callers, so whoever may find the pool busy works alone. GNU
OpenMP hangs or kills a forked child if the parent used it, whether through Numba or through PyTorch.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import numba
from numba.core.compiler_lock import global_compiler_lock

from nbconv.cpu.runtime.pacing import Pacer

_FLAGS, _STACK_START = 6, 25  # fields of /proc/<pid>/stat, counted from the one after the name
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process' flags
_IS_BOUND = not {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}.isdisjoint(os.environ)
_CORES_AT_START = numba.config.NUMBA_DEFAULT_NUM_THREADS
_AFFINITY_SECONDS = 0.01  # between readings, since one can add a tenth to a short call


def _status(process: int | str) -> list[bytes]:
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()


def _openmp_places(process: int | str) -> set[bytes]:
    """The addresses at which a process has loaded GNU OpenMP."""
    return {line.split()[0] for line in Path(f"/proc/{process}/maps").read_bytes().splitlines() if b"/libgomp" in line}


def _inherits_openmp() -> bool:
    """Asks the system, because the fork may have come before this module was imported."""
    places: set[bytes] = set()
    with suppress(OSError):
        own, parent = _status("self"), os.getppid()
        if int(own[_FLAGS]) & _FORKED_WITHOUT_EXEC:
            places = _openmp_places("self")
            # What the parent does not hold at the same address was loaded after the fork. An orphan cannot ask.
            if parent != 1 and _status(parent)[_STACK_START] == own[_STACK_START]:
                places &= _openmp_places(parent)
    return bool(places)


def _allowed_cores() -> int:
    """Numba reads the affinity only once. Where OpenMP binds threads, it says nothing of the other threads' cores."""
    if not hasattr(os, "sched_getaffinity") or _IS_BOUND or (cores := len(os.sched_getaffinity(0))) >= _CORES_AT_START:
        return sys.maxsize
    return cores


class Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.pacer = Pacer()
        self._claims: dict[None, int] = {}
        self._is_started, self._is_unusable = False, _inherits_openmp()
        self._cores, self._cores_until = 0, 0.0
        self._is_workqueue = False
        self._starter: int | None = None  # the thread that started Numba's pool, if that was done here
        self._workers: set[int] = set()

    def thread_count(self) -> int:
        if not self._is_started:
            self._start()
        if (now := time.perf_counter()) >= self._cores_until:
            self._cores, self._cores_until = _allowed_cores(), now + _AFFINITY_SECONDS
        return 1 if self._is_unusable else min(int(numba.get_num_threads()), self._cores)

    def claim(self) -> bool:
        """Unlike a lock, a claim can be released without knowing whether Ctrl-C came before or after it was made."""
        return self._claims.setdefault(None, threading.get_ident()) == threading.get_ident()

    def release(self) -> None:
        if self._claims.get(None) == threading.get_ident():
            del self._claims[None]

    def may_be_nested(self, find_workers: Callable[[int], set[int]]) -> bool:
        """Whether this may be one of workqueue's own threads, as when a user's `prange` calls through `objmode`.

        Python did not start those, but neither did it start Qt's or JAX's, which may use the pool. To tell them apart,
        the first caller that is surely no worker finds out who the workers are. The caller must hold the claim.
        """
        if not self._is_workqueue:
            return False
        caller = threading.get_ident()
        if not self._workers:
            if caller != self._starter and isinstance(threading.current_thread(), threading._DummyThread):
                return True
            with self._masked(numba.config.NUMBA_NUM_THREADS):
                self._workers = find_workers(numba.config.NUMBA_NUM_THREADS)
        return caller in self._workers

    def one_thread(self) -> AbstractContextManager[None]:
        """For the calling thread only."""
        return self._masked(1)

    @contextmanager
    def _masked(self, threads: int) -> Iterator[None]:
        self.thread_count()
        count = numba.get_num_threads()
        numba.set_num_threads(threads)
        try:
            yield
        finally:
            numba.set_num_threads(count)

    def _start(self) -> None:
        """Starting Numba's pool sets the thread count of a shared OpenMP library, which is PyTorch's too."""
        shared = ctypes.CDLL(None) if sys.platform == "linux" else None
        count = shared.omp_get_max_threads() if shared and hasattr(shared, "omp_get_max_threads") else None
        with global_compiler_lock:
            try:
                numba.threading_layer()
            except ValueError:  # No layer has been chosen, so there are no workers yet.
                self._starter = threading.get_ident()
            numba.get_num_threads()
        if shared and count:
            shared.omp_set_num_threads(count)
        self._is_unusable &= numba.threading_layer() == "omp"
        self._is_workqueue, self._is_started = numba.threading_layer() == "workqueue", True


pool = Pool()

if hasattr(os, "register_at_fork"):
    # A fork in the middle of another thread's compilation would leave the child's compiler locked for ever.
    _release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release)
    os.register_at_fork(after_in_child=pool.reset)
