"""Every operator, forward and backward, for pytest-benchmark to compare from commit to commit."""

from functools import partial

import numpy as np
import pytest

import nbconv
from bench import layers
from bench.layers import LAYOUTS, arranged, flat

pytestmark = pytest.mark.parametrize("layout", LAYOUTS)
CONVOLUTIONS = layers.THREE_BY_THREE + layers.OTHER_DENSE + layers.TRANSPOSED + layers.THIN + layers.FILTERS
IMAGES = (4, 32, 56, 56)
OTHERS = (
    *layers.STREAMS,
    layers.Stream("adaptive_avg_pool", IMAGES, {"output_size": 7}),
    layers.Stream("adaptive_max_pool", IMAGES, {"output_size": 1}),
    layers.Stream("im2col", IMAGES, {"kernel_size": 3}),
    layers.Stream("col2im", (4, 288, 54, 54), {"output_size": 56, "kernel_size": 3}),
)
passes = pytest.mark.parametrize("direction", ["forward", "backward"])


def time_pass(benchmark, direction, name, *arguments, **options):
    call = partial(getattr(nbconv, name), *arguments, **options)
    if direction == "backward":
        call = partial(getattr(nbconv, f"{name}_backward"), call(), *arguments, **options)
    time_call(benchmark, call)


def time_call(benchmark, call):
    """The first call compiles and plans; the timed ones must repeat its bits."""
    first = call()
    for got, want in zip(flat(benchmark(call)), flat(first), strict=True):
        assert np.array_equal(got, want)


@passes
@pytest.mark.parametrize("layer", CONVOLUTIONS, ids=str)
def test_conv(benchmark, direction, layer, layout):
    name = "conv_transpose" if layer.transposed else "conv"
    time_pass(benchmark, direction, name, *arranged(layout, layer.data()[:2]), layout=layout, **layer.options)


@pytest.mark.parametrize("layer", layers.THREE_BY_THREE + layers.TRANSPOSED, ids=str)
def test_prepared_conv(benchmark, layer, layout):
    x, w = arranged(layout, layer.data()[:2])
    prepare = nbconv.ConvTranspose if layer.transposed else nbconv.Conv
    time_call(benchmark, partial(prepare(w, layout=layout, **layer.options), x))


@passes
@pytest.mark.parametrize("layer", layers.OCTAVE, ids=str)
def test_octave_conv(benchmark, direction, layer, layout):
    inputs, weights, _ = arranged(layout, layer.octave_data())
    time_pass(benchmark, direction, "octave_conv", *inputs, weights, layout=layout)


@pytest.mark.parametrize("layer", layers.OCTAVE, ids=str)
def test_prepared_octave_conv(benchmark, layer, layout):
    inputs, weights, _ = arranged(layout, layer.octave_data())
    time_call(benchmark, partial(nbconv.OctaveConv(weights, layout=layout), *inputs))


@passes
@pytest.mark.parametrize("stream", OTHERS, ids=str)
def test_stream(benchmark, direction, stream, layout):
    time_pass(benchmark, direction, stream.operator, arranged(layout, stream.data()), layout=layout, **stream.options)


@passes
def test_max_unpool(benchmark, direction, layout):
    x = arranged(layout, layers.Stream("max_unpool", IMAGES, {}).data())
    pooled = nbconv.max_pool(x, 2, return_indices=True, layout=layout)
    time_pass(benchmark, direction, "max_unpool", *pooled, IMAGES[2:], layout=layout)


@passes
def test_gemm(benchmark, direction, layout):
    a = layers.Stream("gemm", (8, 256, 256), {}).data()
    time_pass(benchmark, direction, "gemm", a, a[0], trans_b=layout == "channels_last")
