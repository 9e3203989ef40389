"""An octave layer as a sum of convolutions between a high and a low band, forward and backward.

Where two paths meet, one is computed first, at its own resolution, and the other adds it while
storing its result. So nothing is upsampled into a tensor of its own only to be added.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from nbconv import tables
from nbconv.backend import Backend
from nbconv.ops.convolver import Convolver
from nbconv.primitives import Addend, Array, DType, Epilogue, working_type
from nbconv.shapes import ConvGeometry, Shape, ceil_div
from nbconv.tables import Taps

HIGH, LOW = 0, 1
_TEMPORARY_BYTES = 16 << 20


class Path(NamedTuple):
    name: str
    source: int
    target: int
    poolings: int  # how often the source is halved first
    upsampled: bool  # whether the result is doubled afterwards
    convolver: Convolver


class Layer(NamedTuple):
    """Paths fitted to inputs of known shapes. Shapes and arrays here are `(N, C, *spatial)`, one for each band."""

    backend: Backend
    paths: list[Path]  # those that leave the high band come first
    geometries: dict[str, ConvGeometry]
    output_shapes: list[Shape | None]
    upsampling: list[Taps]
    channels_last: bool
    real: DType

    def batches(self) -> Iterator[slice]:
        """Runs of samples whose temporaries fit the budget; always at least one."""
        shapes = [geometry.input_shape for path, geometry in self._fitted() if path.poolings]
        shapes += [geometry.output_shape for path, geometry in self._fitted() if path.source == LOW]
        sample_bytes = sum(math.prod(shape[1:]) for shape in shapes) * self.real.itemsize
        samples = max(1, _TEMPORARY_BYTES // max(sample_bytes, 1))
        batch = self.geometries[self.paths[0].name].batch
        return (slice(start, start + samples) for start in range(0, max(batch, 1), samples))

    def _fitted(self) -> Iterator[tuple[Path, ConvGeometry]]:
        return ((path, self.geometries[path.name]) for path in self.paths)

    def geometry(self, path: Path, batch: int) -> ConvGeometry:
        return self.geometries[path.name]._replace(batch=batch)

    def temporary(self, shape: Shape, like: Array, channels_last: bool) -> Array:
        return self.backend.empty(shape, working_type(self.real, like), channels_last)

    def resampled(self, array: Array, taps: Sequence[Taps], out: Array | None = None) -> Array:
        if out is None:
            out = self.temporary((*array.shape[:2], *(axis.size for axis in taps)), array, self.channels_last)
        if len(array):
            self.backend.resample(array, taps, out, self.real)
        return out

    def addend(
        self, compute: Callable[[Array], None], shape: Shape, like: Array, taps: Sequence[Taps] | None
    ) -> Addend:
        array = self.temporary(shape, like, True)
        compute(array)
        return Addend(array, taps or [tables.identity(size) for size in shape[2:]])


def halved(sizes: Shape, times: int = 1) -> Shape:
    return tuple(ceil_div(size, 2**times) for size in sizes)


def _pooled_inputs(layer: Layer, inputs: Sequence[Array | None]) -> Callable[[Path], Array]:
    """What each path reads. Each pooling is done once, when first needed."""
    pyramids = [[x] for x in inputs]

    def read(path: Path) -> Array:
        levels: list[Array] = pyramids[path.source]
        while len(levels) <= path.poolings:
            levels.append(layer.resampled(levels[-1], [tables.halving(length) for length in levels[-1].shape[2:]]))
        return levels[path.poolings]

    return read


def forward(
    layer: Layer, inputs: Sequence[Array | None], outputs: Sequence[Array | None], epilogues: Sequence[Epilogue]
) -> None:
    read = _pooled_inputs(layer, inputs)
    for band, (out, epilogue) in enumerate(zip(outputs, epilogues, strict=True)):
        if out is None:
            continue
        main, *others = (path for path in layer.paths if path.target == band)
        for path in others:
            geometry = layer.geometry(path, len(out))
            compute = partial(path.convolver.forward, geometry, read(path), real=layer.real)
            addend = layer.addend(compute, geometry.output_shape, out, layer.upsampling if path.upsampled else None)
            epilogue = epilogue._replace(addend=addend)
        geometry = layer.geometry(main, len(out))
        if main.upsampled:
            # Upsampling keeps constants, so the bias can come before it; ReLU cannot.
            small = layer.temporary(geometry.output_shape, out, layer.channels_last)
            main.convolver.forward(geometry, read(main), small, layer.real, Epilogue(epilogue.bias))
            layer.resampled(small, layer.upsampling, out)
            if epilogue.relu:
                out.clip(0, None, out=out)
        else:
            main.convolver.forward(geometry, read(main), out, layer.real, epilogue)


def backward(
    layer: Layer,
    dys: Sequence[Array | None],
    inputs: Sequence[Array | None],
    dxs: Sequence[Array | None],
    weights: bool,
) -> dict[str, Array]:
    """Fill each of `dxs` that is not None; and if `weights`, return each path's weight gradient."""
    arriving: dict[str, Array] = {}
    for path in layer.paths:
        if weights or dxs[path.source] is not None:
            dy = dys[path.target]
            arriving[path.name] = (
                layer.resampled(dy, [taps.transposed for taps in layer.upsampling]) if path.upsampled else dy
            )
    for band, dx in enumerate(dxs):
        if dx is not None:
            _input_gradient(layer, [path for path in layer.paths if path.source == band], arriving, dx)
    if not weights:
        return {}
    read = _pooled_inputs(layer, inputs)
    return {
        path.name: path.convolver.weight_gradient(
            layer.geometry(path, len(arriving[path.name])), read(path), arriving[path.name], layer.real
        )
        for path in layer.paths
    }


def _input_gradient(layer: Layer, paths: list[Path], arriving: dict[str, Array], dx: Array) -> None:
    """Sum the paths that leave one band. The second, if any, is pooled as often as the first or once more."""

    def unpooling(level: int) -> list[Taps]:
        return [tables.halving(length).transposed for length in halved(dx.shape[2:], level)]

    main, *others = paths
    epilogue = Epilogue()
    for path in others:
        geometry = layer.geometry(path, len(dx))
        compute = partial(path.convolver.input_gradient, geometry, arriving[path.name], real=layer.real)
        taps = unpooling(main.poolings) if path.poolings > main.poolings else None
        epilogue = Epilogue(addend=layer.addend(compute, geometry.input_shape, dx, taps))
    geometry = layer.geometry(main, len(dx))
    total = layer.temporary(geometry.input_shape, dx, layer.channels_last) if main.poolings else dx
    main.convolver.input_gradient(geometry, arriving[main.name], total, layer.real, epilogue)
    for level in reversed(range(main.poolings)):
        total = layer.resampled(total, unpooling(level), None if level else dx)
