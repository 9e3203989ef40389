"""A Fourier transform of a real block, in place, for convolution only.

The block's first half is taken as the real plane of a complex block, and its second half as the imaginary plane. Along
the first axis, that is a polynomial's remainder after division by `x**n - i`. Multiplying two such remainders convolves
the real blocks, and differs from a cyclic convolution only in the sign of what wraps round. Overlap-save drops that.

Each stage splits a stretch into its remainders by smaller polynomials, so its factors are the same all along the
stretch. The spectrum comes out in a scrambled order, which a product does not mind. The stages go depth first: a *leaf*
is taken through its last stages, the product, and the first inverse stages, while it is in the first cache.
"""

import math
from functools import lru_cache

import numpy as np

from nbconv.core.shapes import Shape
from nbconv.core.views import DType
from nbconv.cpu.conv.fft.butterflies import Lanes, Stage, run_lanes, run_stage, times
from nbconv.cpu.jit.compiler import kernel, routine
from nbconv.cpu.jit.records import Reals, Record
from nbconv.cpu.jit.simd import lane_count, load, store, zeros
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.runtime.tasks import aligned_empty
from nbconv.cpu.tuning import TUNING

ROW_UNIT = 32  # A complex block's rows hold a multiple of so many elements, which fill two of the widest vectors.


class Transform(Record):
    half: int  # the elements in a plane
    stage_count: int
    stages: tuple[Stage, ...]
    lanes: Lanes
    leaf: int
    parts: int  # into which the first stage splits the block, if threads may then take one each; or else 1
    # `[part, piece of the real block, real or imaginary]`. The pieces, times these, add up to the first stage's result.
    shares: Reals


def _radices(length: int) -> list[int]:
    """The even ones come last."""
    found = []
    for radix in (4, 2, 3, 5):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    assert length == 1
    return found[::-1]


def _phases(turns: np.ndarray, axis: int, real: DType) -> np.ndarray:
    """`exp(2j * pi * turns)`, with its two parts along a new axis."""
    angles = 2 * np.pi * (turns - np.rint(turns))
    parts = np.stack([np.cos(angles), np.sin(angles)], axis)
    table = aligned_empty(parts.shape, real)
    table[...] = parts
    return table


@lru_cache(maxsize=4)
def transform_for(shape: Shape, real: DType) -> Transform:
    """The first length other than 1 is even, and is halved. Lengths have no prime factor over 5."""
    lanes, half = lanes_of(real), math.prod(shape) // 2
    lengths = [length for length in shape if length > 1]
    lengths[0] //= 2
    lengths[-1] //= lanes
    stages, size, first_turns = [], half, np.array([0.25])
    for axis, length in enumerate(lengths):
        turns = np.array([0.25 * (axis == 0)])  # A stretch is a remainder by `x**n - exp(2j * pi * turn)`.
        for radix in _radices(length):
            factors = _phases(np.outer(turns / radix, range(1, radix)), -1, real)
            stages.append(Stage(radix=radix, size=size, period=len(turns), factors=factors))
            turns, size = np.add.outer(turns, range(radix)).ravel() / radix, size // radix
            first_turns = turns if len(stages) == 1 else first_turns
    leaf = next(stage.size for stage in stages if 2 * stage.size * real.itemsize <= TUNING.caches.first // 2)
    first_turns = first_turns if leaf < half and lengths[0] > 1 else np.array([0.25])
    distances = 2 ** np.arange(4)[:, None]
    last = Lanes(
        period=len(turns),
        twists=_phases(np.outer(turns, range(lanes)) / lanes, 1, real),
        factors=_phases(np.arange(lanes) % distances / (2 * distances), 1, real),
    )
    return Transform(
        half=half,
        stage_count=len(stages),
        stages=tuple(stages),
        lanes=last,
        leaf=leaf,
        parts=len(first_turns),
        shares=_phases(np.outer(first_turns, range(2 * len(first_turns))), -1, real),
    )


@routine
def descend(transform: Transform, block: Reals, start: int, first_stage: int) -> None:
    """Complete the spectrum in the leaf at `start`. The leaves before it must have had their turn."""
    im = block + transform.half
    for number in range(first_stage, transform.stage_count):
        stage = transform.stages[number]
        if start % stage.size == 0:
            run_stage(stage, block, im, start, max(stage.size, transform.leaf), True)
    run_lanes(transform.lanes, block, im, start, transform.leaf, True)


@kernel
def _ascend(transform: Transform, block: Reals, start: int) -> None:
    im, stop = block + transform.half, start + transform.leaf
    run_lanes(transform.lanes, block, im, start, transform.leaf, False)
    for number in range(transform.stage_count - 1, -1, -1):
        stage = transform.stages[number]
        if stop % stage.size == 0:
            count = max(stage.size, transform.leaf)
            run_stage(stage, block, im, stop - count, count, False)


@routine
def correlate(
    transform: Transform, blocks: Reals, channels: int, pitch: int, are_spectra: bool, spectra: Reals, target: Reals
) -> None:
    """Add up each channel's correlation with the kernel whose spectrum is given, times the size of a plane.

    The blocks become spectra, unless they are already. `target` may be the first of them.
    """
    half = transform.half
    for start in range(0, half, transform.leaf):
        for c in range(0 if are_spectra else channels):
            descend(transform, blocks + c * pitch, start, 0)
        for c in range(channels):
            block, spectrum = blocks + c * pitch, spectra + c * pitch
            for i in range(start, start + transform.leaf, lane_count(blocks)):
                conjugate = zeros(blocks) - load(spectrum + (half + i))
                re, im = times((load(block + i), load(block + (half + i))), load(spectrum + i), conjugate)
                store(target + i, re + load(target + i) if c else re)
                store(target + (half + i), im + load(target + (half + i)) if c else im)
        _ascend(transform, target, start)
