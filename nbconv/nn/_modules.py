"""The subclasses that converted modules become. Each call decides afresh whether nbconv or PyTorch runs it."""

from types import FunctionType
from typing import Any

import torch

from nbconv.dispatch.routes import DIFFERENTIABLE
from nbconv.interop import pytorch
from nbconv.nn._gain import gains
from nbconv.nn._memory import has_channels_innermost
from nbconv.nn._translate import TRANSLATIONS, Translation


def _is_ordinary(value: Any, dtypes: tuple[torch.dtype, ...]) -> bool:
    """Whether this is a dense host tensor, of no subclass with rules of its own."""
    is_stand_in = torch.compiler.is_compiling() and isinstance(value, torch.Tensor)
    if not (type(value) in (torch.Tensor, torch.nn.Parameter) or is_stand_in):
        return False
    return bool(value.is_cpu and value.layout == torch.strided and not value.is_nested and value.dtype in dtypes)


def _on_nbconv(module: Any, x: Any, weights: dict[str, Any], **more: Any) -> torch.Tensor | None:
    """The module's result; or None, to leave the call to PyTorch."""
    operator, ranks, translate = module._translation
    # Whoever traces to TorchScript wants a model that runs without Python.
    if not _is_ordinary(x, (torch.float32, torch.float64)) or x.dim() - 2 not in ranks or torch.jit.is_tracing():
        return None
    for tensor in weights.values():
        if tensor is not None and (not _is_ordinary(tensor, (x.dtype,)) or torch.is_autocast_enabled("cpu")):
            return None
    options = translate(module, x)
    if options is None or not gains(operator, x, options | weights):
        return None
    arguments = {"x": x, **weights, **options, **more}
    return pytorch.run(DIFFERENTIABLE[operator], arguments, has_channels_innermost(x, weights.get("w")))


class Converted(torch.nn.Module):
    """TorchScript compiles only the lines that call `_on_pytorch`, which is the original class' method."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self) is not SUBCLASSES[self._original]:  # A wrapper has since derived a class of its own.
            return super().__reduce_ex__(protocol)
        return _blank, (self._original,), self.__getstate__()


class _Resampling(Converted):
    # TorchScript must be left to infer a tensor or a pair.
    def forward(self, input: torch.Tensor):  # type: ignore[no-untyped-def]
        if not torch.jit.is_scripting():
            y = _on_nbconv(self, input, {})
            if y is not None:
                return y
        return self._on_pytorch(input)


class _Conv(Converted):
    # PyTorch's `forward` reads the weights, once: reading a parametrised one computes it, and may change its state.
    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if not torch.jit.is_scripting():
            y = _on_nbconv(self, input, {"w": weight, "bias": bias})
            if y is not None:
                return y
        return self._on_pytorch(input, weight, bias)


_TRANSPOSES = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


def _transposed(module: Any, x: torch.Tensor, output_size: list[int] | None) -> torch.Tensor:
    """In place of PyTorch's `forward`, which would read the weights a second time."""
    if module.padding_mode != "zeros":
        return module._on_pytorch(x, output_size)  # It raises.
    (rank,), w, bias = module._translation.ranks, module.weight, module.bias
    stride, padding, dilation = module.stride, module.padding, module.dilation
    extra = module._output_padding(x, output_size, stride, padding, module.kernel_size, rank, dilation)
    y = _on_nbconv(module, x, {"w": w, "bias": bias}, output_padding=extra)
    return _TRANSPOSES[rank - 1](x, w, bias, stride, padding, extra, module.groups, dilation) if y is None else y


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
