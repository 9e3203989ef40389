"""Runs a worker's tasks on Numba's threads, each with scratch of its own.

No task's result depends on which thread does it, or when. That is why results have the same bits
for any thread count.
"""

import math
import os
import threading
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from nbconv.cpu.compiler import Job, Worker, compile_driver, kernel
from nbconv.cpu.records import WORD, address_of
from nbconv.cpu.target import CACHE_LINE
from nbconv.primitives import DType
from nbconv.shapes import round_up

# Below this, waking the other threads costs more than they save.
_PARALLEL_CYCLES = 40_000
# A long job returns to Python this often, so that Ctrl-C is heard.
_SLICE_CYCLES = 400_000_000
_PAGE = 4096


class Workload:
    """A job's number of tasks, and the cycles and scratch that one of them needs."""

    def __init__(self, tasks: int, cycles: float, reals: int, ints: int, real: DType) -> None:
        self.tasks, self.real = tasks, real
        self.parallel = tasks > 1 and tasks * cycles > _PARALLEL_CYCLES
        self.slice_tasks = max(1, int(_SLICE_CYCLES / cycles))
        self.reals_at = round_up(CACHE_LINE + 8 * (ints + 1), CACHE_LINE)
        self.pitch = round_up(self.reals_at + reals * real.itemsize, _PAGE)


class Regions:
    """Divides a worker's scratch of reals into aligned regions."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, count: int) -> int:
        start = self.size
        self.size += round_up(count, CACHE_LINE // 4)
        return start


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % CACHE_LINE)


@intrinsic
def _call_worker(_: Any, worker: Any, job: Any, reals: Any, ints: Any, task: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [WORD] * 4)
        builder.call(builder.inttoptr(args[0], function.as_pointer()), args[1:])

    return types.void(*[types.int64] * 5), emit


def _atomic(operation: str) -> Any:
    @intrinsic
    def update(_: Any, address: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, builder.inttoptr(args[0], WORD.as_pointer()), args[1], "monotonic")

        return types.int64(types.int64, types.int64), emit

    return update


_fetch_add, _exchange = _atomic("add"), _atomic("xchg")


@kernel
def _work(
    worker: int, job: int, scratch: int, pitch: int, reals_at: int, first: int, count: int, thread: int, threads: int
) -> None:
    """Do this thread's share of the tasks, then help with the others' shares.

    A thread's scratch is a cache line that counts the tasks taken from its share, its ints, and its reals.
    """
    own = scratch + thread * pitch
    _exchange(own + CACHE_LINE, -1)
    for neighbour in range(thread, thread + threads):
        owner = neighbour % threads
        start, stop = count * owner // threads, count * (owner + 1) // threads
        while True:
            task = start + _fetch_add(scratch + owner * pitch, 1)
            if task >= stop:
                break
            _call_worker(worker, job, own + reals_at, own + CACHE_LINE, first + task)


def _drive_serial(
    worker: int, job: int, scratch: int, pitch: int, reals_at: int, first: int, count: int, threads: int
) -> None:
    _exchange(scratch, 0)
    _work(worker, job, scratch, pitch, reals_at, first, count, 0, threads)


def _drive_parallel(
    worker: int, job: int, scratch: int, pitch: int, reals_at: int, first: int, count: int, threads: int
) -> None:
    for share in range(threads):
        _exchange(scratch + share * pitch, 0)
    for thread in prange(threads):
        _work(worker, job, scratch, pitch, reals_at, first, count, np.int64(thread), threads)


class _Scratch(threading.local):
    """Kept between calls, one for each Python thread: fresh pages would cost more than small jobs do."""

    size = 0

    def reserve(self, size: int) -> int:
        if size > self.size:
            self.buffer = aligned_empty((size,), np.dtype(np.uint8))
            self.size, self.address = size, address_of(self.buffer)
        return self.address


_scratch = _Scratch()
# Numba's workqueue layer aborts on concurrent callers, so whoever finds the pool busy works alone.
_pool = threading.Lock()


def _after_fork() -> None:
    global _pool
    _pool = threading.Lock()
    try:
        layer = numba.threading_layer()
    except ValueError:  # The parent never started the pool.
        return
    if layer == "omp":  # GNU OpenMP kills a forked child that uses it.
        _pool.acquire()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run(worker: Worker[Job], job: Job, load: Workload) -> None:
    """Do all of a job's tasks, in parallel when that pays and is safe."""
    address, pool = worker.address(load.real), _pool
    parallel = load.parallel and pool.acquire(blocking=False)
    try:
        threads = min(numba.get_num_threads(), load.tasks) if parallel else 1
        drive = compile_driver(_drive_parallel, True) if threads > 1 else compile_driver(_drive_serial, False)
        scratch, step = _scratch.reserve(threads * load.pitch), threads * load.slice_tasks
        for first in range(0, load.tasks, step):
            drive(address, int(job), scratch, load.pitch, load.reals_at, first, min(step, load.tasks - first), threads)
    finally:
        if parallel:
            pool.release()
