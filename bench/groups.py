"""The groups of races, and the ratio that each is meant to reach."""

from functools import partial

import numba
import numpy as np

import nbconv
from bench import (
    builders,
    calls,
    conditions,
    exported,
    exporting,
    filters,
    frameworks,
    fused,
    images,
    large_kernels,
    layers,
    networks,
    peers,
    trained,
)
from bench.layers import LAYOUTS, arranged, flat
from bench.races import Contender, Group, Race
from nbconv.core.shapes import is_winograd

OCTAVE_SHARE = np.array([7 / 16, 5 / 8])  # of a plain layer's work


def _ours(prepare, *arguments):
    """`prepare(layout, *arguments in that layout)` returns what to time."""

    def contender(layout):
        axis = -1 if layout == "channels_last" else 1
        call = prepare(layout, *arranged(layout, arguments))
        return Contender(call, lambda result: [np.moveaxis(array, axis, 1) for array in flat(result)])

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
        yield Race(str(layer), layer.work(), _prepared_conv(layer, x, w), others, same_layout=same_layout)


def against_ncnn():
    for layer in layers.THREE_BY_THREE:
        if len(layer.size) == 2:
            x, w, _ = layer.data()
            yield Race(str(layer), layer.work(), _prepared_conv(layer, x, w), peers.ncnn_conv(layer, x, w))


def stateless(table, dtype=np.float32, others=peers.torch_conv):
    for layer in table:
        x, w, _ = layer.data(dtype)
        yield Race(str(layer), layer.work(dtype), _function(nbconv.conv, layer, x, w), others(layer, x, w))


def backward(table):
    for layer in table:
        x, w, dy = layer.data()
        ours = _function(nbconv.conv_backward, layer, dy, x, w)
        yield Race(str(layer), 2 * layer.work(), ours, peers.torch_conv_backward(layer, x, w, dy))


def octave():
    for layer in layers.OCTAVE:
        (inputs, weights, dy), work = layer.octave_data(), layer.work() * OCTAVE_SHARE
        others = peers.torch_octave(inputs, weights) | peers.onnx_octave(layer, inputs, weights)
        yield Race(f"{layer} forward", work, _prepared_octave(inputs, weights), others)
        others = peers.torch_octave_training(inputs, weights, dy)
        yield Race(f"{layer} training", 3 * work, _ours(_octave_training, inputs, weights, dy), others)


def octave_saving():
    for layer in layers.OCTAVE:
        plain = {f"Conv {layout}": conv for layout, conv in _prepared_conv(layer, *layer.data()[:2]).items()}
        ours = _prepared_octave(*layer.octave_data()[:2])
        yield Race(str(layer), layer.work() * OCTAVE_SHARE, ours, plain, comparable=False)


def streams():
    for stream in layers.STREAMS:
        x, function = stream.data(), getattr(nbconv, stream.operator)
        work = 0, x.nbytes + function(x, **stream.options).nbytes
        yield Race(str(stream), work, _function(function, stream, x), peers.torch_stream(stream, x), same_layout=True)


def _against_ourselves(layer, ours, variants, comparable=True):
    """`variants` maps names to contenders by layout. Each is held against us in its own layout."""
    others = {f"{name} {layout[9:]}": each for name, both in variants.items() for layout, each in both.items()}
    return Race(str(layer), layer.work(), ours, others, comparable, same_layout=True)


def forced_algorithms(table):
    for layer in table:
        x, w, _ = layer.data()
        # im2col is direct convolution after a copy. FFT needs a wide kernel to stand any chance.
        names = ["direct", *["winograd"] * is_winograd(w.shape[2:], [layer.stride] * 2), *["fft"] * (layer.kernel > 3)]
        variants = {name: _function(partial(nbconv.conv, algorithm=name), layer, x, w) for name in names}
        yield _against_ourselves(layer, _function(nbconv.conv, layer, x, w), variants)


def _on_one_thread(*arguments, **options):
    numba.set_num_threads(1)
    y = nbconv.conv(*arguments, **options)
    numba.set_num_threads(peers.THREADS)
    return y


