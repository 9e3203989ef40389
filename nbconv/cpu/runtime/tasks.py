"""Runs a worker's tasks on Numba's threads, each with scratch of its own.

No task's result depends on which thread does it, or when. That is why results have the same bits
for any thread count.
"""

import ctypes
import math
import sys
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from nbconv.core.program import Array, Kept
from nbconv.core.shapes import Shape, round_up
from nbconv.core.views import DType
from nbconv.cpu.jit.compiler import Job, Thread, Worker, compile_driver, inlined, kernel
from nbconv.cpu.jit.records import WORD, address_of
from nbconv.cpu.runtime.threads import pool
from nbconv.cpu.tuning import CACHE_LINE, TILE_VECTORS, TUNING, VECTOR_BYTES

# A long job returns to Python this often, so that Ctrl-C is heard.
SLICE_CYCLES = 400_000_000
_SECONDS_PER_CYCLE = 1e-9  # Generous, so that threads are not blamed for a poor estimate.
AHEAD_LINES = 8192
LINES_AT_ONCE = 8  # are written to that list, even past its end
# Before `Thread.ahead` lie how many addresses it holds, how many have been fetched, whether the weights are in cache
# already, and the offsets of a panel's rows.
LISTED, FETCHED, HAS_WEIGHTS, PANEL_ROWS = -1, -2, -3, -72
_AHEAD_AT = 2 * CACHE_LINE - 8 * PANEL_ROWS
_INTS_AT = _AHEAD_AT + 8 * (AHEAD_LINES + LINES_AT_ONCE)
# Time spent waiting for a core is no part of a launch's length. Windows counts a thread's own time too coarsely.
_ALONE_CLOCK = time.perf_counter if sys.platform == "win32" else time.thread_time
_PAGE = 4096
_SMALL_BYTES = 1 << 15


class Workload(NamedTuple):
    """A job's number of tasks, and the cycles and scratch that one of them needs."""

    tasks: int
    cycles: float
    reals: int
    ints: int


class Regions:
    """Divides a worker's scratch of reals into aligned regions."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, count: int) -> int:
        start = self.size
        self.size += round_up(count, CACHE_LINE // 4)
        return start


def aligned_empty(shape: Shape, dtype: DType) -> np.ndarray:
    """An uninitialised array that, unless it is small, starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL_BYTES:
        return np.empty(shape, dtype)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % CACHE_LINE)


class Scratch(threading.local):
    """Kept between calls, one for each Python thread: fresh pages would cost more than small jobs do."""

    buffer = np.empty(0, np.uint8)

    def reserve(self, size: int) -> np.ndarray:
        if size > len(self.buffer):
            self.buffer = aligned_empty((max(size, _SMALL_BYTES),), self.buffer.dtype)
        return self.buffer


class Frame:
    """The buffers of one run of a program."""

    def __init__(self, arguments: Sequence[Array | None], slots: int, kept: Kept) -> None:
        self.kept = kept
        self.buffers: list[Array] = [*arguments, *[None] * (slots - len(arguments))]
        self._words = array("q", [0, *[0 if buffer is None else address_of(buffer) for buffer in self.buffers]])
        self.table = self._words.buffer_info()[0] + 8

    def address(self, slot: int) -> int:
        return self._words[slot + 1]

    def place(self, slot: int, buffer: np.ndarray) -> None:
        self.buffers[slot], self._words[slot + 1] = buffer, address_of(buffer)

    def raise_alarm(self) -> None:
        self._words[0] = 1

    def take_alarm(self) -> int:
        raised, self._words[0] = self._words[0], 0
        return raised


@inlined
def raise_alarm(thread: Thread) -> None:
    thread.buffers[-1] = 1


@intrinsic
def _call_worker(_: Any, worker: Any, job: Any, thread: Any, task: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [WORD] * 3)
        builder.call(builder.inttoptr(args[0], function.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), emit


@intrinsic
def _words_at(_: Any, address: Any) -> Any:
    return types.CPointer(types.int64)(types.int64), lambda context, builder, _, args: builder.inttoptr(
        args[0], WORD.as_pointer()
    )


@intrinsic
def _fetch_add(_: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], WORD.as_pointer()), args[1], "monotonic")

    return types.int64(types.int64, types.int64), emit


