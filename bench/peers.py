"""The same layers in other libraries, each set up the way that suits it best."""

import tempfile
from functools import partial
from pathlib import Path

import cv2
import ncnn
import numba
import numpy as np
import onnx
import onnxruntime
import openvino
import scipy.fft
import scipy.ndimage
import scipy.signal
import torch
import torch.nn.functional as F

from bench import builders
from bench.graphs import Graph
from bench.races import Contender

THREADS = numba.get_num_threads()
torch.set_num_threads(THREADS)
cv2.setNumThreads(THREADS)


def _numpy(result):
    return [tensor.detach().numpy() for tensor in (result if isinstance(result, tuple | list) else [result])]


def in_torch(function, *arrays, requires_grad=False):
    """`function` in both of PyTorch's memory formats."""
    formats = {"first": torch.contiguous_format}
    if arrays[0].ndim > 3:
        formats["last"] = torch.channels_last if arrays[0].ndim == 4 else torch.channels_last_3d

    def contender(memory_format):
        tensors = [torch.from_numpy(a).clone(memory_format=memory_format).requires_grad_(requires_grad) for a in arrays]
        return Contender(lambda: function(*tensors), _numpy)

    return {f"torch {name}": contender(memory_format) for name, memory_format in formats.items()}


def torch_conv(layer, x, w):
    convolve = getattr(F, f"conv{'_transpose' * layer.transposed}{len(layer.size)}d")
    return in_torch(lambda x, w: convolve(x, w, **layer.options), x, w)


def torch_conv_backward(layer, x, w, dy):
    rank = len(layer.size)
    options = [[layer.options[name]] * rank for name in ("stride", "padding", "dilation")]
    rest = (None, *options, False, [0] * rank, layer.groups, [True, True, False])
    return in_torch(lambda x, w, dy: torch.ops.aten.convolution_backward(dy, x, w, *rest)[:2], x, w, dy)


def torch_stream(stream, x):
    rank, options = x.ndim - 2, stream.options
    if stream.operator == "unpool":
        function = partial(F.interpolate, scale_factor=options["kernel_size"])
    elif stream.operator == "interpolate":
        function = partial(F.interpolate, mode=("bilinear", "trilinear")[rank - 2], **options)
    else:
        function = partial(
            getattr(F, "local_response_norm" if stream.operator == "lrn" else f"{stream.operator}{rank}d"), **options
        )
    return in_torch(function, x)


def image_filters(layer, x, w):
    """For one image of one channel."""
    image, kernel, flipped = x[0, 0], w[0, 0], np.flip(w[0, 0]).copy()
    calls = {
        "cv2.filter2D": lambda: cv2.filter2D(image, -1, kernel, borderType=cv2.BORDER_CONSTANT),
        "fftconvolve": lambda: _threaded_fftconvolve(image, flipped),
    }
    return {name: Contender(call, lambda y: [y[None, None]]) for name, call in calls.items()}


def _threaded_fftconvolve(image, kernel, function=scipy.signal.fftconvolve):
    with scipy.fft.set_workers(THREADS):
        return function(image, kernel, "same")


def large_kernels(layer, x, w):
    arguments = x[0, 0], np.flip(w[0, 0]).copy()
    return {
        name: Contender(
            partial(_threaded_fftconvolve, *arguments, getattr(scipy.signal, name)), lambda y: [y[None, None]]
        )
        for name in ("fftconvolve", "oaconvolve")
    }


def scipy_convolve(x, w, options):
    return {"scipy.ndimage": Contender(lambda: scipy.ndimage.convolve(x, w, **options), lambda y: [np.float64(y)])}


def whole_network(network, x):
    """PyTorch in both memory formats, and the two that optimise a whole graph."""

    def contender(name, memory_format):
        model = torch.inference_mode()(builders.Torch(network, x.ndim - 2, memory_format).__call__)
        return f"torch {name}", Contender(
            partial(model, torch.from_numpy(x).contiguous(memory_format=memory_format)), _numpy
        )

    last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    graph = Graph(network, x.shape)
    model = _onnx_model(graph.nodes, {"x": x}, graph.constants, [graph.output])
    return dict([contender("first", torch.contiguous_format), contender("last", last)]) | runtimes(model, x)


def in_openvino(model, x):
    core, settings = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    infer = partial(request.infer, [x], share_inputs=True, share_outputs=True)
    return Contender(infer, lambda results: list(results.values()))


