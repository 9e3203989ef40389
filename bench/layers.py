"""The layers that are timed, and random data for them."""

import math
from typing import NamedTuple

import numpy as np

import nbconv

LAYOUTS = ("channels_first", "channels_last")


class Layer(NamedTuple):
    batch: int
    channels: int
    filters: int
    size: tuple[int, ...]
    kernel: int = 3
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    def __str__(self):
        extras = {"s": self.stride, "d": self.dilation, "g": self.groups}
        suffix = "".join(f" {key}{value}" for key, value in extras.items() if value > 1)
        return f"{self.batch}x{self.channels}->{self.filters} {'x'.join(map(str, self.size))} k{self.kernel}{suffix}"

    @property
    def options(self):
        padding = self.dilation * (self.kernel // 2)
        return {"stride": self.stride, "padding": padding, "dilation": self.dilation, "groups": self.groups}

    def data(self, dtype=np.float32):
        """`x`, `w` and `dy`, channels first."""
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.batch, self.channels, *self.size), dtype)
        w = rng.standard_normal((self.filters, self.channels // self.groups, *[self.kernel] * len(self.size)), dtype)
        w /= math.sqrt(w[0].size)
        return x, w, rng.standard_normal(nbconv.conv_shape(x.shape, w.shape, **self.options), dtype)

    def octave_data(self):
        """Two bands of input, weights and two bands of `dy`, with half of the channels in each band."""
        x, w, dy = self.data()

        def bands(array):
            high, low = np.split(array, 2, axis=1)
            return high.copy(), low[:, :, ::2, ::2].copy()

        return bands(x), nbconv.OctaveWeights.split(w), bands(dy)


def arranged(layout, value):
    """Contiguous copies of channels-first arrays, in a layout."""
    if isinstance(value, tuple):
        parts = [arranged(layout, part) for part in value]
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    return value if value is None or layout == "channels_first" else np.moveaxis(value, 1, -1).copy()


THREE_BY_THREE = (
    Layer(8, 64, 64, (56, 56)),
    Layer(8, 128, 128, (28, 28)),
    Layer(8, 256, 256, (14, 14)),
    Layer(8, 512, 512, (7, 7)),
    Layer(1, 32, 32, (256, 256)),
    Layer(1, 32, 32, (48, 48, 48)),
)
OCTAVE = (Layer(8, 64, 64, (56, 56)), Layer(8, 128, 128, (28, 28)), Layer(1, 64, 64, (256, 256)))
