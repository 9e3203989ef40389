"""Octave convolution: its arguments, their checks, and its prepared layer."""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.core import tiling
from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array, Epilogue, Program
from nbconv.core.views import DType, View
from nbconv.dispatch import arrays, libraries, options
from nbconv.dispatch.calls import Options, call, views_of
from nbconv.dispatch.operators import define, run
from nbconv.dispatch.options import Padding, PerAxis
from nbconv.ops.conv.convolver import Convolver, bias_gradient, checked_bias
from nbconv.ops.descriptions import documented
from nbconv.ops.elementwise import copied
from nbconv.ops.octave import slabs
from nbconv.ops.octave.passes import Bands, OctavePass
from nbconv.ops.octave.plan import BANDS, INPUTS, OUTPUTS, OctavePlan, OctaveSpec, fit
from nbconv.ops.prepared import ActivationOption, PreparedLayer, checked_activation, checked_residual, snapshot

OCTAVE_OPTIONS = ("stride", "padding", "dilation", "groups", "padding_mode", "upsample", "layout", "algorithm")


class OctaveWeights(NamedTuple):
    """The kernels of an octave layer's four paths, and its two biases.

    A path whose kernel is None is absent. A first layer has no `lh` or `ll`, a last layer no `hl` or `ll`, and a
    depthwise layer no `hl` or `lh`.

    Attributes
    ----------
    hh, hl, lh, ll : array or None
        Weights as `conv` takes them. The first letter is the band that is read, so `hl` leads from high to low.
    bias_h, bias_l : array or None
        One value for each channel of that band of the result.

    See Also
    --------
    octave_conv, OctaveConv

    Examples
    --------
    >>> weights = nbconv.OctaveWeights(hh=np.ones((4, 3, 3, 3)), hl=np.ones((12, 3, 3, 3)))
    >>> [band.shape for band in nbconv.octave_conv(np.ones((1, 3, 8, 8)), None, weights)]
    [(1, 4, 8, 8), (1, 12, 4, 4)]
    """

    hh: Array | None
    hl: Array | None = None
    lh: Array | None = None
    ll: Array | None = None
    bias_h: Array | None = None
    bias_l: Array | None = None

    @classmethod
    @documented
    def split(
        cls,
        w: Array,
        bias: Array | None = None,
        *,
        alpha_in: float = 0.5,
        alpha_out: float = 0.5,
        layout: str = "channels_first",
    ) -> "OctaveWeights":
        """Cut the weights of an ordinary layer into those of an octave layer.

        The result is only a starting point, and must be trained again. It does not compute what `w` did, because the
        low band is filtered at half the resolution.

        Parameters
        ----------
        w : array
            The weights of a layer with one group.
        {bias}
        alpha_in, alpha_out : float, optional
            The low band gets the last `int(alpha * channels)` channels of the input and of the result. `alpha_in` is
            below 1. Use 0 for a side that has no low band.
        {layout}

        Returns
        -------
        OctaveWeights
            Copies of the parts.

        See Also
        --------
        nbconv.octave_conv

        Examples
        --------
        >>> nbconv.OctaveWeights.split(np.ones((16, 8, 3, 3)), alpha_out=0.25).hl.shape
        (4, 4, 3, 3)
        """
        order, w = options.layout_named(layout), arrays.sliceable("w", w)
        order.rank_of("w", w.shape)
        filters, channels = order.shape_in(tuple(w.shape))[:2]
        inputs, outputs = _bands("alpha_in", alpha_in, channels), _bands("alpha_out", alpha_out, filters)
        if alpha_in == 1:
            raise ValueError("alpha_in must be below 1: an octave layer always has a high-frequency input")
        if bias is not None:
            bias = arrays.sliceable("bias", bias)
            checked_bias("bias", View.contiguous(0, 0, tuple(bias.shape), np.dtype(bool)), filters, order)
            bias = bias if bias.ndim else bias[None]

        def kernel(source: int, target: int) -> Array | None:
            rows, columns = outputs[target], inputs[source]
            if rows.start == rows.stop or columns.start == columns.stop:
                return None
            whole = [slice(None)] * (w.ndim - 2)
            return w if order.bare else w[order.shape_out((rows, columns, *whole))]

        biases = (None if bias is None or band.start == band.stop else bias[band] for band in outputs)
        parts = *(kernel(*bands) for bands in BANDS.values()), *biases
        return cls(*(None if part is None else _copy_of(part) for part in parts))


