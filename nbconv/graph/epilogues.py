"""Moves the arithmetic that follows a convolution into it.

A factor for each channel goes into the weights, and a term for each channel into the bias. Then one array can be added
as the residual, and then comes an activation. Each is peeled off the formula that reads the result, innermost first.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np

from nbconv.core import formulas as f
from nbconv.core.formulas import Formula, apply
from nbconv.dispatch.options import layout_named
from nbconv.graph.nodes import Call, Constant, Graph, Map, Node, Value, constant, digest_of, domain, shared_constant
from nbconv.ops.prepared import ActivationOption

# For each result of a layer: the names of the weights that lead to it, of its bias, and of its residual.
_PLAIN = ((("w",), "bias", "residual"),)
LAYERS = {
    "conv": _PLAIN,
    "conv_transpose": _PLAIN,
    "octave_conv": (
        (("weights.hh", "weights.lh"), "weights.bias_h", "residual_h"),
        (("weights.hl", "weights.ll"), "weights.bias_l", "residual_l"),
    ),
}
_MOST_SCALING = 1e12  # A factor beyond this, either way, could take the weights out of range.


def is_layer(operation: object) -> bool:
    """Whether it is a forward convolution that takes an epilogue, as one under `nan_policy="omit"` does not."""
    return isinstance(operation, Call) and operation.name in LAYERS and "mask" not in operation.parameters


def _subformulas(formula: Formula) -> Iterator[Formula]:
    yield formula
    for operand in formula.operands:
        yield from _subformulas(operand)


def _replaced(formula: Formula, old: Formula, new: Formula) -> Formula:
    if formula == old:
        return new
    return replace(formula, operands=tuple(_replaced(each, old, new) for each in formula.operands))


def _activations(y: Formula, formula: Formula) -> Iterator[tuple[Formula, ActivationOption]]:
    """The usual ways to write each."""
    relu, gate = apply(f.LARGER, y, 0), apply(f.EXPIT, y)
    yield from ((apply(f.SMALLER, relu, 6), "relu6"), (relu, "relu"), (y * gate, "silu"), (gate * y, "silu"))
    for part in _subformulas(formula):
        if part.operation == f.MULTIPLY and part.operands[0] == y and part.operands[1].operation == f.CONSTANT:
            if not 0 < (slope := float(part.operands[1].number)) < 1:
                continue
            spellings = [apply(f.MAXIMUM, y, part), apply(f.MAXIMUM, part, y)]
            for test in (f.LESS, f.AT_MOST):
                spellings += [apply(f.WHERE, apply(test, 0, y), y, part), apply(f.WHERE, apply(test, y, 0), part, y)]
            yield from ((spelling, ("leaky_relu", slope)) for spelling in spellings)


class _Result:
    """One result of a layer, while the formulas that follow it are peeled."""

    def __init__(self, layer: Node, number: int, readers: dict[Value, list[Node | None]]) -> None:
        self.layer, self.value, self._readers = layer, layer.outputs[number], readers
        call = cast(Call, layer.operation)
        self._weights, self._bias, self._residual = LAYERS[call.name][call.positions[number]]
        self._layout = layout_named(call.options["layout"])
        self._channels = self._layout.shape_in(self.value.shape)[1]

    @property
    def _arrays(self) -> dict[str, Value]:
        return dict(zip(cast(Call, self.layer.operation).given, self.layer.operands, strict=True))

    def _give(self, arrays: dict[str, Value]) -> None:
        arrays = self._arrays | arrays
        self.layer.operation = replace(cast(Call, self.layer.operation), given=tuple(arrays))
        self.layer.operands = list(arrays.values())

    def _reader(self) -> tuple[Node, Map, Formula] | None:
        """The one node that reads the result, if it is a map of the same shape and precision; and how it reads it."""
        node, *others = self._readers[self.value] or [None]
        if node is None or others or not isinstance(node.operation, Map):
            return None
        if node.operation.real != self.value.dtype or domain(node) != self.value.shape:
            return None
        return node, node.operation, f.read(node.operands.index(self.value))

    def holds_every_use(self, part: Formula) -> bool:
        _, operation, y = cast(tuple[Node, Map, Formula], self._reader())
        rest = _replaced(operation.formula, part, f.constant(0))
        return rest != operation.formula and y not in _subformulas(rest)

    def peel(self, part: Formula) -> None:
        """Make the reader take the result in the place of this part. A reader that has no work left goes."""
        node, operation, y = cast(tuple[Node, Map, Formula], self._reader())
        formula = _replaced(operation.formula, part, y)
        used = {int(each.number) for each in _subformulas(formula) if each.operation == f.READ}
        kept = [value for number, value in enumerate(node.operands) if number in used]
        for value in set(node.operands) - set(kept):
            self._readers[value].remove(node)
        reads = [f.read(kept.index(value)) if value in kept else y for value in node.operands]
        node.operation, node.operands = replace(operation, formula=f.substituted(formula, reads)), kept
        if formula == y and operation.folding is None and node.outputs[0].dtype == self.value.dtype:
            # The reader's value becomes the layer's, so that those who read it need not change.
            self.layer.outputs[self.layer.outputs.index(self.value)] = self.value = node.outputs[0]
            self.value.node = self.layer

    def _next_step(self) -> tuple[Formula, Any] | None:
        """The one operation that is applied to the result, and its other operand: a number, a value, or None."""
        if (found := self._reader()) is None:
            return None
        node, operation, y = found
        part, *others = {each for each in _subformulas(operation.formula) if y in each.operands} or [y]
        if others or len(part.operands) != 2 or part.operands[0] == part.operands[1]:
            return None
        if part.operands[0] != y and part.operation not in (f.ADD, f.MULTIPLY):
            return None
        other = part.operands[part.operands[0] == y]
        if other.operation == f.READ:
            return part, node.operands[int(other.number)]
        return part, other.number if other.operation == f.CONSTANT else None

    def _by_channel(self, operand: Any) -> np.ndarray | None:
        values = operand.known if isinstance(operand, Value) else operand
        if values is None:
            return None
        shape = self._layout.shape_in((1,) * (self.value.ndim - np.ndim(values)) + np.shape(values))
        if np.size(values) != shape[1] or not np.isfinite(values).all():
            return None
        return np.broadcast_to(np.ravel(values), self._channels).astype(float)

    def take_scale_and_shift(self) -> None:
        arrays = self._arrays
        if self._residual in arrays or (self._bias in arrays and arrays[self._bias].known is None):
            return
        weights = {name: arrays[name] for name in self._weights if name in arrays}
        # Sums of integers by integers are exact, and would no longer be.
        can_scale = all(w.known is not None and w.dtype.kind == "f" for w in weights.values())
        scale, has_shift = np.ones(self._channels), False
        shift = np.zeros(self._channels) + (arrays[self._bias].known if self._bias in arrays else 0)
        while (step := self._next_step()) and (values := self._by_channel(step[1])) is not None:
            operation = step[0].operation
            if operation in (f.ADD, f.SUBTRACT):
                shift, has_shift = shift + (values if operation == f.ADD else -values), True
            elif operation in (f.MULTIPLY, f.DIVIDE) and can_scale and values.all():
                factor = values if operation == f.MULTIPLY else 1 / values
                if np.abs(np.log(np.abs(scale * factor))).max() > np.log(_MOST_SCALING):
                    break
                scale, shift = scale * factor, shift * factor
            else:
                break
            self.peel(step[0])
        if (scale != 1).any():
            self._give({name: self._scaled(w, scale) for name, w in weights.items()})
        if has_shift or (self._bias in arrays and (scale != 1).any()):
            self._give({self._bias: constant(shift.astype(self.value.dtype), is_private=True)})

    def _scaled(self, w: Value, scale: np.ndarray) -> Value:
        call, old = cast(Call, self.layer.operation), cast(Constant, w.node.operation)
        if self._layout.bare:
            factors = scale.reshape(())
        elif call.name == "conv_transpose":  # Its weights are `(channels, filters in a group, *kernel)`.
            groups = int(call.options["groups"])
            factors = np.repeat(scale.reshape(groups, -1), w.shape[0] // groups, axis=0)
            factors = factors.reshape(self._layout.shape_out((*factors.shape, *[1] * (w.ndim - 2))))
        else:
            factors = scale.reshape(-1, *[1] * (w.ndim - 1))
        factors = factors.astype(self.value.dtype)
        return shared_constant(
            digest_of(old.digest, factors), lambda: np.multiply(old.values, factors, dtype=factors.dtype)
        )

    def take_residual(self) -> None:
        """It must be ready when the layer runs. Of two layers that are added, the later one takes the earlier."""
        step = self._next_step()
        if (
            not step
            or step[0].operation != f.ADD
            or not isinstance(other := step[1], Value)
            or self._residual in self._arrays
        ):
            return
        is_ready = other.node.number < self.layer.number or not other.node.operands
        if is_ready and (other.shape, other.dtype) == (self.value.shape, self.value.dtype):
            self.peel(step[0])
            self._give({self._residual: other})
            self._readers[other].append(self.layer)

    def activations(self) -> dict[ActivationOption, Formula]:
        if (found := self._reader()) is None:
            return {}
        return {option: part for part, option in _activations(found[2], found[1].formula) if self.holds_every_use(part)}


def with_epilogues(graph: Graph) -> Graph:
    readers = graph.readers()
    for layer in (node for node in graph.nodes if is_layer(node.operation)):
        if not cast(Call, layer.operation).options.get("activation"):
            results = [_Result(layer, number, readers) for number in range(len(layer.outputs))]
            for result in results:
                result.take_scale_and_shift()
                result.take_residual()
            _take_activation(layer, results)
        _name_weights(layer)
    return Graph.between(graph.inputs, graph.outputs)


def _take_activation(layer: Node, results: list[_Result]) -> None:
    """An octave layer has one for both its bands."""
    call, found = cast(Call, layer.operation), [result.activations() for result in results]
    for option in found[0]:
        if all(option in each for each in found):
            for result in results:
                result.peel(result.activations()[option])
            layer.operation = replace(call, options=call.options | {"activation": option})
            return


def _name_weights(layer: Node) -> None:
    """Fixed weights are packed once, and kept under a name that tells them from those of other layers."""
    call = cast(Call, layer.operation)
    names = {name for weights, _, _ in LAYERS[call.name] for name in weights}
    weights = [value.node.operation for name, value in zip(call.given, layer.operands, strict=True) if name in names]
    digests = [each.digest for each in weights if isinstance(each, Constant)]
    name = len(digests) == len(weights) and digest_of(*digests, *call.given, layout_named(call.options["layout"]).name)
    layer.operation = replace(call, options=call.options | {"prepared": name})
