"""Linear maps along one axis, as sparse tables: pooling, upsampling, padding and their transposes."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from nbconv.core.shapes import CIRCULAR, REFLECT, REPLICATE, SYMMETRIC, Axis, ceil_div
from nbconv.core.windows import Ranges, Windows

# So many whole numbers below 2^16 have an exact sum in float32.
EXACT_TAPS = 256
LONGEST_SHARE = 1 << 16  # inputs that are tabled at a time, where one output reads far more


class Taps:
    """Output `o` is the sum of `weights[t] * input[sources[t]]` for `t` in `range(starts[o], starts[o + 1])`.

    No weight is zero, so a NaN reaches only the outputs that use it.

    A mean has `divisors`, one for each output, by which its sum is then divided. Its weights are powers of two, which
    round nothing and keep the sum from overflowing. So the mean of equal whole numbers is exact if their sum is.
    """

    windows: Windows | None = None  # the same map by arithmetic, if it is one of pooling's
    _whole_weight = 1  # of a mean whose weights are whole numbers, times a power of two

    def __init__(
        self,
        length: int,
        starts: np.ndarray,
        sources: np.ndarray,
        weights: np.ndarray,
        divisors: np.ndarray | None = None,
    ) -> None:
        self.input_size, self.output_size = length, len(starts) - 1
        self.starts, self.sources, self.weights, self.divisors = starts, sources, weights, divisors

    @property
    def exact_count(self) -> int:
        """A mean's sum is exact if that of so many copies of its largest value is. It is 1 for any other map."""
        return self.windows.longest if self.windows else self._whole_weight

    @classmethod
    def from_entries(cls, length: int, size: int, outputs: Any, sources: Any, weights: Any) -> "Taps":
        """Build from three arrays that broadcast together, in any order."""
        outputs, sources, weights = np.broadcast_arrays(outputs, sources, weights)
        kept = weights != 0
        outputs, sources, weights = outputs[kept], sources[kept], weights[kept]
        order = np.argsort(outputs, kind="stable")
        starts = np.searchsorted(outputs[order], np.arange(size + 1))
        return Taps(length, starts.astype(np.int64), sources[order].astype(np.int64), weights[order].astype(np.float64))

    @cached_property
    def most(self) -> int:
        """The largest number of taps that one output has."""
        return int(np.diff(self.starts).max())

    @property
    def owners(self) -> np.ndarray:
        """The output of each tap."""
        return np.repeat(np.arange(self.output_size), np.diff(self.starts))

    @property
    def divided_weights(self) -> Any:
        return self.weights if self.divisors is None else self.weights / self.divisors[self.owners]

    @cached_property
    def transposed(self) -> "Taps":
        return Taps.from_entries(self.output_size, self.input_size, self.sources, self.owners, self.divided_weights)

    def section(self, outputs: slice) -> "Taps":
        starts = self.starts[outputs.start : outputs.stop + 1]
        entries = slice(starts[0], starts[-1])
        divisors = None if self.divisors is None else self.divisors[outputs]
        return Taps(self.input_size, starts - starts[0], self.sources[entries], self.weights[entries], divisors)

    def narrowed(self, outputs: slice) -> tuple["Taps", slice]:
        """Some outputs, as a map from only the stretch of the input that they read; and that stretch."""
        return self.tabled(outputs)

    def tabled(self, outputs: slice) -> tuple["Taps", slice]:
        """As `narrowed`, but always a plain table."""
        part = self.section(outputs)
        first, last = (int(part.sources.min()), int(part.sources.max())) if len(part.sources) else (0, 0)
        return Taps(last + 1 - first, part.starts, part.sources - first, part.weights, part.divisors), slice(
            first, last + 1
        )

    def compacted(self) -> tuple["Taps", np.ndarray]:
        """The same map from only the inputs that it uses, and those inputs' positions."""
        used, sources = np.unique(self.sources, return_inverse=True)
        return Taps(len(used), self.starts, sources.astype(np.int64), self.weights, self.divisors), used


