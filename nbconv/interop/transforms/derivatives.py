"""Every derivative of every call, as further calls, so that any order costs no more code.

Gradients follow PyTorch: each is the adjoint under the real inner product. A derivative that is zero is left out.
"""

from collections.abc import Collection, Iterable
from typing import Any

from nbconv.dispatch.operators import DIFFERENTIABLE
from nbconv.interop.transforms.call import (
    ADDENDS,
    DATA,
    FORWARD,
    GRADIENT,
    RESULT_GRADIENTS,
    TANGENT,
    WEIGHTS,
    Apply,
    Arrays,
    Call,
    Zeros,
)
from nbconv.interop.transforms.evaluation import derivative_named
from nbconv.ops.rounding import dtype_named


def forward_results(operands: Collection[str]) -> tuple[str, ...]:
    """The names of an operator's results that have derivatives."""
    if "x_h" not in operands:
        return ("y",)
    return tuple([f"y_{band}" for band in "hl" if f"weights.h{band}" in operands or f"weights.l{band}" in operands])


def _is_linear(call: Call) -> bool:
    return DIFFERENTIABLE[call.operator].tangent is None


def _is_rounded(call: Call) -> bool:
    dtype = dict(call.options).get("dtype")
    return dtype is not None and dtype_named(dtype).kind not in "fc"


def _check_is_differentiable(call: Call) -> None:
    """An option that the gradient does not know may make the operator anything but linear."""
    gradient = DIFFERENTIABLE[call.operator].gradient
    known = gradient.parameters if gradient else ()
    for name, _ in call.options:
        if name not in known and name != "return_indices":
            raise TypeError(f"{call.operator} has no derivative with the option {name}")


def _partners(names: Collection[str]) -> frozenset[str]:
    """What these operands are multiplied by."""
    partners = frozenset() if DATA.isdisjoint(names) else WEIGHTS
    return partners if WEIGHTS.isdisjoint(names) else partners | DATA


def values_read(call: Call, operands: Collection[str], wanted: Collection[str]) -> frozenset[str]:
    """The operands whose values `pull_back` needs, for these gradients. Of the others it needs only the shapes."""
    if not _is_linear(call):
        return frozenset(operands if "x" in wanted else ["x", "indices"])
    if call.kind == FORWARD:
        return _partners(wanted) | {"indices"}
    read = frozenset(["indices"]) if RESULT_GRADIENTS.issuperset(wanted) else RESULT_GRADIENTS | {"indices"}
    return read if RESULT_GRADIENTS.isdisjoint(wanted) else read | _partners(call.results)


def _replaced(operands: Arrays, names: frozenset[str], values: Arrays) -> Arrays:
    """Those of the `names` that have no new value become zeros."""
    return {
        name: array if name not in names else values[name] if name in values else Zeros.like(array)
        for name, array in operands.items()
    }


def _summed(terms: Iterable[Arrays]) -> Arrays:
    total: Arrays = {}
    for term in terms:
        total |= {name: total[name] + array if name in total else array for name, array in term.items()}
    return total


def _result_tangents(apply: Apply, call: Call, operands: Arrays, tangents: Arrays) -> Arrays:
    """Of the operator's own results, by the product rule."""
    if not tangents or _is_rounded(call):
        return {}
    if not _is_linear(call):
        return apply(call.of_kind(TANGENT, ("y",)), operands | {"tx": tangents["x"]})
    forward = call.of_kind(FORWARD, forward_results(operands))
    first, *others = [factor for factor in (DATA, WEIGHTS) if not factor.isdisjoint(tangents)] or [DATA | WEIGHTS]
    # The addends' tangents go in once. As zeros they stay, since they have a say in the result's type.
    terms = [_replaced(operands, first | ADDENDS, tangents)]
    terms += [_replaced(_replaced(operands, factor, tangents), ADDENDS, {}) for factor in others]
    return _summed(apply(forward, term) for term in terms)


def _expansion(apply: Apply, call: Call, operands: Arrays) -> Any:
    """The second derivatives at `x`, of an operator that is not linear; or None, if they are zero."""
    curvature = DIFFERENTIABLE[call.operator].curvature
    return curvature and derivative_named(curvature)(apply, operands["x"], **dict(call.options))


def _hessian_product(apply: Apply, call: Call, operands: Arrays, changes: Arrays, wanted: Collection[str]) -> Arrays:
    """How the `wanted` gradients move with the operands, at a fixed `dy`. This map is its own adjoint."""
    if not _is_linear(call):
        expansion = _expansion(apply, call, operands) if "x" in changes and "x" in wanted else None
        return {"x": expansion.hessian_product(operands["dy"], changes["x"])} if expansion else {}
    moved = tuple(name for name in wanted if name in _partners(changes))
    if not moved:
        return {}
    return apply(call.of_kind(GRADIENT, moved), _replaced(operands, DATA | WEIGHTS | ADDENDS, changes))


def push_forward(apply: Apply, call: Call, operands: Arrays, tangents: Arrays) -> Arrays:
    """The tangents of a call's results, from those of some of its operands."""
    _check_is_differentiable(call)
    if call.kind == FORWARD:
        return _result_tangents(apply, call, operands, tangents)
    linear_in = RESULT_GRADIENTS | {"tx"}
    terms = [] if linear_in.isdisjoint(tangents) else [apply(call, _replaced(operands, linear_in, tangents))]
    if call.kind == GRADIENT:
        terms.append(_hessian_product(apply, call, operands, tangents, call.results))
    elif "x" in tangents and (expansion := _expansion(apply, call, operands)):
        terms.append({"y": expansion.second_tangent(operands["tx"], tangents["x"])})
    return _summed(terms)


def pull_back(apply: Apply, call: Call, operands: Arrays, cotangents: Arrays, wanted: tuple[str, ...]) -> Arrays:
    """The gradients of the `wanted` operands, from those of all of a call's results, which may be `Zeros`."""
    _check_is_differentiable(call)
    given = {name: each for name, each in cotangents.items() if not isinstance(each, Zeros) and name != "indices"}
    if not given or not wanted:
        return {}
    if call.kind == FORWARD:
        dys = {f"d{name}": dy for name, dy in cotangents.items() if name != "indices"}
        return apply(call.of_kind(GRADIENT, wanted), operands | dys)
    if call.kind == TANGENT:
        at = {name: array for name, array in operands.items() if name != "tx"} | {"dy": given["y"]}
        gradients = _hessian_product(apply, call, at, {"x": operands["tx"]}, wanted)
        if "tx" in wanted:
            gradients["tx"] = apply(call.of_kind(GRADIENT, ("x",)), at)["x"]
        return gradients
    gradients = _hessian_product(apply, call, operands, given, wanted)
    if not RESULT_GRADIENTS.isdisjoint(wanted):
        primals = {name: array for name, array in operands.items() if name not in RESULT_GRADIENTS}
        gradients |= {f"d{name}": each for name, each in _result_tangents(apply, call, primals, given).items()}
    return gradients
