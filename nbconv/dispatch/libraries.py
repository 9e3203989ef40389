"""Other libraries' host arrays as NumPy arrays and back, without copies. No library is imported before the caller's."""

import sys
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj, is_dask_array, is_jax_array, is_torch_array

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


def is_watched(value: Any) -> bool:
    """Whether this is a tensor whose uses autograd records."""
    return bool(is_torch_array(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled())


def is_on_gpu(value: Any) -> bool:
    if is_torch_array(value):  # Asking a tensor that requires grad for its interface would raise.
        return bool(value.is_cuda)
    if is_jax_array(value):
        try:
            return bool(value.__dlpack_device__()[0] == _DLPACK_CUDA)
        except (AttributeError, BufferError, TypeError):  # A tracer, or sharded.
            return False
    return (
        isinstance(value, DeviceArray)
        or hasattr(value, "__cuda_ndarray__")
        or hasattr(value, "__cuda_array_interface__")
    )


def is_foreign(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return False
    is_lazy = hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None
    return is_lazy or is_array_api_obj(value) or hasattr(value, "__dlpack__")


def check_is_concrete(name: str, value: Array) -> None:
    """Check that an array's values are at hand, and that they are all there is to it."""
    if is_watched(value):
        raise TypeError(
            f"{name} requires grad, but only the forward functions can be differentiated; pass {name}.detach()"
        )
    if is_jax_array(value):
        if isinstance(value, sys.modules["jax"].core.Tracer):
            raise TypeError(
                f"{name} is a JAX tracer, and nbconv cannot run under jit, grad or vmap; "
                "call it outside them, or through jax.pure_callback"
            )
    elif is_dask_array(value):
        raise TypeError(f"{name} is a Dask array, which cannot be used here; pass {name}.compute()")
    elif hasattr(value, "__dask_graph__"):
        raise TypeError(f"{name} is a lazy {type(value).__name__}; pass the Dask array that it holds")


def as_numpy(name: str, value: Array) -> np.ndarray:
    check_is_concrete(name, value)
    try:
        if is_torch_array(value):
            return np.asarray(value.detach().resolve_conj().resolve_neg().numpy())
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
    if is_torch_array(out) and (out.is_conj() or out.is_neg()):
        raise ValueError(f"{name} is a lazily conjugated or negated tensor, which cannot be written; pass a plain one")


def note_written(out: Array) -> None:
    """Lets autograd notice that a tensor which it saved has been overwritten."""
    if is_torch_array(out):
        sys.modules["torch"].autograd.graph.increment_version(out)
