"""The subclasses that converted modules become. Each call is run by nbconv or by PyTorch, whichever is faster."""

from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nbconv.dispatch.operators import DIFFERENTIABLE
from nbconv.dispatch.torch_internals import is_stand_in
from nbconv.interop import pytorch
from nbconv.nn._onnx import is_exporting_to_onnx
from nbconv.nn._subclasses import PLAIN, Answering, holds_its_own_memory, untagged
from nbconv.nn._translate import TRANSLATIONS, Translation
from nbconv.nn._verdict import CHANNELS_LAST, ON_PYTORCH, verdict

_MOST_REMEMBERED = 32


def _is_dense(tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...]) -> bool:
    return bool(tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested and tensor.dtype in dtypes)


def _decision(module: Any, more: dict[str, Any], x: Any, w: Any = None, bias: Any = None) -> tuple[int, Any]:
    """The verdict on a call with plain tensors, and its options. `more` are options that the module does not hold."""
    operator, ranks, translate = module._translation
    if not _is_dense(x, (torch.float32, torch.float64)) or x.dim() - 2 not in ranks:
        return ON_PYTORCH, None
    for tensor in (w, bias):
        if tensor is not None and (not _is_dense(tensor, (x.dtype,)) or torch.is_autocast_enabled("cpu")):
            return ON_PYTORCH, None
    options = translate(module, x)
    if options is None:
        return ON_PYTORCH, None
    options = options | more
    if is_dynamo_compiling():
        from nbconv.nn import _compiling

        return _compiling.verdict_node(operator, x, w, options).shape[0], options
    return verdict(operator, x, w, options), options


def _on_nbconv(module: Any, more: dict[str, Any], x: Any, w: Any = None, bias: Any = None) -> torch.Tensor | None:
    """The result for plain tensors; or None, to leave the call to PyTorch."""
    answer, options = _decision(module, more, x, w, bias)
    if answer == ON_PYTORCH:
        return None
    operands = {"x": x} if w is None else {"x": x, "w": w, "bias": bias}
    try:
        return pytorch.run(DIFFERENTIABLE[module._translation.operator], operands | options, answer == CHANNELS_LAST)
    except (TypeError, ValueError):
        return None  # PyTorch takes some settings that nbconv does not, and has its own errors for the rest.


def _run(module: Any, on_pytorch: Any, more: dict[str, Any], *tensors: Any) -> Any:
    """`tensors` are the input, and any weights and bias. `on_pytorch(*tensors)` is what the original module does."""
    x = tensors[0]
    if is_dynamo_compiling() or type(x) is not torch.Tensor or x.layout is not torch.strided:
        return _run_anew(module, on_pytorch, more, tensors)
    # Python that runs between two kernels finds the caches cold, and deciding anew would cost a small network a tenth
    # of its time. Remembering is safe whatever changes later, because PyTorch's result is always right.
    kind_of_call = x.shape, x.stride(), x.dtype, x.requires_grad, torch.is_grad_enabled()
    if kind_of_call in module._declined:
        return on_pytorch(*tensors)
    return _run_anew(module, on_pytorch, more, tensors, kind_of_call)


def _run_anew(module: Any, on_pytorch: Any, more: dict[str, Any], tensors: Any, kind_of_call: Any = None) -> Any:
    # Whoever makes TorchScript or ONNX wants a model that runs without Python.
    is_compiling = torch.compiler.is_compiling()
    if torch.jit.is_tracing() or (is_compiling and is_exporting_to_onnx()):
        return on_pytorch(*tensors)
    others = [tensor for tensor in tensors if tensor is not None and type(tensor) not in PLAIN]
    if tensors[0] is not None and (not others or (is_compiling and all(map(is_stand_in, others)))):
        y = _on_nbconv(module, more, *tensors)
        if y is None and kind_of_call and tensors[0].is_cpu and not torch.is_autocast_enabled("cpu"):
            module._declined = {kind_of_call, *islice(module._declined, _MOST_REMEMBERED)}
        return on_pytorch(*tensors) if y is None else y
    if tensors[0] is None or is_compiling:
        return on_pytorch(*tensors)
    are_tags = all(isinstance(tensor, torch.Tensor) and holds_its_own_memory(tensor) for tensor in others)
    if not are_tags or _decision(module, more, *map(untagged, tensors))[0] == ON_PYTORCH:
        return on_pytorch(*tensors)
    if getattr(module, "padding_mode", "zeros") != "zeros":  # PyTorch pads first, by a function of its own.
        more = more | {"padding": 0, "padding_mode": "zeros"}
    with Answering(module._translation.operator, len(tensors), partial(_on_nbconv, module, more)):
        return on_pytorch(*tensors)


class Converted(torch.nn.Module):
    """TorchScript compiles only the lines that call `_on_pytorch`, which is the original class' method."""

    _declined = ()  # the kinds of call that were left to PyTorch

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_declined"}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, backend=nbconv"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self) is not SUBCLASSES[self._original]:  # A wrapper has since derived a class of its own.
            return super().__reduce_ex__(protocol)
        return _blank, (self._original,), self.__getstate__()


class _Resampling(Converted):
    # TorchScript must be left to infer a tensor or a pair.
    def forward(self, input: torch.Tensor):  # type: ignore[no-untyped-def]
        if not torch.jit.is_scripting():
            return _run(self, self._on_pytorch, {}, input)
        return self._on_pytorch(input)


class _Conv(Converted):
    # PyTorch's `forward` reads the weights, once: reading a parametrised one computes it, and may change its state.
    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if not torch.jit.is_scripting():
            return _run(self, self._on_pytorch, {}, input, weight, bias)
        return self._on_pytorch(input, weight, bias)


_TRANSPOSES = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


def _transposed(module: Any, x: torch.Tensor, output_size: list[int] | None) -> torch.Tensor:
    """In place of PyTorch's `forward`, which would read the weights a second time."""
    if module.padding_mode != "zeros":
        return module._on_pytorch(x, output_size)  # It raises.
    (rank,), w, bias = module._translation.ranks, module.weight, module.bias
    stride, padding, dilation = module.stride, module.padding, module.dilation
    extra = module._output_padding(x, output_size, stride, padding, module.kernel_size, rank, dilation)

    def on_pytorch(*tensors: Any) -> torch.Tensor:
        return _TRANSPOSES[rank - 1](*tensors, stride, padding, extra, module.groups, dilation)

    return _run(module, on_pytorch, {"output_padding": extra}, x, w, bias)


class _ConvTranspose(Converted):
    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        if not torch.jit.is_scripting():
            return _transposed(self, input, output_size)
        return self._on_pytorch(input, output_size)


def _renamed(method: Any, name: str) -> FunctionType:
    """TorchScript tells methods apart by their own names."""
    renamed = FunctionType(method.__code__, method.__globals__, name, method.__defaults__, method.__closure__)
    renamed.__annotations__ = method.__annotations__
    return renamed


def _subclass(original: Any, translation: Translation) -> type:
    base = {"conv": _Conv, "conv_transpose": _ConvTranspose}.get(translation.operator, _Resampling)
    replaced = _renamed(original._conv_forward if base is _Conv else original.forward, "_on_pytorch")
    members = {"_original": original, "_translation": translation, "_on_pytorch": replaced, "__module__": __name__}
    return type(original.__name__, (base, original), members)


SUBCLASSES = {original: _subclass(original, translation) for original, translation in TRANSLATIONS.items()}


def _blank(original: type) -> Any:
    """A converted module without its state. Pickles call this, so its name and meaning are fixed."""
    return object.__new__(SUBCLASSES[original])
