"""Every private name of PyTorch that nbconv uses. Each is here because PyTorch has no public way to do the same.

Look here first when a new PyTorch fails `make test-versions`. This module does not import PyTorch, so call its
functions only once there is a tensor.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from typing import Any, TypeVar, cast

from nbconv.dispatch.versions import require

Function = TypeVar("Function", bound=Callable[..., Any])

# Each kind of tensor, and each transform, has a key of its own in PyTorch's dispatcher.
_DENSE_TENSOR_KEYS = (
    *("CPU", "AutogradCPU", "AutocastCPU", "CUDA", "AutogradCUDA", "AutocastCUDA"),
    *("ADInplaceOrView", "Conjugate", "Negative", "ZeroTensor"),
)
_EAGER_KEYS = ("BackendSelect", "ADInplaceOrView")
_TRACING_KEYS = ("Tracer", "PreDispatch")


@cache
def _bits_of(keys: tuple[str, ...]) -> int:
    require("torch")  # `nbconv.ndimage` takes no route, so this is where it first meets PyTorch.
    native, bits = sys.modules["torch"]._C, 0
    for key in keys:
        bits |= native.DispatchKeySet(native._dispatch_key_parse(key)).raw_repr()
    return bits


def _active_bits() -> int:
    return cast(int, sys.modules["torch"]._C._dispatch_tls_local_include_set().raw_repr())


def holds_its_values(tensor: Any) -> bool:
    """Whether a tensor is dense, and wraps no other. What is not known to be so is taken not to be."""
    return not ~_bits_of(_DENSE_TENSOR_KEYS) & sys.modules["torch"]._C._dispatch_keys(tensor).raw_repr()


def is_eager() -> bool:
    """Whether no transform, tracer or dispatch mode is active."""
    return not _active_bits() & ~_bits_of(_EAGER_KEYS)


def is_making_a_graph() -> bool:
    """Whether `torch.jit.trace`, `torch.export` or `make_fx` is recording."""
    native = sys.modules["torch"]._C
    has_proxies = native._get_dispatch_mode(native._TorchDispatchModeKey.PROXY) is not None
    return has_proxies or bool(_active_bits() & _bits_of(_TRACING_KEYS))


def has_function_mode() -> bool:
    return bool(sys.modules["torch"]._C._is_torch_function_mode_enabled())


def is_stand_in(value: Any) -> bool:
    """Whether `torch.export` put this in a plain tensor's place."""
    return type(value).__module__ in ("torch._subclasses.fake_tensor", "torch._subclasses.functional_tensor")


def is_lazy_zero(tensor: Any) -> bool:
    """Autograd makes tensors of zeros that have no memory."""
    return bool(tensor._is_zerotensor())


def dlpack_capsule(tensor: Any) -> Any:
    """The public `__dlpack__` refuses a tensor that requires grad."""
    return sys.modules["torch"]._C._to_dlpack_versioned(tensor)


def example_of(size: Any) -> int | None:
    """The value that a symbolic size had when it was traced, if it had one. Reading it does not fix the size."""
    if not isinstance(size, sys.modules["torch"].SymInt):
        return cast(int, size)
    return int(size.node.hint) if size.node.has_hint() else None


def run_while_compiling(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, but it works before PyTorch is imported."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def may_have_tangents() -> bool:
    """Whether forward-mode differentiation is under way."""
    return bool(sys.modules["torch"].autograd.forward_ad._current_level >= 0)


def with_forward_mode(is_enabled: bool = True) -> AbstractContextManager[None]:
    return cast(
        AbstractContextManager[None], sys.modules["torch"].autograd.forward_ad._set_fwd_grad_enabled(is_enabled)
    )


def single_level_function() -> Any:
    """The base of `torch.autograd.Function`. It lacks the layer that hands `torch.func`'s levels to other machinery."""
    return sys.modules["torch"].autograd.function._SingleLevelFunction


def allowing_single_levels() -> AbstractContextManager[None]:
    """Lets a `single_level_function` run under `torch.func`."""
    allow = import_module("torch._functorch.utils").enable_single_level_autograd_function
    return cast(AbstractContextManager[None], allow())


def below_autograd(operator: Any, keys: Any) -> Callable[..., Sequence[Any]]:
    """What an operator's autograd kernel calls to get the results. `keys` are those that the kernel was given."""
    torch = sys.modules["torch"]
    backward_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def run(*arguments: Any) -> Any:
        # A `Function` turns both modes off, but the enclosing levels of `torch.func` have yet to record the call.
        with (
            torch.set_grad_enabled(backward_mode),
            with_forward_mode(forward_mode),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    return run
