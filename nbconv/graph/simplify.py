"""Makes a graph cheaper: what it computes twice is computed once, and neighbouring formulas become one."""

from collections.abc import Hashable
from dataclasses import replace

from nbconv.core import formulas
from nbconv.core.formulas import MOST_ARRAYS, MOST_REGISTERS, Formula
from nbconv.dispatch.calls import frozen
from nbconv.graph.epilogues import with_epilogues
from nbconv.graph.nodes import Call, Concatenate, Graph, Map, Node, Value, domain

_LARGEST_FORMULA = 400  # in terms, with a part that is used twice counted twice


def simplified(graph: Graph) -> Graph:
    """It changes the graph's nodes."""
    return with_epilogues(_with_formulas_joined(_with_joins_nested(_without_repeats(graph))))


def _without_repeats(graph: Graph) -> Graph:
    firsts: dict[Hashable, Node] = {}
    same: dict[Value, Value] = {}
    for node in graph.nodes:
        node.operands, what = [same[value] for value in node.operands], node.operation
        identity = (what.planner, what.given, frozen(list(what.options.items()))) if isinstance(what, Call) else what
        forms = tuple((value.shape, value.dtype) for value in node.outputs)
        same.update(zip(node.outputs, firsts.setdefault((identity, *node.operands, forms), node).outputs, strict=True))
    return Graph.between(graph.inputs, [same[value] for value in graph.outputs])


def _with_joins_nested(graph: Graph) -> Graph:
    """A join of an earlier join's parts and one more takes that join whole. Its parts then need no second copy."""
    joins: dict[Hashable, Value] = {}
    for node in graph.nodes:
        if isinstance(axis := node.operation, Concatenate):
            parts = node.operands
            if earlier := joins.get((axis, *parts[:-1])):
                node.operands = [earlier, parts[-1]]
            elif earlier := joins.get((axis, *parts[1:])):
                node.operands = [parts[0], earlier]
            joins[axis, *parts] = node.outputs[0]
    return graph


def _terms(formula: Formula) -> int:
    return 1 + sum(map(_terms, formula.operands))


def _absorb(node: Node, value: Value) -> bool:
    """Compute one of a map's operands in its formula, if that gives the same numbers and there is room."""
    outer, inner = node.operation, value.node.operation
    if not (isinstance(outer, Map) and isinstance(inner, Map)) or inner.folding is not None:
        return False
    is_rounded_when_stored = value.dtype.kind == "f" and value.dtype != inner.real
    if inner.real != outer.real or is_rounded_when_stored or value.shape != domain(node):
        return False
    operands = list(dict.fromkeys([*(each for each in node.operands if each is not value), *value.node.operands]))
    reads = {each: formulas.read(number) for number, each in enumerate(operands)}
    reads[value] = formulas.substituted(inner.formula, [reads[each] for each in value.node.operands])
    formula = formulas.substituted(outer.formula, [reads[each] for each in node.operands])
    if len(operands) > MOST_ARRAYS or _terms(formula) > _LARGEST_FORMULA:
        return False
    if formulas.encoded((formula,), len(operands)).registers > MOST_REGISTERS:
        return False
    node.operation, node.operands = replace(outer, formula=formula), operands
    return True


def _with_formulas_joined(graph: Graph) -> Graph:
    """From the last node back, so that a value which is used twice joins the formula that holds both uses."""
    readers = {value: set(nodes) for value, nodes in graph.readers().items()}
    for node in reversed(graph.nodes):
        if isinstance(node.operation, Map) and len(found := readers[node.outputs[0]]) == 1:
            (reader,) = found
            if reader and _absorb(reader, node.outputs[0]):
                for value in node.operands:
                    readers[value] = readers[value] - {node} | {reader}
    return Graph.between(graph.inputs, graph.outputs)
