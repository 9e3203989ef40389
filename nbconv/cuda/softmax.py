"""Softmax over everything but the batch: the last layer of a ported classifier."""

import math
from collections.abc import Callable
from typing import NamedTuple

from nbconv.core.views import View
from nbconv.cuda.elementwise import combine
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.kernels import FLOATS, Elements, Index, Kernel, Variant, variants
from nbconv.cuda.runtime.launches import Work
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda
from nbconv.cuda.staging import writable


class Job(NamedTuple):
    scores: Elements  # C-ordered, and overwritten
    classes: Index


def _build(variant: Variant) -> Callable[[Job], None]:
    real, index, _ = variant

    def softmax(job: Job) -> None:
        shares = cuda.shared.array((2, THREADS), real)
        thread, start = cuda.threadIdx.x, index(cuda.blockIdx.x * job.classes)
        first, stop = index(start + thread), index(start + job.classes)
        largest = job.scores[start]
        for i in range(first, stop, THREADS):
            largest = max(largest, job.scores[i])
        shares[0, thread] = largest
        cuda.syncthreads()
        for other in range(THREADS):
            largest = max(largest, shares[0, other])

        total = real(0)
        for i in range(first, stop, THREADS):
            job.scores[i] = math.exp(job.scores[i] - largest)
            total += job.scores[i]
        shares[1, thread] = total
        cuda.syncthreads()
        total = real(0)
        for other in range(THREADS):
            total += shares[1, other]
        for i in range(first, stop, THREADS):
            job.scores[i] /= total

    return softmax


KERNEL = Kernel(_build, variants(FLOATS))


def softmax(steps: Steps, x: View, out: View) -> None:
    """Into a C-ordered `out`, with one block for each sample."""
    with writable(steps, out) as scores:
        combine(steps, scores, [(1, x)])
        steps.launch(KERNEL, steps.real.type, [Work(Job(scores, math.prod(x.shape[1:])), x.shape[0])])
