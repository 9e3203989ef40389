"""Seeded random functions of operators and arithmetic. Each runs as it is on NumPy's arrays, and so checks `fuse`."""

import numpy as np
from scipy import special

import nbconv
from nbconv import ndimage

MODES = ["zeros", "zeros", "reflect", "symmetric", "replicate", "circular"]
LAST = {"layout": "channels_last"}


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _weights(rng, *shape):
    return rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))


def _conv(rng, x, other):
    channels, filters = x.shape[1], _pick(rng, [x.shape[1], x.shape[1], 3, 16])
    groups = channels if filters == channels and rng.random() < 0.3 else 1
    w, bias = (
        _weights(rng, filters, channels // groups, *rng.integers(1, 4, 2)),
        _pick(rng, [None, rng.random(filters)]),
    )
    options = {"padding": _pick(rng, ["same", "same", "same", 1, [(2, 0), (1, 1)]]), "padding_mode": _pick(rng, MODES)}
    options |= {"stride": _pick(rng, [1, 1, 1, 1, 2, (1, 3)]), "groups": groups}
    if rng.random() < 0.3:
        return nbconv.Conv(w, bias, activation=_pick(rng, [None, "relu"]), **options)(x)
    if rng.random() < 0.3:
        return np.moveaxis(nbconv.conv(np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1), bias, **options, **LAST), -1, 1)
    return nbconv.conv(x, w, bias, **options)


def _normalised(rng, y):
    scale, shift = rng.standard_normal((2, y.shape[1], 1, 1)).astype(y.dtype)
    return _pick(rng, [lambda: y * scale + shift, lambda: (y - shift) / (abs(scale) + 1), lambda: 0.5 * y - 1])()


def _activated(rng, y, other=None):
    return _pick(
        rng,
        [
            lambda: np.maximum(y, 0),
            lambda: np.clip(y, 0, 6),
            lambda: np.where(y > 0, y, 0.1 * y),
            lambda: np.maximum(0.2 * y, y),
            lambda: y * special.expit(y),
            lambda: 0.5 * y * (1 + special.erf(y / 2**0.5)),
            lambda: np.tanh(y) - np.exp(-(y**2)),
            lambda: np.log(1 + np.sqrt(1 + abs(y))),
            lambda: y,
        ],
    )()


def _layer(rng, x, other):
    y = _pick(rng, [_conv, _conv, _transposed])(rng, x, other)
    y = _normalised(rng, y) if rng.random() < 0.6 else y
    return _activated(rng, _pick(rng, [y + other, other + y, y]) if other.shape == y.shape else y)


def _transposed(rng, x, other):
    groups, stride = 2 - x.shape[1] % 2, _pick(rng, [1, 2]) if x.shape[2] < 40 else 1
    w = _weights(rng, x.shape[1], 4, *rng.integers(2, 4, 2)) / 2
    return nbconv.conv_transpose(x, w, stride=stride, padding="same", groups=groups, padding_mode=_pick(rng, MODES))


def _octave(rng, x, other):
    channels = x.shape[1]
    weights = nbconv.OctaveWeights(*(_weights(rng, channels, channels, 3, 3) for _ in range(4)), rng.random(channels))
    low = nbconv.avg_pool(x, 2, ceil_mode=True)
    high, lower = nbconv.octave_conv(x, low, weights, padding_mode=_pick(rng, MODES))
    high, lower = np.maximum(_normalised(rng, high) + x, 0), np.maximum(lower + low, 0)
    return _pick(rng, [high, lower, high - nbconv.unpool(lower, 2)[..., : x.shape[2], : x.shape[3]]])


def _resampled(rng, x, other):
    factor = 2 if x.shape[2] < 40 else 0.5
    return _pick(
        rng,
        [
            lambda: nbconv.max_pool(x, 3, stride=2, padding=1, padding_mode=_pick(rng, MODES)),
            lambda: nbconv.avg_pool(x, 2, ceil_mode=True),
            lambda: nbconv.avg_pool(x, 3, stride=1, padding=1, count_include_pad=False),
            lambda: nbconv.interpolate(x, scale_factor=factor, mode=_pick(rng, ["nearest", "linear", "cubic"])),
            lambda: nbconv.interpolate(x, other.shape[2:], align_corners=bool(rng.integers(2))),
            lambda: nbconv.lrn(x, 3),
        ],
    )()


