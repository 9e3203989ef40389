"""The weight gradient: the blocks' spectra are added up in float64, and restored once."""

from functools import partial

import numpy as np

from nbconv.core.shapes import ConvGeometry
from nbconv.core.views import View
from nbconv.cpu.conv.fft import guard
from nbconv.cpu.conv.fft.blocks import Block, Blocks, as_reals
from nbconv.cpu.runtime.steps import Steps

_MOST_LEVELS = 8
_BLOCKS_AHEAD = 4


def _product(blocks: Blocks, values: np.ndarray, dy: np.ndarray, block: Block) -> np.ndarray:
    """Of `(groups, channels, *shape)` and `(groups, filters, *sizes)`."""
    spectra = blocks.spectrum(blocks.placed(dy, blocks.outputs(block))).conj()
    return np.asarray(blocks.spectrum(values)[:, None] * spectra[:, :, None])


def _by_levels(blocks: Blocks, values: np.ndarray, dy: np.ndarray, block: Block) -> np.ndarray:
    """For one group whose windows differ in size. Each level leaves out the values too large for any of its windows.

    The result is NaN if there are too many levels.
    """
    magnitudes, ratio = np.abs(values[0]).max(0), guard.largest_ratio(blocks.real, blocks.real)
    peaks = guard.window_maxima(magnitudes, blocks.geometry.axes, dy.shape[2:])
    pending, sizes = peaks != 0, np.abs(dy[0]).reshape(dy.shape[1], -1).astype(np.float64)
    total: np.ndarray = np.zeros((), np.complex128)
    for _ in range(_MOST_LEVELS):
        ceiling = np.where(pending, peaks, 0).max()
        margins = (sizes * np.where(pending, peaks.astype(np.float64) * ratio - ceiling, 0).ravel()).sum(1)
        is_last = not (margins < 0).any()
        level = pending if is_last else pending & (peaks >= ceiling / ratio)
        total = total + _product(blocks, np.where(magnitudes > ceiling, 0, values), dy * level, block)
        if is_last:
            return np.asarray(total)
        pending &= ~level
    return np.asarray(total * np.nan)


def weight_gradient(steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View) -> None:
    """Raises the alarm if the result is not finite."""
    blocks, taps = Blocks(geometry, steps.real), [range(axis.kernel) for axis in geometry.axes]

    def correlate(x: np.ndarray, dy: np.ndarray, out: np.ndarray) -> bool:
        @np.errstate(all="ignore")
        def share(groups: slice, filters: slice, block: Block) -> tuple[np.ndarray, bool]:
            """And whether it has a negative factor."""
            values = blocks.inputs(x, block, groups)
            gradients = as_reals(blocks.outputs_in(dy, block, groups))[:, filters].astype(blocks.real, copy=False)
            lowest, top = guard.extremes(values)
            is_signed, least = (
                lowest.min() < 0 or gradients.min() < 0,
                top / guard.largest_ratio(blocks.real, blocks.real),
            )
            if not guard.faint_windows(values, least, geometry.axes, gradients.shape[2:], taps)[0].any():
                return _product(blocks, values, gradients, block), is_signed
            each = (_by_levels(blocks, *pair, block) for pair in zip(values[:, None], gradients[:, None], strict=True))
            return np.concatenate(list(each)), is_signed

        with np.errstate(all="ignore"):
            for groups, filters in blocks.parts():
                total, is_signed = np.zeros((), np.complex128), False
                for spectrum, has_negative in blocks.each(partial(share, groups, filters), _BLOCKS_AHEAD):
                    total, is_signed = total + spectrum, is_signed or has_negative
                gradient = blocks.restored(total, blocks.taps)
                if not np.isfinite(gradient).all():
                    return True
                out[groups, filters] = gradient if is_signed else np.maximum(gradient, 0)
        return False

    steps.in_python(correlate, x, dy, out)
