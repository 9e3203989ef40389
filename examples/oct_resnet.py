"""Oct-ResNet-50 from prepared layers, timed against the plain ResNet-50.

Half of each layer's channels are kept at half the resolution, as in Chen et al., "Drop an Octave" (2019). The
weights are random, and stand for trained ones with batch norm folded in.
"""

import argparse
import timeit

import numpy as np

import nbconv

LAST = {"layout": "channels_last"}
STAGES = [(64, 3), (128, 4), (256, 6), (512, 3)]  # a bottleneck's width, and how many there are


def layer(rng, channels, filters, kernel, alphas, **options):
    """`alphas` are the low band's shares of the input's and the result's channels."""
    w = rng.standard_normal((filters, kernel, kernel, channels), np.float32) / np.sqrt(channels * kernel**2)
    weights = nbconv.OctaveWeights.split(w, np.zeros(filters), alpha_in=alphas[0], alpha_out=alphas[1], **LAST)
    return nbconv.OctaveConv(weights, **options, **LAST)


class Bottleneck:
    """Takes and gives a pair of bands, whose low one may be None."""

    def __init__(self, rng, channels, width, stride, alpha_in, alpha):
        self.narrow = layer(rng, channels, width, 1, (alpha_in, alpha), activation="relu")
        self.middle = layer(rng, width, width, 3, (alpha, alpha), stride=stride, activation="relu")
        self.widen = layer(rng, width, 4 * width, 1, (alpha, alpha), activation="relu")
        self.shortcut = None
        if channels != 4 * width:
            self.shortcut = layer(rng, channels, 4 * width, 1, (alpha_in, alpha), stride=stride)

    def __call__(self, bands):
        inner = self.middle(*self.narrow(*bands))
        total = self.shortcut(*bands) if self.shortcut else bands
        # The sum and the ReLU are applied as the result is stored, over the bands that are no longer needed.
        return self.widen(*inner, residual=total, out=total)


class OctResNet50:
    """From pictures `(N, H, W, 3)` to logits `(N, 1000)`. The last stage, whose maps are tiny, has only a high band."""

    def __init__(self, alpha=0.5):
        rng = np.random.default_rng(0)
        self.stem = nbconv.Conv(rng.normal(0, 0.1, (64, 7, 7, 3)), stride=2, padding=3, activation="relu", **LAST)
        self.blocks, channels, alpha_in = [], 64, 0
        for stage, (width, count) in enumerate(STAGES):
            share = 0 if stage == len(STAGES) - 1 else alpha
            for number in range(count):
                stride = 2 if stage > 0 and number == 0 else 1
                self.blocks.append(Bottleneck(rng, channels, width, stride, alpha_in, share))
                channels, alpha_in = 4 * width, share
        self.classifier = nbconv.Conv(rng.normal(0, 0.01, (1000, 1, 1, channels)), **LAST)

    def __call__(self, x):
        bands = nbconv.max_pool(self.stem(x), 3, stride=2, padding=1, **LAST), None
        for block in self.blocks:
            bands = block(bands)
        return self.classifier(nbconv.adaptive_avg_pool(bands[0], 1, **LAST))[:, 0, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224)
    arguments = parser.parse_args()
    x = np.random.default_rng(1).standard_normal((arguments.batch, arguments.size, arguments.size, 3), np.float32)
    for name, network in (("ResNet-50", OctResNet50(alpha=0)), ("Oct-ResNet-50", OctResNet50())):
        logits = network(x)
        seconds = min(timeit.repeat(lambda network=network: network(x), number=1, repeat=5))
        print(f"{name:14} {seconds * 1e3:7.1f} ms for logits of shape {logits.shape}")


if __name__ == "__main__":
    main()
