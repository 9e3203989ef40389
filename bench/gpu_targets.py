"""Print the GPU's targets that can be measured without one, under tests/softgpu. Fails if one is missed."""

import argparse
import os
import statistics
import subprocess
import sys
import time
import timeit
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import nbconv

ROOT = Path(__file__).parents[1]
LAYOUTS = "channels_first", "channels_last"
WARP = 32
# The operator, its arrays' shapes, its options, and the most thread-instructions for an output.
THIN = {
    "depthwise 3x3": ("conv", [(1, 32, 56, 56), (32, 1, 3, 3)], {"padding": 1, "groups": 32}, 40),
    "one-channel 5x5": ("conv", [(1, 1, 256, 256), (1, 1, 5, 5)], {"padding": 2}, 60),
    "linear by 2": ("interpolate", [(1, 32, 56, 56)], {"scale_factor": 2}, 24),
}
DENSE = [(1, 64, 56, 56), (64, 64, 3, 3)]
FIRST_CALL = """
import numpy as np, nbconv
from numba import cuda
x_h, x_l, w = (cuda.to_device(np.ones(shape, "f4")) for shape in [(8, 32, 56, 56), (8, 32, 28, 28), (32, 32, 3, 3)])
nbconv.octave_conv(x_h, x_l, nbconv.OctaveWeights(w, w, w, w))
"""


def under_softgpu(mode, *arguments, **environment):
    command = [sys.executable, ROOT / "tests/softgpu/run", mode, sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done


def placed(shape, layout="channels_first"):
    import cupy

    return cupy.asarray(np.ones((shape[0], *shape[2:], shape[1]) if layout == "channels_last" else shape, "f4"))


def launch_each():
    """Under --count, which prints a line for each launch."""
    for layout in LAYOUTS:
        for operator, shapes, options, _ in [*THIN.values(), ("conv", DENSE, {"padding": 1}, None)]:
            print(
                getattr(nbconv, operator)(*(placed(shape, layout) for shape in shapes), layout=layout, **options).size
            )


def counts():
    """Yields each row: its name, its value, and the least and most that it may be."""
    done = under_softgpu("--count", "-m", "bench.gpu_targets", "--part", "launch_each")
    rows = [line.replace("|", "").split() for line in done.stderr.splitlines()]
    launches = (row for row in rows if row and row[0] in ("depthwise", "periodic", "tiled"))
    sizes = map(int, done.stdout.split())
    for layout in LAYOUTS:
        for name, (*_, most) in THIN.items():
            yield f"instructions an output: {name}, {layout}", WARP * int(next(launches)[4]) / next(sizes), 0, most
        tiled, _ = next(launches), next(sizes)
        yield f"used % of sectors: tiled loads, {layout}", float(tiled[13]), 85, 100
        yield f"used % of sectors: tiled stores, {layout}", float(tiled[15]), 85, 100


def host_calls():
    """Each call, and the most bare launches that it may cost."""
    x, w = placed((8, 64, 56, 56)), placed((64, 64, 3, 3))
    bands, weights = (
        (placed((8, 32, 56, 56)), placed((8, 32, 28, 28))),
        nbconv.OctaveWeights(*[placed((32, 32, 3, 3))] * 4),
    )
    return {
        "conv": (partial(nbconv.conv, x, w, padding=1), 3),
        "max_pool": (partial(nbconv.max_pool, x, 3, stride=2, padding=1), 3),
        "octave_conv": (partial(nbconv.octave_conv, *bands, weights), 6),
        "octave_conv_backward": (partial(nbconv.octave_conv_backward, bands, *bands, weights), 12),
    }


def time_calls():
    """Under --null. A bare launch is of a configured Numba kernel on one of Numba's arrays."""
    from numba import cuda

    @cuda.jit
    def touch(array):
        array[0] = 1

    warnings.filterwarnings("ignore", ".*Grid size")
    bare, repeats = partial(touch[1, WARP], cuda.device_array(1, "f4")), int(os.environ["REPEATS"])
    for name, (call, most) in host_calls().items():
        call(), bare()
        rounds = [[timeit.timeit(each, number=repeats) for each in (call, bare)] for _ in range(15)]
        print(name, statistics.median(ours / theirs for ours, theirs in rounds), most)


def times(repeats):
    done = under_softgpu("--null", "-m", "bench.gpu_targets", "--part", "time_calls", REPEATS=str(repeats))
    for line in done.stdout.splitlines():
        name, ratio, most = line.split()
        yield f"host time in bare launches: {name}", float(ratio), 0, int(most)
    seconds = []
    for _ in range(2 if repeats == 1 else 6):
        start = time.perf_counter()
        # An environment made without bytecode would otherwise parse all of Numba at every start.
        under_softgpu("--null", "-c", FIRST_CALL, PYTHONDONTWRITEBYTECODE="")
        seconds.append(time.perf_counter() - start)
    yield "seconds to a first octave_conv, warm cache", statistics.median(seconds[1:]), 0, 1.8


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_targets", description=__doc__)
    parser.add_argument("--counts", action="store_true", help="leave out the times, which need an idle machine")
    parser.add_argument("--repeats", type=int, default=200, help="calls in each timed round")
    parser.add_argument("--part", choices=["launch_each", "time_calls"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return globals()[options.part]()
    missed = False
    for name, value, least, most in [*counts(), *([] if options.counts else times(options.repeats))]:
        is_met = least <= value <= most
        missed |= not is_met
        print(f"{name:58}{value:6.1f}  {f'>= {least}' if least else f'<= {most}':8}{'met' if is_met else 'MISSED'}")
    sys.exit(missed)


if __name__ == "__main__":
    main()