@kernel
def _set_up(buffers: int, scratch: int, pitch: int, reals_at: int, threads: int) -> None:
    """Start each thread's scratch with its `Thread` record, and a cache line that counts its share's tasks."""
    for thread in range(threads):
        own = scratch + thread * pitch
        words = _words_at(own)
        for i, word in enumerate((buffers, own + reals_at, own + _INTS_AT, own + _AHEAD_AT, own + 40, np.int64(-1))):
            words[i] = word
        for i in range(PANEL_ROWS, 0):
            words[_AHEAD_AT // 8 + i] = (i - PANEL_ROWS) * TILE_VECTORS * VECTOR_BYTES if i < HAS_WEIGHTS else 0
        words[CACHE_LINE // 8] = 0


@kernel
def _work(worker: int, job: int, scratch: int, pitch: int, first: int, count: int, thread: int, threads: int) -> None:
    """Do this thread's share of the tasks, then help with the others' shares."""
    for neighbour in range(thread, thread + threads):
        owner = neighbour % threads
        start, stop = count * owner // threads, count * (owner + 1) // threads
        while True:
            task = start + _fetch_add(scratch + owner * pitch + CACHE_LINE, 1)
            if task >= stop:
                break
            _call_worker(worker, job, scratch + thread * pitch, first + task)


def drive_tasks(
    worker: int, job: int, buffers: int, scratch: int, pitch: int, reals_at: int, first: int, count: int, threads: int
) -> None:
    _set_up(buffers, scratch, pitch, reals_at, threads)
    for thread in prange(threads):
        _work(worker, job, scratch, pitch, first, count, types.int64(thread), threads)


_scratch = Scratch()


def _find_workers(threads: int) -> set[int]:
    """The identities of Numba's threads. Each does one task, because it waits there for all the others."""
    found, everyone = set(), threading.Barrier(threads)

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
    def answer(*_: int) -> None:
        found.add(threading.get_ident())
        everyone.wait()

    worker, scratch = ctypes.cast(answer, ctypes.c_void_p).value, _scratch.reserve(threads * _PAGE)
    compile_driver(drive_tasks, True)(worker, 0, 0, address_of(scratch), _PAGE, 0, 0, threads, threads)
    return found


class Launch:
    """Does all of a job's tasks, in parallel when that pays and is safe."""

    def __init__(self, worker: Worker[Job], job: Job, load: Workload, real: DType) -> None:
        self._worker, self._job, self._real = worker, job, real
        self._tasks = load.tasks
        self._is_large = load.tasks > 1 and load.tasks * load.cycles > TUNING.parallel_cycles
        self._seconds_alone = load.tasks * load.cycles * _SECONDS_PER_CYCLE  # until it has been timed
        self._seconds_shared = 0.0  # since then
        self._slice_tasks = max(1, int(SLICE_CYCLES / load.cycles))
        self._reals_at = round_up(_INTS_AT + 8 * load.ints, CACHE_LINE)
        self.pitch = round_up(self._reals_at + load.reals * real.itemsize, _PAGE)

    @cached_property
    def _code(self) -> tuple[int, int]:
        """Compiled only when it is run, so that explaining a call takes no time."""
        return self._worker.address(self._real), int(self._job)

    def run(self, frame: Frame) -> None:
        if not self._is_large:
            self._run_on(1, frame, time.perf_counter)
            return
        try:
            may_share = pool.pacer.allows_threads(time.perf_counter(), self._seconds_alone, self._seconds_shared)
            threads = min(pool.thread_count(), self._tasks) if may_share and pool.claim() else 1
            if threads == 1 or pool.may_be_nested(_find_workers):
                self._seconds_alone, self._seconds_shared = self._run_on(1, frame, _ALONE_CLOCK), 0.0
            else:
                taken = self._run_on(threads, frame, time.perf_counter)
                self._seconds_shared += taken
                pool.pacer.record(time.perf_counter(), self._seconds_alone, taken)
        finally:
            pool.release()

    def _run_on(self, threads: int, frame: Frame, clock: Callable[[], float]) -> float:
        """Returns the time taken, less any spent on compiling."""
        drive, step, tasks = compile_driver(drive_tasks, threads > 1), threads * self._slice_tasks, self._tasks
        scratch = _scratch.reserve(threads * self.pitch)
        places, start = (*self._code, frame.table, address_of(scratch), self.pitch, self._reals_at), clock()
        for first in range(0, tasks, step):
            drive(*places, first, min(step, tasks - first), threads)
        return clock() - start
