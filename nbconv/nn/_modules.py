"""The subclasses that converted modules become. Each call decides afresh whether nbconv or PyTorch runs it."""

from typing import Any, ClassVar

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
    _original: ClassVar[Any]
    _translation: ClassVar[Translation]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._original,), self.__getstate__()


class _Resampling(Converted):
    def forward(self, input: torch.Tensor) -> Any:
        y = _on_nbconv(self, input, {})
        return self._original.forward(self, input) if y is None else y


class _Conv(Converted):
    # PyTorch's `forward` reads the weights, once: reading a parametrised one computes it, and may change its state.
    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        y = _on_nbconv(self, input, {"w": weight, "bias": bias})
        return self._original._conv_forward(self, input, weight, bias) if y is None else y


_TRANSPOSES = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


class _ConvTranspose(Converted):
    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> Any:
        if self.padding_mode != "zeros":
            return self._original.forward(self, input, output_size)  # It raises.
        (rank,), w, bias = self._translation.ranks, self.weight, self.bias
        extra = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        y = _on_nbconv(self, input, {"w": w, "bias": bias}, output_padding=extra)
        if y is None:
            return _TRANSPOSES[rank - 1](input, w, bias, self.stride, self.padding, extra, self.groups, self.dilation)
        return y


def _subclass(original: type, translation: Translation) -> type:
    base = {"conv": _Conv, "conv_transpose": _ConvTranspose}.get(translation.operator, _Resampling)
    members = {"_original": original, "_translation": translation, "__module__": __name__}
    return type(original.__name__, (base, original), members)


SUBCLASSES = {original: _subclass(original, translation) for original, translation in TRANSLATIONS.items()}


def _blank(original: type) -> Any:
    """A converted module without its state. Pickles call this, so its name and meaning are fixed."""
    return object.__new__(SUBCLASSES[original])
