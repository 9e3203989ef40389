"""A graph's nodes: how each is run, and what of them nbconv lacks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, defs, helper, numpy_helper, shape_inference

from nbconv.core.program import Array
from nbconv.onnx import _arithmetic, _norms, _resize, _shaping, _windows  # noqa: F401  They fill the table.
from nbconv.onnx._files import array_of
from nbconv.onnx._table import TABLE

STANDARD_DOMAINS = ("", "ai.onnx")
_GRAPHS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)
_SPARSE = (AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS)
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_PICKING = ("NonZero", "Unique", "Compress")  # Their inputs bound their results, whose shapes cannot be inferred.
_FEW_ELEMENTS = 64  # No list of sizes or axes is longer.
_FAILURES = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    RuntimeError,
    AssertionError,
    shape_inference.InferenceError,
)


def type_lacked(number: int) -> str | None:
    """The name of one of ONNX's element types, unless it is bool or one of NumPy's own integers and floats."""
    name = next((name for name, value in onnx.TensorProto.DataType.items() if value == number), str(number))
    return None if name in _TYPES else f"the type {name.lower()}"


_TYPES = {"BOOL", "FLOAT16", "FLOAT", "DOUBLE", *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))}


def _attribute(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.TENSOR:
        return array_of(attribute.t)
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _without_trailing_gaps(names: Sequence[str]) -> list[str]:
    return list(names[: max((number for number, name in enumerate(names, 1) if name), default=0)])


class Node:
    def __init__(self, proto: onnx.NodeProto, opset: int) -> None:
        self._proto, self._opset = proto, opset
        self.is_standard = proto.domain in STANDARD_DOMAINS
        self.operator = proto.op_type if self.is_standard else f"{proto.domain}.{proto.op_type}"
        self.inputs, self.outputs = _without_trailing_gaps(proto.input), _without_trailing_gaps(proto.output)
        self.attributes = {each.name: _attribute(each) for each in proto.attribute}
        self._translation = TABLE.get(self.operator)
        self.reads_only_shapes = self.operator in ("Shape", "Size")

    def __str__(self) -> str:
        return f"the {self.operator} node {self._proto.name or self.outputs[0]!r}"

    @property
    def known_inputs(self) -> list[str]:
        """Those whose values it needs when it is traced."""
        known = self._translation.known if self._translation else ()
        return [name for number, name in enumerate(self.inputs) if name and number in known]

    def lacks(self, is_folded: bool) -> Iterator[str]:
        """A node that works only on constants and shapes is folded, and may be almost any of ONNX's."""
        if not self.is_standard or not defs.has(self.operator, self._opset):
            yield self.operator
        elif self._translation and not (is_folded and self._needs_reference):
            reasons = [*self._translation.lacks(self.attributes, len(self.outputs))]
            reasons += filter(None, [type_lacked(self.attributes["to"])] if "to" in self.attributes else [])
            yield from (f"{self.operator} with {reason}" for reason in reasons)
        elif not is_folded or not self._can_be_folded:
            yield self.operator
        else:
            unknown = self.attributes.keys() - self._schema.attributes.keys()
            yield from (f"{self.operator} with the attribute {name}" for name in sorted(unknown))

    def check(self) -> None:
        """Against ONNX's rules for the operator."""
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, dict.fromkeys(STANDARD_DOMAINS, self._opset)
        try:
            if not self._schema.deprecated:
                onnx.checker.check_node(self._proto, context)
        except onnx.checker.ValidationError as error:
            raise ValueError(f"{self} is damaged: {error}") from None

    @property
    def _schema(self) -> defs.OpSchema:
        return defs.get_schema(self.operator, self._opset)

    @property
    def _needs_reference(self) -> bool:
        return not self._translation or any(self._translation.lacks(self.attributes, len(self.outputs)))

    @property
    def _can_be_folded(self) -> bool:
        """A subgraph is code, which could run without end."""
        holds_more = any(each.type in (*_GRAPHS, *_SPARSE) for each in self._proto.attribute)
        makes_tensors = all(any(kind.startswith("tensor") for kind in each.types) for each in self._schema.outputs)
        return makes_tensors and not holds_more and not self.operator.startswith(_RANDOM)

    def bytes_made(self, values: Mapping[str, Array]) -> int:
        """By a node on constants. ONNX infers this from the shapes, and from the values of small inputs."""
        given = {name: values[name] for name in self._proto.input if name}
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given.items()
        }
        small = {name: numpy_helper.from_array(x) for name, x in given.items() if x.size <= _FEW_ELEMENTS}
        opsets = [helper.make_opsetid("", self._opset)]
        made = shape_inference.infer_node_outputs(self._schema, self._proto, types, small, opset_imports=opsets)
        total = 0
        for name in filter(None, self.outputs):
            tensor = made.get(name, onnx.TypeProto()).tensor_type
            if tensor.HasField("shape") and all(each.HasField("dim_value") for each in tensor.shape.dim):
                size = math.prod(each.dim_value for each in tensor.shape.dim)
                total += size * helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
            elif self.operator in _PICKING or self.operator in _NEVER_GROWING:
                total += sum(8 * x.size * x.ndim for x in given.values())
            else:
                raise ValueError("the size of the constant that it makes cannot be told beforehand")
        return total

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        given = [values[name] if name else None for name in self.inputs]
        if self.operator == "Constant" and "value" in self.attributes:
            results: Sequence[Array] = [self.attributes["value"]]
        elif self._translation and not self._needs_reference:
            results = self._translation(given, self.attributes, opset=self._opset, output_count=len(self.outputs))
        else:
            from onnx.reference import ReferenceEvaluator  # Imported late, since few models need it.

            evaluator = ReferenceEvaluator(self._proto, opsets={"": self._opset})
            results = list(evaluator.run(None, dict(zip(self.inputs, given, strict=True))))
        arrays = (np.asarray(y) if isinstance(y, np.generic) else y for y in results)
        return dict(zip(self.outputs, arrays, strict=False))


_NEVER_GROWING = ("Slice", "Squeeze", "Unsqueeze", "Reshape", "Split")


class Evaluation:
    """Runs nodes in turn, on constants and traced arrays. The constants that they make share a budget of bytes."""

    def __init__(self, values: Mapping[str, Array], budget: int) -> None:
        self.values, self._budget, self.left = dict(values), budget, budget

    def run(self, node: Node) -> None:
        try:
            if (
                not node.reads_only_shapes
                and node.operator != "Constant"
                and all(isinstance(self.values[name], np.ndarray) for name in node.inputs if name)
            ):
                self.left -= (size := node.bytes_made(self.values))
                if self.left < 0:
                    raise ValueError(
                        f"it would make a constant of {size:,} bytes, but a model's computed constants may take "
                        f"only {self._budget:,} in all"
                    )
            with np.errstate(all="ignore"):
                self.values |= node.run(self.values)
        except _FAILURES as error:
            shapes = ", ".join(str(self.values[name].shape) for name in node.inputs if name)
            raise ValueError(f"{node} cannot run on inputs of shape {shapes}: {error}") from error
