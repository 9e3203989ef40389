"""Oct-ResNet-50 as a fused function, timed against the plain ResNet-50.

Half of each layer's channels are kept at half the resolution, as in Chen et al., "Drop an Octave" (2019). The
weights are random, and stand for trained ones with batch norm folded in.
"""

import argparse
import timeit

import numpy as np

import nbconv

STAGES = [(64, 3), (128, 4), (256, 6), (512, 3)]  # a bottleneck's width, and how many there are


def kernel(rng, channels, filters, size, alphas):
    """`alphas` are the low band's shares of the input's and the result's channels."""
    w = rng.standard_normal((filters, channels, size, size), np.float32) / np.float32(np.sqrt(channels * size**2))
    return nbconv.OctaveWeights.split(w, np.zeros(filters), alpha_in=alphas[0], alpha_out=alphas[1])


def relu(bands):
    return [None if band is None else np.maximum(band, 0) for band in bands]


class Bottleneck:
    """Takes and gives a pair of bands, whose low one may be None."""

    def __init__(self, rng, channels, width, stride, alpha_in, alpha):
        self.stride = stride
        self.narrow = kernel(rng, channels, width, 1, (alpha_in, alpha))
        self.middle = kernel(rng, width, width, 3, (alpha, alpha))
        self.widen = kernel(rng, width, 4 * width, 1, (alpha, alpha))
        self.shortcut = kernel(rng, channels, 4 * width, 1, (alpha_in, alpha)) if channels != 4 * width else None

    def __call__(self, bands):
        inner = relu(nbconv.octave_conv(*bands, self.narrow))
        inner = relu(nbconv.octave_conv(*inner, self.middle, stride=self.stride))
        shortcut = nbconv.octave_conv(*bands, self.shortcut, stride=self.stride) if self.shortcut else bands
        pairs = zip(nbconv.octave_conv(*inner, self.widen), shortcut, strict=True)
        return relu(None if band is None else band + other for band, other in pairs)


def oct_resnet50(alpha=0.5):
    """From pictures `(N, 3, H, W)` to logits `(N, 1000)`. The last stage, whose maps are tiny, has only a high band."""
    rng = np.random.default_rng(0)
    stem, blocks, channels, alpha_in = rng.normal(0, 0.1, (64, 3, 7, 7)), [], 64, 0
    for stage, (width, count) in enumerate(STAGES):
        share = 0 if stage == len(STAGES) - 1 else alpha
        for number in range(count):
            blocks.append(Bottleneck(rng, channels, width, 2 if stage > 0 and number == 0 else 1, alpha_in, share))
            channels, alpha_in = 4 * width, share
    classifier = rng.normal(0, 0.01, (channels, 1000)).astype(np.float32)

    @nbconv.fuse
    def network(x):
        x = np.maximum(nbconv.conv(x, stem, stride=2, padding=3), 0)
        bands = nbconv.max_pool(x, 3, stride=2, padding=1), None
        for block in blocks:
            bands = block(bands)
        return bands[0].mean(axis=(2, 3)) @ classifier

    return network


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224)
    arguments = parser.parse_args()
    x = np.random.default_rng(1).standard_normal((arguments.batch, 3, arguments.size, arguments.size), np.float32)
    for name, network in (("ResNet-50", oct_resnet50(alpha=0)), ("Oct-ResNet-50", oct_resnet50())):
        logits = network(x)
        seconds = min(timeit.repeat(lambda network=network: network(x), number=1, repeat=5))
        print(f"{name:14} {seconds * 1e3:7.1f} ms for logits of shape {logits.shape}")


if __name__ == "__main__":
    main()
