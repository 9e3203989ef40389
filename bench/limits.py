"""What this machine can do at best: multiply-adds and bytes a second, on all threads."""

import timeit
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numba
import numpy as np

from nbconv.cpu.jit.compiler import Thread, Worker
from nbconv.cpu.jit.records import Ints, Record
from nbconv.cpu.microkernels.dense import multiply, panel_of, panel_width
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.transfer import clear

ROWS, DEPTH, REPEATS = 24, 96, 2000
SCRATCH = ROWS * DEPTH + (DEPTH + ROWS) * panel_of(np.dtype(np.float32))  # both operands, and the product


class Job(Record):
    rows: Ints
    columns: Ints


@Worker
def _multiply_in_cache(job: Job, thread: Thread, task: int) -> None:
    left, panel = thread.reals, panel_width(thread.reals)
    right = left + ROWS * DEPTH
    clear(left, SCRATCH)
    for _ in range(REPEATS):
        multiply(
            left, job.rows, ROWS, job.columns, DEPTH, right, panel, right + DEPTH * panel, panel, False, thread.ahead
        )


class Limits(NamedTuple):
    multiplications: float  # in float32
    bandwidth: float

    @classmethod
    def measure(cls):
        threads, real = numba.get_num_threads(), np.dtype(np.float32)
        steps = Steps(0, real)
        steps.launch(
            _multiply_in_cache,
            Job(rows=np.arange(ROWS) * DEPTH, columns=np.arange(DEPTH)),
            Workload(4 * threads, 1e7, SCRATCH, 0),
        )
        # For some seconds, because new threads may start out sharing a core.
        multiplying = min(timeit.repeat(lambda: steps.run([], None), number=1, repeat=400))
        source, target = np.ones((2, threads, (256 << 20) // threads), np.uint8)
        with ThreadPoolExecutor(threads) as pool:
            copying = min(timeit.repeat(lambda: list(pool.map(np.copyto, target, source)), number=1, repeat=8))
        return cls(4 * threads * REPEATS * ROWS * DEPTH * panel_of(real) / multiplying, 2 * source.nbytes / copying)

    def seconds(self, multiplications, size):
        return max(multiplications / self.multiplications, size / self.bandwidth)
