"""Making the CPU use an algorithm that its cost function might not choose."""

import math

from nbconv.cpu.conv import select
from nbconv.cpu.conv.fft import blocks

DIRECT_KERNELS = {
    "panels": [],
    "dots": [select.DOT_PRODUCTS],
    "planar": [select.PLANAR],
    "spatial": [select.DEPTHWISE, select.BUNDLED, select.SPATIAL],
}


def prefer(monkeypatch, algorithms):
    """The first of these that applies is used, and otherwise plain direct convolution."""
    free = [each._replace(cost=lambda problem: 0) for each in algorithms]
    monkeypatch.setattr(select, "ALGORITHMS", [*free, select.PANELS])
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})


def cut_fft_blocks(monkeypatch, elements):
    def block_shape(geometry, _):
        shapes = list(blocks._shrinking_shapes(geometry))
        return next((shape for shape in shapes if math.prod(shape) <= elements), shapes[-1])

    monkeypatch.setattr(blocks, "_block_shape", block_shape)
