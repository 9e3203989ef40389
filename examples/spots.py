"""Find fluorescent spots in a 16-bit microscope stack, with nbconv and with SciPy. The stack is synthetic."""

import argparse
import time

import numpy as np
import scipy.ndimage
from PIL import Image, ImageDraw

import nbconv

SPOT_SIGMA = (1.0, 1.6, 1.6)  # voxels
SPACING = 24  # pixels for each spot, along both axes of a plane
THRESHOLD = 60  # counts above the background
BACKGROUND_DISK = np.hypot(*np.ogrid[-7:8, -7:8]) <= 7  # wider than any spot


def synthetic_stack(rng, shape):
    """Spots on an uneven background, with photon noise and hot pixels; and where the spots are."""
    depth, height, width = shape
    corners = np.indices((height // SPACING, width // SPACING)).reshape(2, -1).T * SPACING
    corners = corners[rng.random(len(corners)) < 0.4]
    places = np.column_stack([rng.integers(2, depth - 2, len(corners)), corners + rng.integers(5, 19, corners.shape)])
    light = np.zeros(shape, np.float32)
    light[tuple(places.T)] = rng.uniform(20_000, 40_000, len(places))
    rows, columns = np.ogrid[:height, :width]
    glow = 900 + 500 * np.sin(rows / 90) * np.cos(columns / 70)
    stack = rng.poisson(nbconv.ndimage.gaussian_filter(light, SPOT_SIGMA) + glow).astype(np.uint16)
    stack[:, rng.random((height, width)) < 0.001] = 65535
    return stack, places


def find_spots(ndimage, stack):
    """The same code runs on either library. Returns the image without its background, and the spots' places."""
    clean = ndimage.median_filter(stack, 3, axes=(1, 2))
    flat = ndimage.white_tophat(clean, footprint=BACKGROUND_DISK, axes=(1, 2))
    smooth = ndimage.gaussian_filter(flat, SPOT_SIGMA, output=np.float32)
    is_peak = smooth == ndimage.maximum_filter(smooth, (5, 7, 7))
    peaks = np.flatnonzero(is_peak)
    peaks = peaks[smooth.ravel()[peaks] > THRESHOLD + np.median(smooth[:, ::8, ::8])]
    return flat, np.column_stack(np.unravel_index(peaks, stack.shape))


def timed(ndimage, stack):
    start = time.perf_counter()
    return *find_spots(ndimage, stack), time.perf_counter() - start


def panel(label, stack, spots=()):
    """The brightest value along the depth."""
    brightest = stack.max(axis=0)
    least, most = np.percentile(brightest, [1, 99.8])
    picture = Image.fromarray(np.uint8(255 * ((brightest - least) / (most - least)).clip(0, 1))).convert("RGB")
    pen = ImageDraw.Draw(picture)
    for _, row, column in spots:
        pen.ellipse([column - 7, row - 7, column + 7, row + 7], outline="orange")
    pen.text((8, 6), label, fill="white", font_size=18, stroke_width=2, stroke_fill="black")
    return np.asarray(picture)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=(32, 512, 512), metavar=("DEPTH", "HEIGHT", "WIDTH"))
    parser.add_argument("--output", default="spots.png")
    arguments = parser.parse_args(arguments)
    if arguments.shape[0] < 5 or min(arguments.shape[1:]) < 4 * SPACING:
        parser.error(f"the stack needs at least 5 planes of {4 * SPACING} pixels a side")
    stack, truth = synthetic_stack(np.random.default_rng(0), arguments.shape)
    first_seconds = timed(nbconv.ndimage, stack)[-1]
    flat, spots, seconds = timed(nbconv.ndimage, stack)
    _, scipys_spots, scipys_seconds = timed(scipy.ndimage, stack)
    found = sum((np.abs(spots - place).max(axis=1) <= 1).any() for place in truth)
    print(f"Found {found} of {len(truth)} spots, and {len(spots) - found} that are not there.")
    print(f"SciPy finds {'the same' if np.array_equal(spots, scipys_spots) else 'other'} spots.")
    print(
        f"SciPy took {scipys_seconds:.2f} s and nbconv {seconds:.3f} s: {scipys_seconds / seconds:.0f} times as fast."
    )
    print(f"nbconv's first run, which loads or compiles its kernels, took {first_seconds:.2f} s.")
    panels = panel("As recorded", stack), panel("Without hot pixels and background", flat, spots)
    Image.fromarray(np.hstack(panels)).save(arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
