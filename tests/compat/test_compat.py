"""What the recordings leave out of the ports."""

import gzip
import os
import pickle
import zipfile

import numpy as np
import pytest

from nbconv.compat import caffe2, chainer, cuda_convnet, mxnet, mycaffe
from tests import reference
from tests.api.test_recordings import FOLDER
from tests.helpers import assert_close, inner, normal


def test_caffe2_same_centres_windows_that_leave_gaps(backend):
    x, w, options = np.arange(6.0).reshape(1, 1, 6), np.ones((1, 1, 1)), {"strides": [3], "legacy_pad": 2}
    assert backend.wrap(caffe2.conv)(x, w, **options).tolist() == [[[1, 4]]]
    dx, dw, _ = backend.wrap(caffe2.conv_backward)(np.ones((1, 1, 2)), x, w, **options)
    assert (dx.tolist(), dw.item()) == ([[[0, 1, 0, 0, 1, 0]]], 5)


def test_limits_of_the_original_kernels_are_lifted(backend, rng):
    x, w = normal(rng, (2, 3, 5, 6, 7)), normal(rng, (4, 3, 2, 2, 2))
    last_x, last_w = np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1)
    y = backend.wrap(caffe2.conv)(last_x, last_w, dilation=2, order="NHWC")
    assert_close(np.moveaxis(y, -1, 1), reference.conv(x, w, dilation=2))
    back = backend.wrap(mxnet.deconvolution)(
        y, last_w, kernel=(2, 2, 2), dilate=(2, 2, 2), num_filter=3, layout="NDHWC"
    )
    assert inner(back, last_x) == pytest.approx(inner(y, y))


def test_mxnet_unknown_sizes():
    options = {"kernel": (3, 3), "stride": (2, 2), "num_filter": 4, "no_bias": False}
    assert mxnet.deconvolution_shape((-1, 6, -1, 5), **options) == ((6, 4, 3, 3), (4,), (-1, 4, -1, 11))
    assert mxnet.deconvolution_shape((1, -1, -1, 5), target_shape=(8, 10), **options)[::2] == (
        (-1, 4, 3, 3),
        (1, 4, 8, 10),
    )


def test_chainer_averages_a_window_of_padding_to_zero(backend):
    x = np.float32([[[2, 4]]])
    assert backend.wrap(chainer.average_pooling_nd)(x, 2, pad=2).tolist() == [[[0, 3, 0]]]
    assert backend.wrap(chainer.average_pooling_nd_backward)(np.float32([[[1, 2, 3]]]), x.shape, 2, pad=2).tolist() == [
        [[1, 1]]
    ]


X, W = np.ones((1, 2, 6, 6)), np.ones((2, 2, 3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: caffe2.conv(X, W, pads=[1, 1]), "pads must have 4 entries"),
        (lambda: caffe2.conv(X, W, stride=1, strides=[1, 1]), "not both"),
        (lambda: caffe2.conv(X, W, dilation=2, legacy_pad=2), "no dilation"),
        (lambda: chainer.unpooling_3d(X, 2), "must have 5 axes"),
        (lambda: chainer.average_pooling_nd(X, 2, pad_value=1), "0 or None"),
        (lambda: mxnet.deconvolution(X, W, kernel=(3, 3), num_filter=3), "weight must have shape"),
        (lambda: mxnet.deconvolution(X, W, kernel=(3, 3), num_filter=2, no_bias=False), "bias must be given"),
        (lambda: mycaffe.convolution_octave([X], [W]), "blobs must have 2 entries, or 4"),
        (lambda: mycaffe.convolution_octave([X], [W], bias_term=False), "calls for 1 low outputs"),
        (lambda: mycaffe.convolution_octave_shapes([X.shape], num_output=2, kernel_size=1, alpha_in=1), "no group"),
        (lambda: mycaffe.interp(X, zoom_factor=2, pad_beg=1), "pad_beg must be at most 0"),
        (lambda: mycaffe.interp(X, height=2), "exactly one"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.fixture
def layers():
    return cuda_convnet.load(FOLDER / "grouped_90.1")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "checkpoint"


@pytest.mark.parametrize("name", ["cifar_layers.pickle", "cifar_checkpoint.gz", "grouped_90.1", "grouped_90.2"])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.999])
def test_a_truncated_checkpoint(file, name, share):
    data = (FOLDER / name).read_bytes()
    file.write_bytes(data[: int(share * len(data))])
    with pytest.raises(ValueError, match=r"checkpoint is (a )?truncated"):
        cuda_convnet.load(file)


@pytest.mark.parametrize("data", [b"", b"\x89PNG\r\n and so on", pickle.dumps({"a": 1}), pickle.dumps([1, 2])])
def test_a_file_that_is_no_checkpoint(file, data):
    file.write_bytes(data)
    with pytest.raises(ValueError, match="is not a checkpoint"):
        cuda_convnet.load(file)


