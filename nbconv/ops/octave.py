"""Octave convolution: its arguments, their checks, and its prepared layer."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv import arrays, options, tables
from nbconv.backend import host_backend
from nbconv.ops import octave_paths
from nbconv.ops.convolver import Convolver, as_gradient_of, bias_gradient, bias_values, intake_bias
from nbconv.ops.octave_paths import HIGH, LOW, Layer, Path, halved
from nbconv.ops.prepared import PreparedLayer, snapshot, wants_relu
from nbconv.ops.windows import ConvSpec
from nbconv.options import Padding, PerAxis
from nbconv.primitives import Array, DType, Epilogue
from nbconv.shapes import Shape

_BANDS = {"hh": (HIGH, HIGH), "hl": (HIGH, LOW), "lh": (LOW, HIGH), "ll": (LOW, LOW)}
_UPSAMPLINGS = {"nearest": tables.nearest_doubling, "linear": tables.linear_doubling}
_INPUTS, _OUTPUTS, _BIASES = ("x_h", "x_l"), ("y_h", "y_l"), ("bias_h", "bias_l")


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
        kernels = (w[outputs[target], inputs[source]] for source, target in _BANDS.values())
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

    def __init__(
        self,
        weights: OctaveWeights,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any,
        padding_mode: Any,
        upsample: Any,
        layout: Any,
        algorithm: Any,
    ) -> None:
        _check_type(weights)
        if weights.hh is None and weights.hl is None:
            raise ValueError("no path reads x_h: weights needs hh or hl")
        if options.is_sequence(groups) and len(groups) != len(_BANDS):
            raise ValueError(f"groups must be one integer, or four in the order hh, hl, lh, ll; got {groups!r}")
        self.groups = options.per_axis("groups", groups, len(_BANDS), most=None)
        self.backend, self.layout = host_backend(), options.layout_named(layout)
        self.upsample = options.choice("upsample", upsample, _UPSAMPLINGS)

        convolvers = {}
        for name, kernel, count in zip(_BANDS, weights, self.groups, strict=False):
            if kernel is not None:
                w = arrays.intake(f"weights.{name}", kernel)
                spec = ConvSpec.parse(
                    f"weights.{name}", w.shape, 1, padding, dilation, count, padding_mode, layout, algorithm
                )
                convolvers[name] = Convolver(self.backend, w, spec)
        strides = set(options.per_axis("stride", stride, len(spec.window.kernel)))
        if strides not in ({1}, {2}):
            raise ValueError(f"stride must be 1 or 2, and the same on every axis; got {stride!r}")
        self.stride = strides.pop()

        self.paths = []
        for name, convolver in convolvers.items():
            source, target = _BANDS[name]
            levels_down = self.stride - 1 + target - source
            self.paths.append(Path(name, source, target, max(levels_down, 0), levels_down < 0, convolver))
        self.biases = [self._intake_bias(band, bias) for band, bias in enumerate(weights[-2:])]

    def _intake_bias(self, band: int, bias: Array | None) -> Array | None:
        filters = {path.name: path.convolver.spec.filters for path in self.paths if path.target == band}
        if len(set(filters.values())) > 1:
            raise ValueError(f"the paths to {_OUTPUTS[band]} must have the same number of filters, got {filters}")
        if bias is not None and not filters:
            raise ValueError(f"weights.{_BIASES[band]} is given, but no path leads to {_OUTPUTS[band]}")
        return intake_bias(f"weights.{_BIASES[band]}", bias, max(filters.values(), default=0), self.layout)

    def result_type(self, data: DType, *others: Array | None) -> DType:
        return arrays.result_type(data, *others, *self.biases, *(path.convolver.w for path in self.paths))

    def fit(self, inputs: Sequence[Any]) -> Layer:
        """Check the inputs' shapes, and work out every path's geometry."""
        layout, geometries = self.layout, {}
        if inputs[LOW] is not None and all(path.source == HIGH for path in self.paths):
            raise ValueError("x_l is given, but no path reads it; give weights.lh or weights.ll, or pass None")
        for path in self.paths:
            name, x, spec = _INPUTS[path.source], inputs[path.source], path.convolver.spec
            if x is None:
                raise ValueError(f"weights.{path.name} is given, but {name} is None")
            spec.check_input(name, x.shape, spec.groups * spec.group_channels)
            shape, high = layout.shape_in(x.shape), layout.shape_in(inputs[HIGH].shape)
            if path.source == LOW and shape != (fitting := (high[0], shape[1], *halved(high[2:]))):
                raise ValueError(
                    f"x_l must have the batch of x_h and half its size, rounded up: {layout.shape_out(fitting)}; got {x.shape}"
                )
            pooled = layout.shape_out((*shape[:2], *halved(shape[2:], path.poolings)))
            geometries[path.name] = spec.geometry(f"pooled {name}" if path.poolings else name, pooled)

        shapes: list[Shape | None] = [None, None]
        upsampling = []
        for path in self.paths:
            made = geometries[path.name].output_shape
            shape = shapes[path.target] or made
            if path.upsampled and not shapes[path.target]:
                window = path.convolver.spec.window
                shape = (*made[:2], *(window.axis("x_h", i, length).size for i, length in enumerate(high[2:])))
            if made[2:] != halved(shape[2:], path.upsampled):
                raise ValueError(
                    f"with this padding, weights.{path.name} gives size {made[2:]}, but {_OUTPUTS[path.target]} needs "
                    f'{halved(shape[2:], path.upsampled)} from it; use padding="same"'
                )
            shapes[path.target] = shape
            if path.upsampled:
                upsampling = [_UPSAMPLINGS[self.upsample](size) for size in shape[2:]]
        real = arrays.real_type(inputs[HIGH].dtype)
        return Layer(self.backend, self.paths, geometries, shapes, upsampling, layout.channels_last, real)

    def views(self, bands: Iterable[Array | None], batch: slice = slice(None)) -> list[Array | None]:
        return [None if band is None else self.layout.view_in(band)[batch] for band in bands]

    def empty(self, shape: Shape | None, dtype: DType) -> Array | None:
        return None if shape is None else arrays.result_array(self.backend, self.layout, shape, dtype)[0]

    def __call__(self, x_h: Array, x_l: Array | None, activation: str | None) -> tuple[Array, Array]:
        inputs = arrays.intake("x_h", x_h), None if x_l is None else arrays.intake("x_l", x_l)
        layer, dtype = self.fit(inputs), self.result_type(inputs[HIGH].dtype, inputs[LOW])
        relu = wants_relu(activation, dtype)
        y_h, y_l = outputs = [self.empty(shape, dtype) for shape in layer.output_shapes]
        epilogues = [
            Epilogue(bias_values(bias, y, layer.real), None, relu) for bias, y in zip(self.biases, outputs, strict=True)
        ]
        for batch in layer.batches():
            octave_paths.forward(layer, self.views(inputs, batch), self.views(outputs, batch), epilogues)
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
    return [None if band is None else arrays.intake(f"d{name}", band) for name, band in zip(_OUTPUTS, dy, strict=True)]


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
    dys, order = _intake_gradients(dy), octave.layout
    implied = octave.result_type(next(band.dtype for band in dys if band is not None), *dys)
    needed_for = "weights" if "weights" in wanted else None
    inputs = [
        arrays.intake_or_outline("x_h", x_h, implied, needed_for),
        None if x_l is None else arrays.intake_or_outline("x_l", x_l, implied, needed_for),
    ]
    layer = octave.fit(inputs)
    for name, band, shape in zip(_OUTPUTS, dys, layer.output_shapes, strict=True):
        if (band is None) != (shape is None):
            raise ValueError(f"d{name} must be None exactly when the layer returns no {name}")
        if shape is not None:
            arrays.check_gradient(f"d{name}", band, order.shape_out(shape), octave.result_type(layer.real, *inputs))

    dxs = [
        octave.empty(order.shape_in(x.shape), arrays.floating(x.dtype)) if x is not None and name in wanted else None
        for name, x in zip(_INPUTS, inputs, strict=True)
    ]
    totals: dict[str, Array] = {}
    for batch in layer.batches():
        xs = octave.views(inputs, batch) if needed_for else []
        for name, part in octave_paths.backward(
            layer, octave.views(dys, batch), xs, octave.views(dxs, batch), bool(needed_for)
        ).items():
            totals[name] = (
                np.add(totals[name], part, dtype=np.result_type(part, np.float64)) if name in totals else part
            )
    if not needed_for:
        return OctaveGrads(dxs[HIGH], dxs[LOW], None)
    gradients = dict.fromkeys(OctaveWeights._fields)
    gradients |= {path.name: as_gradient_of(path.convolver.w, totals[path.name]) for path in layer.paths}
    for name, bias, band in zip(_BIASES, octave.biases, octave.views(dys), strict=True):
        if bias is not None:
            gradients[name] = as_gradient_of(bias, bias_gradient(octave.backend, band, layer.real))
    return OctaveGrads(dxs[HIGH], dxs[LOW], OctaveWeights(**gradients))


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
        self._octave = octave = _Octave(
            weights, stride, padding, dilation, groups, padding_mode, upsample, layout, algorithm
        )
        own = {"weights": weights, "stride": octave.stride, "groups": octave.groups, "upsample": str(upsample)}
        super().__init__(activation, octave.paths[0].convolver.spec.plain() | own)

    def __call__(self, x_h: Array, x_l: Array | None = None) -> tuple[Array, Array]:
        return self._octave(x_h, x_l, self._activation)
