"""Weighted sums of views, and softmax, by NumPy: the glue of rare paths."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbconv.core.activation import NO_ACTIVATION, Activation
from nbconv.core.views import View
from nbconv.cpu.runtime.steps import Steps

_BUFFERED_ELEMENTS = 1 << 15


def combine(
    steps: Steps, out: View, terms: Sequence[tuple[complex, View]], activation: Activation = NO_ACTIVATION
) -> None:
    factors = [factor for factor, _ in terms]
    dtype = np.result_type(steps.real, out.dtype)

    def add_up(out: np.ndarray, *arrays: np.ndarray) -> None:
        modes: list[list[Any]] = [["writeonly"]] + [["readonly"]] * len(arrays)
        pieces: Any = np.nditer(
            [out, *arrays],
            ["buffered", "external_loop", "zerosize_ok"],
            modes,
            [dtype] * len(modes),
            casting="unsafe",
            buffersize=_BUFFERED_ELEMENTS,
        )
        with np.errstate(all="ignore"), pieces:
            for piece in pieces:
                target, *values = piece if arrays else (piece,)
                total = sum(
                    value if factor == 1 else factor * value for factor, value in zip(factors, values, strict=True)
                )
                target[...] = activation.of(np.asarray(total))

    steps.on_host(add_up, out, *(view for _, view in terms))


def reduce(steps: Steps, out: View, x: View, factor: complex) -> None:
    def add_up(out: np.ndarray, x: np.ndarray) -> None:
        axes = tuple(axis for axis in range(x.ndim) if out.shape[axis] != x.shape[axis])
        with np.errstate(all="ignore"):
            total = factor * x.sum(axes, np.result_type(x, np.float64), keepdims=True) if factor else np.zeros(())
            out[...] = total if out.dtype.kind == "c" else total.real

    steps.on_host(add_up, out[(None,) * (x.ndim - out.ndim)], x)


def softmax(steps: Steps, x: View, out: View) -> None:
    def normalise(x: np.ndarray, out: np.ndarray) -> None:
        scores = x.reshape(len(x), math.prod(x.shape[1:]))
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        out[...] = (powers / powers.sum(axis=1, keepdims=True)).reshape(x.shape)

    steps.on_host(normalise, x, out)
