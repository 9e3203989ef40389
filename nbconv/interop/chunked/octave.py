"""Octave convolution and its gradients on Dask arrays, as lazy pools, convolutions and sums."""

from collections.abc import Sequence
from typing import Any

from nbconv.core.activation import Activation
from nbconv.core.program import Array
from nbconv.core.shapes import Axis, Shape, ceil_div
from nbconv.core.tables import Taps
from nbconv.dispatch import arrays
from nbconv.dispatch.options import wanted_gradients
from nbconv.interop.chunked import axes
from nbconv.interop.chunked.convolver import LazyConvolver, bias_gradient
from nbconv.interop.chunked.grid import Builder
from nbconv.interop.chunked.operands import lazy, lazy_or_stand_in, optional, view, views
from nbconv.interop.chunked.resampling import resampled
from nbconv.ops.octave.graph import OctaveGraph
from nbconv.ops.octave.layer import (
    OCTAVE_OPTIONS,
    OctaveGrads,
    OctaveWeights,
    check_residuals,
    checked_octave,
    checked_pair,
    named_weights,
)
from nbconv.ops.octave.plan import BANDS, HIGH, INPUTS, LOW, OUTPUTS, Path, fit
from nbconv.ops.pooling.windows import Pool
from nbconv.ops.prepared import checked_activation


class _Layer(OctaveGraph[Array]):
    """A checked layer, fitted to its inputs."""

    def __init__(
        self, x_h: Array, x_l: Array | None, weights: OctaveWeights, options: dict[str, Any], *factors: Array | None
    ) -> None:
        """If the `factors` are all integers, sums are exact."""
        spec, _ = checked_octave(views(*weights), {name: options[name] for name in OCTAVE_OPTIONS})
        spec = spec.exact_if_whole(*views(*factors))
        super().__init__(fit(spec, *views(x_h, x_l)), {HIGH: x_h, LOW: x_l})
        self.dtype = arrays.result_type(view(x_h), *views(x_l, *weights))
        self.builder = Builder(spec.layout, arrays.real_type(x_h.dtype))
        self.convolvers = {
            path.name: LazyConvolver(
                self.builder, getattr(weights, path.name), path.spec, self.plan.geometries[path.name]
            )
            for path in spec.paths
        }

    def halve(self, x: Array) -> Array:
        pools = [Pool(Axis(n, ceil_div(n, 2), 2, 2)) for n in map(sum, self.builder.chunks(x)[2:])]
        return resampled(self.builder, x, pools, self.builder.working(x.dtype))

    def _chunks(self, band: int, level: int, sizes: Sequence[int]) -> list[Shape]:
        """For an array of these spatial sizes that goes with a level of a band's pyramid."""
        return list(map(axes.scaled, self.builder.chunks(self.pooled(band, level))[2:], sizes))

    def resample(self, x: Array, taps: Sequence[Taps], band: int, level: int) -> Array:
        chunks = self._chunks(band, level, [axis.output_size for axis in taps])
        return resampled(self.builder, x, taps, self.builder.working(x.dtype), chunks)

    def path_gradient(
        self, path: Path, dy: Array, plus: tuple[Array, Sequence[Taps] | None] | None, is_last: bool
    ) -> Array:
        working, level = self.builder.working(self.pooled(path.source, 0).dtype), (path.source, path.poolings)
        chunks = self._chunks(*level, self.plan.geometries[path.name].input_shape[2:])
        terms = [self.convolvers[path.name].input_gradient(dy, working, chunks)]
        if plus:
            term, taps = plus
            terms.append(self.resample(term, taps, *level) if taps else term)
        return self.builder.added(terms, working)

    def output(self, band: int, bias: Array | None, residual: Array | None, activation: Activation) -> Array | None:
        builder, working, shape = self.builder, self.builder.working(self.dtype), self.plan.output_shapes[band]
        if shape is None:
            return None
        paths = [path for path in self.plan.paths if path.target == band]
        leading = (HIGH, 0) if paths[0].upsampled else (paths[0].source, paths[0].poolings)
        chunks = self._chunks(*leading, shape[2:])
        terms = []
        for path in paths:
            x, convolver = self.path_input(path), self.convolvers[path.name]
            term = convolver.forward(x, working, None if path.upsampled else chunks)
            terms.append(resampled(builder, term, self.plan.upsampling, working, chunks) if path.upsampled else term)
        return builder.added([*terms, *[residual] * (residual is not None)], self.dtype, bias, activation)

    def band_gradient(self, band: int, arriving: dict[str, Array]) -> Array:
        x, total = self.pooled(band, 0), self.input_gradient(band, arriving)
        return self.builder.chunked_like(self.builder.added([total], arrays.floating(x.dtype)), x)


def _lazy_weights(weights: Any) -> OctaveWeights:
    return OctaveWeights(*(optional(name, value) for name, value in named_weights(weights).items()))


def octave_conv(
    x_h: Any, x_l: Any, weights: Any, activation: Any = None, residual: Any = None, **options: Any
) -> tuple[Array, Array]:
    weights = _lazy_weights(weights)
    x_h, x_l = lazy("x_h", x_h), optional("x_l", x_l)
    layer = _Layer(x_h, x_l, weights, options, x_h, x_l, *weights[: len(BANDS)])
    applied = checked_activation(activation, layer.dtype)
    high, low = (
        optional("residual", band) for band in checked_pair("residual", [None] * 2 if residual is None else residual)
    )
    check_residuals(layer.plan, views(high, low), layer.dtype)
    return layer.output(HIGH, weights.bias_h, high, applied), layer.output(LOW, weights.bias_l, low, applied)


def octave_conv_backward(dy: Any, x_h: Any, x_l: Any, weights: Any, wrt: Any, **options: Any) -> OctaveGrads:
    wanted = wanted_gradients(wrt, OctaveGrads._fields)
    dys = [optional(f"d{name}", band) for name, band in zip(OUTPUTS, checked_pair("dy", dy), strict=True)]
    weights = _lazy_weights(weights)
    for name, x in zip(INPUTS, (x_h, x_l), strict=True):
        arrays.require_values(name, x, "weights", wanted)
    x_h = lazy_or_stand_in("x_h", x_h, *dys, *weights)
    x_l = None if x_l is None else lazy_or_stand_in("x_l", x_l, *dys, *weights)
    layer = _Layer(x_h, x_l, weights, options, *dys)
    layer.plan.check_gradients(views(*dys), layer.dtype)

    arriving = {path.name: layer.arriving(path, dict(enumerate(dys))) for path in layer.plan.paths}
    dx_h = layer.band_gradient(HIGH, arriving) if "x_h" in wanted else None
    dx_l = layer.band_gradient(LOW, arriving) if "x_l" in wanted and x_l is not None else None
    if "weights" not in wanted:
        return OctaveGrads(dx_h, dx_l, None)
    kernels = {
        path.name: layer.convolvers[path.name].weight_gradient(layer.path_input(path), arriving[path.name])
        for path in layer.plan.paths
    }
    biases = (
        None if bias is None else bias_gradient(layer.builder, bias, band)
        for bias, band in zip(weights[-2:], dys, strict=True)
    )
    return OctaveGrads(dx_h, dx_l, OctaveWeights(*map(kernels.get, BANDS), *biases))
