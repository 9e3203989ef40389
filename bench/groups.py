"""The groups of races, and the ratio that each is meant to reach."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import nbconv
from bench import layers, peers
from bench.layers import LAYOUTS, arranged
from bench.peers import Contender


class Race(NamedTuple):
    name: str
    ours: dict[str, Contender]  # by layout
    peers: dict[str, Contender]
    comparable: bool = True  # whether all compute the same thing
    same_layout: bool = False  # whether PyTorch must use our layout: for work that is bound by memory


class Group(NamedTuple):
    races: Callable[[], Iterator[Race]]
    mean_target: float
    worst_target: float


def _flat(result):
    if isinstance(result, tuple):
        return [array for part in result for array in _flat(part)]
    return [] if result is None else [result]


def _ours(prepare, *arguments):
    """`prepare(layout, *arguments in that layout)` returns what to time."""

    def contender(layout):
        axis = -1 if layout == "channels_last" else 1
        call = prepare(layout, *arranged(layout, arguments))
        return Contender(call, lambda result: [np.moveaxis(array, axis, 1) for array in _flat(result)])

    return {layout: contender(layout) for layout in LAYOUTS}


def _prepared_conv(layer, x, w):
    prepare = nbconv.ConvTranspose if layer.transposed else nbconv.Conv
    return _ours(lambda layout, x, w: partial(prepare(w, layout=layout, **layer.options), x), x, w)


def _function(function, layer, *arguments):
    return _ours(lambda layout, *arguments: partial(function, *arguments, layout=layout, **layer.options), *arguments)


def _prepared_octave(inputs, weights):
    return _ours(lambda layout, x, weights: partial(nbconv.OctaveConv(weights, layout=layout), *x), inputs, weights)


def _octave_training(layout, inputs, weights, dy):
    return lambda: (
        nbconv.octave_conv(*inputs, weights, layout=layout),
        nbconv.octave_conv_backward(dy, *inputs, weights, layout=layout),
    )


def prepared(table, same_layout=False):
    for layer in table:
        x, w, _ = layer.data()
        others = peers.torch_conv(layer, x, w) | peers.onnx_conv(layer, x, w)
        yield Race(str(layer), _prepared_conv(layer, x, w), others, same_layout=same_layout)


def filters():
    for layer in layers.FILTERS:
        x, w, _ = layer.data()
        yield Race(str(layer), _function(nbconv.conv, layer, x, w), peers.image_filters(x, w))


def streams():
    for stream in layers.STREAMS:
        x = stream.data()
        yield Race(
            str(stream),
            _function(getattr(nbconv, stream.operator), stream, x),
            peers.torch_stream(stream, x),
            same_layout=True,
        )


def against_ncnn():
    for layer in layers.THREE_BY_THREE:
        if len(layer.size) == 2:
            x, w, _ = layer.data()
            yield Race(str(layer), _prepared_conv(layer, x, w), peers.ncnn_conv(layer, x, w))


def stateless(table, dtype=np.float32):
    for layer in table:
        x, w, _ = layer.data(dtype)
        yield Race(str(layer), _function(nbconv.conv, layer, x, w), peers.torch_conv(layer, x, w))


def backward(table):
    for layer in table:
        x, w, dy = layer.data()
        yield Race(
            str(layer), _function(nbconv.conv_backward, layer, dy, x, w), peers.torch_conv_backward(layer, x, w, dy)
        )


def octave():
    for layer in layers.OCTAVE:
        inputs, weights, dy = layer.octave_data()
        others = peers.torch_octave(inputs, weights) | peers.onnx_octave(layer, inputs, weights)
        yield Race(f"{layer} forward", _prepared_octave(inputs, weights), others)
        others = peers.torch_octave_training(inputs, weights, dy)
        yield Race(f"{layer} training", _ours(_octave_training, inputs, weights, dy), others)


def octave_saving():
    for layer in layers.OCTAVE:
        plain = {f"Conv {layout}": conv for layout, conv in _prepared_conv(layer, *layer.data()[:2]).items()}
        yield Race(str(layer), _prepared_octave(*layer.octave_data()[:2]), plain, comparable=False)


GROUPS = {
    "dense3": Group(partial(prepared, layers.THREE_BY_THREE), 2.0, 1.2),
    "dense3-ncnn": Group(against_ncnn, 1.0, 1.0),
    "octave": Group(octave, 2.0, 1.5),
    "octave-saving": Group(octave_saving, 1.5, 1.3),
    "stateless3": Group(partial(stateless, layers.THREE_BY_THREE), 1.8, 1.0),
    "backward3": Group(partial(backward, layers.THREE_BY_THREE), 1.8, 1.2),
    "dense": Group(partial(prepared, layers.OTHER_DENSE + layers.TRANSPOSED), 1.0, 0.85),
    "thin": Group(partial(prepared, layers.THIN, same_layout=True), 1.5, 1.0),
    "backward": Group(partial(backward, layers.OTHER_DENSE + layers.THIN), 1.3, 0.9),
    "double": Group(partial(stateless, layers.THREE_BY_THREE + layers.OTHER_DENSE + layers.THIN, np.float64), 4.0, 1.5),
    "filter": Group(filters, 1.2, 0.9),
    "stream": Group(streams, 2.0, 0.9),
    "tiny": Group(partial(stateless, layers.TINY), 1 / 1.5, 1 / 1.5),
    "sweep": Group(partial(stateless, layers.random_layers(100)), 0.7, 0.7),
}
