"""What a back end must provide.

A call is planned once for each combination of shapes, strides, types and options: an operator
checks its arguments and adds steps to a `Program`, in terms of `View`s. Later calls only run that
program. Back ends trust their arguments.

Unless said otherwise, views are `(N, C, *spatial)`, in any memory order and of any element type.
To a convolution, a complex view is a real one with twice the channels, real and imaginary parts
alternating; its weights and bias are real.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from nbconv.core.activation import NO_ACTIVATION, Activation
from nbconv.core.filters import Filter
from nbconv.core.formulas import Formula
from nbconv.core.phases import Phases
from nbconv.core.reaches import Reach
from nbconv.core.shapes import Axis, ConvGeometry, Shape
from nbconv.core.tables import Taps
from nbconv.core.views import DType, View

Array: TypeAlias = Any
# A prepared layer's packed weights, which back ends fill in as they need them.
Kept: TypeAlias = dict[Hashable, Array]


class ConvWeights(NamedTuple):
    """Weights `(groups, filters, channels, *kernel)`. With a `key` they never change, so a packed form may be kept."""

    weights: View
    key: Hashable | None = None


class Addend(NamedTuple):
    """A channels-last temporary in working precision, resampled as it is added."""

    view: View
    taps: Sequence[Taps]


class Epilogue(NamedTuple):
    """What is done to a result, in this order, before it is stored."""

    addend: Addend | None = None
    residual: View | None = None  # of the result's shape; it may be the very view that is written
    bias: View | None = None  # (M,)
    activation: Activation = NO_ACTIVATION

    def viewed(self, view: Callable[[View], View]) -> "Epilogue":
        """For `view(result)`."""
        return self._replace(residual=self.residual and view(self.residual))


NO_EPILOGUE = Epilogue()


class Normalisation(NamedTuple):
    size: int
    alpha: float
    beta: float
    k: float


class Move(IntEnum):
    """What to do with each element of a pooled array, and the element of the full array that its index names."""

    ADD = 0  # into the full array, which starts as zeros
    PUT = 1  # likewise; of repeated indices, the last wins
    TAKE = 2  # from the full array
    TAKE_ONCE = 3  # likewise, but of repeated indices all but the last get zero


class Program(Protocol):
    """A list of steps. Once planned it does not change, and threads may run it at the same time."""

    real: DType  # the type to compute in
    memory: int  # the bytes that it holds between runs
    tile_elements: int  # that a chain of steps had best work on at a time
    is_native: bool  # Set it before adding steps, and they will not need Python.

    def result(self, shape: Shape, dtype: DType) -> View:
        """A C-ordered array that each run allocates."""

    def results_in(self, views: Sequence[View]) -> AbstractContextManager[None]:
        """In this block, `result` allocates nothing, and gives these C-ordered views in turn."""

    def temporary(
        self, shape: Shape, is_complex: bool = False, channels_last: bool = False, dtype: DType | None = None
    ) -> View:
        """Space, by default in working precision. It keeps its values from the first step that uses it to the last."""

    def constant(self, values: np.ndarray) -> View:
        """An array that the program holds. If that is read-only, it must never change, and need not be copied."""

    def computing_in(self, real: DType) -> AbstractContextManager[None]:
        """Steps and temporaries that are added in this block have this working precision."""

    def repeated(
        self, rounds: int, views: Sequence[View | None], strides: Sequence[int]
    ) -> AbstractContextManager[list[View | None]]:
        """Steps that are added in this block run so many times. It gives the views, which move on in each round.

        Each moves by its stride, in bytes. `core.tiling` is built on this.
        """

    def with_fallback(
        self, quick: Callable[[Self], None], careful: Callable[[Self], None], views: Sequence[View | None]
    ) -> None:
        """Run the steps that `quick` adds; and if one raises the alarm, those that `careful` adds on these views."""

    def unkept(self, plan: Callable[[Self, int], None], numbers: range, views: Sequence[View | None]) -> None:
        """The steps that `plan` adds on these views, for each number. They are too large to keep between runs."""

    def conv(
        self, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue, algorithm: str
    ) -> None: ...

    def conv_and_halve(
        self, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue, algorithm: str
    ) -> View | None:
        """As `conv` on real views, and return a temporary: `x` under `tables.halving`. Or decline, and add no step."""

    def conv_phases(
        self, phases: Phases, dy: View, w: ConvWeights, out: View, epilogue: Epilogue, algorithm: str
    ) -> bool:
        """Do several phases of an input gradient in one pass. Or decline, and add no step."""

    def conv_weight_gradient(self, geometry: ConvGeometry, x: View, dy: View, out: View, algorithm: str) -> None:
        """`out` is shaped as the weights of `ConvWeights` are."""

    def channel_sums(self, x: View, out: View) -> None:
        """Sum over all axes but the channels into `out`, `(C,)`."""

    def resample(self, x: View, taps: Sequence[Taps], out: View, take_max: bool = False) -> None:
        """Apply one map along each spatial axis; or take the maximum over its taps, keeping NaN.

        However long a mean's window is, one of equal whole numbers below 2^16 gives exactly that number.
        """

    def resample_rounded(self, x: View, taps: Sequence[Taps], out: View) -> bool:
        """As `resample`, with each sum stored as the nearest integer that `out` holds. Or decline, and add no step."""

    def argmax(self, x: View, windows: Sequence[Taps], indices: View) -> None:
        """The flat index of each window's first maximum, into native int64."""

    def maxima_gradient(self, x: View, windows: Sequence[Taps], dy: View, dx: View) -> bool:
        """Give each window's gradient to its first maximum, for the whole batch. Or decline, and add no step."""

    def filter(self, rule: Filter, x: View, mask: View | None, out: View, corner: Shape) -> None:
        """Into a real, non-empty `out`, which gets the outputs from `corner` on. The views may have any rank."""

    def filter_by_fft(self, geometry: ConvGeometry, x: View, weights: np.ndarray, out: View) -> bool:
        """As `conv`, but with SciPy's rules on zero weights and integer results. Or decline, if it would be slower."""

    def separate(
        self,
        x: View,
        twin: int,
        mask: View | None,
        reaches: Sequence[Reach],
        neutral: float,
        faint: float,
        values: View,
        presence: View,
    ) -> None:
        """Copy a reach along each axis of a real `x` to `values`, and write ones to `presence`.

        What is missing gives `neutral` and zero. An element is missing too if the one `twin` bytes on is NaN. A value
        that is smaller than `faint`, other than zero, raises the alarm. `values` and `presence` are contiguous and in
        working precision, with their axes in the same order.
        """

    def check_indices(self, indices: View, count: int) -> None:
        """Raise `ValueError` unless all are in `range(count)`."""

    def move_indexed(self, move: Move, pooled: View, indices: View, full: View) -> None: ...

    def lrn(self, rule: Normalisation, x: View, dy: View | None, out: View) -> None:
        """The result; or with `dy`, the gradient."""

    def im2col(self, axes: Sequence[Axis], x: View, columns: View) -> None:
        """From real `(N, groups, channels, *lengths)` to `(N, groups, channels, *kernel, *sizes)`."""

    def col2im(self, axes: Sequence[Axis], columns: View, x: View) -> None: ...

    def gemm(self, a: View, b: View, c: View, out: View, alpha: float, beta: float) -> None:
        """On real, non-empty stacks. Leading axes of `a` and `b` that `out` lacks come last, and are summed."""

    def integer_gemm(self, a: View, b: View, c: View, out: View, alpha: int, beta: int) -> None:
        """Exact, in the type of `out`. All four have the same leading axes."""

    def reduce(self, out: View, x: View, factor: complex) -> None:
        """`factor * x`, summed over the axes along which `out` broadcasts to it."""

    def combine(self, out: View, terms: Sequence[tuple[complex, View]], activation: Activation = NO_ACTIVATION) -> None:
        """`out = sum(factor * term)`, broadcast, for views of any rank; `out` may be a term."""

    def evaluate(self, out: View, formula: Formula, arrays: Sequence[View]) -> None:
        """Element by element, on real views that broadcast to `out`, which may be one of them.

        A result that goes into integers must be whole. It wraps round, except that it stops at the largest of 64 bits.
        If the working type is int64, all the views hold 64-bit integers, and the arithmetic is exact.
        """

    def fold(self, operation: int, formula: Formula, arrays: Sequence[View], terms: int, inner: int) -> View:
        """Join a formula's values by ADD or MAXIMUM, in float64. The arrays are real, not empty, and of one shape.

        Their elements, in C order, count as `(outer, terms, inner)`. Returns a temporary, `(outer, inner)`.
        """

    def note(self, line: str) -> None:
        """Add a line to `describe`."""

    def describe(self) -> list[str]:
        """A line for each step and each choice, for people."""

    def run(self, arguments: Sequence[Array | None], kept: Kept | None) -> list[Array]:
        """Run on the arrays for the first slots. Returns the array in every slot."""


class Backend(Protocol):
    def __call__(self, arguments: int, real: DType) -> Program:
        """Start a program whose first `arguments` slots are the caller's arrays."""
