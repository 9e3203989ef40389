"""Where along an axis of its input an operator takes each output from.

Each output has an anchor: an element of the input that lies near it. Its label is the anchor's plus an offset,
`labels[anchors] + rises(labels) / divisors`. `rises` is exact for whole numbers, which keeps times exact.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nbconv.core import tables
from nbconv.core.shapes import Shape
from nbconv.ops.interpolate import NEAREST_MODES
from nbconv.ops.pooling.windows import pool_window


@dataclass
class Points:
    """At the positions `numerators / divisors`. Labels are linear between elements, and beyond the ends."""

    length: int
    numerators: np.ndarray
    divisors: int

    @property
    def centres(self) -> Any:
        return self.numerators / self.divisors

    @property
    def anchors(self) -> Any:
        return np.rint(self.centres).clip(0, self.length - 1).astype(np.int64)

    def rises(self, labels: np.ndarray) -> Any:
        anchors = self.anchors
        distances = self.numerators - anchors * self.divisors
        steps = np.sign(distances)  # to the neighbour that gives the slope
        steps[(anchors + steps < 0) | (anchors + steps >= self.length)] *= -1
        return (labels[..., anchors + steps] - labels[..., anchors]) * (distances * steps)


class Copies(Points):
    """Each output is a copy of its anchor."""


@dataclass
class Means:
    """Output `o` pools `divisors[o]` elements, `dilation` apart from `firsts[o]` on. Labels go on into the padding."""

    length: int
    firsts: np.ndarray
    divisors: np.ndarray
    kernel: int
    dilation: int = 1

    @property
    def centres(self) -> Any:
        return self.firsts + (self.divisors - 1) * self.dilation / 2

    @property
    def anchors(self) -> Any:
        return self.firsts.clip(0, self.length - 1)

    @property
    def coarsen_boundary(self) -> str | None:
        """The `boundary` with which xarray's `coarsen` has just these windows, if there is one."""
        starts = np.arange(len(self.firsts)) * self.kernel
        counts = np.minimum(self.length - starts, self.kernel)
        is_tiling = self.dilation == 1 and (self.firsts == starts).all() and (self.divisors == counts).all()
        if not is_tiling or len(starts) < self.length // self.kernel:
            return None
        return "trim" if counts[-1] == self.kernel else "pad"

    def rises(self, labels: np.ndarray) -> Any:
        # `reduceat` needs an element at the end of each stretch, even of the last.
        low, high = min(self.firsts.min(), 0), (self.firsts + self.divisors * self.dilation).max() + 1
        line = Points(self.length, np.arange(low, high), 1)
        extended = labels[..., line.anchors] + line.rises(labels)
        starts, phases = np.divmod(self.firsts - low, self.dilation)
        sums = np.empty((*labels.shape[:-1], len(starts)))
        for phase in np.unique(phases):
            stretches = np.column_stack([starts, starts + self.divisors])[phases == phase].ravel()
            taps = extended[..., phase :: self.dilation]
            sums[..., phases == phase] = np.add.reduceat(taps, stretches, axis=-1)[..., ::2]
        return sums - labels[..., self.anchors] * self.divisors


Places: TypeAlias = Points | Means


def _adaptive(length: int, size: int) -> Means:
    outputs = np.arange(size)
    firsts, lasts = outputs * length // size, ((outputs + 1) * length - 1) // size
    return Means(length, firsts, lasts + 1 - firsts, int(lasts[0]) + 1)


def _resized(length: int, size: int, mode: str, align_corners: bool) -> Places:
    if mode in NEAREST_MODES and size < length:
        return Copies(length, tables.nearest(length, size, centred=mode == "nearest-exact").sources, 1)
    if mode == "conservative" and length % size == 0:
        return _adaptive(length, size)
    if align_corners:
        return Points(length, np.arange(size) * (length - 1), max(size - 1, 1))
    return Points(length, (2 * np.arange(size) + 1) * length - size, 2 * size)


def places_of(
    name: str, options: dict[str, Any], kernel: Shape | None, lengths: Shape, number: int, size: int
) -> Places | None:
    """Of the `size` outputs of the operator `name` along a spatial axis; or None, if they stay on the input's grid."""
    outputs, length = np.arange(size), lengths[number]
    if name == "interpolate":
        return None if size == length else _resized(length, size, options["mode"], options["align_corners"])
    if name.startswith("adaptive"):
        return None if size == length else _adaptive(length, size)
    sliding = options["stride"], options["padding"], options.get("dilation", 1), options.get("padding_mode", "zeros")
    window = pool_window(len(lengths), kernel or options["kernel_size"], *sliding)
    stride, dilation, extent = window.stride[number], window.dilation[number], window.extent(number)
    if size == length and (stride == 1 or length == 1):
        return None
    if name in ("conv_transpose", "unpool"):
        return Points(length, 2 * (outputs + window.pads(number, size)[0]) - (extent - 1), 2 * stride)
    before, after = window.pads(number, length)
    firsts = outputs * stride - before
    if name == "conv":
        return Points(length, 2 * firsts + extent - 1, 2)
    # Under `ceil_mode`, what hangs over the end is no part of the last window.
    counts = np.minimum(extent - 1, length + after - 1 - firsts) // dilation + 1
    return Means(length, firsts, counts, window.kernel[number], dilation)
