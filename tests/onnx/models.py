"""Small ONNX models, and what ONNX Runtime makes of them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import nbconv


def parsed(signature, body, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> model {signature} {{ {body} }}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return model


def single(operator, x, *constants, opset=19, outputs=1, **attributes):
    """One node, whose first input has dynamic axes. A constant of None is left out."""
    names, results = [f"c{i}" * (c is not None) for i, c in enumerate(constants)], [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *names], results, **attributes)],
        "model",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)],
        list(map(helper.make_empty_tensor_value_info, results)),
        [numpy_helper.from_array(np.asarray(c), name) for name, c in zip(names, constants, strict=True) if name],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def in_runtime(model, *arrays):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), arrays, strict=True)})


def assert_same(got, wanted, tolerance=2e-5):
    for y, want in zip(got if isinstance(got, tuple) else [got], wanted, strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(y, want, rtol=0, atol=tolerance * np.abs(want).max(initial=0), strict=True)
        else:
            np.testing.assert_array_equal(y, want, strict=True)


def assert_agrees(model, *arrays):
    assert_same(nbconv.onnx.load(model)(*arrays), in_runtime(model, *arrays))
