"""Plain, slow operators, in float64 or complex128 and channels first. They share no code with nbconv."""

import math
from fractions import Fraction

import numpy as np

NUMPY_MODES = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}


def wide(array):
    return np.asarray(array, np.result_type(array, np.float64))


def each(value, rank):
    return list(value) if isinstance(value, list | tuple) else [value] * rank


def along(matrices, x):
    """Apply one matrix to each spatial axis."""
    for axis, matrix in enumerate(matrices, 2):
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


class Windows:
    """Which element of `x` each tap of each output reads. Index -1 stands for zero padding."""

    def __init__(self, lengths, kernel, stride=1, padding=0, dilation=1, padding_mode="zeros"):
        rank, self.lengths, self.kernel, self.sources = len(lengths), lengths, kernel, []
        options = (each(option, rank) for option in (stride, padding, dilation, padding_mode))
        for length, size, step, pad, spacing, mode in zip(lengths, kernel, *options, strict=True):
            reach = spacing * (size - 1)
            if pad == "same":
                total = max((length - 1) // step * step + reach + 1 - length, 0)
                pad = (total // 2, (total + 1) // 2)
            pad = {"valid": 0, "full": reach}.get(pad, pad) if isinstance(pad, str) else pad
            padded = np.pad(np.arange(1, length + 1), pad, NUMPY_MODES.get(mode, mode)) - 1
            self.sources.append(
                [padded[tap * spacing : len(padded) - reach + tap * spacing : step] for tap in range(size)]
            )
        self.sizes = tuple(len(taps[0]) for taps in self.sources)

    def index(self, tap):
        return (..., *np.ix_(*(taps[t] for taps, t in zip(self.sources, tap, strict=True))))

    def read(self, x, fill=0):
        """Yield each tap, and what it reads for every output."""
        extended = np.pad(x, [(0, 0)] * 2 + [(0, 1)] * len(self.lengths), constant_values=fill)
        return ((tap, extended[self.index(tap)]) for tap in np.ndindex(*self.kernel))

    def add_back(self, parts):
        """The transpose of `read`."""
        total = None
        for tap, part in parts:
            if total is None:
                total = np.zeros((*part.shape[:2], *(length + 1 for length in self.lengths)), part.dtype)
            np.add.at(total, self.index(tap), part)
        return total[(..., *map(slice, self.lengths))]


def _by_group(x, groups):
    return x.reshape(len(x), groups, x.shape[1] // groups, np.prod(x.shape[2:]))


def _tap(w, tap, groups):
    return w[(..., *tap)].reshape(groups, -1, w.shape[1])


def _per_channel(bias, rank):
    return 0 if bias is None else wide(bias).reshape(-1, *[1] * rank)


def conv(x, w, bias=None, groups=1, **options):
    x, w = wide(x), wide(w)
    windows = Windows(x.shape[2:], w.shape[2:], **options)
    y = sum(_tap(w, tap, groups) @ _by_group(read, groups) for tap, read in windows.read(x))
    return y.reshape(len(x), len(w), *windows.sizes) + _per_channel(bias, x.ndim - 2)


def conv_backward(dy, x, w, groups=1, **options):
    x, w, grouped = wide(x), wide(w), _by_group(wide(dy), groups)
    windows = Windows(x.shape[2:], w.shape[2:], **options)
    dx = windows.add_back(
        (tap, (_tap(w, tap, groups).conj().swapaxes(1, 2) @ grouped).reshape(*x.shape[:2], *windows.sizes))
        for tap in np.ndindex(*w.shape[2:])
    )
    dw = [(grouped @ _by_group(read, groups).conj().swapaxes(2, 3)).sum(0) for _, read in windows.read(x)]
    return dx, np.stack(dw, -1).reshape(w.shape), wide(dy).sum(axis=(0, *range(2, dy.ndim)))


def _halve(x):
    matrices = [np.arange(length) // 2 == np.arange((length + 1) // 2)[:, None] for length in x.shape[2:]]
    return along([matrix / matrix.sum(1, keepdims=True) for matrix in matrices], x)


def _double(x, sizes, upsample):
    def matrix(length, size):
        if upsample == "nearest":
            return np.eye(length)[np.arange(size) // 2]
        return np.array(
            [np.interp(np.linspace(0, length - 1, size), np.arange(length), unit) for unit in np.eye(length)]
        ).T

    return along(map(matrix, x.shape[2:], sizes), x)


def octave_conv(x_h, x_l, weights, stride=1, groups=1, upsample="nearest", **options):
    hh, hl, lh, ll, bias_h, bias_l = weights
    groups, x_h = each(groups, 4), wide(x_h)
    top = x_h if stride == 1 else _halve(x_h)

    def path(x, w, number):
        return conv(x, w, None, groups[number], **{"padding": "same", **options})

    high, low = [], []
    if hh is not None:
        high.append(path(top, hh, 0))
    if hl is not None:
        low.append(path(_halve(top), hl, 1))
    if lh is not None:
        size = (high or [top])[0].shape[2:]
        high.append(_double(path(x_l, lh, 2), size, upsample) if stride == 1 else path(x_l, lh, 2))
    if ll is not None:
        low.append(path(x_l if stride == 1 else _halve(x_l), ll, 3))
    return tuple(
        sum(terms) + _per_channel(bias, x_h.ndim - 2) if terms else None
        for terms, bias in ((high, bias_h), (low, bias_l))
    )


def im2col(x, kernel_size, **options):
    """`(N, C, K, *sizes)`."""
    return np.stack([read for _, read in Windows(x.shape[2:], kernel_size, **options).read(wide(x))], 2)


def pool_windows(shape, kernel_size, stride, padding, dilation, ceil_mode):
    """For each output, the flat indices that it pools; and how many of its taps are inside the padded input."""
    axes = []
    for length, size, step, (before, after), spacing in zip(
        shape[2:], kernel_size, stride, padding, dilation, strict=True
    ):
        last = length + after - spacing * (size - 1) - 1
        origins = list(range(-before, last + (step if ceil_mode else 1), step))
        if ceil_mode and origins and origins[-1] >= length:
            origins.pop()
        axes.append(
            [[p for p in range(origin, origin + spacing * size, spacing) if p < length + after] for origin in origins]
        )
    return _window_products(shape, axes)


def adaptive_windows(shape, sizes):
    pairs = zip(shape[2:], sizes, strict=True)
    return _window_products(
        shape, [[range(o * n // m, math.ceil((o + 1) * n / m)) for o in range(m)] for n, m in pairs]
    )


def _window_products(shape, axes):
    windows = np.empty([len(axis) for axis in axes], object)
    for output in np.ndindex(windows.shape):
        taps = [np.array(axis[o], int) for axis, o in zip(axes, output, strict=True)]
        inside = [each[(each >= 0) & (each < length)] for each, length in zip(taps, shape[2:], strict=True)]
        windows[output] = np.ravel_multi_index(np.ix_(*inside), shape[2:]).ravel(), math.prod(map(len, taps))
    return windows


def _each_window(x, windows, function):
    planes = x.reshape(*x.shape[:2], -1)
    return np.stack([function(planes[..., taps], taps, count) for taps, count in windows.flat], -1).reshape(
        *x.shape[:2], *windows.shape
    )


def avg_pool(x, windows, count_include_pad=False):
    return _each_window(
        wide(x), windows, lambda values, taps, count: values.sum(-1) / (count if count_include_pad else len(taps))
    )


def max_pool(x, windows):
    indices = _each_window(x, windows, lambda values, taps, _: taps[values.argmax(-1)])
    return _each_window(x, windows, lambda values, *_: values.max(-1)), indices


def _cubic(t, a):
    t = abs(t)
    return (a + 2) * t**3 - (a + 3) * t**2 + 1 if t <= 1 else a * (t**3 - 5 * t**2 + 8 * t - 4) if t < 2 else 0


def interpolate(x, size, mode, align_corners=False, antialias=False):
    def weight(distance):
        return _cubic(distance, -0.5 if antialias else -0.75) if mode == "cubic" else max(1 - abs(distance), 0)

    def matrix(length, size):
        rows, scale = np.zeros((size, length)), Fraction(length, size)
        for o, row in enumerate(rows):
            centre = (
                Fraction(o * (length - 1), max(size - 1, 1))
                if align_corners
                else (o + Fraction(1, 2)) * scale - Fraction(1, 2)
            )
            if mode.startswith("nearest"):
                row[int((o + Fraction(mode == "nearest-exact", 2)) * scale)] = 1
            elif antialias:
                row[:] = [weight(float((i - centre) / max(scale, 1))) for i in range(length)]
                row /= row.sum()
            else:
                for i in range(-3, length + 3):
                    row[min(max(i, 0), length - 1)] += weight(float(i - centre))
        return rows

    return along(map(matrix, x.shape[2:], size), wide(x))


def lrn(x, size, alpha, beta, k):
    x = wide(x)
    sums = [(x[:, max(c - size // 2, 0) : c + (size - 1) // 2 + 1] ** 2).sum(1) for c in range(x.shape[1])]
    return x * (k + alpha / size * np.stack(sums, 1)) ** -beta
