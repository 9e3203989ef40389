"""Where the windows of a pool lie, worked out from its options."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nbconv.core import tables
from nbconv.core.shapes import ZEROS, Axis, Shape, has_empty_window
from nbconv.core.tables import Taps
from nbconv.dispatch.options import (
    flag,
    per_axis,
    real_number,
    sizes_argument,
)
from nbconv.ops.borders import Border, Bordered, Map
from nbconv.ops.omit.lines import Line, sliding_lines
from nbconv.ops.windows import Window

# Within these, a divisor and its reciprocal are ordinary numbers in float32.
_LEAST_DIVISOR, _LARGEST_DIVISOR = 1e-30, 1e30


class Pool(NamedTuple):
    """The windows along one axis, in a few numbers.

    Each sum is divided by `divisor`; or with none, by its count, which takes in `counted` padding before and after.
    With a `border`, the input of `axis` is the padded one.
    """

    axis: Axis
    counted: tuple[int, int] = (0, 0)
    divisor: float | None = None
    border: Border | None = None

    @property
    def taps(self) -> Taps:
        """From the input of `axis`."""
        if self.divisor is None:
            return tables.window_means(self.axis, self.counted)
        return tables.window_sums(self.axis, self.divisor)


def pool_window(
    rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, padding_mode: Any = "zeros"
) -> Window:
    kernel = per_axis("kernel_size", kernel_size, rank)
    return Window.parse(kernel, kernel if stride is None else stride, padding, dilation, padding_mode)


def pool_axis(window: Window, number: int, length: int, ceil_mode: bool) -> Axis:
    axis = window.axis("x", number, length, ceil_mode)
    if axis.mode == ZEROS and has_empty_window(axis):
        raise ValueError(
            f"along spatial axis {number}, a window holds no element of x (length {length}, kernel {axis.kernel}, "
            f"dilation {axis.dilation}, padding {window.pads(number, length)}); use less padding"
        )
    return axis


def checked_divisor(divisor: Any) -> float | None:
    if divisor is None:
        return None
    number = real_number("divisor", divisor)
    if not _LEAST_DIVISOR <= abs(number) <= _LARGEST_DIVISOR:
        raise ValueError(f"divisor must be from {_LEAST_DIVISOR} to {_LARGEST_DIVISOR} in size, got {divisor}")
    return number


def _pool(axis: Axis, pads: tuple[int, int], count_include_pad: bool, divisor: float | None) -> Pool:
    if not axis.reads_border:
        return Pool(axis._replace(mode=ZEROS), pads if count_include_pad else (0, 0), divisor)
    # Copies are elements like any other, so they always count. The overhang of `ceil_mode` lies beyond them.
    after = min(pads[1], max(axis.span - axis.before - axis.input_size, 0))
    border = Border(axis.input_size, axis.before, after, axis.mode)
    return Pool(axis.unpadded._replace(input_size=border.padded_length), divisor=divisor, border=border)


def pools(
    lengths: Shape,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    padding_mode: Any = "zeros",
    count_include_pad: Any = False,
    divisor: Any = None,
) -> list[Pool]:
    window = pool_window(len(lengths), kernel_size, stride, padding, dilation, padding_mode)
    ceil_mode, include = flag("ceil_mode", ceil_mode), flag("count_include_pad", count_include_pad)
    # The first axis does all the dividing.
    divisors = [checked_divisor(divisor), *[None if divisor is None else 1] * (len(lengths) - 1)]
    return [
        _pool(pool_axis(window, number, length, ceil_mode), window.pads(number, length), include, divisors[number])
        for number, length in enumerate(lengths)
    ]


def pool_windows(lengths: Shape, **options: Any) -> list[Map]:
    """The maps of `pools`."""
    return [Bordered(pool.border, pool.taps) if pool.border else pool.taps for pool in pools(lengths, **options)]


def adaptive_windows(lengths: Shape, output_size: Any) -> list[Taps]:
    return list(map(tables.adaptive_means, lengths, sizes_argument("output_size", output_size, len(lengths))))


def pool_lines(
    lengths: Shape, ceil_mode: Any, count_include_pad: Any = False, divisor: Any = None, **window: Any
) -> Sequence[Line]:
    """A pool's windows as `nan_policy="omit"` takes them, with the padding kept apart."""
    pools(lengths, ceil_mode=ceil_mode, count_include_pad=count_include_pad, divisor=divisor, **window)
    return sliding_lines(pool_window(len(lengths), **window), lengths, bool(ceil_mode), bool(count_include_pad))


def adaptive_lines(lengths: Shape, output_size: Any) -> Sequence[Line]:
    return list(map(Line.of, adaptive_windows(lengths, output_size)))


def unpooling(lengths: Shape, kernel_size: Any, stride: Any, padding: Any, output_size: Any) -> list[Taps]:
    window = pool_window(len(lengths), kernel_size, stride, padding, 1)
    defaults = [window.transposed_size(number, length) for number, length in enumerate(lengths)]
    sizes = defaults if output_size is None else sizes_argument("output_size", output_size, len(lengths))
    axes = []
    for number, (length, size, default, step) in enumerate(zip(lengths, sizes, defaults, window.stride, strict=True)):
        allowed = range(default - step + 1, default + (1 if window.padding == "same" else step))
        axes.append(window.transposed_axis(number, length, size, allowed))
    return [tables.window_sums(axis).transposed for axis in axes]