def threads(table):
    for layer in table:
        if layer.batch == 1:
            ours, alone = (_function(function, layer, *layer.data()[:2]) for function in (nbconv.conv, _on_one_thread))
            yield _against_ourselves(layer, ours, {"one thread": alone})


def _ten_calls(x, w, **options):
    return tuple(nbconv.conv(part, w, **options) for part in x)


def growth():
    for layer in layers.GROWN:
        x, w, _ = layer.data()
        tenths = _function(_ten_calls, layer, tuple(part.copy() for part in np.split(x, 10, axis=2)), w)
        yield _against_ourselves(layer, _function(nbconv.conv, layer, x, w), {"tenths": tenths}, comparable=False)


def image_filters(table):
    for each in table:
        (x, w), options = each.data(), dict(each.options)
        ours = Contender(partial(nbconv.ndimage.convolve, x, w, **options), lambda y: [np.float64(y)])
        work = x.size * w.size * (1 if x.dtype == np.float32 else 2), 2 * x.nbytes
        yield Race(str(each), work, {"spatial": ours}, peers.scipy_convolve(x, w, options))


def _our_network(network, x):
    model = builders.Ours(network, x.ndim - 2)
    ours = Contender(partial(nbconv.fuse(model), x), lambda y: [y])
    ours.call()
    return (model.multiplications, x.nbytes), {"fused": ours}


def _on_noise(name):
    network, shape, _ = networks.NETWORKS[name]
    return network, np.random.default_rng(0).standard_normal(shape, np.float32)


def _against_runtimes(name, network, x):
    *_, target = networks.NETWORKS[name]
    return Race(name, *_our_network(network, x), peers.whole_network(network, x), target=target)


def whole_networks():
    for name in networks.NETWORKS:
        yield _against_runtimes(name, *_on_noise(name))


def trained_networks():
    network, x = trained.resnet50()
    for batch in (8, 1):
        yield _against_runtimes(f"ResNet-50 {batch}x224x224", network, x[:batch])


def network_saving():
    name, plain = list(networks.NETWORKS)[:2]
    _, others = _our_network(*_on_noise(plain))
    yield Race(name, *_our_network(*_on_noise(name)), {"our ResNet-50": others["fused"]}, comparable=False)


