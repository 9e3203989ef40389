"""Races of the separable filters in `nbconv.ndimage`, and of `nan_policy="omit"`."""

import itertools
from functools import partial

import cv2
import numpy as np
import scipy.ndimage
import scipy.signal

import nbconv
from bench.races import Contender, Race

VOLUME, IMAGE = (64, 256, 256), (2048, 2048)
SIGMA, GAUSSIAN_TAPS = 2, 17


def _data(shape, dtype=np.float32):
    rng = np.random.default_rng(0)
    return rng.standard_normal(shape, dtype) if dtype == np.float32 else rng.integers(4096, size=shape, dtype=dtype)


def _contender(function, *arguments, **options):
    return Contender(partial(function, *arguments, **options), lambda y: [np.float64(y)])


def _race(name, x, width, taps, peers, target, comparable=True, **options):
    """`width` is the filter's sigma or size, and `taps` its operations for each element and axis."""
    ours = {"spatial": _contender(getattr(nbconv.ndimage, name), x, width, **options)}
    label = " ".join([name, "x".join(map(str, x.shape)), str(x.dtype), str(width), *options.values()])
    return Race(label, (x.size * x.ndim * taps, 2 * x.nbytes), ours, peers, comparable, target=target)


def _against_scipy(name, x, width, taps, target):
    return _race(name, x, width, taps, {"scipy.ndimage": _contender(getattr(scipy.ndimage, name), x, width)}, target)


def gaussians():
    yield _against_scipy("gaussian_filter", _data(VOLUME), SIGMA, GAUSSIAN_TAPS, 8)
    yield _against_scipy("gaussian_filter", _data(VOLUME, np.uint16), SIGMA, GAUSSIAN_TAPS, 4)
    image = _data(IMAGE)
    blur = _contender(cv2.GaussianBlur, image, (GAUSSIAN_TAPS, GAUSSIAN_TAPS), SIGMA, borderType=cv2.BORDER_REFLECT)
    yield _race("gaussian_filter", image, SIGMA, GAUSSIAN_TAPS, {"cv2.GaussianBlur": blur}, 1)


def boxes():
    for name in ("maximum_filter", "uniform_filter"):
        for shape in (IMAGE, VOLUME):
            for size in (3, 7, 15, 31, 101):
                yield _against_scipy(name, _data(shape), size, 3, 4)
        yield _against_scipy(name, _data(IMAGE, np.uint16), 7, 3, 4)


def missing_values():
    """A quarter of the values are missing, against the plain call on none."""
    clean = _data(VOLUME)
    gappy = np.where(np.random.default_rng(1).random(VOLUME) < 0.25, np.nan, clean)
    for name, width, taps in (
        ("gaussian_filter", SIGMA, GAUSSIAN_TAPS),
        ("uniform_filter", 7, 3),
        ("maximum_filter", 7, 3),
    ):
        plain = {"the plain call": _contender(getattr(nbconv.ndimage, name), clean, width)}
        yield _race(name, gappy, width, taps, plain, 1 / 2.5, comparable=False, nan_policy="omit")
    kernel, options = np.hanning(7)[1:-1, None] * np.hanning(7)[1:-1], {"axes": (1, 2), "padding": "same"}
    for name, argument, width, taps in (("conv", kernel, 5, 2 * kernel.size), ("avg_pool", 4, 4, 1)):
        function = partial(getattr(nbconv, name), **options)
        ours = {"spatial": _contender(function, gappy, argument, nan_policy="omit")}
        plain = {"the plain call": _contender(function, clean, argument)}
        label = f"{name} {'x'.join(map(str, VOLUME))} float32 {width}x{width} omit"
        work = clean.size * taps, clean.nbytes * (2 if name == "conv" else 1)
        yield Race(label, work, ours, plain, False, target=1 / 2.5)


SMALL_CALLS = [
    ("laplace", ()),
    ("sobel", ()),
    ("gaussian_filter", (SIGMA,)),
    ("gaussian_gradient_magnitude", (1,)),
    ("uniform_filter", (5,)),
    ("maximum_filter", (5,)),
    ("minimum_filter", (3,)),
    ("correlate", (np.arange(9.0).reshape(3, 3),)),
]


def _over(function, images, *arguments):
    return Contender(
        lambda: [function(x, *arguments) for x in images], lambda ys: [np.float64(ys[0]), np.float64(ys[-1])]
    )


def _repeated(label, name, images, *arguments):
    ours, scipys = (_over(getattr(module, name), images, *arguments) for module in (nbconv.ndimage, scipy.ndimage))
    work = 0, 2 * sum(x.nbytes for x in images)
    return Race(f"{name} {label} {images[0].dtype}", work, {"spatial": ours}, {"scipy.ndimage": scipys})


def small_images():
    """A hundred calls on about a thousand elements."""
    for name, arguments in SMALL_CALLS:
        yield _repeated("32x32", name, [_data((32, 32))] * 100, *arguments)
    for name, arguments in SMALL_CALLS[1:3]:
        yield _repeated("32x32", name, [np.float64(_data((32, 32)))] * 100, *arguments)
    yield _repeated("32x32", "maximum_filter", [_data((32, 32), np.uint16)] * 100, 5)
    yield _repeated("10x10x10", "gaussian_filter", [_data((10, 10, 10))] * 100, 1)
    yield _repeated("1000", "gaussian_filter", [_data((1000,))] * 100, SIGMA)


def _upsampling(traces, length, taps, stride):
    x, w, lengths = _data((traces, length)), _data((taps,)), itertools.cycle(range(length - 400, length))

    def ours():
        """Each call has a length whose plan the cache does not hold."""
        return nbconv.conv_transpose(x[:, None, : next(lengths)], w[None, None], stride=stride)[:, 0]

    def compared(y):
        return [np.float64(y[:, : 100 * stride])]

    peer = Contender(partial(scipy.signal.upfirdn, w, x[:, :-400], stride), compared)
    label, work = f"conv_transpose {traces}x{length}, {taps} taps, stride {stride}", (x.size * taps, x.nbytes * stride)
    return Race(label, work, {"spatial": Contender(ours, compared)}, {"scipy.signal.upfirdn": peer})


def fresh_shapes():
    """Every call is planned: there are more shapes than the cache holds plans."""
    image, rng = _data((80, 80)), np.random.default_rng(1)
    shapes = rng.permutation(list(itertools.product(range(16, 81), repeat=2)))[:2000]
    crops = [image[:height, :width] for height, width in shapes]
    for name, arguments in (SMALL_CALLS[2], SMALL_CALLS[1], SMALL_CALLS[5]):
        yield _repeated("2,000 crops", name, crops, *arguments)
    yield _upsampling(8, 29_400, 3201, 160)
    yield _upsampling(3, 5_000, 2001, 100)