class OctaveGrads(NamedTuple):
    """The gradients of an octave layer.

    A field is None if its argument was absent, or was left out of `wrt`.

    Attributes
    ----------
    x_h, x_l : array or None
        Those of the two bands.
    weights : OctaveWeights or None
        Those of the kernels and biases.

    See Also
    --------
    octave_conv_backward

    Examples
    --------
    >>> x, weights = np.ones((1, 1, 4)), nbconv.OctaveWeights(hh=np.ones((1, 1, 1)))
    >>> nbconv.octave_conv_backward((x, None), x, None, weights).weights.hh
    array([[[4.]]])
    """

    x_h: Array | None
    x_l: Array | None
    weights: OctaveWeights | None


def _bands(name: str, alpha: Any, channels: int) -> tuple[slice, slice]:
    if not isinstance(alpha, numbers.Real):
        raise TypeError(f"{name} must be a number, got {alpha!r}")
    if not 0 <= float(alpha) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {alpha}")
    high = channels - int(float(alpha) * channels)
    return slice(0, high), slice(high, channels)


def _copy_of(part: Array) -> Array:
    return copied(part) if isinstance(part, DeviceArray) else libraries.copy_of(part)


_WEIGHT_NAMES = [f"weights.{field}" for field in OctaveWeights._fields]


def named_weights(weights: OctaveWeights) -> dict[str, Array | None]:
    if not isinstance(weights, OctaveWeights):
        raise TypeError(f"weights must be an OctaveWeights, got {type(weights).__name__}; see OctaveWeights.split")
    return dict(zip(_WEIGHT_NAMES, weights, strict=True))


def checked_pair(name: str, bands: Any) -> Sequence[Array | None]:
    if not isinstance(bands, tuple | list) or len(bands) != 2:
        raise TypeError(f"{name} must be the pair ({name}_h, {name}_l), with None for a band that has none")
    return bands


def checked_octave(weights: Sequence[View | None], settings: Options) -> tuple[OctaveSpec, list[View | None]]:
    """The layer, and its two biases."""
    spec = OctaveSpec.parse(tuple(w.shape if w else None for w in weights[: len(BANDS)]), **settings)
    biases = []
    for name, bias, filters, output in zip(_WEIGHT_NAMES[-2:], weights[-2:], spec.filters, OUTPUTS, strict=True):
        if bias and not filters:
            raise ValueError(f"{name} is given, but no path leads to {output}")
        biases.append(checked_bias(name, bias, filters, spec.layout))
    return spec, biases


def _passes(
    program: Program,
    spec: OctaveSpec,
    weights: Sequence[View | None],
    prepared: bool | str,
    *pairs: Sequence[View | None],
) -> Iterator[tuple[OctavePass, list[Bands]]]:
    """Take the batch a few samples at a time. `pairs` are the inputs, then other bands to cut to match."""
    kernels = dict(zip(BANDS, weights, strict=False))
    convolvers = {
        path.name: Convolver(program, arrays.required(path.name, kernels[path.name]), path.spec, prepared)
        for path in spec.paths
    }
    # A bare image has no batch axis to cut.
    extents = () if spec.layout.bare else (fit(spec, *pairs[0]).samples,)
    for views in tiling.slabs(program, extents, *(view for pair in pairs for view in pair)):
        parts = [views[start : start + 2] for start in range(0, len(views), 2)]
        inputs, *others = (
            {band: spec.layout.view_in(view) for band, view in enumerate(pair) if view} for pair in parts
        )
        for one_pass in slabs.passes(program, fit(spec, *parts[0]), convolvers, inputs):
            yield one_pass, others


