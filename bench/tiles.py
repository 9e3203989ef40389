"""Time the microkernel's possible tiles on this machine, to find the one for its row in `nbconv/cpu/tuning.py`."""

import argparse
import multiprocessing
import statistics
import tempfile
import timeit
from contextlib import ExitStack
from functools import partial

import numpy as np

import nbconv
from bench import layers

LAYERS = layers.THREE_BY_THREE + layers.OTHER_DENSE
REGISTERS = {"sse": 16, "avx2": 16, "avx512": 32, "neon": 32}


def candidates(registers):
    """For each width, the tallest tile that leaves registers for a row and a broadcast, and one with fewer rows."""
    for vectors in (2, 3, 4):
        tallest = min((registers - 1) // vectors - 1, 12)
        yield from ((rows, vectors) for rows in (tallest, tallest * 3 // 4) if rows * vectors >= 8)


def _use(rows, vectors, cache):
    """Before any kernel is imported."""
    from numba import config

    from nbconv.cpu import tuning

    config.CACHE_DIR = cache
    tuning.TILE_ROWS, tuning.TILE_VECTORS = rows, vectors
    tuning.TUNING = tuning.TUNING._replace(tile_rows=rows, tile_vectors=vectors)


def _measure(layer):
    """The time, and a sample of the result."""
    x, w = layers.arranged("channels_last", layer.data(np.float32)[:2])
    call = partial(nbconv.Conv(w, layout="channels_last", **layer.options), x)
    sample = call().ravel()[::101]
    return min(timeit.repeat(call, number=1, repeat=10)), sample


def main():
    from nbconv.cpu import tuning

    parser = argparse.ArgumentParser(prog="python -m bench.tiles", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    tiles = list(dict.fromkeys([(tuning.TILE_ROWS, tuning.TILE_VECTORS), *candidates(REGISTERS[tuning.KIND])]))
    print(f"{tuning.KIND}: time over that of the present tile\n{'':36}", *(f"{r:4}x{v}" for r, v in tiles))
    with ExitStack() as stack:
        cache, context = stack.enter_context(tempfile.TemporaryDirectory()), multiprocessing.get_context("spawn")
        workers, ratios = [stack.enter_context(context.Pool(1, _use, (*tile, cache))) for tile in tiles], []
        for layer in LAYERS:
            turns = [[worker.apply(_measure, [layer]) for worker in workers] for _ in range(rounds)]
            (_, want), *others = turns[0]
            for _, sample in others:
                np.testing.assert_allclose(sample, want, atol=1e-4 * abs(want).max())
            ratios.append(np.median([[seconds / turn[0][0] for seconds, _ in turn] for turn in turns], 0))
            print(f"{layer!s:36}", *(f"{ratio:6.2f}" for ratio in ratios[-1]), flush=True)
    print(f"{'geometric mean':36}", *(f"{statistics.geometric_mean(each):6.2f}" for each in zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
