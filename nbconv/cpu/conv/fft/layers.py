"""What the quick and the careful forward pass both know of a layer."""

from typing import NamedTuple

from nbconv.core.program import Epilogue
from nbconv.core.shapes import ConvGeometry, Shape
from nbconv.core.views import DType, View
from nbconv.cpu.conv.fft.blocks import Blocks
from nbconv.cpu.conv.fft.storing import Results, results_for
from nbconv.cpu.conv.fft.transform import Transform, transform_for
from nbconv.cpu.jit.records import Place, Record
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import operand, place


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


def layer_for(part: Part, spectra: View, real: DType) -> Layer:
    geometry = part.geometry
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
    )
