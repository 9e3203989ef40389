"""Octave convolution: its arguments, their checks, and its prepared layer."""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv import arrays, options
from nbconv.backend import host_backend
from nbconv.ops.convolver import Convolver, as_gradient_of, bias_gradient, bias_values, intake_bias
from nbconv.ops.octave_paths import Bands, OctavePass
from nbconv.ops.octave_plan import BANDS, HIGH, INPUTS, LOW, OUTPUTS, OctavePlan, OctaveSpec, fit
from nbconv.ops.prepared import PreparedLayer, snapshot, wants_relu
from nbconv.options import Padding, PerAxis
from nbconv.primitives import Array, DType, is_complex
from nbconv.shapes import Shape

_BIASES = ("bias_h", "bias_l")


class OctaveWeights(NamedTuple):
    """The kernels of an octave layer's four paths (`hl` leads from high to low), and its two biases."""

    hh: Array | None
    hl: Array | None = None
    lh: Array | None = None
    ll: Array | None = None
    bias_h: Array | None = None
    bias_l: Array | None = None

    @classmethod
    def split(
        cls,
        w: Array,
        bias: Array | None = None,
        *,
        alpha_in: float = 0.5,
        alpha_out: float = 0.5,
        layout: str = "channels_first",
    ) -> "OctaveWeights":
        """Copy one ungrouped kernel into four. The low band gets the last `int(alpha * channels)` channels."""
        order, w = options.layout_named(layout), arrays.intake("w", w)
        order.rank_of("w", w.shape)
        w = order.view_in(w)
        bias = intake_bias("bias", bias, len(w), order)
        inputs, outputs = _bands("alpha_in", alpha_in, w.shape[1]), _bands("alpha_out", alpha_out, w.shape[0])
        if alpha_in == 1:
            raise ValueError("alpha_in must be below 1: an octave layer always has a high-frequency input")
        kernels = (w[outputs[target], inputs[source]] for source, target in BANDS.values())
        biases = (None if bias is None else bias.reshape(-1)[band] for band in outputs)
        parts = *(order.view_out(kernel) if kernel.size else None for kernel in kernels), *biases
        return cls(*(None if part is None or not part.size else part.copy() for part in parts))


class OctaveGrads(NamedTuple):
    """The gradient of each argument; None for what is absent, or left out of `wrt`."""

    x_h: Array | None
    x_l: Array | None
    weights: OctaveWeights | None


def _bands(name: str, alpha: Any, channels: int) -> tuple[slice, slice]:
    if not isinstance(alpha, numbers.Real):
        raise TypeError(f"{name} must be a number, got {alpha!r}")
    if not 0 <= float(alpha) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {alpha}")
    high = channels - int(float(alpha) * channels)
    return slice(high), slice(high, None)


def _check_type(weights: Any) -> None:
    if not isinstance(weights, OctaveWeights):
        raise TypeError(f"weights must be an OctaveWeights, got {type(weights).__name__}; see OctaveWeights.split")


