"""Reads a model with the package `onnx`, and parts its graph from its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, inliner, numpy_helper

_DAMAGE = DecodeError, onnx.checker.ValidationError, ValueError, TypeError, KeyError, RuntimeError


@contextmanager
def _blaming(cause: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"{cause}: {error}") from None


def array_of(tensor: onnx.TensorProto) -> np.ndarray:
    if external_data_helper.uses_external_data(tensor):
        raise ValueError(f"the tensor {tensor.name!r} is external data that has not been loaded; pass the model's path")
    with _blaming(f"the tensor {tensor.name!r} is damaged"):
        return np.asarray(numpy_helper.to_array(tensor))


def _opened(source: Any) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path or an onnx.ModelProto, got {type(source).__name__}")
    path = os.path.abspath(source)
    with _blaming(f"{path} is damaged, or is not an ONNX file"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
    with _blaming(f"the external data of {path} is missing or damaged"):
        onnx.load_external_data_for_model(model, os.path.dirname(path))
    return model


def _check_names(model: onnx.ModelProto) -> None:
    """Protobuf gives bytes for a name that is not UTF-8."""
    graph = model.graph
    names = [each.name for each in (*graph.input, *graph.output, *graph.initializer)]
    for node in graph.node:
        names += [node.op_type, node.domain, *node.input, *node.output, *(each.name for each in node.attribute)]
    if damaged := [name for name in names if isinstance(name, bytes)]:
        raise ValueError(f"the model is damaged: the name {damaged[0]!r} is not text")


def read(source: Any) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A copy of the model that has its weights among its inputs; and those weights. Its own functions are inlined."""
    model = _opened(source)
    graph = model.graph
    if not graph.output:
        raise ValueError("the model has no outputs: it is empty, damaged, or not an ONNX model")
    _check_names(model)
    if graph.sparse_initializer:
        raise ValueError("nbconv cannot run this model, which has sparse weights")
    weights = {tensor.name: array_of(tensor) for tensor in graph.initializer}
    inputs = [each for each in graph.input if each.name not in weights]
    inputs += [helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in graph.initializer]
    bare = helper.make_model(
        helper.make_graph(graph.node, "model", inputs, graph.output),
        functions=model.functions,
        opset_imports=model.opset_import,
    )
    with _blaming("the model's functions are damaged"):
        return (inliner.inline_local_functions(bare) if bare.functions else bare), weights
