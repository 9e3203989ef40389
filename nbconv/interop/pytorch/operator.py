"""`torch.ops.nbconv.call`, with its derivatives and its rule for `vmap`; and the short cut around it.

`torch.library.register_autograd` would drop forward-mode tangents, and does not work under `torch.func`. So the
operator has an autograd kernel of its own, which treats one level of a transform at a time, as PyTorch's own do.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from nbconv.dispatch import torch_internals as internals
from nbconv.interop.pytorch.kernel import allocate, compute
from nbconv.interop.transforms import batching, derivatives
from nbconv.interop.transforms.call import Apply, Arrays, Call, Zeros, from_text, to_text

Tensors = Sequence[torch.Tensor]
Compute = Callable[[Call, Sequence[str], Tensors], Tensors]

_library = torch.library.Library("nbconv", "DEF")
# A call refuses to be captured. This tag makes `torch.compile` leave it out of the CUDA graphs that it records.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
# Exported programs store this name and schema.
_library.define("call(str call, Tensor[] operands) -> Tensor[]", tags=_TAGS)
_OPERATOR = torch.ops.nbconv.call.default


def _overrides_functions(tensor: torch.Tensor) -> bool:
    """False for a subclass that only tags its tensors."""
    inherited = getattr(type(tensor).__torch_function__, "__func__", None) is torch.Tensor.__torch_function__.__func__
    return has_torch_function([tensor]) and not inherited


def is_direct(tensors: Tensors) -> bool:
    """Whether no transform, tracer, mode or subclass would see the operator, so that the dispatcher can be spared."""
    if has_torch_function(tensors) and (internals.has_function_mode() or any(map(_overrides_functions, tensors))):
        return False
    return internals.is_eager() and all(map(internals.holds_its_values, tensors))


def is_recorded(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return internals.may_have_tangents()


def apply(call: Call, operands: Arrays) -> Arrays:
    names, tensors = tuple(operands), list(operands.values())
    if not is_direct(tensors):
        return dict(zip(call.results, _OPERATOR(to_text(call, names), tensors), strict=True))
    if is_recorded(tensors):
        results = NbconvCall.apply(call, names, compute, *tensors)
    else:
        results = compute(call, names, tensors)
    if has_torch_function(tensors):
        tag = next(type(tensor) for tensor in tensors if has_torch_function([tensor]))
        results = [result.as_subclass(tag) for result in results]
    return dict(zip(call.results, results, strict=True))


def as_expanded(array: torch.Tensor | Zeros, device: torch.device) -> torch.Tensor:
    return torch.zeros((), dtype=array.dtype, device=device).expand(array.shape) if isinstance(array, Zeros) else array


def _applying_on(device: torch.device) -> Apply:
    """As `apply`, but it also takes `Zeros`."""
    return lambda call, operands: apply(call, {name: as_expanded(array, device) for name, array in operands.items()})


_SingleLevelFunction: Any = internals.single_level_function()


class NbconvCall(_SingleLevelFunction):
    @staticmethod
    def forward(context: Any, call: Call, names: tuple[str, ...], run: Compute, *tensors: torch.Tensor) -> Tensors:
        results = tuple(run(call, names, tensors))
        wanted = tuple([name for name, need in zip(names, context.needs_input_grad[3:], strict=True) if need])
        read = derivatives.values_read(call, names, wanted)
        context.save_for_backward(*[t if name in read else None for name, t in zip(names, tensors, strict=True)])
        context.save_for_forward(*tensors)  # Only until this call returns.
        context.set_materialize_grads(False)
        context.call, context.names, context.wanted, context.device = call, names, wanted, results[0].device
        context.outlines = [(t.shape, t.dtype) for t in tensors], [(y.shape, y.dtype) for y in results]
        return results

    @staticmethod
    def backward(context: Any, *dys: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, names, (operand_outlines, result_outlines) = context.call, context.names, context.outlines
        operands = _or_zeros(names, context.saved_tensors, operand_outlines)
        cotangents = _or_zeros(call.results, dys, result_outlines)
        gradients = derivatives.pull_back(_applying_on(context.device), call, operands, cotangents, context.wanted)
        if any(dy is not None for dy in dys):
            # To `torch.autograd.grad`, a missing gradient would mean that the operand was never used.
            for name in context.wanted:
                if name not in gradients:
                    gradients[name] = torch.zeros(
                        operands[name].shape, dtype=operands[name].dtype, device=context.device
                    )
        return None, None, None, *map(gradients.get, names)

    @staticmethod
    def jvp(context: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, names = context.call, context.names
        given = {name: tangent for name, tangent in zip(names, tangents[3:], strict=True) if tangent is not None}
        # PyTorch turns forward mode off here, and an enclosing `torch.func.jvp` would then find only zeros.
        with internals.with_forward_mode():
            primals = [forward_ad.unpack_dual(tensor, level=0).primal for tensor in context.saved_tensors]
            operands = dict(zip(names, primals, strict=True))
            found = derivatives.push_forward(_applying_on(context.device), call, operands, given)
        for name, (shape, dtype) in zip(call.results, context.outlines[1], strict=True):
            if name not in found and (dtype.is_floating_point or dtype.is_complex):
                found[name] = torch.zeros(shape, dtype=dtype, device=context.device)
        return tuple(map(found.get, call.results))


def _or_zeros(names: Sequence[str], tensors: Sequence[torch.Tensor | None], outlines: Sequence[Any]) -> Arrays:
    triples = zip(names, tensors, outlines, strict=True)
    return {name: Zeros(*outline) if tensor is None else tensor for name, tensor, outline in triples}


def _autograd_kernel(keys: Any, text: str, tensors: Tensors) -> Tensors:
    redispatch = internals.below_autograd(_OPERATOR, keys)

    def run(_call: Call, _names: Sequence[str], operands: Tensors) -> Tensors:
        return redispatch(text, list(operands))

    with internals.allowing_single_levels():
        return list(NbconvCall.apply(*from_text(text), run, *tensors))


def _vmap_rule(info: Any, axes: Any, text: str, tensors: Tensors) -> tuple[Tensors, list[int]]:
    call, names = from_text(text)
    mapped = {name: axis for name, axis in zip(names, axes[1], strict=True) if axis is not None}
    operands = {
        name: t.movedim(mapped[name], 0) if name in mapped else t for name, t in zip(names, tensors, strict=True)
    }
    if batching.can_fold(call, operands, mapped):
        results = list(batching.folded(torch, apply, call, operands, mapped, info.batch_size).values())
    else:
        entries = zip(*(operands[name].unbind() for name in mapped), strict=True)
        each = [apply(call, operands | dict(zip(mapped, entry, strict=True))) for entry in entries]
        results = [torch.stack([one[name] for one in each]) for name in call.results]
    return results, [0] * len(results)


for _device in ("CPU", "CUDA"):
    _library.impl("call", lambda text, tensors: compute(*from_text(text), tensors), _device)
_library.impl("call", _autograd_kernel, "Autograd", with_keyset=True)
torch.library.register_fake(_OPERATOR, lambda text, tensors: allocate(*from_text(text), tensors), lib=_library)
torch.library.register_vmap(_OPERATOR, _vmap_rule, lib=_library)