class _Octave:
    """Checked weights and options."""

    def __init__(self, weights: OctaveWeights, *settings: Any) -> None:
        _check_type(weights)
        kernels = {
            name: arrays.intake(f"weights.{name}", w) for name, w in zip(BANDS, weights, strict=False) if w is not None
        }
        self.spec = OctaveSpec.parse(
            tuple(kernels[name].shape if name in kernels else None for name in BANDS), *settings
        )
        self.backend, self.layout = host_backend(), self.spec.layout
        self.convolvers = {
            path.name: Convolver(self.backend, kernels[path.name], path.spec) for path in self.spec.paths
        }
        self.biases = []
        for name, bias, filters, output in zip(_BIASES, weights[-2:], self.spec.filters, OUTPUTS, strict=True):
            if bias is not None and not filters:
                raise ValueError(f"weights.{name} is given, but no path leads to {output}")
            self.biases.append(intake_bias(f"weights.{name}", bias, filters, self.layout))
        self.complex_weight = next(filter(is_complex, [*kernels.values(), *self.biases]), None)

    def fit(self, x_h: Array, x_l: Array | None) -> OctavePlan:
        return fit(self.spec, x_h.shape, None if x_l is None else x_l.shape)

    def empty(self, shape: Shape | None, dtype: DType) -> Array | None:
        return None if shape is None else arrays.result_array(self.backend, self.layout, shape, dtype)[0]

    def passes(
        self, plan: OctavePlan, inputs: Bands, real: DType, *others: Bands
    ) -> Iterator[tuple[OctavePass, list[Bands]]]:
        """Take the batch a few samples at a time, with the matching views of the other pairs of bands."""
        batch = plan.geometries[plan.paths[0].name].batch
        for start in range(0, max(batch, 1), plan.samples):
            pairs = [inputs, *others]
            part = plan
            if batch > plan.samples:
                pairs = [
                    [None if band is None else band[start : start + plan.samples] for band in pair] for pair in pairs
                ]
                part = self.fit(*pairs[0])
            views: list[Bands] = [
                [None if band is None else self.layout.view_in(band) for band in pair] for pair in pairs
            ]
            yield OctavePass(self.backend, part, self.convolvers, views[0], real), views[1:]

    def __call__(self, x_h: Array, x_l: Array | None, activation: str | None) -> tuple[Array, Array]:
        x_h, x_l = arrays.intake("x_h", x_h), None if x_l is None else arrays.intake("x_l", x_l)
        plan, real = self.fit(x_h, x_l), arrays.real_type(x_h.dtype)
        dtype = arrays.result_type(x_h.dtype, x_l, self.complex_weight)
        relu = wants_relu(activation, dtype)
        y_h, y_l = (self.empty(shape, dtype) for shape in plan.output_shapes)
        for one_pass, (outputs,) in self.passes(plan, (x_h, x_l), real, (y_h, y_l)):
            for band, out in enumerate(outputs):
                if out is not None:
                    one_pass.forward(band, out, bias_values(self.biases[band], out, real), relu)
        return y_h, y_l