def _filtered(rng, x, other):
    mode = _pick(rng, ["reflect", "wrap", "constant", "mirror"])
    return _pick(
        rng,
        [
            lambda: ndimage.gaussian_filter(x, 0.7, mode=mode, axes=(2, 3)),
            lambda: ndimage.median_filter(x, (1, 1, 3, 2), mode=mode),
            lambda: ndimage.correlate1d(x, [1, -2, 3, 1], axis=2, mode=mode) / 4,
            lambda: nbconv.conv(x, _weights(rng, 3, 2), padding="same", axes=(3, 2)) if len(x) == 1 else x,
        ],
    )()


def _gradient(rng, x, other):
    w = _weights(rng, x.shape[1], 4, 3, 2) / 2
    return _pick(
        rng,
        [
            lambda: nbconv.conv_backward(x, (len(x), 4, *x.shape[2:]), w, padding="same", wrt="x").x,
            lambda: nbconv.avg_pool_backward(nbconv.max_pool(x, 2, ceil_mode=True), x, 2, ceil_mode=True),
        ],
    )()


def _combined(rng, x, other):
    if other.shape[2:] != x.shape[2:]:
        return x * x - x
    if other.shape[1] != x.shape[1] or rng.random() < 0.4:
        return np.concatenate(_pick(rng, [[x, other], [other, x, x]]), axis=1)[:, :24]
    return _pick(rng, [np.add, np.subtract, np.maximum, np.minimum, np.hypot, lambda a, b: a * np.tanh(b)])(x, other)


def _viewed(rng, x, other):
    mode = _pick(rng, ["constant", "edge", "reflect", "symmetric", "wrap"])
    return _pick(
        rng,
        [
            lambda: x[:, ::-1, 1:, ::-1] if x.shape[2] > 4 else x,
            lambda: x[..., ::2, :] if x.shape[2] > 8 else x,
            lambda: np.pad(x, [(0, 0), (0, 1), (2, 1), (0, 3)], mode),
            lambda: np.stack([x, -x], axis=2).reshape(len(x), -1, *x.shape[2:])[:, :24],
            lambda: np.concatenate([x, x[:, :, :3]], axis=2),
            lambda: np.moveaxis(np.moveaxis(x, 1, -1) @ _weights(rng, 8, x.shape[1]).T.astype(x.dtype), -1, 1),
            lambda: x - x.max(axis=1, keepdims=True) + x.mean(axis=1)[:, None],
        ],
    )()


def _across(rng, x, other):
    axes = _pick(rng, [(2, 3), (0, 2, 3), 3, (1, 2, 3)])
    return _pick(
        rng,
        [
            lambda: (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1),
            lambda: x - x.min(axes, keepdims=True) + x.sum() / x.size,
            lambda: x * special.expit(nbconv.adaptive_avg_pool(x, 1)),
            lambda: x.transpose(0, 1, 3, 2).reshape(x.shape),
        ],
    )()


LOCAL_STEPS = [_layer, _layer, _layer, _conv, _octave, _activated, _resampled, _filtered, _gradient, _combined, _viewed]


def composition(seed, is_local=False):
    """A function of two arrays `(N, C, H, W)`. A local one has no step that reaches across the whole of N, H or W."""

    def function(x, y):
        rng, values = np.random.default_rng(seed), [y, x]
        for _ in range(rng.integers(2, 9)):
            step = _pick(rng, LOCAL_STEPS if is_local else [*LOCAL_STEPS, _combined, _across])
            values.append(step(rng, _pick(rng, values[-2:]), _pick(rng, values)))
        return values[-1], _pick(rng, values)

    return function


def inputs(seed, shape=None):
    rng = np.random.default_rng(seed)
    shape = shape or (_pick(rng, [1, 2, 3]), _pick(rng, [2, 8, 16]), rng.integers(9, 20), rng.integers(20, 30))
    return rng.standard_normal((2, *shape)).astype(_pick(rng, ["f4", "f8"]))


def assert_same(got, want):
    """The same types and shapes, and the same values to rounding."""
    if isinstance(want, tuple | list):
        assert type(got) is type(want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif want is None:
        assert got is None
    else:
        assert (np.shape(got), got.dtype) == (np.shape(want), want.dtype.newbyteorder("="))
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
            return
        unit = np.finfo(want.dtype).eps * (300 if want.dtype.itemsize > 2 else 2)
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=unit * max(float(scale), 1))