class Rule(Taps):
    """Taps that are tabled only when first read, or a section at a time: an axis may be too long for one table.

    `table` takes consecutive outputs. Output `o` reads within `reach` of `o * length / size`. Away from
    the ends, the taps repeat after `period`: so many outputs, and so many inputs.
    """

    def __init__(
        self, length: int, size: int, table: Callable[[np.ndarray], Taps], reach: int, period: tuple[int, int]
    ) -> None:
        self.input_size, self.output_size, self.table, self.reach, self.period = length, size, table, reach, period

    def __getattr__(self, name: str) -> Any:
        if name not in ("starts", "sources", "weights", "divisors"):
            raise AttributeError(name)
        self.__dict__.update(vars(self.section(slice(0, self.output_size))))
        return self.__dict__[name]

    @property
    def margin(self) -> int:
        """How many outputs at each end may be affected by it."""
        return 2 * ceil_div((self.reach + 1) * self.output_size, self.input_size) + 2

    def section(self, outputs: slice) -> Taps:
        return self.table(np.arange(*outputs.indices(self.output_size)))

    def readers(self, inputs: slice) -> slice:
        """Holds all the outputs that read any of these inputs."""
        start = max((inputs.start - self.reach) * self.output_size // self.input_size, 0)
        stop = ceil_div((inputs.stop - 1 + self.reach) * self.output_size, self.input_size) + 1
        return slice(start, min(stop, self.output_size))

    def share(self, outputs: slice, inputs: slice) -> Taps:
        """The part that some inputs have in some outputs, as a map between just those."""
        part = self.section(outputs)
        weights = part.divided_weights * ((inputs.start <= part.sources) & (part.sources < inputs.stop))
        entries = part.owners, part.sources - inputs.start, weights
        return Taps.from_entries(inputs.stop - inputs.start, part.output_size, *entries)

    @cached_property
    def transposed(self) -> Taps:
        def table(inputs: np.ndarray) -> Taps:
            read = slice(int(inputs[0]), int(inputs[-1]) + 1)
            near = self.share(outputs := self.readers(read), read)
            return Taps.from_entries(
                self.output_size, len(inputs), near.sources, outputs.start + near.owners, near.weights
            )

        return Rule(self.output_size, self.input_size, table, self.margin // 2, self.period[::-1])


def excerpt(taps: Taps, outputs: slice) -> tuple[Taps, slice]:
    """As `narrowed`, but a rule stays a rule. Its first and last outputs must read its first and last inputs."""
    if not isinstance(taps, Rule):
        return taps.narrowed(outputs)
    first = taps.tabled(slice(outputs.start, outputs.start + 1))[1].start
    stop = taps.tabled(slice(outputs.stop - 1, outputs.stop))[1].stop

    def table(numbers: np.ndarray) -> Taps:
        part = taps.table(numbers + outputs.start)
        return Taps(stop - first, part.starts, part.sources - first, part.weights, part.divisors)

    return Rule(stop - first, outputs.stop - outputs.start, table, 2 * taps.reach, taps.period), slice(first, stop)


def joined(outer: Taps, inner: Taps) -> Taps:
    """The maps of two axes as one, along those axes flattened."""
    outputs = np.add.outer(outer.owners * inner.output_size, inner.owners)
    sources = np.add.outer(outer.sources * inner.input_size, inner.sources)
    sizes = outer.input_size * inner.input_size, outer.output_size * inner.output_size
    taps = Taps.from_entries(*sizes, outputs, sources, np.outer(outer.weights, inner.weights))
    if outer.divisors is not None or inner.divisors is not None:
        first, second = (
            np.ones(each.output_size) if each.divisors is None else each.divisors for each in (outer, inner)
        )
        taps.divisors = np.outer(first, second).ravel()
    return taps


def _scaling(
    length: int, size: int, table: Callable[[np.ndarray], Taps], align_corners: bool = False, border: int = 0
) -> Rule:
    steps = max(size - align_corners, 1), max(length - align_corners, 1)
    period = steps[0] // math.gcd(*steps), steps[1] // math.gcd(*steps)
    return Rule(length + 2 * border, size, table, 3 * ceil_div(length, size) + 4 + border, period)


def _by_column(length: int, sources: np.ndarray, weights: Any) -> Taps:
    """Each output's taps are in a column of their own."""
    return Taps.from_entries(length, sources.shape[-1], np.arange(sources.shape[-1]), sources, weights)


def identity(length: int) -> Taps:
    return nearest(length, length, centred=False)


def halving(length: int) -> Taps:
    """Averages of pairs; the last of an odd length stands alone."""
    return window_means(Axis(length, ceil_div(length, 2), kernel=2, stride=2), (0, 0))


def nearest_doubling(size: int) -> Taps:
    return window_sums(Axis(size, ceil_div(size, 2), kernel=2, stride=2)).transposed


def linear_doubling(size: int) -> Taps:
    return interpolating(ceil_div(size, 2), size, cubic=False, align_corners=True)


def border_source(position: int, length: int, mode: int) -> int:
    """The element that a padded position stands for, or -1 for a zero. Kernels compile this too."""
    if 0 <= position < length:
        return position
    if mode == CIRCULAR:
        return position % length
    if mode == REPLICATE:
        return 0 if position < 0 else length - 1
    if mode == SYMMETRIC:
        position %= 2 * length
        return min(position, 2 * length - 1 - position)
    if mode == REFLECT:
        position %= max(2 * length - 2, 1)
        return min(position, 2 * length - 2 - position)
    return -1


def padding(axis: Axis) -> Taps:
    """From the input to the `axis.span` positions that the windows pass over."""
    return copying(np.arange(axis.span) - axis.before, axis)


def copying(positions: np.ndarray, axis: Axis) -> Taps:
    """From an axis' input to some of its padded positions."""
    sources, outside = positions.copy(), (positions < 0) | (positions >= axis.input_size)
    sources[outside] = [border_source(position, axis.input_size, axis.mode) for position in positions[outside].tolist()]
    return _by_column(axis.input_size, sources, sources >= 0)


def _spread(length: int, firsts: np.ndarray, counts: np.ndarray, step: int) -> Taps:
    """Output `o` is the sum of `counts[o]` inputs, `step` apart from `firsts[o]` on."""
    starts = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
    sources = np.repeat(firsts - starts[:-1] * step, counts) + np.arange(starts[-1]) * step
    return Taps(length, starts, sources.astype(np.int64), np.ones(len(sources)))


def _clipped(ranges: Ranges, numbers: Any, dilation: int, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
    """Each range's first position in `range(low, high)`, and how many of its taps lie there."""
    origins: Any = ranges.first(numbers)
    first_tap = np.maximum(ceil_div(low - origins, dilation), 0)
    stop_tap = ceil_div(np.minimum(ranges.end(numbers), high) - origins, dilation)
    return origins + first_tap * dilation, np.maximum(stop_tap - first_tap, 0)


def window_divisors(windows: Windows, numbers: np.ndarray) -> np.ndarray:
    if windows.counted is None:
        return np.full(len(numbers), windows.divisor)
    return _clipped(windows.ranges, numbers, windows.dilation, *windows.counted)[1]


def _pooling_table(windows: Windows, outputs: np.ndarray) -> Taps:
    length = windows.sizes[0]
    if windows.is_transposed:
        near = _spread(length, *_clipped(windows.reads, outputs, 1, 0, length), 1)
        is_tap = (outputs[near.owners] - windows.ranges.first(cast(Any, near.sources))) % windows.dilation == 0
        owners, sources = near.owners[is_tap], near.sources[is_tap]
        return Taps.from_entries(length, len(outputs), owners, sources, 1 / window_divisors(windows, sources))
    taps = _spread(length, *_clipped(windows.ranges, outputs, windows.dilation, 0, length), windows.dilation)
    divisors = window_divisors(windows, outputs)
    weights = np.ldexp(1.0, -np.frexp(divisors - 1)[1])
    rest = weights * divisors
    return Taps(length, taps.starts, taps.sources, weights[taps.owners], None if np.all(rest == 1) else rest)


class Pooling(Rule):
    """The sums or means of windows, or the transpose of those."""

    windows: Windows

    def __init__(self, windows: Windows) -> None:
        (length, size), (step, start, stop, scale) = windows.sizes, windows.reads
        reach = ceil_div(abs(size * step - length * scale) + abs(start) + abs(stop), scale) + 1
        common = math.gcd(step, scale)
        super().__init__(length, size, partial(_pooling_table, windows), reach, (scale // common, step // common))
        self.windows = windows

    def narrowed(self, outputs: slice) -> tuple[Taps, slice]:
        outputs = slice(*outputs.indices(self.output_size)[:2])
        inputs = self.windows.stretch(outputs)
        return Pooling(self.windows.between(inputs, outputs)), inputs

    @cached_property
    def transposed(self) -> Taps:
        return Pooling(self.windows._replace(is_transposed=not self.windows.is_transposed))


def window_sums(axis: Axis, divisor: float = 1) -> Taps:
    return Pooling(Windows.sliding(axis)._replace(divisor=divisor))


def window_means(axis: Axis, counted: tuple[int, int]) -> Taps:
    """`counted` is how much padding, before and after, counts in the divisor. No window may be empty."""
    return Pooling(Windows.sliding(axis, (-counted[0], axis.input_size + counted[1])))


def adaptive_means(length: int, size: int) -> Taps:
    return Pooling(Windows.adaptive(length, size))


def unrolling(axis: Axis) -> Taps:
    """Copies the element under each tap of each window to output `tap * axis.output_size + window`."""
    positions = np.add.outer(np.arange(axis.kernel) * axis.dilation, np.arange(axis.output_size) * axis.stride)
    return copying(positions.ravel() - axis.before, axis)


def nearest(length: int, size: int, centred: bool) -> Taps:
    return _scaling(length, size, lambda outputs: _by_column(length, (2 * outputs + centred) * length // (2 * size), 1))


def triangle(distance: np.ndarray) -> Any:
    return np.maximum(1 - distance, 0)


def keys_cubic(distance: np.ndarray, slope: float) -> Any:
    """The cubic of R. Keys (1981), whose derivative at distance 1 is `slope`."""
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, slope * (distance - 1) * np.maximum(2 - distance, 0) ** 2)


def interpolating(length: int, size: int, cubic: bool, align_corners: bool, padded: bool = False) -> Taps:
    """Coordinates are exact fractions, so a tap that should weigh nothing does.

    If `padded`, the map's input has as many more elements at each end as taps may reach.
    """
    border = (1 + cubic) * padded

    def table(outputs: np.ndarray) -> Taps:
        if align_corners:
            numerators, denominator = outputs * (length - 1), max(size - 1, 1)
        else:
            numerators, denominator = (2 * outputs + 1) * length - size, 2 * size
        if not (cubic or padded):
            numerators = numerators.clip(0, (length - 1) * denominator)
        sources = numerators // denominator + np.arange(-int(cubic), 2 + cubic)[:, None]
        distances = np.abs(sources * denominator - numerators) / denominator
        weights = keys_cubic(distances, -0.75) if cubic else triangle(distances)
        return _by_column(length + 2 * border, sources + border if padded else sources.clip(0, length - 1), weights)

    return _scaling(length, size, table, align_corners, border)


class Antialiasing(Rule):
    """The filter widens with the reduction. Unless `padded`, it is cut off and rescaled at the borders."""

    def __init__(self, length: int, size: int, cubic: bool, padded: bool = False) -> None:
        self._length, self._is_cubic, self._radius = length, cubic, ceil_div(length, size) * (1 + cubic)
        self._border = self._radius * padded
        self._totals: dict[int, float] = {}
        model = _scaling(length, size, self._table, border=self._border)
        super().__init__(model.input_size, size, self._table, model.reach, model.period)

    def _unscaled(self, outputs: np.ndarray, inputs: slice) -> tuple[np.ndarray, np.ndarray]:
        """A column for each output, of its sources among these inputs; and their weights."""
        length, size, centres = self._length, self.output_size, (2 * outputs + 1) * self._length
        firsts = np.maximum(centres // (2 * size) - self._radius + self._border, inputs.start)
        sources = firsts + np.arange(min(2 * self._radius + 1, inputs.stop - inputs.start))[:, None]
        distances = np.abs((2 * (sources - self._border) + 1) * size - centres) / (2 * max(length, size))
        return sources, (keys_cubic(distances, -0.5) if self._is_cubic else triangle(distances)) * (
            sources < inputs.stop
        )

    def _table(self, outputs: np.ndarray) -> Taps:
        sources, weights = self._unscaled(outputs, slice(0, self.input_size))
        return _by_column(self.input_size, sources, weights / weights.sum(axis=0))

    def _total(self, output: int) -> float:
        if output not in self._totals:
            middle = output * self.input_size // self.output_size
            starts = range(max(middle - self.reach, 0), min(middle + self.reach, self.input_size), LONGEST_SHARE)
            parts = (slice(start, min(start + LONGEST_SHARE, self.input_size)) for start in starts)
            self._totals[output] = sum(self._unscaled(np.array([output]), part)[1].sum() for part in parts)
        return self._totals[output]

    def share(self, outputs: slice, inputs: slice) -> Taps:
        if self._radius < LONGEST_SHARE // 16:
            return super().share(outputs, inputs)
        numbers = np.arange(*outputs.indices(self.output_size))
        sources, weights = self._unscaled(numbers, inputs)
        totals = list(map(self._total, numbers.tolist()))
        return _by_column(inputs.stop - inputs.start, sources - inputs.start, weights / totals)


def overlap_means(length: int, size: int) -> Taps:
    """Inputs and outputs are cells that tile the same line. Each input weighs as much as it overlaps the output."""
    if length % size == 0:
        return adaptive_means(length, size)
    return Overlaps(length, size)


class Overlaps(Rule):
    """As `overlap_means`; or with `divides_by_input`, the transpose of that map from `size` to `length`."""

    def __init__(self, length: int, size: int, divides_by_input: bool = False) -> None:
        # In these units every overlap is a whole number, so only the last division rounds.
        output_width, input_width = (count // math.gcd(length, size) for count in (length, size))
        self._whole_weight = input_width if divides_by_input else output_width
        scale = 2.0 ** -self._whole_weight.bit_length()

        def table(outputs: np.ndarray) -> Taps:
            starts = outputs * output_width
            sources = starts // input_width + np.arange(ceil_div(length, size) + 1)[:, None]
            ends = np.minimum((sources + 1) * input_width, starts + output_width)
            taps = _by_column(length, sources, np.maximum(ends - np.maximum(sources * input_width, starts), 0) * scale)
            taps.divisors = np.full(len(outputs), self._whole_weight * scale)
            return taps

        model = _scaling(length, size, table)
        super().__init__(length, size, table, model.reach, model.period)
        self._divides_by_input = divides_by_input

    @cached_property
    def transposed(self) -> Taps:
        return Overlaps(self.output_size, self.input_size, not self._divides_by_input)

    def in_two_stages(self) -> tuple[Taps, Taps, Taps]:
        """For cells too wide to table: two maps whose results are laid end to end, and the map that joins those.

        The first picks the input in which each output starts. The second adds up the inputs that lie wholly inside it.
        """
        length, size, outputs = self.input_size, self.output_size, np.arange(self.output_size)
        scale = 1 << ceil_div(length, size).bit_length()  # rounds nothing, and keeps sums from overflowing
        insides = Pooling(Windows(length, size, Ranges(length, size, length, size), divisor=scale))
        weights = size - outputs * length % size, (outputs + 1) * length % size, np.full(size, size * scale)
        sources = np.stack([outputs, outputs + 1, outputs + size])
        joining = _by_column(2 * size, sources, np.stack(weights) / 2.0 ** length.bit_length())
        joining.divisors = np.full(size, length / 2.0 ** length.bit_length())
        return nearest(length, size, centred=False), insides, joining
