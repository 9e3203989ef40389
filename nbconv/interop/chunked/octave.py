"""Octave convolution and its gradients on Dask arrays, as lazy pools, convolutions and sums."""

from collections.abc import Sequence
from typing import Any

from nbconv import arrays, tables
from nbconv.backend import Array
from nbconv.interop.chunked import axes
from nbconv.interop.chunked.convolver import LazyConvolver, bias_gradient
from nbconv.interop.chunked.grid import Builder
from nbconv.interop.chunked.operands import lazy, lazy_or_stand_in, optional, view, views
from nbconv.interop.chunked.resampling import Pool, resampled
from nbconv.ops.octave import OCTAVE_OPTIONS, OctaveGrads, OctaveWeights, checked_octave, named_weights
from nbconv.ops.octave_plan import BANDS, HIGH, INPUTS, LOW, OUTPUTS, Path, fit
from nbconv.ops.prepared import wants_relu
from nbconv.options import wanted_gradients
from nbconv.shapes import Axis, Shape, ceil_div


class _Layer:
    """A checked layer, fitted to its inputs."""

    def __init__(self, x_h: Array, x_l: Array | None, weights: OctaveWeights, options: dict[str, Any]) -> None:
        spec, _ = checked_octave(views(*weights), [options[name] for name in OCTAVE_OPTIONS])
        self.plan = fit(spec, *views(x_h, x_l))
        self.dtype = arrays.result_type(view(x_h), *views(x_l, *weights))
        self.builder = Builder(spec.layout, arrays.real_type(x_h.dtype))
        self.convolvers = {
            path.name: LazyConvolver(
                self.builder, getattr(weights, path.name), path.spec, self.plan.geometries[path.name]
            )
            for path in spec.paths
        }
        self._pyramids = [[x_h], [x_l]]

    def pooled(self, band: int, times: int) -> Array:
        levels = self._pyramids[band]
        while len(levels) <= times:
            pools = [Pool(Axis(n, ceil_div(n, 2), 2, 2)) for n in map(sum, self.builder.chunks(levels[-1])[2:])]
            levels.append(resampled(self.builder, levels[-1], pools, self.builder.working(levels[-1].dtype)))
        return levels[times]

    def _spatial_chunks(self, band: int, times: int = 0) -> Sequence[Shape]:
        return self.builder.chunks(self.pooled(band, times))[2:]

    def output(self, band: int, bias: Array | None, relu: bool) -> Array | None:
        builder, working, shape = self.builder, self.builder.working(self.dtype), self.plan.output_shapes[band]
        if shape is None:
            return None
        paths = [path for path in self.plan.paths if path.target == band]
        leading = (HIGH, 0) if paths[0].upsampled else (paths[0].source, paths[0].poolings)
        chunks = list(map(axes.scaled, self._spatial_chunks(*leading), shape[2:]))
        terms = []
        for path in paths:
            x, convolver = self.pooled(path.source, path.poolings), self.convolvers[path.name]
            term = convolver.forward(x, working, None if path.upsampled else chunks)
            terms.append(resampled(builder, term, self.plan.upsampling, working, chunks) if path.upsampled else term)
        return builder.added(terms, self.dtype, bias, relu)

    def arriving(self, path: Path, dy: Array) -> Array:
        """The gradient of the path's convolution, from that of its band."""
        if not path.upsampled:
            return dy
        maps = [taps.transposed for taps in self.plan.upsampling]
        chunks = list(map(axes.scaled, self._spatial_chunks(LOW), (taps.size for taps in maps)))
        return resampled(self.builder, dy, maps, self.builder.working(dy.dtype), chunks)

    def input_gradient(self, band: int, arriving: dict[str, Array]) -> Array:
        builder, x = self.builder, self.pooled(band, 0)
        paths, working = [path for path in self.plan.paths if path.source == band], builder.working(x.dtype)
        terms: list[Array] = []
        for level in reversed(range(max(path.poolings for path in paths) + 1)):
            chunks = [axes.scaled(along, sum(along)) for along in self._spatial_chunks(band, level)]
            if terms:
                unpooling = [tables.halving(sum(along)).transposed for along in chunks]
                terms = [resampled(builder, builder.added(terms, working), unpooling, working, chunks)]
            for path in paths:
                if path.poolings == level:
                    terms.append(self.convolvers[path.name].input_gradient(arriving[path.name], working, chunks))
        return builder.chunked_like(builder.added(terms, arrays.floating(x.dtype)), x)


def _lazy_weights(weights: Any) -> OctaveWeights:
    return OctaveWeights(*(optional(name, value) for name, value in named_weights(weights).items()))


def octave_conv(x_h: Any, x_l: Any, weights: Any, activation: str | None = None, **options: Any) -> tuple[Array, Array]:
    weights = _lazy_weights(weights)
    layer = _Layer(lazy("x_h", x_h), optional("x_l", x_l), weights, options)
    relu = wants_relu(activation, layer.dtype)
    return layer.output(HIGH, weights.bias_h, relu), layer.output(LOW, weights.bias_l, relu)


def octave_conv_backward(dy: Any, x_h: Any, x_l: Any, weights: Any, wrt: Any, **options: Any) -> OctaveGrads:
    wanted = wanted_gradients(wrt, OctaveGrads._fields)
    if not isinstance(dy, tuple | list) or len(dy) != 2:
        raise TypeError("dy must be the pair (dy_h, dy_l), with None for a band that the layer does not return")
    dys, weights = [optional(f"d{name}", band) for name, band in zip(OUTPUTS, dy, strict=True)], _lazy_weights(weights)
    for name, x in zip(INPUTS, (x_h, x_l), strict=True):
        arrays.require_values(name, x, "weights", wanted)
    x_h = lazy_or_stand_in("x_h", x_h, *dys, *weights)
    x_l = None if x_l is None else lazy_or_stand_in("x_l", x_l, *dys, *weights)
    layer = _Layer(x_h, x_l, weights, options)
    for name, given, shape in zip(OUTPUTS, views(*dys), layer.plan.output_shapes, strict=True):
        if shape:
            arrays.check_gradient(f"d{name}", given, layer.builder.layout.shape_out(shape), layer.dtype)
        elif given:
            raise ValueError(f"d{name} must be None, because the layer returns no {name}")

    arriving = {path.name: layer.arriving(path, dys[path.target]) for path in layer.plan.paths}
    dx_h = layer.input_gradient(HIGH, arriving) if "x_h" in wanted else None
    dx_l = layer.input_gradient(LOW, arriving) if "x_l" in wanted and x_l is not None else None
    if "weights" not in wanted:
        return OctaveGrads(dx_h, dx_l, None)
    kernels = {
        name: layer.convolvers[name].weight_gradient(layer.pooled(source, poolings), arriving[name])
        for name, source, _, poolings, _, _ in layer.plan.paths
    }
    biases = (
        None if bias is None else bias_gradient(layer.builder, bias, band)
        for bias, band in zip(weights[-2:], dys, strict=True)
    )
    return OctaveGrads(dx_h, dx_l, OctaveWeights(*map(kernels.get, BANDS), *biases))
