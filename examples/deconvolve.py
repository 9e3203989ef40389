"""Deconvolve a 3-D stack by Richardson and Lucy's method, as a fused function, and time it beside scikit-image's."""

import argparse
import os
import time

import numpy as np
import scipy.fft
from PIL import Image, ImageDraw
from skimage import restoration

import nbconv

PSF_SIZE, BACKGROUND = 29, 20
SAME = {"padding": "same", "layout": "spatial"}


def point_spread():
    """A beam that widens away from its focus, as a widefield microscope's does."""
    z, y, x = np.indices((PSF_SIZE,) * 3) - PSF_SIZE // 2
    variance = 1.5**2 * (1 + (z / 4) ** 2)
    psf = np.exp(-(x**2 + y**2) / (2 * variance) - (z / 8) ** 2) / variance
    return np.float32(psf / psf.sum())


def specimen(rng, shape):
    """Hollow spheres, like the membranes of cells."""
    volume, grid = np.full(shape, BACKGROUND, np.float32), np.ix_(*map(np.arange, shape))
    for _ in range(shape[1] * shape[2] // 2500):
        centre = rng.uniform((0.4, 0, 0), (0.6, 1, 1)) * shape
        distances = np.sqrt(sum(np.float32(along - at) ** 2 for along, at in zip(grid, centre, strict=True)))
        volume += 800 * (np.abs(distances - rng.uniform(6, 18)) < 0.8)
    return volume


def deconvolver(psf):
    flipped = np.flip(psf)

    @nbconv.fuse  # This keeps the transforms of both kernels from one step to the next.
    def step(estimate, recorded):
        blurred = nbconv.conv(estimate, flipped, **SAME)
        return estimate * nbconv.conv(recorded / (blurred + 1e-12), psf, **SAME)

    def deconvolve(recorded, steps):
        estimate = np.full(recorded.shape, 0.5, np.float32)
        for _ in range(steps):
            estimate = step(estimate, recorded)
        return estimate

    return deconvolve


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def panel(label, volume):
    """The middle plane, above a cut through the depth."""
    views = np.vstack([volume[len(volume) // 2], volume[:, volume.shape[1] // 2]])
    picture = Image.fromarray(np.uint8(255 * np.sqrt((views / 1000).clip(0, 1))))
    ImageDraw.Draw(picture).text((8, 6), label, fill=255, font_size=16, stroke_width=2, stroke_fill=0)
    return np.asarray(picture)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=(64, 256, 256), metavar=("DEPTH", "HEIGHT", "WIDTH"))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", default="deconvolve.png")
    arguments = parser.parse_args(arguments)
    rng, psf = np.random.default_rng(0), point_spread()
    truth = specimen(rng, tuple(arguments.shape))
    recorded = rng.poisson(nbconv.conv(truth, np.flip(psf), **SAME)).astype(np.uint16)

    deconvolve = deconvolver(psf)
    first_seconds = timed(deconvolve, recorded, 1)[1]
    restored, seconds = timed(deconvolve, recorded, arguments.steps)
    with scipy.fft.set_workers(os.cpu_count()):
        theirs, their_seconds = timed(
            restoration.richardson_lucy, np.float32(recorded), psf, arguments.steps, clip=False
        )

    errors = (np.sqrt(np.mean((each - truth) ** 2)) for each in (recorded, restored))
    print("The error falls from {:.1f} to {:.1f}.".format(*errors))
    print(
        f"The result differs from scikit-image's by {np.linalg.norm(restored - theirs) / np.linalg.norm(theirs):.1e}."
    )
    print(f"scikit-image took {their_seconds:.2f} s, and nbconv {seconds:.2f} s: {their_seconds / seconds:.1f}x.")
    print(f"nbconv's first step, which loads or compiles its kernels, took {first_seconds:.2f} s.")
    panels = panel("Specimen", truth), panel("As recorded", recorded), panel("Deconvolved", restored)
    Image.fromarray(np.hstack(panels)).save(arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
