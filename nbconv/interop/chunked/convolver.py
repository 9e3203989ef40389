"""One set of weights as a linear map on Dask arrays, its transpose and its weight gradient."""

from collections.abc import Sequence
from typing import NamedTuple

from nbconv.core import lowering, tables
from nbconv.core.activation import NO_ACTIVATION, Activation
from nbconv.core.program import Array, Epilogue, Program
from nbconv.core.shapes import ConvGeometry, Shape
from nbconv.core.views import DType, View
from nbconv.dispatch import arrays
from nbconv.interop.chunked import axes
from nbconv.interop.chunked.grid import Builder, Grid, Job, by_channel
from nbconv.interop.chunked.resampling import Map, resampled, unchanged
from nbconv.ops.conv.convolver import Convolver
from nbconv.ops.windows import ConvSpec


def _geometry(job: Job, x: View, y: View) -> ConvGeometry:
    _, groups, *windows = job.rules
    return ConvGeometry(x.shape[0], groups, x.shape[1] // groups, y.shape[1] // groups, tuple(windows))


def _epilogue(bias: View | None, activation: Activation) -> Epilogue:
    return Epilogue(bias=bias[None] if bias and not bias.ndim else bias, activation=activation)


def _forward(program: Program, job: Job, y: View, x: View, w: View, bias: View | None) -> None:
    (spec, activation), x, y = job.settings, job.layout.view_in(x), job.layout.view_in(y)
    Convolver(program, w, spec).forward(_geometry(job, x, y), x, y, _epilogue(bias, activation))


def _input_gradient(program: Program, job: Job, dx: View, dy: View, w: View, bias: View | None) -> None:
    (spec, activation, conjugated), dy, dx = job.settings, job.layout.view_in(dy), job.layout.view_in(dx)
    convolver = Convolver(program, w, spec, conjugated=conjugated)
    convolver.input_gradient(_geometry(job, dx, dy), dy, dx, _epilogue(bias, activation))


def _weight_gradient(program: Program, job: Job, dw: View, x: View, dy: View) -> None:
    x, dy = job.layout.view_in(x), job.layout.view_in(dy)
    Convolver(program, dw, *job.settings).weight_gradient(_geometry(job, x, dy), x, dy, job.layout.view_in(dw))


def _bias_gradient(program: Program, job: Job, gradient: View, dy: View) -> None:
    lowering.bias_gradient(program, job.layout.view_in(dy), gradient)


def bias_gradient(builder: Builder, bias: Array, dy: Array) -> Array:
    grid = [axes.aligned(along) for along in builder.chunks(dy)]
    job = builder.job(_bias_gradient, arrays.floating(bias.dtype))
    return builder.summed("bias-gradient", job, bias.shape, grid, builder.reading(dy, grid))


def _sizes(blocks: Sequence[axes.Block]) -> Shape:
    return tuple(block.size for block in blocks)


class LazyConvolver(NamedTuple):
    """A task takes whole groups of channels. Where a method takes `chunks`, they are the result's spatial ones."""

    builder: Builder
    w: Array
    spec: ConvSpec
    geometry: ConvGeometry
    conjugated: bool = False

    def _forward_grid(self, x: Array, chunks: Sequence[Shape] | None = None) -> Grid:
        geometry, (batch, channels, *inputs) = self.geometry, self.builder.chunks(x)
        groups = axes.scaled(channels, geometry.groups, over=geometry.channels)
        chunks = chunks or [
            axes.scaled(along, axis.output_size, over=axis.stride)
            for along, axis in zip(inputs, geometry.axes, strict=True)
        ]
        spatial = [
            [axes.sliding(axis, block) for block in axes.ranges(along)]
            for axis, along in zip(geometry.axes, chunks, strict=True)
        ]
        return [axes.aligned(batch), axes.grouped(groups, geometry.channels, geometry.filters), *spatial]

    def forward(
        self,
        x: Array,
        dtype: DType,
        chunks: Sequence[Shape] | None = None,
        bias: Array | None = None,
        activation: Activation = NO_ACTIVATION,
    ) -> Array:
        builder, grid = self.builder, self._forward_grid(x, chunks)
        inputs = builder.reading(x, grid), by_channel(self.w, _sizes(grid[1])), by_channel(bias, _sizes(grid[1]))
        return builder.mapped("conv", builder.job(_forward, dtype, self.spec, activation), grid, *inputs)

    def weight_gradient(self, x: Array, dy: Array) -> Array:
        builder, grid = self.builder, self._forward_grid(x)
        inputs = builder.reading(x, grid), builder.reading(dy, [axes.aligned(_sizes(along)) for along in grid])
        job = builder.job(_weight_gradient, arrays.floating(self.w.dtype), self.spec)
        return builder.summed("weight-gradient", job, self.w.shape, grid, *inputs)

    def input_gradient(
        self,
        dy: Array,
        dtype: DType,
        chunks: Sequence[Shape] | None = None,
        bias: Array | None = None,
        activation: Activation = NO_ACTIVATION,
    ) -> Array:
        builder, geometry, (batch, filters, *outputs) = self.builder, self.geometry, self.builder.chunks(dy)
        if chunks is None:
            chunks = [
                axes.scaled(a, axis.input_size, axis.stride) for a, axis in zip(outputs, geometry.axes, strict=True)
            ]
        chunks = [axes.scaled(along, sum(along)) for along in chunks]
        if any(axis.reads_border for axis in geometry.axes):
            is_last = bias is None and not activation
            folded = self._folded(dy, dtype if is_last else builder.working(dtype), chunks)
            return builder.added([folded], dtype, bias, activation)
        groups = axes.scaled(filters, geometry.groups, over=geometry.filters)
        spatial = [
            [axes.spreading(axis, block) for block in axes.ranges(along)]
            for axis, along in zip(geometry.axes, chunks, strict=True)
        ]
        grid = [axes.aligned(batch), axes.grouped(groups, geometry.filters, geometry.channels), *spatial]
        w = by_channel(self.w, tuple(count * geometry.filters for count in groups))
        job = builder.job(_input_gradient, dtype, self.spec, activation, self.conjugated)
        return builder.mapped("transposed", job, grid, builder.reading(dy, grid), w, by_channel(bias, _sizes(grid[1])))

    def _folded(self, dy: Array, dtype: DType, chunks: Sequence[Shape]) -> Array:
        """Find the gradient of the padded input, and add its border to the elements that it copies."""
        windows, padded_chunks = list(self.geometry.axes), list(chunks)
        folds: list[Map] = [unchanged(axis.input_size) for axis in windows]
        for number, axis in enumerate(self.geometry.axes):
            if axis.reads_border:
                windows[number] = axis.unpadded
                padded_chunks[number] = axes.scaled((axis.before, *chunks[number]), axis.span)
                folds[number] = tables.padding(axis).transposed
        unpadded = self._replace(geometry=self.geometry._replace(axes=tuple(windows)))
        padded = unpadded.input_gradient(dy, self.builder.working(dtype), padded_chunks)
        return resampled(self.builder, padded, folds, dtype, chunks)
