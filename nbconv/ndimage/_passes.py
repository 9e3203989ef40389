"""One pass of a separable filter over one tile: a call of `conv` or of a pool, and any conversion around it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal, TypeAlias

import numpy as np

from nbconv.api import avg_pool, conv, max_pool
from nbconv.core.shapes import Shape
from nbconv.core.tables import border_source
from nbconv.core.views import DType
from nbconv.dispatch.options import padding_modes
from nbconv.ndimage._numbers import fit_float32, holds, is_short_integer, truncated, working_type
from nbconv.ndimage._steps import sum_as_scipy_does
from nbconv.ndimage._tiles import SHORT_ROW, Pads, inside

Statistic: TypeAlias = Literal["mean", "maximum", "minimum"]

_MOST_ADDED_TAPS = 64  # of a mean; a pool is faster on more
_MOST_CONVOLVED_TAPS = 128  # the same, with a floating result
_PASS_COST = 24  # of storing and fetching an element between two passes, in multiplications


@dataclass(frozen=True, eq=False)
class Pass:
    """A filter whose window is a box. Everything is given for every axis of the array."""

    action: np.ndarray | Statistic  # float64 weights to correlate with, or what to take of the window
    pads: Pads
    modes: Sequence[str]  # by `conv`'s names
    fill: complex  # in place of the zeros of mode "zeros"

    @staticmethod
    def along(
        axis: int, rank: int, action: np.ndarray | Statistic, pad: tuple[int, int], mode: str, fill: complex
    ) -> "Pass":
        if isinstance(action, np.ndarray):
            action = action.reshape([-1 if each == axis else 1 for each in range(rank)])
        pads = [pad if each == axis else (0, 0) for each in range(rank)]
        return Pass(action, pads, [mode] * rank, fill if mode == "zeros" else 0.0)

    @cached_property
    def window(self) -> Shape:
        return tuple(sum(pad) + 1 for pad in self.pads)

    @cached_property
    def is_extremum(self) -> bool:
        return isinstance(self.action, str) and self.action != "mean"

    @cached_property
    def is_minimum(self) -> bool:
        return self.is_extremum and self.action == "minimum"

    @cached_property
    def is_summed_in_order(self) -> bool:
        """If its result is of integers."""
        return isinstance(self.action, np.ndarray) or (self.action == "mean" and max(self.window) <= _MOST_ADDED_TAPS)

    @cached_property
    def _weights(self) -> np.ndarray | None:
        """If `conv` does the work. A mean's are a power of two, so that its sum neither rounds early nor overflows."""
        if isinstance(self.action, np.ndarray):
            return self.action
        taps = math.prod(self.window)
        is_convolved = self.action == "mean" and taps <= _MOST_CONVOLVED_TAPS
        return np.full(self.window, 2.0 ** -(taps - 1).bit_length()) if is_convolved else None

    @cached_property
    def _fits_float32(self) -> bool:
        return fit_float32(self.fill, 1.0 if isinstance(self.action, str) else self.action)

    def type_for(self, data: DType, result: DType) -> DType:
        """The type that the operator is given."""
        if self.is_extremum and data.newbyteorder("=") == result.newbyteorder("="):
            fill = np.asarray(self.fill.real)
            if data.kind == "f" or fill.astype(data) == fill:
                return data.newbyteorder("=")
        return working_type(self._fits_float32, data, result)

    def joined(self, later: "Pass") -> "Pass | None":
        """One pass that does the work of these two, along different axes, if it costs less."""
        first, second = math.prod(self.window), math.prod(later.window)
        action = self.action
        if not self.is_extremum and first * second > first + second + _PASS_COST:
            return None
        if isinstance(action, np.ndarray):
            if self.fill or later.fill:  # Weights would scale the first pass's fill, and not the second's.
                return None
            action = action * later.action
        owners = [later if size > 1 else self for size in later.window]
        pads, modes = zip(*((each.pads[axis], each.modes[axis]) for axis, each in enumerate(owners)), strict=True)
        return Pass(action, pads, modes, self.fill or later.fill)

    def run(self, x: np.ndarray, lacking: Pads, out: np.ndarray) -> None:
        """`lacking` is the part of the padding that `x` does not hold, since it lies past the array's edges."""
        if out.dtype.kind == "c":
            replace(self, fill=self.fill.real).run(x.real, lacking, out.real)
            if x.dtype.kind == "c":
                replace(self, fill=self.fill.imag).run(x.imag, lacking, out.imag)
            else:
                out.imag = 0
            return
        dtype, data = self.type_for(x.dtype, out.dtype), x.dtype
        rounds = out.dtype.kind != "f" and not self.is_extremum
        if rounds and self.is_summed_in_order:
            self._run_to_integers(x, lacking, out)
            return
        if rounds or self.is_minimum or data.newbyteorder("=") != dtype or not self.operator_can_pad(lacking):
            x, lacking = self._staged(x, lacking, dtype)
        sums = out if out.dtype.newbyteorder("=") == dtype else np.empty(out.shape, dtype)
        self._call_operator(x, lacking, sums)
        if self.is_minimum:
            _reversal(dtype)(sums, out=sums)
        if sums is not out:
            out[...] = truncated(sums, out.dtype)

    def _run_to_integers(self, x: np.ndarray, lacking: Pads, out: np.ndarray) -> None:
        """In a flat region every sum is whole but for rounding, so the order of its terms decides the result."""
        block, _ = self._staged(x, lacking, x.dtype if holds(x.dtype, self.fill) else np.dtype(float))
        axis = int(np.argmax(self.window))
        taps = self.window[axis]
        w, divisor = (self.action.ravel(), 1) if isinstance(self.action, np.ndarray) else (np.ones(taps), taps)
        dtype = out.dtype if is_short_integer(out.dtype) else np.dtype(float)
        sums = out if out.dtype == dtype and out.flags.c_contiguous else np.empty(out.shape, dtype)
        sum_as_scipy_does(block, w, axis, divisor, sums)
        if sums is not out:
            out[...] = sums if dtype == out.dtype else truncated(sums, out.dtype)

    def operator_can_pad(self, lacking: Pads) -> bool:
        for pad, mode, (before, after) in zip(lacking, self.modes, self.pads, strict=True):
            if self._weights is not None:
                can = mode != "zeros" or self.fill == 0
            elif self.is_extremum:
                # `max_pool` ignores its padding, which is right if that only repeats what is in the window.
                can = abs(before - after) <= {"replicate": math.inf, "symmetric": 1, "reflect": 0}.get(mode, -1)
            else:
                can = mode == "zeros" and self.fill == 0
            if any(pad) and not can:
                return False
        return True

    def _staged(self, x: np.ndarray, lacking: Pads, dtype: DType) -> tuple[np.ndarray, Pads]:
        """A copy of `x` as `dtype`, with its order reversed for a minimum; and the padding that it still lacks."""
        none = [(0, 0)] * x.ndim
        margins, lacking = (none, lacking) if self.is_extremum and self.operator_can_pad(lacking) else (lacking, none)
        block = np.empty([n + sum(pad) for n, pad in zip(x.shape, margins, strict=True)], dtype)
        fill = np.array(self.fill).astype(dtype)
        if self.is_minimum:
            _reversal(dtype)(x, out=inside(block, margins), dtype=dtype)
            fill = _reversal(dtype)(fill)
        else:
            inside(block, margins)[...] = x
        for axis, (pad, mode) in enumerate(zip(margins, self.modes, strict=True)):
            lines = inside(block, [*none[: axis + 1], *margins[axis + 1 :]]).swapaxes(0, axis)
            for border, sources in _borders(x.shape[axis], pad, mode):
                lines[border] = fill if mode == "zeros" else lines[sources]
        return block, lacking

    def _call_operator(self, x: np.ndarray, lacking: Pads, out: np.ndarray) -> None:
        order = self._order_of_axes(x.shape)
        x, out, padding = x.transpose(order), out.transpose(order), [lacking[axis] for axis in order]
        if self._weights is not None:
            w, modes = self._weights.transpose(order), [self.modes[axis] for axis in order]
            conv(x, w, padding=padding, padding_mode=modes, layout="spatial", algorithm="direct", out=out)
            if isinstance(self.action, str) and w.sum() != 1:
                out /= float(w.sum())
        else:
            pool, window = max_pool if self.is_extremum else avg_pool, [self.window[axis] for axis in order]
            pool(x, window, stride=1, padding=padding, layout="spatial", out=out)

    def _order_of_axes(self, shape: Shape) -> list[int]:
        order = list(range(len(shape)))
        if self.window[-1] == 1 and shape[-1] < SHORT_ROW:  # Filter a picture's colours as planes.
            order.insert(0, order.pop())
        if self._weights is not None:  # `conv` loads each row only once along the last axis but one.
            order[:-1] = sorted(order[:-1], key=self.window.__getitem__)
        return order


def _reversal(dtype: DType) -> Callable[..., np.ndarray]:
    """Turns minima into maxima and back, and cannot overflow."""
    return np.negative if dtype.kind == "f" else np.invert


@lru_cache(maxsize=64)
def _borders(length: int, pad: tuple[int, int], mode: str) -> list[tuple[slice, np.ndarray]]:
    """The ends of a padded line, and the positions in that line which they copy."""
    (before, after), (code,) = pad, padding_modes(mode, 1)
    return [
        (slice(before + end.start, before + end.stop), before + np.array([border_source(i, length, code) for i in end]))
        for end in (range(-before, 0), range(length, length + after))
        if end
    ]