def test_nothing_in_a_checkpoint_is_run(file, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    file.write_bytes(pickle.dumps([{"name": MakesAFolder()}], 2))
    with pytest.raises(ValueError, match=r"forbidden class \w+\.mkdir"):
        cuda_convnet.load(file)
    assert not (tmp_path / "made").exists()
    file.write_bytes(pickle.dumps([{"weights": np.array([None])}], 2))
    with pytest.raises(ValueError, match="forbidden type 'O8'"):
        cuda_convnet.load(file)


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_arrays_and_scalars_load_as_they_were(file, protocol):
    layer = {"w": [np.arange(6, dtype=">f4").reshape(2, 3).T], "n": (np.int32(7), np.ones((0, 2))), "set": {1}}
    file.write_bytes(pickle.dumps([layer], protocol))
    np.testing.assert_equal(cuda_convnet.load(file), [layer])


def test_an_archive_may_not_inflate_past_the_limit(file, monkeypatch):
    monkeypatch.setattr("nbconv.compat.cuda_convnet._checkpoint.LARGEST_CHECKPOINT", 1 << 20)
    file.write_bytes(gzip.compress(bytes(3 << 20)))
    with pytest.raises(ValueError, match="inflates past the limit"):
        cuda_convnet.load(file)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", bytes(3 << 20))
    with pytest.raises(ValueError, match="inflates past the limit"):
        cuda_convnet.load(file)


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [
        ("conv2", "stride", None, "the field 'stride' is missing"),
        ("conv2", "weights", [np.ones((72, 12))], r"weights must have shape \(36, 12\)"),
        ("fc6", "biases", np.ones(3), "biases must be a vector of 12"),
        ("conv1", "modulesX", 20, "modulesX must be 9"),
        ("conv1", "sharedBiases", False, "sharedBiases=False is not supported"),
        ("conv2", "randSparse", [True], "randSparse=True is not supported"),
        ("rnorm1", "blocked", True, "blocked=True is not supported"),
        ("pool2", "start", 1, "start=1 is not supported"),
        ("pool2", "outputsX", 4, "outputsX=4 is not supported"),
        ("pool2", "type", "local", "its type 'local' is not one of"),
        ("fc6", "inputs", [5, 6], "inputs has 2 entries"),
        ("fc6", "inputs", [-1], "its input must be at least"),
        ("fc6", "inputs", [9], "its input must be at most"),
        ("drop6", "neuron", np.ones(2), "only integers"),
        ("drop6", "neuron", {"type": "tanh"}, "the neuron's type must be one of"),
    ],
)
def test_a_bad_layer_is_named(layers, name, field, value, message):
    layer = next(layer for layer in layers if layer["name"] == name)
    layer[field] = value
    if value is None:
        del layer[field]
    with pytest.raises(ValueError, match=f"layer '{name}': {message}"):
        cuda_convnet.translate(layers)


def test_a_layer_needs_a_name(layers):
    layers[-2]["name"] = None
    with pytest.raises(ValueError, match="layer None: its name must be a string"):
        cuda_convnet.translate(layers)


def test_sizes_round_up_as_trained_and_down_elsewhere(rng, layers):
    layers[2] |= {"imgSize": [24], "modulesX": 10}
    w, bias = layers[2]["weights"][0].T.reshape(8, 3, 7, 7), layers[2]["biases"]
    for shape, padding in [(None, [(0, 1)] * 2), ((26, 30, 3), 0)]:
        x = normal(rng, (2, *(shape or (24, 24, 3))))
        want = reference.conv(np.moveaxis(x, -1, 1), w, bias, stride=2, padding=padding)
        assert_close(cuda_convnet.translate(layers[:3], shape)(x), np.moveaxis(want, 1, -1))


def test_a_registered_translator_and_a_branch(rng, layers, monkeypatch):
    monkeypatch.setitem(cuda_convnet._layers.TRANSLATORS, "scale", None)
    cuda_convnet.register_translator("scale", lambda layer, shape: (lambda x: layer["by"] * x, shape))
    net = cuda_convnet.translate([*layers, {"name": "twice", "type": "scale", "inputs": [2], "by": 2}])
    x = normal(rng, (2, 23, 23, 3), "f4")
    features = net.features(x, ["probs", "twice", "conv1"])
    np.testing.assert_array_equal(features["twice"], 2 * features["conv1"])
    np.testing.assert_array_equal(net(x), features["twice"])
    with pytest.raises(ValueError, match="each name must be one of 'conv1'"):
        net.features(x, ["conv9"])
    with pytest.raises(ValueError, match=r"batch of \(23, 23, 3\)"):
        net(x[0])
