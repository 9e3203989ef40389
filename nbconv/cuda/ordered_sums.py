"""Correlations that skip taps and round as they are told to, for sums whose last bit or whose zero weights count.

The contractions fuse their multiply-adds, choose their own order, and multiply by every weight.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbconv.core.shapes import Shape
from nbconv.core.views import View
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.kernels import FLOATS, Element, Elements, Index, Indices, Kernel, Variant, variants
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda

_SINGLE_TERMS = 128  # In float32, sums go by parts of this length, so that a long one keeps its accuracy.


class Term(NamedTuple):
    """`weight * (x[tap] + sign * x[partner])`, where those are places in the window. With no sign, no partner."""

    weight: float
    tap: Shape
    sign: int = 0
    partner: Shape | None = None


class Job(NamedTuple):
    x: Elements
    out: Elements
    sizes: Indices  # of `out`, innermost first
    strides: Indices  # of `x`, likewise
    rank: Index
    count: Index
    terms: Index
    taps: Indices
    partners: Indices
    signs: Elements
    weights: Elements
    divisor: Element


def _build(variant: Variant) -> Callable[[Job], None]:
    real, index, _ = variant
    is_single = real is np.float32
    unsigned = np.uint32 if index is np.int32 else np.uint64
    # These are never fused with the addition that follows.
    rounded_product = cuda.libdevice.fmul_rn if is_single else cuda.libdevice.dmul_rn

    def ordered_sums(job: Job) -> None:
        output = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if output >= job.count:
            return
        rest, corner = output, index(0)
        for axis in range(job.rank):
            outer = index(unsigned(rest) // unsigned(job.sizes[axis]))
            rest, corner = outer, index(corner + (rest - outer * job.sizes[axis]) * job.strides[axis])
        total = earlier = real(0)
        for term in range(job.terms):
            value = job.x[corner + job.taps[term]]
            if job.signs[term] != real(0):
                value += job.signs[term] * job.x[corner + job.partners[term]]
            total += rounded_product(value, job.weights[term])
            if is_single and term % _SINGLE_TERMS == _SINGLE_TERMS - 1:
                earlier, total = earlier + total, real(0)
        job.out[output] = (earlier + total) / job.divisor

    return ordered_sums


KERNEL = Kernel(_build, variants(FLOATS))


def ordered_sums(steps: Steps, x: View, terms: Sequence[Term], out: View, divisor: float = 1) -> None:
    """Over the windows that lie within `x`. Both views are in working precision, and `out` is C-ordered."""
    strides = np.array(x.strides) // x.dtype.itemsize

    def table(values: Sequence[float]) -> np.ndarray | None:
        return np.array(values) if terms else None

    job = Job(
        x=x,
        out=out,
        sizes=np.array(out.shape[::-1]),
        strides=strides[::-1],
        rank=out.ndim,
        count=out.size,
        terms=len(terms),
        taps=table([strides.dot(term.tap) for term in terms]),
        partners=table([strides.dot(term.partner or term.tap) for term in terms]),
        signs=table([term.sign for term in terms]),
        weights=table([term.weight for term in terms]),
        divisor=divisor,
    )
    steps.launch_threads(KERNEL, steps.real.type, job, out.size)