def _plan_forward(
    program: Program,
    x_h: View,
    x_l: View | None,
    *views: View | None,
    prepared: bool | str = False,
    activation: ActivationOption = None,
    adds_to_out: Sequence[bool] = (False, False),
    **settings: Any,
) -> list[View | None]:
    """`views` are the weights, the two residuals and the two outs."""
    weights, extras = OctaveWeights(*views[: len(_WEIGHT_NAMES)]), views[len(_WEIGHT_NAMES) :]
    outs = extras[2:]
    residuals = [out if adds else given for given, out, adds in zip(extras[:2], outs, adds_to_out, strict=True)]
    spec, biases = checked_octave(weights, settings)
    spec, dtype = spec.exact_if_whole(x_h, x_l, *weights[: len(BANDS)]), arrays.result_type(x_h, x_l, *weights)
    plan = fit(spec, x_h, x_l)
    applied, ys = checked_activation(activation, dtype), []
    for name, shape, out in zip(OUTPUTS, plan.output_shapes, outs, strict=True):
        if out and not shape:
            raise ValueError(f"out must hold None for {name}, which the layer does not return")
        ys.append(arrays.result_or_out(program, out, spec.layout.shape_out(shape), dtype) if shape else None)
    check_residuals(plan, residuals, dtype)
    for one_pass, (outputs, added) in _passes(program, spec, weights, prepared, (x_h, x_l), ys, residuals):
        for band, out in outputs.items():
            one_pass.forward(band, out, Epilogue(residual=added.get(band), bias=biases[band], activation=applied))
    return ys


def check_residuals(plan: OctavePlan, residuals: Sequence[View | None], dtype: DType) -> None:
    for name, shape, residual in zip(OUTPUTS, plan.output_shapes, residuals, strict=True):
        if shape:
            checked_residual(
                f"the residual of {name}", residual, View.contiguous(0, 0, plan.layout.shape_out(shape), dtype)
            )
        elif residual:
            raise ValueError(f"residual must hold None for {name}, which the layer does not return")


def _plan_backward(
    program: Program,
    x_h: View,
    x_l: View | None,
    dy_h: View | None,
    dy_l: View | None,
    *views: View | None,
    wanted: Sequence[str],
    **settings: Any,
) -> list[View | None]:
    weights = OctaveWeights(*views)
    spec = checked_octave(weights, settings)[0].exact_if_whole(dy_h, dy_l)
    layout, dys, whole = spec.layout, (dy_h, dy_l), fit(spec, x_h, x_l)
    whole.check_gradients(dys, arrays.result_type(x_h, x_l, *weights))

    dxs = [
        arrays.gradient_for(program, x) if x and name in wanted else None
        for name, x in zip(INPUTS, (x_h, x_l), strict=True)
    ]
    kernels = {name: w for name, w in zip(BANDS, weights, strict=False) if w and "weights" in wanted}
    dws = {name: arrays.gradient_for(program, w) for name, w in kernels.items()}
    sums = {name: layout.view_in(dw) for name, dw in dws.items()}
    in_one_pass = 0 < whole.geometries[spec.paths[0].name].batch <= whole.samples and whole.slabs == 1

    def temporaries() -> dict[str, View]:
        return {name: program.temporary(layout.shape_in(w.shape), w.is_complex) for name, w in kernels.items()}

    parts = sums
    if not in_one_pass:
        sums, parts = temporaries(), temporaries()
        for total in sums.values():
            program.combine(total, [])
    for one_pass, (dy_bands, dx_bands) in _passes(program, spec, weights, False, (x_h, x_l), dys, dxs):
        one_pass.backward(dy_bands, dx_bands, parts)
        if not in_one_pass:
            for name, total in sums.items():
                program.combine(total, [(1, total), (1, parts[name])])
    if not in_one_pass:
        for name, total in sums.items():
            program.combine(layout.view_in(dws[name]), [(1, total)])
    biases = (
        bias_gradient(program, bias, layout.view_in(dy)) if bias and dy and kernels else None
        for bias, dy in zip((weights.bias_h, weights.bias_l), dys, strict=True)
    )
    return [*dxs, *map(dws.get, BANDS), *biases]


def _forward(x_h: Array, x_l: Array | None, weights: OctaveWeights, **settings: Any) -> tuple[Array, ...]:
    extras = dict.fromkeys(("residual_h", "residual_l", "out_h", "out_l"))
    return tuple(call(_plan_forward, {"x_h": x_h, "x_l": x_l, **named_weights(weights), **extras}, settings))


