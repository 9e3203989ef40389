"""The kernel for maxima, minima and ranks. Integers that are kept as they are stored go through it as int64."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbconv.core.filters import (
    MINIMUM,
    RANK,
)
from nbconv.cuda.filters.taps import Job, readers
from nbconv.cuda.formulas import wrapper
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import device_function
from nbconv.cuda.runtime.kernels import (
    FLOATS,
    Kernel,
    Variant,
    variants,
)
from nbconv.cuda.runtime.toolkit import cuda

_MIXER, _LAST = 0x9E3779B1, 1 << 32  # Multiplying by it shuffles the taps' numbers.


def _build(variant: Variant) -> Callable[[Job], None]:
    real, index, _ = variant
    (locate, read), is_floating = readers(variant), real is not np.int64
    nan = math.nan if is_floating else 0

    if is_floating:
        wrapped, truncated = wrapper(real), cuda.libdevice.truncf if real is np.float32 else cuda.libdevice.trunc

        @device_function
        def value_at(job: Job, output: Any, start: Any, is_inside: bool, tap: int) -> Any:
            value = read(job, output, start, is_inside, tap)
            return value + job.weights[tap] if job.sign != real(0) else value

        @device_function
        def finished(job: Job, result: Any) -> Any:
            if job.truncates:
                result = truncated(result)
            return wrapped(result, job.least, job.modulus) if job.modulus != real(0) else result

    else:

        @device_function
        def value_at(job: Job, output: Any, start: Any, is_inside: bool, tap: int) -> Any:
            return read(job, output, start, is_inside, tap) ^ job.flipped

        @device_function
        def finished(job: Job, result: Any) -> Any:
            return result ^ job.flipped

    @device_function
    def ranked(job: Job, output: Any, start: Any, is_inside: bool, rank: int, low: Any, high: Any) -> Any:
        """Quickselect that stores nothing. Each round counts the values around a pivot, and draws the next pivot.

        Pivots are drawn from between `low` and `high` in a shuffled order, so that no order of the data makes it slow.
        """
        pivot = low
        while True:
            below = equal = index(0)
            lower, higher, lower_turn, higher_turn = low, high, np.int64(_LAST), np.int64(_LAST)
            for tap in range(job.tap_count):
                value, turn = value_at(job, output, start, is_inside, tap), np.int64(tap) * _MIXER & _LAST - 1
                below, equal = index(below + (value < pivot)), index(equal + (value == pivot))
                if low < value < pivot and turn < lower_turn:
                    lower, lower_turn = value, turn
                if pivot < value < high and turn < higher_turn:
                    higher, higher_turn = value, turn
            if rank < below:
                high, pivot = pivot, lower
            elif rank >= below + equal:
                low, pivot = pivot, higher
            else:
                return pivot

    def select_pass(job: Job) -> None:
        output = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if output >= job.count:
            return
        start, _, is_inside = locate(job, output, -1)
        low = high = real(nan)
        present = index(0)
        for tap in range(job.tap_count):
            value = value_at(job, output, start, is_inside, tap)
            if value == value:
                low = value if present == 0 or value < low else low
                high = value if present == 0 or value > high else high
                present = index(present + 1)
        result = low if job.method == MINIMUM else high
        if present < job.tap_count and not job.omits:
            result = real(nan)
        elif job.method == RANK and present > 0:
            result = ranked(job, output, start, is_inside, job.ranks[present], low, high)
        job.out[output] = finished(job, result)

    return select_pass


KERNEL = Kernel(_build, variants([*FLOATS, np.int64]))
