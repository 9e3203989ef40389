"""Making the CPU use an algorithm that its cost function might not choose."""

from nbconv.cpu.conv import select
from nbconv.cpu.conv.fft import sizes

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
    """Blocks of about so many elements at most, where the kernel allows; and few filters at a time."""
    monkeypatch.setattr(sizes, "_BLOCK_BYTES", 4 * elements)
    monkeypatch.setattr(sizes, "_SPECTRA_BYTES", 16 * elements)
    monkeypatch.setattr(sizes, "_best", sizes._best.__wrapped__)