def _backward(dy: Any, x_h: Array, x_l: Array | None, weights: OctaveWeights, wrt: Any, **settings: Any) -> OctaveGrads:
    wanted = options.wanted_gradients(wrt, OctaveGrads._fields)
    dy_h, dy_l = checked_pair("dy", dy)
    operands = {"x_h": x_h, "x_l": x_l, "dy_h": dy_h, "dy_l": dy_l, **named_weights(weights)}
    for name in INPUTS:
        arrays.require_values(name, operands[name], "weights", wanted)
        operands[name] = arrays.array_or_stand_in(name, operands[name], *dy, *weights)
    dx_h, dx_l, *dws = call(_plan_backward, operands, settings | {"wanted": wanted})
    return OctaveGrads(dx_h, dx_l, OctaveWeights(*dws) if "weights" in wanted else None)


@documented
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
    """Convolve channels that are kept in two bands: some at full resolution, and the others at half.

    Four convolutions, the *paths*, lead from each band to each. With `P` the average of pairs along each axis, and `U`
    upsampling::

        stride 1    y_h = hh(x_h) + U(lh(x_l)) + bias_h     y_l = hl(P(x_h)) + ll(x_l) + bias_l
        stride 2    y_h = hh(P(x_h)) + lh(x_l) + bias_h     y_l = hl(P(P(x_h))) + ll(P(x_l)) + bias_l

    Parameters
    ----------
    x_h : array
        The high band, `(N, C, *spatial)`.
    x_l : array or None
        The low band, whose spatial lengths are half of those, rounded up. It is None in a first layer.
    weights : OctaveWeights
        The kernels of the paths, and the biases.
    stride : int, optional
        1, or 2 to halve both bands.
    {padding}
    {dilation}
    groups : int or sequence of four int, optional
        The number of groups in all paths, or in each of `hh, hl, lh, ll`.
    {padding_mode}
    upsample : {"nearest", "linear"}, optional
        How the low band is brought up to the high one: by repeating each element, or linearly with aligned corners.
    {layout}
    {algorithm}

    Returns
    -------
    y_h : array
        The high band of the result.
    y_l : array or None
        Its low band. It is None in a last layer, which has no path to it.

    See Also
    --------
    OctaveConv, OctaveWeights, octave_conv_backward, nbconv.nn.OctaveConv

    Examples
    --------
    >>> first = nbconv.OctaveWeights.split(np.ones((16, 3, 3, 3)), alpha_in=0)
    >>> high, low = nbconv.octave_conv(np.ones((2, 3, 21, 32)), None, first)
    >>> high.shape, low.shape
    ((2, 8, 21, 32), (2, 8, 11, 16))
    """
    result: tuple[Array, Array] = run(
        _OCTAVE_CONV, x_h, x_l, weights, stride, padding, dilation, groups, padding_mode, upsample, layout, algorithm
    )
    return result


@documented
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
    """The gradients of `octave_conv`, given the gradients of its two results.

    Parameters
    ----------
    dy : pair of arrays
        The gradients of `y_h` and `y_l`. The second is None in a last layer.
    x_h, x_l : array, tuple of int or None
        The forward call's bands. If the gradient of `weights` is not wanted, their shapes will do.
    weights, stride, padding, dilation, groups, padding_mode, upsample, layout, algorithm
        As in `octave_conv`.
    {wrt}

    Returns
    -------
    OctaveGrads
        The gradients of `x_h`, `x_l` and `weights`.

    See Also
    --------
    octave_conv, OctaveGrads

    Examples
    --------
    >>> first = nbconv.OctaveWeights.split(np.ones((16, 3, 3, 3)), alpha_in=0)
    >>> x = np.ones((2, 3, 8, 8))
    >>> gradients = nbconv.octave_conv_backward(nbconv.octave_conv(x, None, first), x, None, first)
    >>> gradients.x_h.shape, gradients.weights.hl.shape
    ((2, 3, 8, 8), (8, 3, 3, 3))
    """
    result: OctaveGrads = run(
        _OCTAVE_CONV_BACKWARD,
        dy,
        x_h,
        x_l,
        weights,
        stride,
        padding,
        dilation,
        groups,
        padding_mode,
        upsample,
        layout,
        algorithm,
        wrt,
    )
    return result


