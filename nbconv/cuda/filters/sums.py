"""The kernel for sums and means."""

import math
from collections.abc import Callable

import numpy as np

from nbconv.core.filters import (
    MEAN,
    ORDERED_SUM,
    SLOPE,
)
from nbconv.cuda.filters.taps import Job, readers
from nbconv.cuda.formulas import wrapper
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.kernels import (
    FLOATS,
    Kernel,
    Variant,
    variants,
)
from nbconv.cuda.runtime.toolkit import cuda

_PIECE_TAPS = 64  # A longer sum is added up in pieces, which keeps its rounding error small.


def _build(variant: Variant) -> Callable[[Job], None]:
    real, index, _ = variant
    (locate, value_at), wrapped, library = readers(variant), wrapper(real), cuda.libdevice
    # This product is never fused with the addition that follows.
    rounded_product, truncated = (
        (library.fmul_rn, library.truncf) if real is np.float32 else (library.dmul_rn, library.trunc)
    )

    def filter_pass(job: Job) -> None:
        output = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if output >= job.count:
            return
        start, _, is_inside = locate(job, output, -1)
        result = earlier = base = real(0)
        low, high = real(math.inf), real(-math.inf)
        if job.method == SLOPE:
            base = value_at(job, output, start, is_inside, job.heaviest)
            base = base if math.isfinite(base) else real(0)
        for tap in range(job.tap_count):
            value = value_at(job, output, start, is_inside, tap)
            low, high = value if value < low else low, value if value > high else high
            if job.sign != real(0) and tap > 0:
                value += job.sign * value_at(job, output, start, is_inside, job.tap_count + tap)
            result += rounded_product(value - base, job.weights[tap])
            if job.method != ORDERED_SUM and tap % _PIECE_TAPS == _PIECE_TAPS - 1:
                earlier, result = earlier + result, real(0)
        result += earlier + base * job.total
        if job.method == MEAN:
            result = low if result < low else high if result > high else result
        if job.truncates:
            result = truncated(result / job.divisor)
            result = wrapped(result, job.least, job.modulus) if job.modulus != real(0) else result
        job.out[output] = result

    return filter_pass


KERNEL = Kernel(_build, variants(FLOATS))
