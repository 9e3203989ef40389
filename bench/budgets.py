"""What is held to a fixed limit, rather than raced: memory, overheads, and threads on a busy machine."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from bench import conditions, frameworks

SCRATCH = """
import tracemalloc, numpy as np, nbconv
from bench.layers import flat
def call(x, w):
    weights = nbconv.OctaveWeights(w, w, w, w)
    return {call}
ones = lambda *shape: np.ones(shape, "f4")
call(ones(1, {channels}, *[64] * {rank}), ones({channels}, {channels}, *[3] * {rank}))
x, w = ones{shape}, ones({channels}, {channels}, *[3] * {rank})
tracemalloc.start()
results = flat(call(x, w))
print((tracemalloc.get_traced_memory()[1] - sum(result.nbytes for result in results)) / 2**20)
"""
HALVED = "x[(..., *[slice(None, None, 2)] * (x.ndim - 2))]"
LARGE_CALLS = [
    ("conv", (1, 16, 256, 256, 256), "nbconv.conv(x, w, padding=1)"),
    ("conv_backward", (1, 16, 256, 256, 256), "nbconv.conv_backward(x, x, w, padding=1, padding_mode='reflect')"),
    ("max_pool", (1, 16, 256, 256, 256), "nbconv.max_pool(x, 3, stride=2)"),
    ("octave_conv", (64, 32, 256, 256), f"nbconv.octave_conv(x, {HALVED}, weights)"),
    ("octave_conv", (1, 32, 2048, 2048), f"nbconv.octave_conv(x, {HALVED}, weights)"),
    ("octave_conv_backward", (1, 32, 2048, 2048), f"nbconv.octave_conv_backward((x, {HALVED}), x, {HALVED}, weights)"),
]
ANY_CALL = """
import itertools, tracemalloc, nbconv.cpu.ahead, nbconv.cpu.runtime.threads
from concurrent.futures import ThreadPoolExecutor
from bench import calls
from bench.layers import flat
def extra(race):
    tracemalloc.start()
    with ThreadPoolExecutor(1) as fresh:  # which has no scratch yet
        results = flat(fresh.submit(race.ours["nbconv"].call).result())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - sum(result.nbytes for result in results)
nbconv.cpu.runtime.threads.pool.thread_count()
nbconv.cpu.jit.objects.addresses_of(nbconv.cpu.ahead.every_object())
print(max(map(extra, itertools.chain(calls.cliffs(), calls.random_calls(150)))) / 2**20)
"""
PLANS = """
import tracemalloc, numpy as np, nbconv
resize = lambda length: nbconv.interpolate(np.ones(length, "f4"), 120_001, mode="cubic", layout="spatial")
resize(9)
tracemalloc.start()
for number in range(253):
    resize(125_000 + number)
print(tracemalloc.get_traced_memory()[0] / 2**20)
"""


class Budget(NamedTuple):
    name: str
    measured: float
    limit: float
    unit: str

    @property
    def met(self):
        return self.measured <= self.limit


def _run(script, **environment):
    command, root = [sys.executable, "-c", script], Path(__file__).parent.parent
    return subprocess.run(command, cwd=root, env=os.environ | environment, check=True, stdout=subprocess.PIPE).stdout


def measure():
    for name, shape, call in LARGE_CALLS:
        script = SCRATCH.format(call=call, shape=shape, channels=shape[1], rank=len(shape) - 2)
        size = float(_run(script, NUMBA_NUM_THREADS="2"))
        yield Budget(f"Scratch of `{name}` on {'x'.join(map(str, shape))}", size, 64, "MiB")
    yield Budget("The most scratch and tables of any call in *cliffs* and *any-call*", float(_run(ANY_CALL)), 64, "MiB")
    yield Budget("Plans kept after resizing 253 clips of different lengths", float(_run(PLANS)), 64, "MiB")
    for name, seconds in frameworks.eager_overheads().items():
        yield Budget(f"Overhead over the NumPy call: {name}", seconds * 1e6, frameworks.OVERHEAD_LIMIT * 1e6, "µs")
    for name, pace in conditions.paces():
        yield Budget(f"{name}: time over one thread's", 1 / pace, 1.25, "x")