@documented
class OctaveConv(PreparedLayer):
    """An octave convolution with fixed weights, for running many times.

    The weights are copied now, and are packed for the kernels on first use. The layer then takes inputs of any size. It
    can be pickled, and threads may share it. It has no backward pass.

    Parameters
    ----------
    weights : OctaveWeights
        The kernels of the paths, and the biases.
    {activation}
    stride : int, optional
        1, or 2 to halve both bands.
    {padding}
    {dilation}
    groups : int or sequence of four int, optional
        The number of groups in all paths, or in each of `hh, hl, lh, ll`.
    {padding_mode}
    upsample : {"nearest", "linear"}, optional
        How the low band is brought up to the high one: by repeating each element, or linearly with aligned corners.
    {layout}
    {algorithm}

    See Also
    --------
    octave_conv, Conv

    Examples
    --------
    >>> layer = nbconv.OctaveConv(nbconv.OctaveWeights.split(np.ones((8, 4, 3, 3))), activation="relu")
    >>> [band.shape for band in layer(np.ones((1, 2, 10, 12)), np.ones((1, 2, 5, 6)))]
    [(1, 4, 10, 12), (1, 4, 5, 6)]
    """

    def __init__(
        self,
        weights: OctaveWeights,
        *,
        activation: ActivationOption = None,
        stride: PerAxis = 1,
        padding: Padding = "same",
        dilation: PerAxis = 1,
        groups: int | Sequence[int] = 1,
        padding_mode: str | Sequence[str] = "zeros",
        upsample: str = "nearest",
        layout: str = "channels_first",
        algorithm: str = "auto",
    ) -> None:
        self._weights = {name: None if w is None else snapshot(name, w) for name, w in named_weights(weights).items()}
        values = (stride, padding, dilation, groups, padding_mode, upsample, layout, algorithm)
        settings = dict(zip(OCTAVE_OPTIONS, values, strict=True))
        checked_octave(views_of(self._weights), settings)
        stored = {"weights": OctaveWeights(*self._weights.values())}
        super().__init__(stored, activation, settings)

    def __call__(
        self,
        x_h: Array,
        x_l: Array | None = None,
        *,
        residual: Sequence[Array | None] | None = None,
        out: Sequence[Array | None] | None = None,
    ) -> tuple[Array, Array]:
        """Compute both bands, add any residuals, and apply the activation.

        Parameters
        ----------
        x_h : array
            The high band, `(N, C, *spatial)`.
        x_l : array or None
            The low band, whose spatial lengths are half of those, rounded up. It is None in a first layer.
        residual, out : pair of arrays, optional
            As in a call of `Conv`, for the high band and the low one. Either may be None.

        Returns
        -------
        y_h, y_l : array
            The two bands. `y_l` is None in a last layer.

        See Also
        --------
        nbconv.octave_conv

        Examples
        --------
        >>> layer = nbconv.OctaveConv(nbconv.OctaveWeights(hh=np.full((1, 1, 1), 2.0)))
        >>> layer(np.ones((1, 1, 3)), residual=(np.ones((1, 1, 3)), None))
        (array([[[3., 3., 3.]]]), None)
        """
        result: tuple[Array, Array] = run(_LAYER, self, x_h, x_l, residual, out)
        return result


def _run_layer(self: OctaveConv, x_h: Array, x_l: Array | None, residual: Any, out: Any) -> tuple[Array, ...]:
    residual_h, residual_l = (None, None) if residual is None else checked_pair("residual", residual)
    out_h, out_l = (None, None) if out is None else checked_pair("out", out)
    in_place = arrays.same_elements(residual_h, out_h), arrays.same_elements(residual_l, out_l)
    operands = {
        "x_h": x_h,
        "x_l": x_l,
        **self._weights,
        "residual_h": None if in_place[0] else residual_h,
        "residual_l": None if in_place[1] else residual_l,
        "out_h": out_h,
        "out_l": out_l,
    }
    return tuple(call(_plan_forward, operands, self._options | {"adds_to_out": in_place}, self._kept))


_OCTAVE_CONV_BACKWARD = define(octave_conv_backward, _backward, chunked="octave:octave_conv_backward")
_OCTAVE_CONV = define(octave_conv, _forward, gradient=_OCTAVE_CONV_BACKWARD, chunked="octave:octave_conv")
_LAYER = define(OctaveConv.__call__, _run_layer, chunked="octave:octave_conv")
