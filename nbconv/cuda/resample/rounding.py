"""Rounds sums to the nearest integer of some type. A tie goes to the even one, and NaN to zero."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbconv.core.views import View
from nbconv.cuda.elementwise import combine
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.kernels import FLOATS, Doubles, Elements, Index, Kernel, Longs, Variant, variants
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda
from nbconv.cuda.staging import temporary_like


class Job(NamedTuple):
    sums: Elements
    whole: Longs  # an unsigned result has the same bits
    limits: Doubles  # the least and the largest result
    limit_bits: Longs
    count: Index


def _build(variant: Variant) -> Callable[[Job], None]:
    index = variant.index

    def round_sums(job: Job) -> None:
        thread = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if thread >= job.count:
            return
        value, whole = np.float64(job.sums[thread]), np.int64(0)
        if value <= job.limits[0]:
            whole = job.limit_bits[0]
        elif value >= job.limits[1]:
            whole = job.limit_bits[1]
        elif value >= 2.0**63:
            whole = np.int64(value - 2.0**64)
        elif value == value:
            whole = np.int64(value)
            rest = abs(value - np.float64(whole))
            if rest > 0.5 or (rest == 0.5 and whole & 1 == 1):
                whole += 1 if value > 0 else -1
        job.whole[thread] = whole

    return round_sums


KERNEL = Kernel(_build, variants(FLOATS))


def round_into(steps: Steps, out: View, sums: View) -> None:
    """`sums` is a whole temporary."""
    limits = [np.iinfo(out.dtype).min, np.iinfo(out.dtype).max]
    bits = np.array(limits, f"{out.dtype.kind}8").view(np.int64)
    with steps.scope():
        whole = temporary_like(steps, sums, dtype=np.dtype(np.int64))
        steps.launch_threads(
            KERNEL, steps.real.type, Job(sums, whole, np.array(limits, float), bits, out.size), out.size
        )
        combine(steps, out, [(1, whole)])
