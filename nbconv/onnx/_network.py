"""A model's graph, checked, and with its constants folded."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import defs, helper

from nbconv.core.program import Array
from nbconv.core.views import DType
from nbconv.onnx._nodes import STANDARD_DOMAINS, Evaluation, Node, type_lacked

_OLDEST_OPSET = 11
# Computed constants may take so many bytes, and so many times the stored weights' more.
_CONSTANT_BYTES, _COPIES_OF_WEIGHTS = 1 << 30, 4


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # A dynamic axis has a name. None stands for any shape.
    is_setting: bool  # whether it holds sizes, axes or the like, whose values a trace needs

    @classmethod
    def of(cls, info: onnx.ValueInfoProto, is_setting: bool) -> "Input":
        tensor = info.type.tensor_type
        shape = (
            each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param or "?"
            for each in tensor.shape.dim
        )
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return cls(info.name, dtype, tuple(shape) if tensor.HasField("shape") else None, is_setting)

    def checked(self, x: Array) -> Array:
        """In the model's type. Any real number may become a float, but no other conversion may lose anything."""
        if not np.can_cast(x.dtype, self.dtype, "same_kind" if self.dtype.kind == "f" else "safe"):
            raise TypeError(f"the input {self.name!r} must hold {self.dtype}, got {x.dtype}")
        if self.shape is not None and (
            len(self.shape) != x.ndim
            or any(isinstance(wanted, int) and wanted != size for wanted, size in zip(self.shape, x.shape, strict=True))
        ):
            raise ValueError(
                f"the input {self.name!r} must have shape ({', '.join(map(str, self.shape))}), got {x.shape}"
            )
        return x.astype(self.dtype, copy=False)


def _needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(filter(None, node.outputs)):
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def _settings(nodes: Sequence[Node], inputs: Iterable[onnx.ValueInfoProto]) -> set[str]:
    """The inputs of at most one axis whose values lead to a shape."""
    wanted: set[str] = set()
    for node in reversed(nodes):
        is_wanted = not node.reads_only_shapes and not wanted.isdisjoint(filter(None, node.outputs))
        wanted.update(node.inputs if is_wanted else node.known_inputs)
    return {each.name for each in inputs if each.name in wanted and len(each.type.tensor_type.shape.dim) <= 1}


def _lacks(
    nodes: Sequence[Node], inputs: Iterable[onnx.ValueInfoProto], known: set[str], weights: Any
) -> Iterator[str]:
    """`known` holds the values that do not depend on the data."""
    types = {each.name: type_lacked(each.type.tensor_type.elem_type) for each in inputs}
    for each in (each for each in inputs if each.name not in weights):
        if lacked := types[each.name] if each.type.HasField("tensor_type") else "something other than a tensor":
            yield f"{lacked} as the input {each.name!r}"
    for node in nodes:
        is_folded = node.reads_only_shapes or known.issuperset(filter(None, node.inputs))
        yield from node.lacks(is_folded)
        if is_folded:
            known.update(node.outputs)
            continue
        yield from (f"{node.operator} with {types[name]}" for name in node.inputs if name in weights and types[name])
        if not known.issuperset(node.known_inputs):
            yield f"{node.operator} with sizes, indices or settings that depend on the data's values"


def _check_wiring(nodes: Sequence[Node], inputs: Iterable[str], outputs: Iterable[str]) -> None:
    made = {"", *inputs}
    for node in nodes:
        node.check()
        if missing := set(node.inputs) - made:
            raise ValueError(f"the model is damaged: {node} reads {min(missing)!r}, which nothing before it makes")
        if twice := made.intersection(filter(None, node.outputs)):
            raise ValueError(f"the model is damaged: {min(twice)!r} is made twice")
        made.update(node.outputs)
    if missing := set(outputs) - (made - {""}):
        raise ValueError(f"the model is damaged: nothing makes its output {min(missing)!r}")


def _show_reshapes_to_norms(nodes: Sequence[Node]) -> None:
    """See `instance_norm`."""
    reshaped = {node.outputs[0]: node.inputs[0] for node in nodes if node.operator == "Reshape"}
    for node in nodes:
        if node.operator == "InstanceNormalization" and node.inputs[0] in reshaped:
            node.inputs.append(reshaped[node.inputs[0]])


class Network:
    def __init__(self, model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> None:
        graph, newest = model.graph, defs.onnx_opset_version()
        opset = max((each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS), default=newest)
        if not model.opset_import:
            raise ValueError("the model is damaged: it names no opset")
        self.output_names = tuple(each.name for each in graph.output)
        nodes = _needed([Node(each, min(opset, newest)) for each in graph.node], self.output_names)
        settings = _settings(nodes, graph.input)
        lacked = list(dict.fromkeys(_lacks(nodes, graph.input, {*weights, *settings}, weights)))
        if not _OLDEST_OPSET <= opset <= newest:
            cure = "onnx.version_converter can raise it" if opset < _OLDEST_OPSET else "upgrade the package onnx"
            lacked.insert(0, f"opset {opset}, where {_OLDEST_OPSET} to {newest} are known ({cure})")
        if lacked:
            raise ValueError("nbconv cannot run this model, which needs:" + "".join(f"\n  {each}" for each in lacked))
        _check_wiring(nodes, (each.name for each in graph.input), self.output_names)
        _show_reshapes_to_norms(nodes)
        self.inputs = [Input.of(each, each.name in settings) for each in graph.input if each.name not in weights]
        self._fold(nodes, weights)

    def _fold(self, nodes: Sequence[Node], weights: dict[str, np.ndarray]) -> None:
        """What also depends on shapes is folded in each trace."""
        self._budget = _CONSTANT_BYTES + _COPIES_OF_WEIGHTS * sum(each.nbytes for each in weights.values())
        evaluation, self._nodes = Evaluation(weights, self._budget), []
        for node in nodes:
            if all(name in evaluation.values for name in node.inputs if name):
                evaluation.run(node)
            else:
                self._nodes.append(node)
        used = {*self.output_names, *(name for node in self._nodes for name in node.inputs)}
        self._constants = {name: value for name, value in evaluation.values.items() if name in used}

    def __call__(self, *given: Any) -> tuple[Array, ...]:
        """This is the function that is fused. A setting comes as a number or a tuple."""
        arrays = {
            each.name: each.checked(np.array(x, each.dtype) if each.is_setting else x)
            for each, x in zip(self.inputs, given, strict=True)
        }
        evaluation = Evaluation(self._constants | arrays, self._budget)
        for node in self._nodes:
            evaluation.run(node)
        return tuple(evaluation.values[name] for name in self.output_names)
