"""Every operator, forward and backward, for pytest-benchmark to compare from commit to commit."""

import pytest

import nbconv
from bench import layers
from bench.layers import LAYOUTS, arranged

pytestmark = pytest.mark.parametrize("layout", LAYOUTS)
convolutions = pytest.mark.parametrize("layer", layers.THREE_BY_THREE, ids=str)
octaves = pytest.mark.parametrize("layer", layers.OCTAVE, ids=str)


def timed(benchmark, function, *arguments, **options):
    function(*arguments, **options)  # Compile and plan first.
    return benchmark(function, *arguments, **options)


@convolutions
def test_prepared_conv(benchmark, layer, layout):
    x, w, dy = arranged(layout, layer.data())
    assert timed(benchmark, nbconv.Conv(w, layout=layout, **layer.options), x).shape == dy.shape


@convolutions
def test_conv(benchmark, layer, layout):
    x, w, dy = arranged(layout, layer.data())
    assert timed(benchmark, nbconv.conv, x, w, layout=layout, **layer.options).shape == dy.shape


@convolutions
def test_conv_backward(benchmark, layer, layout):
    x, w, dy = arranged(layout, layer.data())
    assert timed(benchmark, nbconv.conv_backward, dy, x, w, layout=layout, **layer.options).w.shape == w.shape


@octaves
def test_prepared_octave_conv(benchmark, layer, layout):
    inputs, weights, dy = arranged(layout, layer.octave_data())
    assert timed(benchmark, nbconv.OctaveConv(weights, layout=layout), *inputs)[1].shape == dy[1].shape


@octaves
def test_octave_conv_backward(benchmark, layer, layout):
    inputs, weights, dy = arranged(layout, layer.octave_data())
    assert (
        timed(benchmark, nbconv.octave_conv_backward, dy, *inputs, weights, layout=layout).x_l.shape == inputs[1].shape
    )
