"""Races on images as cameras and microscopes store them: against OpenCV, and against SciPy on what OpenCV lacks."""

from functools import partial

import cv2
import numpy as np
import scipy.ndimage

import nbconv
from bench.races import Contender, Race
from nbconv import ndimage

MEGAPIXEL, LARGE, COLOUR = (1000, 1050), (2000, 2048), (1080, 1920, 3)
PLANE = {"axes": (0, 1)}


def _image(shape, dtype, kind="random"):
    """Integers fill 8 or 12 bits, as a camera's do."""
    x = np.random.default_rng(0).uniform(0, 256 if dtype == "u1" else 4096, shape).astype(dtype)
    return {"random": x, "flat": np.full_like(x, 7), "sorted": np.sort(x, axis=None).reshape(shape)}[kind]


def ball(radius, rank):
    return np.square(np.indices([2 * radius + 1] * rank) - radius).sum(0) <= radius**2


def _race(label, x, ours, peer_name, peer, slack=0):
    """Results must agree, but for `slack` where OpenCV rounds in fixed point."""
    want, got = np.float64(peer()), np.float64(ours())
    if np.abs(got - want).max() > slack:
        raise AssertionError(f"{label} differs from {peer_name} by {np.abs(got - want).max()}")
    ours, peer = (Contender(call, lambda y: [y]) for call in (ours, peer))
    name = f"{label}, {'x'.join(map(str, x.shape))} {x.dtype}"
    return Race(name, (0, x.nbytes + want.size * x.itemsize), {"spatial": ours}, {peer_name: peer}, comparable=False)


def _morphology():
    border = {"borderType": cv2.BORDER_REFLECT}
    for shape, dtype, sizes in [
        (LARGE, "u1", (3, 31)),
        (COLOUR, "u1", (13,)),
        (LARGE, "u2", (7,)),
        (MEGAPIXEL, "f4", (15,)),
    ]:
        for size in sizes:
            x = _image(shape, dtype)
            peer = partial(cv2.dilate, x, np.ones((size, size), "u1"), **border)
            yield _race(
                f"maximum_filter {size}", x, partial(ndimage.maximum_filter, x, size, **PLANE), "cv2.dilate", peer
            )
    for shape, dtype, radius in [(LARGE, "u1", 2), (COLOUR, "u1", 5), (MEGAPIXEL, "u2", 15), (MEGAPIXEL, "f4", 7)]:
        x, disk = _image(shape, dtype), ball(radius, 2)
        peer = partial(cv2.morphologyEx, x, cv2.MORPH_TOPHAT, np.uint8(disk), **border)
        ours = partial(ndimage.white_tophat, x, footprint=disk, **PLANE)
        yield _race(f"white_tophat, radius {radius}", x, ours, "cv2.morphologyEx", peer)


def _medians():
    rows = [(LARGE, "u1", 3), (COLOUR, "u1", 5), (LARGE, "u2", 3), (LARGE, "u2", 5), (MEGAPIXEL, "f4", 3)]
    rows += [(MEGAPIXEL, "f4", 5), (MEGAPIXEL, "u1", 7), (COLOUR, "u1", 11), (MEGAPIXEL, "u1", 21)]
    for shape, dtype, size, *kind in [*rows, (MEGAPIXEL, "u1", 21, "flat"), (MEGAPIXEL, "u1", 21, "sorted")]:
        x = _image(shape, dtype, *kind)
        ours, peer = partial(ndimage.median_filter, x, size, mode="nearest", **PLANE), partial(cv2.medianBlur, x, size)
        yield _race(" ".join([f"median_filter {size}", *kind]), x, ours, "cv2.medianBlur", peer)


