"""Local response normalisation on Dask arrays, whose halo lies along the channels."""

from typing import Any

from nbconv.core.program import Array, Program
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.interop.chunked import axes
from nbconv.interop.chunked.gather import Run
from nbconv.interop.chunked.grid import Builder, Job
from nbconv.interop.chunked.operands import lazy, view
from nbconv.ops.lrn import checked_lrn


def _normalise(program: Program, job: Job, y: View, x: View) -> None:
    x, y, first = job.layout.view_in(x), job.layout.view_in(y), job.rules[1]
    with_halo = y if x.shape == y.shape else program.temporary(x.shape, channels_last=job.layout.channels_last)
    program.lrn(job.settings[0], x, None, with_halo)
    if with_halo is not y:
        program.combine(y, [(1, with_halo[:, first : first + y.shape[1]])])


def lrn(x: Any, **options: Any) -> Array:
    x = lazy("x", x)
    rule, layout = checked_lrn(view(x), **options)
    builder = Builder(layout, arrays.real_type(x.dtype))
    grid, channels = [axes.aligned(along) for along in builder.chunks(x)], sum(builder.chunks(x)[1])

    def with_halo(block: range) -> axes.Block:
        start, stop = max(block.start - rule.size // 2, 0), min(block.stop + (rule.size - 1) // 2, channels)
        return axes.Block(len(block), (Run(start, stop - start),), block.start - start)

    grid[1] = [with_halo(block) for block in axes.ranges(builder.chunks(x)[1]) if block]
    job = builder.job(_normalise, arrays.floating(x.dtype), rule)
    return builder.mapped("lrn", job, grid, builder.reading(x, grid))
