"""Plain, slow operators, in float64 or complex128 and channels first. They share no code with nbconv."""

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
