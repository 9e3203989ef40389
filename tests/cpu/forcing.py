"""Making the CPU use an algorithm that its cost function might not choose."""

from nbconv.cpu.conv import select

DIRECT_KERNELS = {
    "panels": [],
    "dots": [select.DOT_PRODUCTS],
    "spatial": [select.DEPTHWISE, select.BUNDLED, select.SPATIAL],
}


def prefer(monkeypatch, algorithms):
    """The first of these that applies is used, and otherwise plain direct convolution."""
    free = [each._replace(cost=lambda problem: 0) for each in algorithms]
    monkeypatch.setattr(select, "ALGORITHMS", [*free, select.PANELS])
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})
