"""Users' conditions: awkward data, and a machine that is busy with other work."""

import os
import statistics
import subprocess
import sys
from functools import partial

import numpy as np

import nbconv
from bench.layers import Layer, arranged, flat
from bench.races import Contender, Race

# Each defines `step`. It is run for a while, from a moment that all processes share, and the count is printed.
PACE = """
import sys, time, numpy as np, nbconv
x, w = np.ones((256, 256), "f4"), np.ones((3, 3), "f4")
stencil = lambda: nbconv.conv(x, w, padding=1, layout="spatial")
{}
step()
print(flush=True)
sys.stdin.readline()
start, count = time.perf_counter(), 0
while time.perf_counter() < start + 1.5:
    step()
    count += 1
print(count / (time.perf_counter() - start))
"""
STENCIL = "step = stencil"
LAYER = 'layer, y = nbconv.Conv(np.ones((64, 64, 3, 3), "f4")), np.ones((2, 64, 56, 56), "f4"); step = lambda: layer(y)'
BESIDE_BLAS = """
from scipy.sparse.linalg import lsqr
operator, b = nbconv.conv_operator(x.shape, np.ones((5, 5)), padding=2, layout="spatial"), np.random.rand(x.size)
step = lambda: lsqr(operator, b, 0, 0, 0, 0, 30)
"""
BESIDE_PYTORCH = "import torch; t = torch.ones(300, 300); step = lambda: (stencil(), t @ t)"
PIPELINES = [
    ("A stencil, alone", STENCIL, 1),
    ("A stencil in two processes", STENCIL, 2),
    ("A stencil in four processes", STENCIL, 4),
    ("A 3x3 layer in two processes", LAYER, 2),
    ("`lsqr` on a `conv_operator`", BESIDE_BLAS, 1),
    ("A stencil beside PyTorch", BESIDE_PYTORCH, 1),
]
THREADING_LAYERS = ("omp", "workqueue")


def _pace(code, count, **environment):
    command, pipes = [sys.executable, "-c", PACE.format(code)], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen(command, env=os.environ | environment, **pipes) for _ in range(count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    paces = [float(process.stdout.read()) for process in processes]
    for process in processes:
        process.wait()
    return sum(paces)


def paces(layers=THREADING_LAYERS):
    """Each pipeline's pace with default threads, over its pace with one; the median of three."""
    for name, code, count in PIPELINES:
        ratios = {layer: [] for layer in layers}
        for _ in range(3):
            alone = _pace(code, count, NUMBA_NUM_THREADS="1")
            for layer, found in ratios.items():
                found.append(_pace(code, count, NUMBA_THREADING_LAYER=layer) / alone)
        yield from ((f"{name}, {layer}", statistics.median(found)) for layer, found in ratios.items())


def _against_clean(name, function, awkward, clean, work, slowest):
    ours, peers = (
        {label: Contender(partial(function, x), flat)} for label, x in (("nbconv", awkward), ("clean", clean))
    )
    return Race(name, work, ours, peers, comparable=False, target=1 / slowest)


def _with(x, place, value):
    x = x.copy()
    x[place] = value
    return x


def awkward_data():
    rng, image = np.random.default_rng(0), Layer(1, 1, 1, (1024, 1024), 51)
    line = np.exp(-0.5 * (np.arange(-25, 26) / 6) ** 2)
    clean, sky = rng.uniform(100, 200, image.size).astype("f4"), np.zeros(image.size, "f4")
    sky.flat[rng.integers(sky.size, size=200)] = 10 ** rng.uniform(2, 4.8, 200)
    rows, columns = np.indices(image.size) - 512
    images = {
        "stars on a zero sky": sky,
        "a disc on a zero sky": clean * (np.hypot(rows, columns) < 300),
        "a patch of 1e20": _with(clean, np.s_[300:364, 500:564], 1e20),
        "one NaN": _with(clean, (500, 600), np.nan),
    }
    for kind, w in (("Gaussian", np.outer(line, line)), ("signed", image.data()[1][0, 0])):
        smooth = partial(nbconv.conv, w=w, padding="same", layout="spatial")
        for name, x in images.items():
            yield _against_clean(f"1024x1024 {kind} k51, {name}", smooth, x, clean, image.work(), 3)

    layer = Layer(1, 32, 32, (256, 256))
    x, w, dy = layer.data()
    disc = x * (np.hypot(*np.indices(layer.size) - 128) < 90)
    yield _against_clean(f"{layer}, a disc", nbconv.Conv(w, **layer.options), disc, x, layer.work(), 1.5)
    gradients = partial(nbconv.conv_backward, dy, w=w, **layer.options)
    yield _against_clean(f"{layer} backward, a disc", gradients, disc, x, 2 * layer.work(), 1.5)
    layer = Layer(8, 144, 144, (56, 56), groups=144)
    for layout in ("channels_first", "channels_last"):
        x, w, dy = arranged(layout, layer.data())
        gradients = partial(nbconv.conv_backward, dy, w=w, layout=layout, **layer.options)
        name = f"{layer} backward, {layout[9:]}, one NaN"
        yield _against_clean(name, gradients, _with(x, (3, 20, 30, 40), np.nan), x, 2 * layer.work(), 2)
