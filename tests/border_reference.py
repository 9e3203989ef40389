"""Pools under a padding mode, and circular and conservative resizing: as plain matrices and loops, in float64."""

import itertools
import math
from fractions import Fraction

import numpy as np

_NUMPY_MODES = {"reflect": "reflect", "symmetric": "symmetric", "replicate": "edge", "circular": "wrap"}
MODES = ("zeros", *_NUMPY_MODES)
ZERO = -1


def windows_along(length, kernel, stride, pads, dilation, mode, ceil_mode):
    """For each window, the elements that it holds, in order. Zero padding is ZERO, and an overhang is left out."""
    elements = np.arange(length)
    padded = (
        np.pad(elements, pads, constant_values=ZERO) if mode == "zeros" else np.pad(elements, pads, _NUMPY_MODES[mode])
    )
    extent = dilation * (kernel - 1) + 1
    count = (math.ceil if ceil_mode else math.floor)((len(padded) - extent) / stride) + 1
    count -= ceil_mode and (count - 1) * stride >= pads[0] + length
    return [padded[o * stride : o * stride + extent : dilation] for o in range(count)]


def pool_windows(lengths, kernel_size, stride, padding, dilation, padding_mode, ceil_mode):
    axes = zip(lengths, kernel_size, stride, padding, dilation, padding_mode, strict=True)
    return [windows_along(*axis, ceil_mode) for axis in axes]


def mean_matrix(length, windows, count_include_pad=True, divides=True):
    matrix = np.zeros((len(windows), length))
    for row, window in zip(matrix, windows, strict=True):
        held = window[window != ZERO]
        np.add.at(row, held, 1 / len(window if count_include_pad else held) if divides else 1)
    return matrix


def applied(matrices, x):
    """One along each spatial axis."""
    y = x.astype(np.result_type(x, np.float64))
    for axis, matrix in enumerate(matrices, 2):
        y = np.moveaxis(np.tensordot(matrix, y, (1, axis)), 0, axis)
    return y


def max_pool(x, windows):
    """The maxima and their indices."""
    indices, planes = np.empty((*x.shape[:2], *map(len, windows)), np.int64), x.reshape(*x.shape[:2], -1)
    flat = np.arange(planes.shape[2]).reshape(x.shape[2:])
    for place in np.ndindex(indices.shape[2:]):
        held = flat[np.ix_(*(along[o][along[o] != ZERO] for along, o in zip(windows, place, strict=True)))].ravel()
        indices[(..., *place)] = held[planes[..., held].argmax(axis=2)]
    return np.take_along_axis(planes, indices.reshape(*x.shape[:2], -1), 2).reshape(indices.shape), indices


def routed(dy, indices, shape):
    dx = np.zeros((*shape[:2], math.prod(shape[2:])))
    for plane in np.ndindex(shape[:2]):
        np.add.at(dx[plane], indices[plane].ravel(), dy[plane].ravel())
    return dx.reshape(shape)


def overlap_matrix(length, size):
    matrix = np.zeros((size, length))
    for o, i in itertools.product(range(size), range(length)):
        shared = min(Fraction(o + 1, size), Fraction(i + 1, length)) - max(Fraction(o, size), Fraction(i, length))
        matrix[o, i] = max(shared, 0) * size
    return matrix


def _cubic(t, a):
    return (a + 2) * t**3 - (a + 3) * t**2 + 1 if t <= 1 else a * (t**3 - 5 * t**2 + 8 * t - 4) if t < 2 else 0


def filter_matrix(length, size, mode, align_corners, antialias, circular):
    matrix, width = np.zeros((size, length)), max(length / size, 1) if antialias else 1
    for o, row in enumerate(matrix):
        centre = o * (length - 1) / max(size - 1, 1) if align_corners else (o + 0.5) * length / size - 0.5
        for i in range(math.floor(centre - 2 * width), math.ceil(centre + 2 * width) + 1):
            t = abs(i - centre) / width
            weight = _cubic(t, -0.5 if antialias else -0.75) if mode == "cubic" else max(1 - t, 0)
            if circular or not antialias or 0 <= i < length:
                row[i % length if circular else min(max(i, 0), length - 1)] += weight
        row /= row.sum()
    return matrix
