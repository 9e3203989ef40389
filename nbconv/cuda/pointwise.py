"""The element-wise steps of filters that are not weighted sums. All views are C-ordered, native and of one type."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.views import View
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import device_function
from nbconv.cuda.runtime.kernels import FLOATS, Element, Elements, Index, Kernel, Unsigned, Variant, variants
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda


class Rule(IntEnum):
    """What becomes of `a`, `b` and a constant `c`. Integers have only the product."""

    PRODUCT = 0  # a * b
    ROOT = 1  # of a
    QUOTIENT = 2  # a / b * c
    PRESENCE = 3  # 0 if a or b is NaN, or else 1
    WHERE_PRESENT = 4  # a, or c where b is 0
    SIGNED = 5  # a if it lies in [-c, c), or else -c: how x86 converts to a signed integer
    UNSIGNED = 6  # a, less 2 * c if it is at least c: the signed integer that has an unsigned one's bits


class Job(NamedTuple):
    out: Elements
    a: Elements
    b: Elements
    c: Element
    rule: Unsigned
    count: Index


def _build(variant: Variant) -> Callable[[Job], None]:
    element, index, _ = variant
    product, root, quotient, presence, where_present, signed, _ = map(int, Rule)

    def of_floats(rule: int, a: Any, b: Any, c: Any) -> Any:
        if rule == product:
            return a * b
        if rule == root:
            return math.sqrt(a)
        if rule == quotient:
            return a / b * c
        if rule == presence:
            return element(0) if a != a or b != b else element(1)
        if rule == where_present:
            return c if b == element(0) else a
        if rule == signed:
            return a if -c <= a < c else -c
        return a - c - c if a >= c else a

    result = device_function(of_floats if element in FLOATS else lambda rule, a, b, c: a * b)

    def pointwise(job: Job) -> None:
        i = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if i < job.count:
            job.out[i] = result(job.rule, job.a[i], job.b[i], job.c)

    return pointwise


KERNEL = Kernel(_build, variants([*FLOATS, np.int64]))


def pointwise(steps: Steps, rule: Rule, out: View, a: View, b: View | None = None, c: float = 0) -> None:
    """`out` may be an operand. By default `b` is `a`."""
    steps.launch_threads(KERNEL, out.dtype.type, Job(out, a, b or a, c, rule, out.size), out.size)