def octave_conv(
    x_h: Array,
    x_l: Array | None,
    weights: OctaveWeights,
    *,
    stride: PerAxis = 1,
    padding: Padding = "same",
    dilation: PerAxis = 1,
    groups: int | Sequence[int] = 1,
    padding_mode: str | Sequence[str] = "zeros",
    upsample: str = "nearest",
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> tuple[Array, Array]:
    """Convolve a high band `x_h` and a low band `x_l` of half its size, rounded up. Returns `(y_h, y_l)`.

    With `P` the average of pairs along each axis, and `U` upsampling::

        stride 1    y_h = hh(x_h) + U(lh(x_l)) + bias_h     y_l = hl(P(x_h)) + ll(x_l) + bias_l
        stride 2    y_h = hh(P(x_h)) + lh(x_l) + bias_h     y_l = hl(P(P(x_h))) + ll(P(x_l)) + bias_l

    A path whose weight is None is absent. `x_l` is None in a first layer, and `y_l` in a last one.

    Args:
        groups: One integer, or four in the order `hh, hl, lh, ll`.
        upsample: "nearest", or "linear" with aligned corners.
        padding, dilation, padding_mode, layout, algorithm: As for `conv`, applied to each path.
    """
    return _Octave(weights, stride, padding, dilation, groups, padding_mode, upsample, layout, algorithm)(
        x_h, x_l, None
    )


def _intake_gradients(dy: Any) -> list[Array | None]:
    if not isinstance(dy, tuple | list) or len(dy) != 2:
        raise TypeError("dy must be the pair (dy_h, dy_l), with None for a band that the layer does not return")
    if dy[HIGH] is None and dy[LOW] is None:
        raise ValueError("dy_h and dy_l are both None; pass the gradient of each band that the layer returns")
    return [None if band is None else arrays.intake(f"d{name}", band) for name, band in zip(OUTPUTS, dy, strict=True)]


def octave_conv_backward(
    dy: Sequence[Array | None],
    x_h: Array,
    x_l: Array | None,
    weights: OctaveWeights,
    *,
    stride: PerAxis = 1,
    padding: Padding = "same",
    dilation: PerAxis = 1,
    groups: int | Sequence[int] = 1,
    padding_mode: str | Sequence[str] = "zeros",
    upsample: str = "nearest",
    layout: str = "channels_first",
    algorithm: str = "auto",
    wrt: str | Iterable[str] = ("x_h", "x_l", "weights"),
) -> OctaveGrads:
    """The gradients of `octave_conv`, given `dy = (dy_h, dy_l)` and the same arguments.

    `wrt` names the gradients to compute. If "weights" is not among them, `x_h` and `x_l` may be shape tuples.
    """
    wanted = options.wanted_gradients(wrt, OctaveGrads._fields)
    octave = _Octave(weights, stride, padding, dilation, groups, padding_mode, upsample, layout, algorithm)
    dys, order, for_weights = _intake_gradients(dy), octave.layout, "weights" in wanted
    implied = arrays.result_type(next(band.dtype for band in dys if band is not None), *dys, octave.complex_weight)
    x_h = arrays.intake_or_outline("x_h", x_h, implied, "weights" if for_weights else None)
    x_l = None if x_l is None else arrays.intake_or_outline("x_l", x_l, implied, "weights" if for_weights else None)
    plan, real = octave.fit(x_h, x_l), arrays.real_type(x_h.dtype)
    dtype = arrays.result_type(x_h.dtype, x_l, octave.complex_weight)
    for name, band, shape in zip(OUTPUTS, dys, plan.output_shapes, strict=True):
        if (band is None) != (shape is None):
            raise ValueError(f"d{name} must be None exactly when the layer returns no {name}")
        if shape is not None:
            arrays.check_gradient(f"d{name}", band, order.shape_out(shape), dtype)

    dx_h, dx_l = (
        octave.empty(order.shape_in(x.shape), arrays.floating(x.dtype)) if x is not None and name in wanted else None
        for name, x in zip(INPUTS, (x_h, x_l), strict=True)
    )
    sums: dict[str, Array] = {}
    for one_pass, (dy_views, dx_views) in octave.passes(plan, (x_h, x_l), real, dys, (dx_h, dx_l)):
        for name, part in one_pass.backward(dy_views, dx_views, for_weights).items():
            sums[name] = np.add(sums[name], part, dtype=np.result_type(part, np.float64)) if name in sums else part
    if not for_weights:
        return OctaveGrads(dx_h, dx_l, None)
    kernels = (as_gradient_of(octave.convolvers[name].w, sums[name]) if name in sums else None for name in BANDS)
    biases = (
        None if bias is None else as_gradient_of(bias, bias_gradient(octave.backend, order.view_in(band), real))
        for bias, band in zip(octave.biases, dys, strict=True)
    )
    return OctaveGrads(dx_h, dx_l, OctaveWeights(*kernels, *biases))


class OctaveConv(PreparedLayer):
    """`octave_conv` with fixed weights, which are copied now and packed once. Call it as `layer(x_h, x_l)`.

    `activation="relu"` is applied to both bands as they are stored. A layer takes inputs of any
    size, can be pickled, and can be shared between threads.
    """

    def __init__(
        self,
        weights: OctaveWeights,
        *,
        activation: str | None = None,
        stride: PerAxis = 1,
        padding: Padding = "same",
        dilation: PerAxis = 1,
        groups: int | Sequence[int] = 1,
        padding_mode: str | Sequence[str] = "zeros",
        upsample: str = "nearest",
        layout: str = "channels_first",
        algorithm: str = "auto",
    ) -> None:
        _check_type(weights)
        weights = OctaveWeights(*(snapshot(f"weights.{name}", part) for name, part in weights._asdict().items()))
        self._octave = _Octave(weights, stride, padding, dilation, groups, padding_mode, upsample, layout, algorithm)
        super().__init__(activation, {"weights": weights, **self._octave.spec.plain()})

    def __call__(self, x_h: Array, x_l: Array | None = None) -> tuple[Array, Array]:
        return self._octave(x_h, x_l, self._activation)