def _sums():
    for shape, dtype, sigma in [(COLOUR, "u1", 2), (LARGE, "u2", 1), (COLOUR, "f4", 2)]:
        x, weights = _image(shape, dtype), cv2.getGaussianKernel(8 * sigma + 1, sigma)
        peer = partial(cv2.sepFilter2D, x, cv2.CV_32F, weights, weights, borderType=cv2.BORDER_REFLECT)
        ours = partial(ndimage.gaussian_filter, x, sigma, output="f4", **PLANE)
        yield _race(f"gaussian_filter {sigma} into float32", x, ours, "cv2.sepFilter2D", peer, 0.01)
    for shape, dtype in [(LARGE, "u1"), (MEGAPIXEL, "u2")]:
        x = _image(shape, dtype)
        peer = partial(cv2.Sobel, x, cv2.CV_32F, 1, 0, borderType=cv2.BORDER_REFLECT)
        yield _race("sobel into float32", x, partial(ndimage.sobel, x, output="f4"), "cv2.Sobel", peer)


def _resizing():
    flags = {"linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC, "conservative": cv2.INTER_AREA}
    for shape, dtype, mode, size in [
        (COLOUR, "u1", "linear", (720, 1280)),
        (COLOUR, "u1", "linear", (1500, 2600)),
        (COLOUR, "u1", "cubic", (1500, 2600)),
        (COLOUR, "u1", "conservative", (450, 800)),
        (MEGAPIXEL, "u1", "linear", (1900, 2000)),
        (LARGE, "u2", "cubic", (1400, 1500)),
        (LARGE, "u2", "conservative", (500, 512)),
        (COLOUR, "f4", "linear", (720, 1280)),
    ]:
        x = _image(shape, dtype)
        ours = partial(nbconv.interpolate, x, size, mode=mode, dtype=dtype, **PLANE)
        peer = partial(cv2.resize, x, size[::-1], interpolation=flags[mode])
        yield _race(f"{mode} to {size[0]}x{size[1]}", x, ours, "cv2.resize", peer, 2)


def images():
    for races in (_morphology, _medians, _sums, _resizing):
        yield from races()


def volumes():
    stack, small, plane = (24, 128, 160), (20, 64, 96), (200, 300)
    for name, shape, dtype, kind, label, options in [
        ("median_filter", stack, "u2", "random", "3", {"size": 3}),
        ("median_filter", stack, "f4", "random", "3", {"size": 3}),
        ("median_filter", small, "u2", "random", "5", {"size": 5}),
        ("median_filter", small, "f4", "random", "5", {"size": 5}),
        ("median_filter", plane, "u2", "random", "21", {"size": 21}),
        *(("median_filter", plane, "f4", kind, f"21 {kind}", {"size": 21}) for kind in ("random", "flat", "sorted")),
        ("percentile_filter", plane, "u2", "random", "10% of 31", {"percentile": 10, "size": 31}),
        (
            "percentile_filter",
            plane,
            "f4",
            "random",
            "90% of a disk of 12",
            {"percentile": 90, "footprint": ball(12, 2)},
        ),
        ("grey_opening", small, "u2", "random", "by a ball of 3", {"footprint": ball(3, 3)}),
        ("grey_opening", small, "f4", "random", "by a ball of 5", {"footprint": ball(5, 3)}),
        ("maximum_filter", (64, 128, 160), "i8", "random", "7", {"size": 7}),
        ("gaussian_filter", (64, 128, 160), "u2", "random", "2", {"sigma": 2}),
        ("gaussian_filter", (64, 128, 160), "u1", "random", "1", {"sigma": 1}),
    ]:
        x = _image(shape, dtype, kind)
        ours, peer = (partial(getattr(module, name), x, **options) for module in (ndimage, scipy.ndimage))
        yield _race(f"{name} {label}", x, ours, "scipy.ndimage", peer)
    x = _image((64, 128, 160), "i8")
    ours = partial(nbconv.max_pool, x, 7, stride=1, padding=3, layout="spatial")
    yield _race("max_pool 7", x, ours, "scipy.ndimage", partial(scipy.ndimage.maximum_filter, x, 7))
