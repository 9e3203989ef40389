"""Races of large kernels against SciPy's FFTs, on every core: on noise, and on data that one transform would spoil."""

from functools import partial, reduce

import numpy as np
import scipy.fft
import scipy.signal

import nbconv
from bench.peers import THREADS
from bench.races import Contender, Race

SAME = {"padding": "same", "layout": "spatial"}


def gaussian(*sizes, deviations=4):
    """It reaches so many standard deviations from its centre."""
    w = reduce(np.multiply.outer, (np.exp(-0.5 * np.linspace(-deviations, deviations, size) ** 2) for size in sizes))
    return np.float32(w / w.sum())


def _noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _counts(*shape):
    """As a camera gives, on a background."""
    return np.random.default_rng(0).poisson(100, shape).astype(np.float32)


def _ellipsoid(*shape):
    return sum(np.ix_(*(np.linspace(-1.3, 1.3, size) ** 2 for size in shape))) < 1


def _points(count, *shape):
    x, rng = np.zeros(shape, np.float32), np.random.default_rng(0)
    x.flat[rng.integers(x.size, size=count)] = rng.uniform(100, 1000, count)
    return x


def _with_workers(function, *arguments, **options):
    with scipy.fft.set_workers(THREADS):
        return function(*arguments, **options)


def _scipy(x, w):
    """All kernels here are symmetric, so convolution is correlation."""
    axes = [axis for axis in range(x.ndim) if w.shape[axis] > 1]
    names = "fftconvolve", "oaconvolve"
    return {name: partial(_with_workers, getattr(scipy.signal, name), x, w, "same", axes=axes) for name in names}


def _kept_transform(x, w):
    shape = [
        scipy.fft.next_fast_len(length + size - 1, real=True) for length, size in zip(x.shape, w.shape, strict=True)
    ]
    spectrum = scipy.fft.rfftn(w, shape)
    middle = tuple(slice(size // 2, size // 2 + length) for length, size in zip(x.shape, w.shape, strict=True))
    return {
        "kept transform": partial(
            _with_workers, lambda: scipy.fft.irfftn(scipy.fft.rfftn(x, shape) * spectrum, shape)[middle]
        )
    }


def _race(call, data, x, w):
    ours, peers = {
        "conv": lambda: (partial(nbconv.conv, x, w, **SAME), _scipy(x, w)),
        "Conv": lambda: (partial(nbconv.Conv(w, **SAME), x), _kept_transform(x, w)),
        "convolve": lambda: (partial(nbconv.ndimage.convolve, x, w, mode="constant"), _scipy(x, w)),
    }[call]()
    name = f"{call}, {'x'.join(map(str, x.shape))} {data}, k{'x'.join(map(str, w.shape))}"
    contenders = {name: Contender(each, lambda y: [y]) for name, each in peers.items()}
    return Race(name, (0, 2 * x.nbytes), {"spatial": Contender(ours, lambda y: [y])}, contenders)


def on_noise():
    volume, traces = _counts(64, 256, 256), _noise(200, 30_000)
    for call, size in (("conv", 21), ("conv", 45), ("Conv", 29), ("Conv", 59), ("convolve", 29)):
        yield _race(call, "counts", volume, gaussian(size, size, size))
    yield _race("Conv", "counts", _counts(64, 64, 64), gaussian(29, 29, 29))
    yield _race("conv", "float64", np.float64(volume), np.float64(gaussian(29, 29, 29)))
    for call, size in (("conv", 257), ("Conv", 101), ("convolve", 65)):
        yield _race(call, "noise", _noise(1024, 1024), gaussian(size, size))
    for taps in (513, 4097):
        yield _race("conv", "noise", traces, gaussian(1, taps))


def on_uneven_data():
    plane, volume = (1024, 1024), (64, 256, 256)
    yield _race("conv", "30 points", _points(30, *plane), gaussian(257, 257))
    yield _race("conv", "5,000 points", _points(5000, *plane), gaussian(101, 101))
    yield _race("Conv", "300 points", _points(300, *volume), gaussian(29, 29, 29))
    yield _race("conv", "a mask", np.float32(_ellipsoid(*plane)), gaussian(257, 257))
    yield _race("conv", "masked noise", _noise(*plane) * _ellipsoid(*plane), gaussian(129, 129))
    yield _race("conv", "a mask, tails of 1e-28", np.float32(_ellipsoid(*plane)), gaussian(129, 129, deviations=8))
    yield _race("Conv", "zero background", _counts(*volume) * _ellipsoid(*volume), gaussian(29, 29, 29))
    yield _race("Conv", "bright beads", _counts(*volume) + 1000 * _points(300, *volume), gaussian(29, 29, 29))
    traces = _noise(200, 30_000)
    traces[:, 9000:9100] *= 1e6
    for taps in (513, 4097):
        yield _race("conv", "a burst", traces, gaussian(1, taps))
