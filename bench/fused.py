"""Races of `nbconv.fuse`: a solver inside Numba, and a bank of image features."""

import itertools
from functools import partial

import numba
import numpy as np

import nbconv
from bench.races import Contender, Race
from nbconv import ndimage

DIFFUSION, GROWTH, SIGMAS = 0.1, 0.01, (1, 2, 4)
STENCIL = np.array([[0, DIFFUSION, 0], [DIFFUSION, 1 - 4 * DIFFUSION, DIFFUSION], [0, DIFFUSION, 0]])


@nbconv.fuse
def step(u):
    return nbconv.conv(u, STENCIL, padding=1, padding_mode="circular", layout="spatial") + GROWTH * u * (1 - u)


@numba.njit
def _by_plan(plan, start, pairs):
    u, v = start.copy(), np.empty_like(start)
    for _ in range(pairs):
        plan.run(u, v)
        plan.run(v, u)
    return u


@numba.njit
def _plain_step(u, v):
    rows, columns = u.shape
    for i in range(rows):
        above, below = u[i - 1], u[i + 1 if i + 1 < rows else 0]
        for j in range(columns):
            here, right = u[i, j], u[i, j + 1 if j + 1 < columns else 0]
            around = above[j] + below[j] + u[i, j - 1] + right
            v[i, j] = (1 - 4 * DIFFUSION) * here + DIFFUSION * around + GROWTH * here * (1 - here)


@numba.njit
def _by_hand(start, pairs):
    u, v = start.copy(), np.empty_like(start)
    for _ in range(pairs):
        _plain_step(u, v)
        _plain_step(v, u)
    return u


def solver():
    for (side, pairs, target), dtype in itertools.product(((32, 1000, 1 / 3), (256, 100, 1)), ("float64", "float32")):
        u = np.random.default_rng(0).random((side, side), dtype)
        ours = {"fused": Contender(partial(_by_plan, step.plan(u), u, pairs), lambda y: [y])}
        peers = {"Numba loop": Contender(partial(_by_hand, u, pairs), lambda y: [y])}
        yield Race(f"{2 * pairs} steps on {side}x{side} {dtype}", (16 * pairs * u.size, 0), ours, peers, target=target)


def feature_bank(image):
    """As pixel classifiers use: Gaussians, their differences, and the lengths of their gradients."""
    smooth = [ndimage.gaussian_filter(image, sigma, output=np.float32) for sigma in SIGMAS]
    differences = [finer - coarser for finer, coarser in itertools.pairwise(smooth)]
    slopes = ([ndimage.sobel(each, axis) for axis in range(image.ndim)] for each in smooth)
    lengths = [np.sqrt(sum(slope * slope for slope in each)) for each in slopes]
    return np.stack([*smooth, *differences, *lengths])


def features():
    for shape, dtype in (((512, 512), "float32"), ((2048, 2048), "uint16"), ((64, 192, 192), "float32")):
        image = (4000 * np.random.default_rng(0).random(shape)).astype(dtype)
        ours, plain = (Contender(partial(f, image), lambda y: [y]) for f in (nbconv.fuse(feature_bank), feature_bank))
        yield Race(f"{'x'.join(map(str, shape))} {dtype}", (0, 32 * image.size), {"fused": ours}, {"unfused": plain})
