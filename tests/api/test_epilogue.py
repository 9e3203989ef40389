"""Residuals and activations, in every kernel that stores a result."""

import pickle

import dask.array
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import nbconv
from nbconv.cpu.conv import select
from tests import reference, strategies
from tests.api.test_octave import KINDS
from tests.api.test_octave import layer as octave_layer
from tests.cpu.forcing import prefer
from tests.helpers import assert_close, in_layout, normal
from tests.operators import FORMS

ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    "leaky_relu": lambda y: np.where(y < 0, 0.01 * y, y),
    ("leaky_relu", -1.5): lambda y: np.where(y < 0, -1.5 * y, y),
    "silu": lambda y: y * expit(y),
}


def arranged(layout, array):
    return np.moveaxis(array, 1, -1).copy() if layout == "channels_last" else array


def check(layer, x, residual, want, dtype):
    y = layer(x, residual=residual)
    assert_close(y, want, dtype)
    assert_close(layer(x, residual=FORMS["big-endian"](FORMS["reversed"](residual))), want, dtype)
    out = residual.copy()
    assert layer(x, out, residual=out) is out
    np.testing.assert_array_equal(out, y)


@pytest.mark.parametrize("algorithm", select.ALGORITHMS, ids=lambda algorithm: algorithm.name)
@pytest.mark.parametrize(
    ("groups", "channels", "filters", "kernel"), [(1, 35, 70, 3), (1, 40, 64, 1), (37, 1, 1, 3), (4, 3, 33, 1)]
)
def test_each_algorithm(rng, monkeypatch, layout, dtype, algorithm, groups, channels, filters, kernel):
    prefer(monkeypatch, [algorithm])
    x, w = normal(rng, (2, groups * channels, 13, 32), dtype), normal(rng, (groups * filters, channels, kernel, kernel))
    bias, options = normal(rng, len(w)), {"groups": groups, "padding": "same"}
    y = reference.conv(x, w, bias, **options)
    residual = 5 * normal(rng, y.shape, dtype)
    for activation, function in ACTIVATIONS.items():
        layer = nbconv.Conv(arranged(layout, w), bias, activation=activation, layout=layout, **options)
        check(layer, *(arranged(layout, each) for each in (x, residual, function(y + residual))), dtype)


@pytest.mark.parametrize("activation", [None, "relu", "relu6"])
@pytest.mark.parametrize(("groups", "channels", "filters", "kernel"), [(1, 300, 48, 1), (1, 19, 80, 3), (3, 5, 16, 1)])
def test_stores_from_registers(rng, monkeypatch, dtype, activation, groups, channels, filters, kernel):
    prefer(monkeypatch, [])
    x, w = normal(rng, (2, groups * channels, 7, 11), dtype), normal(rng, (groups * filters, channels, kernel, kernel))
    bias, options = normal(rng, len(w)), {"groups": groups, "padding": "same"}
    y = reference.conv(x, w, bias, **options)
    residual = 5 * normal(rng, y.shape, dtype)
    x, w, residual, want = (
        arranged("channels_last", each) for each in (x, w, residual, ACTIVATIONS[activation](y + residual))
    )
    layer = nbconv.Conv(w, bias, activation=activation, layout="channels_last", **options)
    assert "storing from registers" in nbconv.explain(layer, x)
    check(layer, x, residual, want, dtype)
    apart = np.empty(want.shape, dtype, order="F")
    np.testing.assert_array_equal(layer(x, apart, residual=residual), layer(x, residual=residual))
    residual[1, 2, 3, 4] = np.nan
    np.testing.assert_array_equal(np.isnan(layer(x, residual=residual)), np.isnan(residual))


@given(
    strategies.convolutions(),
    strategies.layouts,
    st.sampled_from(["f4", "f8", "c16"]),
    st.sampled_from(list(ACTIVATIONS)),
    strategies.seeds,
)
def test_any_layer_and_its_transpose(case, layout, dtype, activation, seed):
    (x_shape, w_shape, options), rng = case, np.random.default_rng(seed)
    x, w = normal(rng, x_shape, dtype), normal(rng, w_shape, dtype if seed % 2 else "f8")
    y = reference.conv(x, w, **options).astype(dtype)
    activation = None if dtype == "c16" else activation
    transposed = nbconv.ConvTranspose(
        arranged(layout, w.conj()), activation=activation, output_size=x_shape[2:], layout=layout, **options
    )
    for layer, data, plain in (
        (nbconv.Conv(arranged(layout, w), activation=activation, layout=layout, **options), x, y),
        (transposed, y, reference.conv_backward(y, x, w, **options)[0]),
    ):
        residual = normal(rng, plain.shape, dtype)
        check(
            layer,
            *(arranged(layout, each) for each in (data, residual, ACTIVATIONS[activation](plain + residual))),
            np.dtype(dtype),
        )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_the_whole_range(backend, dtype, activation):
    x = np.concatenate([np.linspace(-80, 80, 1601), [np.nan, np.inf, 1e30, -1e30, 1e-30, -800]]).astype(dtype)
    layer = backend.wrap(pickle.loads(pickle.dumps(nbconv.Conv([1], activation=activation, layout="spatial"))))
    np.testing.assert_allclose(layer(x), ACTIVATIONS[activation](np.float64(x)), rtol=6 * np.finfo(dtype).eps)