DENSE = layers.THREE_BY_THREE + layers.OTHER_DENSE
GROUPS = {
    "dense3": Group("`Conv`, 3x3", partial(prepared, layers.THREE_BY_THREE), 2.3, 1.6),
    "dense3-ncnn": Group("`Conv`, 3x3, against ncnn's Winograd", against_ncnn, 1.0, 1.0),
    "octave": Group("`OctaveConv`; `octave_conv` with its backward", octave, 2.4, 1.6),
    "octave-saving": Group("`OctaveConv` against our `Conv` of the same width", octave_saving, 1.55, 1.35, False),
    "stateless3": Group("`conv`, 3x3, packing on every call", partial(stateless, layers.THREE_BY_THREE), 2.1, 1.4),
    "backward3": Group("`conv_backward`, 3x3", partial(backward, layers.THREE_BY_THREE), 2.4, 1.6),
    "dense": Group(
        "Other dense layers, prepared", partial(prepared, layers.OTHER_DENSE + layers.TRANSPOSED), 1.35, 0.95
    ),
    "thin": Group("Depthwise and small groups, prepared", partial(prepared, layers.THIN, same_layout=True), 2.3, 1.3),
    "backward": Group("`conv_backward`, other layers", partial(backward, layers.OTHER_DENSE + layers.THIN), 2.6, 0.95),
    "double": Group("`conv` in float64", partial(stateless, DENSE + layers.THIN, np.float64), 5.0, 0.95),
    "filter": Group("One-channel images", partial(stateless, layers.FILTERS, others=peers.image_filters), 1.6, 1.05),
    "psf": Group("One large kernel", partial(stateless, layers.PSFS, others=peers.large_kernels), 2.5, 1.5),
    "deconvolution": Group("Large kernels, against SciPy's FFTs", large_kernels.on_noise, 2.2, 1.2, columns=["nbconv"]),
    "guarded": Group("The same on uneven data", large_kernels.on_uneven_data, 0.8, 0.45, columns=["nbconv"]),
    "stream": Group("Pooling, unpooling, interpolation, LRN", streams, 4.5, 0.95),
    "ndimage": Group("`ndimage.convolve`", partial(image_filters, layers.NDIMAGE), 10, 10, columns=["nbconv"]),
    "ndimage-other": Group(
        "The same with other types and options", partial(image_filters, layers.OTHER_NDIMAGE), 1, 1, columns=["nbconv"]
    ),
    "gaussian": Group("`ndimage.gaussian_filter`", filters.gaussians, 1, 1, columns=["nbconv"]),
    "boxes": Group("`ndimage.uniform_filter` and `maximum_filter`", filters.boxes, 4, 4, columns=["nbconv"]),
    "images": Group("Images as they are stored, against OpenCV", images.images, 1.2, 0.55, columns=["nbconv"]),
    "volumes": Group("What OpenCV lacks, against SciPy", images.volumes, 15, 2, columns=["nbconv"]),
    "small": Group("Filters on about 1,000 elements", filters.small_images, 1.5, 0.7, columns=["nbconv"]),
    "fresh": Group(
        "Calls on shapes that are new, planning included", filters.fresh_shapes, 0.25, 0.2, columns=["nbconv"]
    ),
    "omit": Group('`nan_policy="omit"` against the plain call', filters.missing_values, 0.4, 0.4, False, ["nbconv"]),
    "solver": Group(
        "`Plan.run` inside `njit`, against a plain Numba loop", fused.solver, 1 / 3, 1 / 3, columns=["Fused"]
    ),
    "features": Group(
        "A fused bank of filters, against the plain function", fused.features, 1.5, 1.5, False, ["Fused"]
    ),
    "networks": Group(
        "Whole networks, against PyTorch, ONNX Runtime and OpenVINO", whole_networks, 1, 1, columns=["Fused"]
    ),
    "trained": Group("The same with trained weights, on photographs", trained_networks, 1, 1, columns=["Fused"]),
    "network-saving": Group("Oct-ResNet-50 against our ResNet-50", network_saving, 1.65, 1.65, False, ["Fused"]),
    "onnx-volumes": Group(
        "3-D segmentation networks from ONNX files",
        partial(exported.running, exporting.VOLUMES),
        1.7,
        1.3,
        columns=["nbconv"],
    ),
    "onnx-pictures": Group(
        "Classifiers from ONNX files", partial(exported.running, exporting.PICTURES), 1, 1, columns=["nbconv"]
    ),
    "onnx-loading": Group("Loading those files and a first run", exported.loading, 1, 1, columns=["nbconv"]),
    "converted": Group("`nn.convert` on U-Nets", frameworks.unets, 1.5, 1.5),
    "converted-other": Group("`nn.convert` on classifiers", frameworks.classifiers, 1, 1),
    "converted-modules": Group("`nn.convert` on single modules", frameworks.modules, 1, 1),
    "data": Group("Awkward data against clean data", conditions.awkward_data, 1 / 3, 1 / 3, False, ["nbconv"]),
    "cliffs": Group("Calls far from a network's layers", calls.cliffs, 1, 0.5, columns=["nbconv"]),
    "any-call": Group(
        "Every operator and gradient, on 150 random calls", partial(calls.random_calls, 150), 1, 0.5, columns=["nbconv"]
    ),
    "tiny": Group("A repeated tiny `conv`", partial(stateless, layers.TINY), 1 / 1.5, 1 / 1.5),
    "auto": Group(
        '`"auto"` against our best forced algorithm',
        partial(forced_algorithms, DENSE + layers.THIN + layers.FILTERS),
        *(1 / 1.15, 1 / 1.15, False),
    ),
    "threads": Group(
        "A batch of one, against one thread", partial(threads, DENSE + layers.THIN + layers.FILTERS), 1, 1, False
    ),
    "growth": Group("One call against ten calls on a tenth", growth, 10 / 12, 10 / 12, False),
    "sweep": Group("`conv` on 100 random layers", partial(stateless, layers.random_layers(100)), 0.7, 0.7),
}
