"""Other libraries' host arrays as NumPy arrays and back, without copies. No library is imported before the caller's."""

import sys
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj, is_jax_array, is_torch_array

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array
from nbconv.dispatch.torch_internals import dlpack_capsule, holds_its_values, is_lazy_zero, is_making_a_graph

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_ONLY_PLAIN = "only nbconv's plain operators, without out=,"


# These are traced by `torch.compile`, which warns of the caches in `array_api_compat`.
def is_dask(value: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(value, getattr(sys.modules["dask.array"], "Array", ()))


def is_data_array(value: Any) -> bool:
    return "xarray" in sys.modules and isinstance(value, getattr(sys.modules["xarray"], "DataArray", ()))


def is_dataset(value: Any) -> bool:
    return "xarray" in sys.modules and isinstance(value, getattr(sys.modules["xarray"], "Dataset", ()))


def is_labelled(value: Any) -> bool:
    return is_data_array(value) or is_dataset(value)


def is_jax_tracer(value: Any) -> bool:
    return "jax.core" in sys.modules and isinstance(value, getattr(sys.modules["jax.core"], "Tracer", ()))


def is_tensor_or_proxy(value: Any) -> bool:
    return ("torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ()))) or is_proxy(
        value
    )


def is_proxy(value: Any) -> bool:
    """Whether `torch.fx` put this in a tensor's place. It claims to have every attribute."""
    return "torch.fx" in sys.modules and isinstance(value, getattr(sys.modules["torch.fx"], "Proxy", ()))


def is_being_compiled() -> bool:
    """Whether `torch.compile` is tracing this. PyTorch must have been imported."""
    return bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def is_on_gpu(value: Any) -> bool:
    if is_torch_array(value):  # Asking a tensor that requires grad for its interface would raise.
        return bool(value.is_cuda)
    if is_jax_array(value):
        try:
            return bool(value.__dlpack_device__()[0] == _DLPACK_CUDA)
        except (AttributeError, BufferError, TypeError):  # A tracer, or sharded.
            return False
    return isinstance(value, DeviceArray) or (
        (hasattr(value, "__cuda_ndarray__") or hasattr(value, "__cuda_array_interface__")) and not is_proxy(value)
    )


def is_foreign(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):  # `torch.compile` cannot trace a union of these.
        return False
    is_lazy = hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None
    return is_lazy or is_array_api_obj(value) or hasattr(value, "__dlpack__")


def _check_tensor(name: str, tensor: Any) -> None:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{name} requires grad, but {_ONLY_PLAIN} can be differentiated; pass {name}.detach()")
    if not holds_its_values(tensor):
        raise TypeError(
            f"{name}, a {type(tensor).__name__}, cannot be viewed as a NumPy array: it is not a dense tensor on the "
            f"host or a CUDA device, or it wraps another, and {_ONLY_PLAIN} run under PyTorch's transforms"
        )
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError(f"{name} has a tangent, but {_ONLY_PLAIN} can be differentiated; pass {name}.detach()")
    if is_making_a_graph():
        raise TypeError(f"{name} is being traced, and the result would be kept as a constant; {_ONLY_PLAIN} can be")


def check_is_concrete(name: str, value: Array) -> None:
    """Check that an array's values are at hand, and that they are all there is to it."""
    if is_torch_array(value):
        _check_tensor(name, value)
    elif is_jax_tracer(value):
        raise TypeError(f"{name} is a JAX tracer, but {_ONLY_PLAIN} run under jit, grad or vmap")
    elif is_proxy(value):
        raise TypeError(f"{name} is a torch.fx proxy, but {_ONLY_PLAIN} can be traced; see torch.fx.wrap")
    elif is_dask(value):
        raise TypeError(f"{name} is a Dask array, which cannot be used here; pass {name}.compute()")
    elif hasattr(value, "__dask_graph__"):
        raise TypeError(f"{name} is a lazy {type(value).__name__}; pass the Dask array that it holds")


class _Loan:
    """Offers a tensor's memory to NumPy. `Tensor.numpy` would leave its storage unresizable for ever."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return dlpack_capsule(self._tensor)


def tensor_as_numpy(name: str, tensor: Any) -> np.ndarray:
    """For a host tensor that `holds_its_values`. Its derivatives are the caller's concern."""
    if tensor.is_conj() or tensor.is_neg() or is_lazy_zero(tensor):
        tensor = tensor.detach().clone()
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but its storage has been freed")
    try:
        return np.from_dlpack(_Loan(tensor))
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name}, a Tensor of {tensor.dtype}, cannot be viewed as a NumPy array: {error}") from None


def as_numpy(name: str, value: Array) -> np.ndarray:
    check_is_concrete(name, value)
    if is_torch_array(value):
        return tensor_as_numpy(name, value)
    try:
        if value.__dlpack_device__()[0] != _DLPACK_CPU:
            raise BufferError("it is not in the host's memory")
        return np.from_dlpack(value)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        described = f"{type(value).__name__} of {getattr(value, 'dtype', 'unknown type')}"
        raise TypeError(f"{name}, a {described}, cannot be viewed as a NumPy array: {error}") from None


def like(model: Any, array: np.ndarray) -> Array:
    """`array` in the type of `model`, if that has a namespace to make it with."""
    if is_torch_array(model):
        return sys.modules["torch"].from_numpy(array)
    if isinstance(model, np.ndarray | np.generic) or not is_array_api_obj(model):
        return array
    return array_namespace(model).from_dlpack(array, device=getattr(model, "device", None))


def copy_of(array: Array) -> Array:
    """A copy in the same library, through which autograd still sees."""
    if is_torch_array(array):
        return array.clone()
    if isinstance(array, np.ndarray):
        return array.copy()
    return array_namespace(array).asarray(array, copy=True)


def check_can_be_written(name: str, out: Array) -> None:
    """Intake would resolve such a tensor into a copy, and the result would go there."""
    if is_torch_array(out) and (out.is_conj() or out.is_neg() or is_lazy_zero(out)):
        raise ValueError(
            f"{name} is a lazily conjugated, negated or zeroed tensor, which cannot be written; pass a plain one"
        )


def note_written(out: Array) -> None:
    """Lets autograd notice that a tensor which it saved has been overwritten."""
    if is_torch_array(out):
        sys.modules["torch"].autograd.graph.increment_version(out)
