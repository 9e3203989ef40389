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
    transposed: bool = False

    def __str__(self):
        extras = {"s": self.stride, "d": self.dilation, "g": self.groups}
        suffix = "".join(f" {key}{value}" for key, value in extras.items() if value > 1)
        return (
            f"{self.batch}x{self.channels}->{self.filters} {'x'.join(map(str, self.size))} k{self.kernel}{suffix}"
            + " transposed" * self.transposed
        )

    @property
    def options(self):
        padding = (self.kernel - self.stride) // 2 if self.transposed else self.dilation * (self.kernel // 2)
        return {"stride": self.stride, "padding": padding, "dilation": self.dilation, "groups": self.groups}

    def work(self, dtype=np.float32):
        """Direct multiply-adds, in float32's time, and the bytes of input and output."""
        rank, size = len(self.size), np.dtype(dtype).itemsize
        inputs = self.batch * math.prod(self.size)
        outputs = inputs * self.stride ** (rank if self.transposed else -rank)
        multiplications = min(inputs, outputs) * self.channels * self.filters / self.groups * self.kernel**rank
        return np.array([multiplications * size / 4, (inputs * self.channels + outputs * self.filters) * size])

    def data(self, dtype=np.float32):
        """`x`, `w` and `dy`, channels first."""
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.batch, self.channels, *self.size), dtype)
        first, second = (self.channels, self.filters) if self.transposed else (self.filters, self.channels)
        w = rng.standard_normal((first, second // self.groups, *[self.kernel] * len(self.size)), dtype)
        w /= math.sqrt(w[0].size)
        shape = nbconv.conv_transpose_shape if self.transposed else nbconv.conv_shape
        return x, w, rng.standard_normal(shape(x.shape, w.shape, **self.options), dtype)

    def octave_data(self):
        """Two bands of input, weights and two bands of `dy`, with half of the channels in each band."""
        x, w, dy = self.data()

        def bands(array):
            high, low = np.split(array, 2, axis=1)
            return high.copy(), low[:, :, ::2, ::2].copy()

        return bands(x), nbconv.OctaveWeights.split(w), bands(dy)


class Stream(NamedTuple):
    """An operator that is bound by memory."""

    operator: str
    shape: tuple[int, ...]
    options: dict

    def __str__(self):
        return " ".join(
            [self.operator, "x".join(map(str, self.shape)), *(f"{k[0]}{v}" for k, v in self.options.items())]
        )

    def data(self):
        return np.random.default_rng(0).standard_normal(self.shape, np.float32)


class ImageFilter(NamedTuple):
    """A call of `ndimage.convolve`."""

    shape: tuple[int, ...]
    kernel: tuple[int, ...]
    dtype: str = "float32"
    options: tuple = ()
    zeros: bool = False  # in every other weight, which SciPy skips
    nans: bool = False  # under those zeros

    def __str__(self):
        sizes = ("x".join(map(str, shape)) for shape in (self.shape, self.kernel))
        extras = [f"{name}={value}" for name, value in self.options if name != "mode"]
        return " ".join([self.dtype, " k".join(sizes), *extras, *["with zeros"] * self.zeros, *["and NaN"] * self.nans])

    def data(self):
        rng = np.random.default_rng(0)
        x, w = rng.uniform(0, 255, self.shape).astype(self.dtype), rng.random(self.kernel)
        if self.zeros:
            w.flat[::2] = 0
        if self.nans:
            x.flat[::10_007] = np.nan
        return x, w / w.sum()


def random_layers(count):
    """Layers off the tables, of 10 million to 1 billion multiplications."""
    rng, found = np.random.default_rng(0), []

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    while len(found) < count:
        rank, groups = pick(1, 2, 2, 2, 3), pick(1, 1, 1, 1, 1, 2, 8, 48)
        size = tuple(int(2 ** rng.uniform(*[(7, 14), (3, 8), (3, 6)][rank - 1])) for _ in range(rank))
        channels, filters = (groups * int(2 ** rng.uniform(0, 9 - math.log2(groups))) for _ in range(2))
        kernel, stride, dilation = pick(1, 3, 3, 3, 5, 7), pick(1, 1, 1, 2), pick(1, 1, 1, 1, 2)
        layer = Layer(pick(1, 2, 3, 8), channels, filters, size, kernel, stride, dilation, groups)
        if 1e7 < layer.batch * math.prod(size) * channels * filters / groups * (kernel / stride) ** rank < 1e9:
            found.append(layer)
    return found


def flat(result):
    if isinstance(result, tuple):
        return [array for part in result for array in flat(part)]
    return [] if result is None else [result]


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
OTHER_DENSE = (
    Layer(8, 3, 64, (224, 224), 7, stride=2),
    Layer(8, 256, 64, (56, 56), 1),
    Layer(8, 1024, 256, (14, 14), 1),
    Layer(8, 128, 128, (56, 56), stride=2),
    Layer(1, 128, 128, (64, 64), dilation=4),
    Layer(8, 64, 64, (8192,), 7),
)
TRANSPOSED = (Layer(8, 128, 64, (32, 32), 4, 2, transposed=True), Layer(1, 64, 32, (24, 24, 24), 2, 2, transposed=True))
THIN = (
    Layer(8, 144, 144, (56, 56), groups=144),
    Layer(8, 96, 96, (56, 56), 7, groups=96),
    Layer(8, 128, 128, (56, 56), groups=32),
    Layer(1, 1, 1, (64, 256, 256)),
)
FILTERS = (Layer(1, 1, 1, (2048, 2048), 5), Layer(1, 1, 1, (1024, 1024), 11), Layer(1, 1, 1, (1024, 1024), 63))
PSFS = (
    *(Layer(1, 1, 1, (60, 256, 256), kernel) for kernel in (15, 31)),
    Layer(1, 1, 1, (128, 256, 256), 63),
    Layer(1, 1, 1, (4_000_000,), 4097),
)
NDIMAGE = (ImageFilter((2048, 2048), (5, 5)), ImageFilter((64, 256, 256), (3, 3, 3)))
OTHER_NDIMAGE = (
    ImageFilter((2048, 2048), (5, 5), "float64"),
    ImageFilter((2048, 2048), (5, 5), "uint8"),
    ImageFilter((2048, 2048), (5, 5), options=(("mode", "constant"), ("cval", 1))),
    ImageFilter((1024, 1024, 3), (5, 5), options=(("axes", (0, 1)),)),
    ImageFilter((2048, 2048), (3, 3), zeros=True),
    ImageFilter((2048, 2048), (3, 3), zeros=True, nans=True),
)
GROWN = (Layer(1, 32, 32, (2560, 256)), Layer(1, 16, 16, (320, 64, 64)), Layer(1, 1, 1, (10240, 2048), 5))
TINY = (Layer(1, 4, 4, (16, 16)),)
STREAMS = (
    Stream("max_pool", (8, 64, 112, 112), {"kernel_size": 3, "stride": 2, "padding": 1}),
    Stream("avg_pool", (8, 64, 112, 112), {"kernel_size": 2}),
    Stream("max_pool", (1, 16, 64, 64, 64), {"kernel_size": 2}),
    Stream("avg_pool", (1, 16, 64, 64, 64), {"kernel_size": 3, "stride": 1, "padding": 1}),
    Stream("unpool", (8, 64, 56, 56), {"kernel_size": 2}),
    Stream("interpolate", (8, 64, 56, 56), {"scale_factor": 2}),
    Stream("interpolate", (1, 16, 32, 32, 32), {"scale_factor": 2}),
    Stream("lrn", (8, 96, 55, 55), {"size": 5}),
)
