"""Compiles kernels before they are needed, on all cores: for the cache, or for a wheel."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack

import numba

import nbconv.cpu.program
import nbconv.cpu.runtime.embedding  # noqa: F401  These two declare every kernel.
from nbconv.core import store
from nbconv.cpu.jit.objects import OBJECTS, SHIPPED, Object

_FEWEST_FOR_A_PROCESS = 4  # Starting one takes as long as compiling a few.


def every_object() -> list[Object]:
    """Neighbours in this list share the most helpers."""
    return sorted(OBJECTS.values(), key=lambda each: each.real)


def _compile(symbol: str) -> bytes:
    return OBJECTS[symbol].compiled(*OBJECTS[symbol].translated())


def compile_all(objects: Sequence[Object]) -> Iterator[tuple[Object, bytes]]:
    """Each process takes a run of neighbours, since it translates a helper only once."""
    count = max(min(numba.config.NUMBA_NUM_THREADS, len(objects) // _FEWEST_FOR_A_PROCESS), 1)
    with ExitStack() as stack:
        processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(count)]
        for process in processes:
            stack.callback(process.shutdown, cancel_futures=True)
        futures = {
            processes[number * count // len(objects)].submit(_compile, each.symbol): each
            for number, each in enumerate(objects)
        }
        yield from ((futures[future], future.result()) for future in as_completed(futures))


def ship() -> None:
    """Put the kernels for `targets.LEVEL` into this copy of the package. `make wheel` calls it for each level."""
    for each, content in compile_all(every_object()):
        if not store.write([SHIPPED], each.shipped_key, content):
            raise OSError(f"cannot write to {SHIPPED}")
