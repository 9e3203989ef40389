"""Weighted sums of views, by NumPy: the glue of rare paths."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbconv.cpu.steps import Steps
from nbconv.views import View

_BUFFERED_ELEMENTS = 1 << 15


def combine(steps: Steps, out: View, terms: Sequence[tuple[complex, View]], relu: bool = False) -> None:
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
                target[...] = np.maximum(total, 0) if relu else total

    steps.on_host(add_up, out, *(view for _, view in terms))


def reduce(steps: Steps, out: View, x: View, factor: complex) -> None:
    def add_up(out: np.ndarray, x: np.ndarray) -> None:
        axes = tuple(axis for axis in range(x.ndim) if out.shape[axis] != x.shape[axis])
        with np.errstate(all="ignore"):
            total = factor * x.sum(axes, np.result_type(x, np.float64), keepdims=True) if factor else np.zeros(())
            out[...] = total if out.dtype.kind == "c" else total.real

    steps.on_host(add_up, out[(None,) * (x.ndim - out.ndim)], x)
