"""Sums of products whose geometry is held in tables: convolution, both its gradients, GEMM and plain sums.

Each axis of such a sum is a `Dimension`: a table with one entry for each position, giving offsets into the arrays.
An element's offset is the sum of one entry from each dimension, so kernels know nothing of rank, stride or layout.

Zero padding is two sets of bits. Each tap that can fall outside the input has a bit of its own in `TAP`, and a
pixel has that bit in `OUTSIDE` if it does so there. An element of `a` is zero where the two sums share a bit.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbconv.core.views import View
from nbconv.cuda.activation import Activating, activator
from nbconv.cuda.runtime.intrinsics import device_function
from nbconv.cuda.runtime.kernels import Element, Unsigned

Dimension: TypeAlias = np.ndarray

# An entry is two wide loads: what is read while summing, then what is needed to store.
A, B, OUTSIDE, TAP, OUT, ADDEND, BIAS, LINK = range(8)
FIELDS = 8
PADDING_BITS = 30


def dimension(
    size: int, a: Any = 0, b: Any = 0, outside: Any = 0, tap: Any = 0, out: Any = 0, addend: Any = 0, bias: Any = 0
) -> Dimension:
    table = np.zeros((size, FIELDS), np.int64)
    for field, values in enumerate((a, b, outside, tap, out, addend, bias)):
        table[:, field] = values
    return table


def count(dimensions: Sequence[Dimension]) -> int:
    return math.prod(map(len, dimensions))


def merged(dimensions: Sequence[Dimension]) -> Dimension:
    table = dimension(1)
    for inner in dimensions:
        table = (table[:, None] + inner).reshape(-1, FIELDS)
    return table


def step(table: Dimension, field: int) -> float:
    """The distance between neighbours in an array; infinite if they never move in it."""
    moves = np.abs(np.diff(table[:3, field]))
    return int(moves[moves > 0].min()) if moves.any() else math.inf


def in_memory_order(dimensions: Sequence[Dimension], field: int) -> list[Dimension]:
    return sorted(dimensions, key=lambda table: -step(table, field))


def halves(dimensions: Sequence[Dimension]) -> tuple[Dimension, Dimension]:
    """Merged into an outer and an inner table, as small as they can be."""
    cut = min(range(len(dimensions) + 1), key=lambda cut: count(dimensions[:cut]) + count(dimensions[cut:]))
    return merged(dimensions[:cut]), merged(dimensions[cut:])


def padded(table: Dimension, size: int) -> Dimension:
    """With its last entry repeated, so that threads past the end read valid memory."""
    return table[np.minimum(np.arange(size), len(table) - 1)]


class Finish(NamedTuple):
    """`alpha * sum + bias + beta * addend`, then the activation. The addend is not read if `beta` is 0."""

    alpha: Element = 1
    beta: Element = 0
    has_bias: Unsigned = 0
    activation: Activating = Activating()


class Contraction(NamedTuple):
    """`out[layer, row, column]` is the sum over the depth of `a[layer, row, depth] * b[layer, depth, column]`.

    All arrays are aligned and of one native type. `b` may be a table.
    """

    layers: Sequence[Dimension]
    rows: Sequence[Dimension]
    columns: Dimension
    depth: Sequence[Dimension]
    a: View
    b: View | np.ndarray
    out: View
    addend: View | None = None
    bias: View | None = None
    finish: Finish = Finish()

    @property
    def element(self) -> Any:
        return self.a.part(False).dtype.type


def storer(element: Any) -> Callable[..., None]:
    """For kernels: finishes one sum, given the bias' value and the offsets of the addend and the result."""
    activated = activator(element)

    @device_function
    def store(job: Any, total: Any, bias: Any, addend: Any, out: Any) -> None:
        total = total * job.finish.alpha + bias
        if job.finish.beta:
            total += job.finish.beta * job.addend[addend]
        job.out[out] = activated(job.finish.activation, total)

    return store