def test_refusals():
    layer, x = nbconv.Conv([1.0], layout="spatial"), np.ones(4)
    with pytest.raises(ValueError, match=r"residual must have the result's shape \(4,\)"):
        layer(x, residual=x[:1])
    with pytest.raises(TypeError, match="residual must be real"):
        layer(x, residual=x + 1j)
    frame = np.ones(5)
    with pytest.raises(ValueError, match="out overlaps residual"):
        layer(x, frame[1:], residual=frame[:4])
    for activation in ("gelu", ("relu", 0.1), ("leaky_relu", np.nan), ("leaky_relu", "a"), 3):
        with pytest.raises((TypeError, ValueError), match=r"activation|slope"):
            nbconv.Conv([1.0], layout="spatial", activation=activation)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("kernel", "options"), [(1, {}), (3, {}), (1, {"stride": 2}), (3, {"upsample": "linear"})])
def test_octave_layers(backend, rng, layout, kind, kernel, options):
    x_h, x_l, weights = octave_layer(rng, kind, (9, 14), (17, 5), (35, 18), kernel=kernel)
    ys = reference.octave_conv(x_h, x_l, weights, **options)
    residuals = [None if y is None else normal(rng, y.shape) for y in ys]

    def run(x_h, x_l, weights, residuals, layout="channels_first"):
        layer = nbconv.OctaveConv(weights, activation="silu", layout=layout, **options)
        fresh, half = layer(x_h, x_l, residual=residuals), layer(x_h, x_l, residual=(None, residuals[1]))
        in_place = layer(x_h, x_l, residual=residuals, out=residuals)
        assert all(got is given for got, given in zip(in_place, residuals, strict=True))
        return fresh, half, in_place

    fresh, half, in_place = in_layout(
        layout, backend.wrap(run), x_h, x_l, weights, [None if each is None else each.copy() for each in residuals]
    )
    for band, (y, residual) in enumerate(zip(ys, residuals, strict=True)):
        for got, is_added in ((fresh[band], True), (in_place[band], True), (half[band], band == 1)):
            assert_close(got, None if y is None else ACTIVATIONS["silu"](y + is_added * residual))


def test_an_addend_is_stored_from_registers(rng, monkeypatch):
    prefer(monkeypatch, [])
    x_h, x_l, weights = octave_layer(rng, "middle", (9, 14), (17, 5), (48, 16), kernel=1)

    def run(x_h, x_l, weights, layout):
        return nbconv.OctaveConv(weights, activation="relu", layout=layout)(x_h, x_l)

    for got, want in zip(
        in_layout("channels_last", run, x_h, x_l, weights), reference.octave_conv(x_h, x_l, weights), strict=True
    ):
        assert_close(got, np.maximum(want, 0))


def test_octave_refusals(rng):
    x_h, x_l, weights = octave_layer(rng, "last", (6,))
    layer = nbconv.OctaveConv(weights)
    y = layer(x_h, x_l)[0]
    for name in ("residual", "out"):
        with pytest.raises(TypeError, match=f"{name} must be the pair"):
            layer(x_h, x_l, **{name: y})
        with pytest.raises(ValueError, match=f"{name} must hold None for y_l"):
            layer(x_h, x_l, **{name: (None, y)})


@pytest.mark.parametrize("prepare", [nbconv.Conv, nbconv.ConvTranspose])
@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": 1, "padding_mode": "reflect"}, {"stride": 3}])
def test_device_and_dask_arrays(backend, rng, prepare, options):
    x, layer = (
        normal(rng, (2, 12, 9, 14)),
        prepare(normal(rng, (12, 12, 2, 2)), normal(rng, 12), activation="relu6", **options),
    )
    residual = normal(rng, layer(x).shape)
    want = layer(x, residual=residual)
    assert_close(backend.wrap(layer)(x, residual=residual), want)
    assert_close(backend.wrap(lambda x, out: layer(x, out, residual=out))(x, residual.copy()), want)
    assert_close(layer(dask.array.from_array(x, 5), residual=residual).compute(), want)
    assert_close(layer(x, residual=dask.array.from_array(residual, 4)).compute(), want)


def test_an_octave_layer_on_dask_arrays(rng):
    x_h, x_l, weights = octave_layer(rng, "middle", (9, 14))
    layer = nbconv.OctaveConv(weights, activation="leaky_relu")
    residual = layer(x_h, x_l)
    for got, want in zip(
        layer(dask.array.from_array(x_h, 4), x_l, residual=residual), layer(x_h, x_l, residual=residual), strict=True
    ):
        assert_close(got.compute(), want)
