"""What the quick and the careful forward pass both know of a layer."""

from typing import NamedTuple

import numpy as np

from nbconv.core.program import Epilogue
from nbconv.core.shapes import ConvGeometry, Shape, ceil_div
from nbconv.core.views import DType, View
from nbconv.cpu.conv.fft.blocks import Blocks
from nbconv.cpu.conv.fft.sizes import transform_cycles
from nbconv.cpu.conv.fft.storing import Results, results_for
from nbconv.cpu.conv.fft.transform import Transform, transform_for
from nbconv.cpu.jit.records import Place, Record
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import operand, place

DOUBLE = np.dtype(np.float64)
SINGLE_RATIO = 1e7  # of a level's values, if float64 makes results for float32. They then keep all their digits.


class Part(NamedTuple):
    """Some filters of some groups, whose spectra are held at once."""

    geometry: ConvGeometry
    shape: Shape
    blocks: Blocks
    x: View
    weights: View  # only theirs
    out: View
    epilogue: Epilogue
    first_group: int
    first_filter: int  # within a group
    skips_zeros: bool
    direct_cycles: float  # for one filter; infinite if direct convolution may not take over


class Layer(Record):
    """A `Part`, for kernels."""

    blocks: Blocks
    transform: Transform
    x: Operand
    out: Results
    spectra: Place
    channels: int
    filters: int
    group_filters: int  # in the whole layer
    first_channel: int
    first_filter: int  # among the output's channels
    is_counting: bool
    skips_zeros: bool
    careful_transform_cycles: int  # there and back, in float64
    window_cycles: int  # for one output that is summed, or one value that is stamped


def layer_for(part: Part, spectra: View, real: DType) -> Layer:
    geometry, blocks = part.geometry, part.blocks
    row_vectors = ceil_div(blocks.tap_row_length, lanes_of(DOUBLE))
    return Layer(
        blocks=part.blocks,
        transform=transform_for(part.shape, real),
        x=operand(part.x, real),
        out=results_for(part.out, part.epilogue, real),
        spectra=place(spectra),
        channels=geometry.channels,
        filters=part.weights.shape[1],
        group_filters=geometry.filters,
        first_channel=part.first_group * geometry.channels,
        first_filter=part.first_group * geometry.filters + part.first_filter,
        is_counting=part.x.is_whole and part.weights.is_whole,
        skips_zeros=part.skips_zeros,
        careful_transform_cycles=int((geometry.channels + 1) * transform_cycles(blocks.size, DOUBLE)),
        window_cycles=geometry.channels * blocks.tap_row_count * (3 + 3 * row_vectors // 2),
    )
