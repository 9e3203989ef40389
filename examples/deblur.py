"""Undo the blur of a shaken camera, with `conv_operator` and SciPy's least-squares solver."""

import argparse

import numpy as np
from scipy.sparse.linalg import lsqr
from skimage import data, io

import nbconv

NOISE = 1 / 255
DAMPING = 0.06  # keeps the solver from amplifying the noise


def shake(size=21):
    """The share of the exposure that a point spends on each pixel, along a curved path."""
    time = np.linspace(-1, 1, 1000)
    counts, *_ = np.histogram2d(0.5 * np.sin(3 * time) + 0.4 * time**2, time, size, [(-1, 1)] * 2)
    return np.float32(counts / counts.sum())


def psnr(image, sharp):
    return -10 * np.log10(np.mean((image - sharp) ** 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512, help="the picture is resized to this")
    parser.add_argument("--output", default="deblur.png")
    arguments = parser.parse_args()

    sharp = nbconv.interpolate(data.camera(), arguments.size, antialias=True, layout="spatial") / 255
    blur = nbconv.conv_operator(sharp.shape, shake(), padding="same", padding_mode="symmetric", layout="spatial")
    blurred = blur @ sharp.ravel() + NOISE * np.random.default_rng(0).standard_normal(sharp.size, np.float32)
    restored, _, iterations, *_ = lsqr(blur, blurred, damp=DAMPING, x0=blurred, atol=1e-4, btol=1e-4)

    images = [image.reshape(sharp.shape).clip(0, 1) for image in (blurred, restored, sharp)]
    print(f" blurred: PSNR {psnr(images[0], sharp):.2f} dB")
    print(f"restored: PSNR {psnr(images[1], sharp):.2f} dB, after {iterations} iterations")
    io.imsave(arguments.output, (255 * np.hstack(images)).round().astype(np.uint8))
    print(f"Wrote {arguments.output}: blurred, restored, original")


if __name__ == "__main__":
    main()
