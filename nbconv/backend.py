"""What a back end must provide, and the choice of one.

Back ends see every array as `(N, C, *spatial)`, whatever its memory order, and trust their
arguments. `real` is the type to compute in: float32 or float64. To a convolution, a complex array
is a real one with twice the channels, real and imaginary parts alternating; weights are real.
"""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

from nbconv.primitives import Array, DType, Epilogue
from nbconv.shapes import ConvGeometry, Shape
from nbconv.tables import Taps


class Filter(Protocol):
    """Weights `(M, C / groups, *kernel)` made ready for one back end. Safe to share between threads."""

    def forward(self, geometry: ConvGeometry, x: Array, out: Array, epilogue: Epilogue, algorithm: str) -> None: ...

    def input_gradient(
        self, geometry: ConvGeometry, dy: Array, out: Array, epilogue: Epilogue, algorithm: str
    ) -> None: ...


class Backend(Protocol):
    def empty(self, shape: Shape, dtype: DType, channels_last: bool) -> Array: ...

    def filter(self, weights: Array, groups: int, real: DType) -> Filter:
        """The weights must not change while the filter lives: it may keep them packed."""

    def weight_gradient(
        self, geometry: ConvGeometry, x: Array, dy: Array, out: Array, real: DType, algorithm: str
    ) -> None: ...

    def channel_sums(self, dy: Array, real: DType) -> Array:
        """The sum over all axes but the channels, in float64 or complex128."""

    def resample(self, x: Array, taps: Sequence[Taps], out: Array, real: DType) -> None:
        """Apply one map along each spatial axis."""


@cache
def host_backend() -> Backend:
    """Imported on first use, so that `import nbconv` does not wait for Numba."""
    from nbconv.cpu.backend import CpuBackend

    return CpuBackend()
