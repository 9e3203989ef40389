"""Local response normalisation and its gradient."""

import math
from collections.abc import Callable
from typing import NamedTuple

from nbconv.core.program import Normalisation
from nbconv.core.views import View
from nbconv.cuda.planes import Strides, Walk, walker
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.kernels import FLOATS, Element, Elements, Index, Kernel, Unsigned, Variant, variants
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda
from nbconv.cuda.staging import readable, slabs, writable

# The gradient takes two launches: `out = dy / divisor` with each element's product, then the correction by those.
_FORWARD, _SCALE, _CORRECT = range(3)


class Job(NamedTuple):
    x: Elements
    dy: Elements
    out: Elements
    products: Elements
    x_strides: Strides
    dy_strides: Strides
    out_strides: Strides
    product_strides: Strides
    walk: Walk
    channels: Index
    below: Index
    above: Index
    k: Element
    scale: Element
    beta: Element
    stage: Unsigned


def _build(variant: Variant) -> Callable[[Job], None]:
    (real, index, _), (locate, offset) = variant, walker(variant)

    def normalise(job: Job) -> None:
        thread = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if thread >= job.walk.threads:
            return
        sample, channel, pixel = locate(job.walk, thread)
        x, out = job.x[offset(job.x_strides, sample, channel, pixel)], offset(job.out_strides, sample, channel, pixel)
        other, stop = index(max(channel - job.below, 0)), index(min(channel + job.above + 1, job.channels))
        total = real(0)
        if job.stage == _CORRECT:
            while other < stop:
                total += job.products[offset(job.product_strides, sample, other, pixel)]
                other = index(other + 1)
            job.out[out] -= real(2) * job.scale * job.beta * x * total
            return
        while other < stop:
            neighbour = job.x[offset(job.x_strides, sample, other, pixel)]
            total += neighbour * neighbour
            other = index(other + 1)
        base = job.k + job.scale * total
        if job.beta == real(0.75) and base >= real(0):
            root = real(math.sqrt(base))
            divisor = root * real(math.sqrt(root))
        else:
            divisor = base**job.beta
        if job.stage == _FORWARD:
            job.out[out] = x / divisor
        else:
            scaled = job.dy[offset(job.dy_strides, sample, channel, pixel)] / divisor
            job.out[out] = scaled
            job.products[offset(job.product_strides, sample, channel, pixel)] = scaled * x / base

    return normalise


KERNEL = Kernel(_build, variants(FLOATS))


def lrn(steps: Steps, rule: Normalisation, x: View, dy: View | None, out: View) -> None:
    for source, target, shares in slabs(steps, x, out, dy, extra=math.prod(x.shape[1:]) if dy else 0):
        with writable(steps, target, flat=True) as y:
            data = arriving = products = readable(steps, source, flat=True)
            if dy:
                arriving = readable(steps, shares, flat=True)
                products = steps.temporary(y.shape, channels_last=y.has_channels_innermost)
            job = Job(
                x=data,
                dy=arriving,
                out=y,
                products=products,
                x_strides=Strides.of(data),
                dy_strides=Strides.of(arriving),
                out_strides=Strides.of(y),
                product_strides=Strides.of(products),
                walk=Walk.over(y),
                channels=x.shape[1],
                below=rule.size // 2,
                above=(rule.size - 1) // 2,
                k=rule.k,
                scale=rule.alpha / rule.size,
                beta=rule.beta,
                stage=_SCALE if dy else _FORWARD,
            )
            steps.launch_threads(KERNEL, steps.real.type, job, y.size)
            if dy:
                mirrored = job._replace(below=job.above, above=job.below, stage=_CORRECT)
                steps.launch_threads(KERNEL, steps.real.type, mirrored, y.size)