def runtimes(model, x):
    """`model` is an ONNX file's path or its bytes."""
    return _onnx_session(model, [x]) | {"openvino": in_openvino(model, x)}


def _octave(x_h, x_l, hh, hl, lh, ll):
    y_h = F.conv2d(x_h, hh, padding=1).add_(F.interpolate(F.conv2d(x_l, lh, padding=1), scale_factor=2))
    y_l = F.conv2d(F.avg_pool2d(x_h, 2), hl, padding=1).add_(F.conv2d(x_l, ll, padding=1))
    return y_h, y_l


def torch_octave(inputs, weights):
    return in_torch(_octave, *inputs, *weights[:4])


def torch_octave_training(inputs, weights, dy):
    def step(dy_h, dy_l, *arguments):
        outputs = _octave(*arguments)
        return *outputs, *torch.autograd.grad(outputs, arguments, (dy_h, dy_l))

    return in_torch(step, *dy, *inputs, *weights[:4], requires_grad=True)


def _onnx_model(nodes, inputs, constants, outputs):
    def described(name, shape):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    graph = onnx.helper.make_graph(
        nodes,
        "layer",
        [described(name, array.shape) for name, array in inputs.items()],
        [described(name, None) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 19)])
    return model.SerializeToString()


def _onnx_session(model, inputs):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    named = {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return {"onnxruntime": Contender(lambda: session.run(None, named), list)}


def _onnx_conv(layer, source, weights, target):
    rank = len(layer.size)
    return onnx.helper.make_node(
        "ConvTranspose" if layer.transposed else "Conv",
        [source, weights],
        [target],
        strides=[layer.stride] * rank,
        pads=[layer.options["padding"]] * 2 * rank,
        dilations=[layer.dilation] * rank,
        group=layer.groups,
    )


def onnx_conv(layer, x, w):
    return _onnx_session(_onnx_model([_onnx_conv(layer, "x", "w", "y")], {"x": x}, {"w": w}, ["y"]), [x])


def onnx_octave(layer, inputs, weights):
    node = onnx.helper.make_node
    paths = {"hh": "x_h", "hl": "pooled", "lh": "x_l", "ll": "x_l"}
    nodes = [
        node("AveragePool", ["x_h"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        *(_onnx_conv(layer, source, name, f"from_{name}") for name, source in paths.items()),
        node(
            "Resize",
            ["from_lh", "", "scales"],
            ["up"],
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        ),
        node("Add", ["from_hh", "up"], ["y_h"]),
        node("Add", ["from_hl", "from_ll"], ["y_l"]),
    ]
    constants = {name: getattr(weights, name) for name in paths} | {"scales": np.float32([1, 1, 2, 2])}
    named = dict(zip(("x_h", "x_l"), inputs, strict=True))
    return _onnx_session(_onnx_model(nodes, named, constants, ["y_h", "y_l"]), inputs)


def ncnn_conv(layer, x, w):
    """A dense 2-D layer in strict float32. Input and output stay in ncnn's own packed layout."""
    net = ncnn.Net()
    net.opt.num_threads = THREADS
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    height, width = layer.size
    # Shape hints let ncnn choose among its Winograd variants.
    hints = [f"-23330=4,3,{width},{height},{channels}" for channels in (layer.channels, layer.filters)]
    settings = f"0={layer.filters} 1={layer.kernel} 4={layer.options['padding']} 6={w.size}"
    net.load_param_mem(f"7767517\n2 2\nInput x 0 1 x {hints[0]}\nConvolution y 1 1 x y {hints[1]} {settings}\n")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "weights.bin")
        model.write_bytes(bytes(4) + w.tobytes())
        net.load_model(str(model))

    def run(packed):
        extractor = net.create_extractor()
        extractor.input("x", packed)
        return extractor.extract("y", 1)[1]

    def contender(mats):
        lanes = run(mats[0]).elempack
        packed = [ncnn.convert_packing(mat, lanes) for mat in mats]
        return Contender(lambda: [run(mat) for mat in packed], unpacked)

    def unpacked(mats):
        plain = [ncnn.convert_packing(mat, 1) for mat in mats]
        return [np.stack([np.array(mat.batch(n)) for mat in plain for n in range(mat.n)])]

    return {
        "ncnn by image": contender([ncnn.Mat(image).clone() for image in x]),
        "ncnn batched": contender([ncnn.Mat(x, batch_index=0).clone()]),
    }
