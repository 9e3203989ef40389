"""Train a small octave-convolution denoiser on photographs, then clean one that it has never seen."""

import argparse
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from skimage import data
from tqdm import trange

import nbconv

NOISE = 25 / 255
WIDTHS = (3, 32, 32, 32, 32, 3)
BATCH, PATCH = 8, 40
LEARNING_RATE = 3e-3
OPTIONS = {"layout": "channels_last"}
LABEL_HEIGHT = 40


def initial_layers(rng):
    """The first layer makes the low band, and the last merges it back."""
    layers = []
    for number, (channels, filters) in enumerate(pairwise(WIDTHS)):
        is_first, is_last = number == 0, number == len(WIDTHS) - 2
        w = (
            rng.standard_normal((filters, 3, 3, channels), np.float32)
            * ((0.01 if is_last else 2) / (9 * channels)) ** 0.5
        )
        alphas = {"alpha_in": 0 if is_first else 0.5, "alpha_out": 0 if is_last else 0.5}
        layers.append(nbconv.OctaveWeights.split(w, np.zeros(filters, np.float32), **alphas, **OPTIONS))
    return layers


def forward(layers, noisy):
    """The estimated noise, and the input of each layer."""
    inputs = [(noisy - 0.5, None)]
    for weights in layers[:-1]:
        inputs.append([np.maximum(band, 0, out=band) for band in nbconv.octave_conv(*inputs[-1], weights, **OPTIONS)])
    return nbconv.octave_conv(*inputs[-1], layers[-1], **OPTIONS)[0], inputs


def backward(layers, inputs, error):
    """The gradient of each layer's weights."""
    dy, gradients = (error, None), []
    for weights, bands in zip(layers[:0:-1], inputs[:0:-1], strict=True):
        *dx, dw = nbconv.octave_conv_backward(dy, *bands, weights, **OPTIONS)
        dy = [gradient * (band > 0) for gradient, band in zip(dx, bands, strict=True)]
        gradients.append(dw)
    gradients.append(nbconv.octave_conv_backward(dy, *inputs[0], layers[0], wrt="weights", **OPTIONS).weights)
    return gradients[::-1]


def flat(layers):
    return [array for weights in layers for array in weights if array is not None]


def random_patch(rng, photographs):
    photograph = photographs[rng.integers(len(photographs))]
    top, left = (rng.integers(length - PATCH) for length in photograph.shape[:2])
    return np.rot90(photograph[top : top + PATCH, left : left + PATCH, rng.permutation(3)], rng.integers(4))


def train(rng, photographs, steps):
    layers = initial_layers(rng)
    moments = [(np.zeros_like(array), np.zeros_like(array)) for array in flat(layers)]
    for step in (progress := trange(1, steps + 1, desc="Compiling", unit="step")):
        clean = np.stack([random_patch(rng, photographs) for _ in range(BATCH)])
        noise = NOISE * rng.standard_normal(clean.shape, np.float32)
        estimate, inputs = forward(layers, clean + noise)
        gradients = backward(layers, inputs, (estimate - noise) / noise.size)
        rate = LEARNING_RATE * min(step / 50, 1 - (step - 1) / steps)
        for array, gradient, (mean, square) in zip(flat(layers), flat(gradients), moments, strict=True):  # Adam
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            array -= rate * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-10)
        progress.set_description("Training", refresh=False)
        progress.set_postfix_str(f"{psnr(estimate, noise):.1f} dB", refresh=False)
    return layers


def psnr(image, clean):
    return -10 * np.log10(np.mean((image - clean) ** 2))


def best_blur(noisy, clean):
    """The Gaussian blur that does best on this very picture, which flatters it."""
    sigmas = ((across, across, colour) for across in np.arange(0.4, 2, 0.05) for colour in (0, 0.3, 0.4, 0.5, 0.6))
    return max((gaussian_filter(noisy, sigma).clip(0, 1) for sigma in sigmas), key=lambda image: psnr(image, clean))


def labelled(panels):
    """The images side by side, each under its name."""
    pixels = (255 * np.hstack(list(panels.values()))).round().astype(np.uint8)
    picture = Image.fromarray(np.pad(pixels, [(LABEL_HEIGHT, 0), (0, 0), (0, 0)], constant_values=255))
    for number, name in enumerate(panels):
        centre = (number + 0.5) * picture.width / len(panels), LABEL_HEIGHT / 2
        ImageDraw.Draw(picture).text(centre, name, "black", anchor="mm", font_size=0.6 * LABEL_HEIGHT)
    return picture


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--output", default="demo.png")
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    photographs = data.coffee(), data.chelsea(), data.rocket(), data.stereo_motorcycle()[0], data.immunohistochemistry()
    layers = train(rng, [np.float32(photograph) / 255 for photograph in photographs], arguments.steps)

    clean = np.float32(data.astronaut()) / 255
    noisy = clean + NOISE * rng.standard_normal(clean.shape, np.float32)
    denoised = (noisy - forward(layers, noisy[None])[0][0]).clip(0, 1)
    results = {"noisy": noisy.clip(0, 1), "best Gaussian blur": best_blur(noisy, clean), "octave network": denoised}
    for name, image in results.items():
        print(f"{name:>20}: PSNR {psnr(image, clean):.2f} dB")
    panels = {f"{name}, {psnr(image, clean):.1f} dB": image for name, image in results.items()}
    labelled(panels | {"original": clean}).save(arguments.output)
    print(f"Wrote {arguments.output}: {', '.join(results)}, original")


if __name__ == "__main__":
    main()
