"""Prepared layers."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nbconv
from tests import reference
from tests.helpers import assert_close, normal

STORED = Path(__file__).parents[1] / "stored"


def test_any_size_and_type_gives_the_functions_bits(rng):
    w, bias = normal(rng, (20, 18, 3, 3)), normal(rng, 20)
    layer = nbconv.Conv(w, bias, padding="same")
    for size, dtype in [((9, 30), "f4"), ((1, 1), "f4"), ((9, 30), "f8"), ((9, 30), "c8"), ((9, 30), "f4")]:
        x = normal(rng, (2, 18, *size), dtype)
        np.testing.assert_array_equal(layer(x), nbconv.conv(x, w, bias, padding="same"), strict=True)


def test_layers_of_one_shape_keep_their_own_snapshots(rng):
    x, w, stride = normal(rng, (2, 18, 9, 30)), normal(rng, (20, 18, 3, 3)), [1, 1]
    want, layer, negated = reference.conv(x, w), nbconv.Conv(w, stride=stride), nbconv.Conv(-w, stride=stride)
    w[...], stride[0] = 0, 2
    for _ in range(2):
        assert_close(layer(x), want)
        assert_close(negated(x), -want)


def test_layers_on_each_back_end(backend, rng):
    x, w, bias = normal(rng, (2, 4, 5), "f4"), normal(rng, (4, 3, 2), "c16"), normal(rng, 3)
    want = reference.conv_backward(x, np.zeros((2, 3, 14)), w.conj(), stride=3)[0] + bias[:, None]
    assert_close(backend.ConvTranspose(w, bias, stride=3)(x), want, "c8")
    assert_close(backend.ConvTranspose(w.real, bias, stride=3, activation="relu")(x), np.maximum(want.real, 0), "f4")


def test_threads_share_a_layer_on_device_arrays(gpu, rng):
    w, inputs = normal(rng, (3, 2, 2)), [normal(rng, (1, 2, 9)) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(gpu.Conv(w), inputs), strict=True):
            assert_close(y, reference.conv(x, w))


def test_relu_keeps_nan(rng):
    x, w, bias = normal(rng, (2, 18, 9, 30)), normal(rng, (20, 18, 3, 3)), normal(rng, 20)
    x[1, 0, 4, 4] = np.nan
    out = np.empty((2, 20, 7, 28))
    assert nbconv.Conv(w, bias, activation="relu")(x, out) is out
    np.testing.assert_allclose(out, np.maximum(reference.conv(x, w, bias), 0), atol=1e-12)


def test_bad_arguments_are_refused_when_the_layer_is_made():
    w = np.ones((4, 2, 3))
    with pytest.raises(ValueError, match="activation must be one of"):
        nbconv.Conv(w, activation="tanh")
    with pytest.raises(ValueError, match="stride must be"):
        nbconv.Conv(w, stride=0)
    with pytest.raises(ValueError, match="bias_h must have shape"):
        nbconv.OctaveConv(nbconv.OctaveWeights(w, bias_h=np.ones(3)))
    with pytest.raises(TypeError, match="needs a real result"):
        nbconv.Conv(w, activation="relu")(np.ones((1, 2, 5), complex))


def test_a_pickle_holds_no_packed_weights(rng):
    x, w = normal(rng, (2, 32, 20, 20)), normal(rng, (32, 32, 3, 3))
    layer = nbconv.Conv(w, padding=np.array([1, 2]))
    y = layer(x)
    stored = pickle.dumps(layer)
    assert len(stored) < w.nbytes + 1000
    np.testing.assert_array_equal(pickle.loads(stored)(x), y)


def test_pickles_from_the_first_release_load():
    conv, octave = pickle.loads((STORED / "layers-1.pickle").read_bytes())
    w, bias = np.sin(np.arange(144.0)).reshape(4, 4, 3, 3), np.arange(4.0)
    x = np.cos(np.arange(120.0)).reshape(1, 4, 5, 6)
    want = reference.conv(x, w, bias, stride=(2, 1), padding=[(0, 1), (2, 2)], padding_mode="reflect")
    assert_close(conv(x), np.maximum(want, 0))
    bands = x[:, :2], x[:, 2:, ::2, ::2]
    wanted = reference.octave_conv(*bands, nbconv.OctaveWeights.split(w, bias), upsample="linear")
    for got, want in zip(octave(*bands), wanted, strict=True):
        assert_close(got, want)


def test_a_pickle_from_a_later_format_is_refused():
    layer = nbconv.Conv(np.ones((1, 1, 1)))
    with pytest.raises(ValueError, match="newer nbconv"):
        layer.__setstate__(layer.__getstate__() | {"format": 99})


def test_threads_share_a_layer(rng):
    weights = nbconv.OctaveWeights.split(normal(rng, (48, 48, 3, 3), "f4"))
    inputs = [(normal(rng, (2, 24, 40, 30), "f4"), normal(rng, (2, 24, 20, 15), "f4")) for _ in range(32)]
    layer = nbconv.OctaveConv(weights)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda bands: layer(*bands), inputs))
    np.testing.assert_equal(results, [nbconv.octave_conv(*bands, weights) for bands in inputs])


@pytest.mark.parametrize("algorithm", ["auto", "direct", "im2col"])
@pytest.mark.parametrize(("channels", "filters"), [(4, 4), (16, 4), (24, 19)])
def test_packed_weights_serve_only_the_kernel_they_were_packed_for(rng, algorithm, channels, filters):
    """Inputs of different sizes get different kernels."""
    options = {"stride": 2, "padding": 1, "algorithm": algorithm}
    w = normal(rng, (channels, filters, 3, 3))
    for prepare, function, width in (
        (nbconv.ConvTranspose, nbconv.conv_transpose, channels),
        (nbconv.Conv, nbconv.conv, filters),
    ):
        layer = prepare(w, **options)
        for size in ((2, 2), (30, 64), (70, 1), (3, 200), (2, 2)):
            x = normal(rng, (1, width, *size))
            np.testing.assert_array_equal(layer(x), function(x, w, **options))
