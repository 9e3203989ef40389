"""Reads a checkpoint, a Python 2 pickle, without running anything that it names.

NumPy's own unpickling trusts the file, so arrays are rebuilt here from their raw bytes.
"""

import gzip
import os
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

import numpy as np

LARGEST_CHECKPOINT = 2 << 30


class _Refused(ValueError):
    """Says what is wrong with the file, following its name."""


class _Stored:
    """Collects an object's constructor arguments and state, and does nothing with them."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Array(_Stored):
    pass


class _DType(_Stored):
    pass


def _numbers(data: str | bytes, stored: _DType) -> np.ndarray:
    code, byte_order = stored.arguments[0], stored.state[1]
    if not isinstance(code, str) or code[:1] not in tuple("biufc") or not code[1:].isdigit():
        raise _Refused(f"holds an array of the forbidden type {code!r}; only numbers are allowed")
    return np.frombuffer(
        data.encode("latin1") if isinstance(data, str) else data, np.dtype(code).newbyteorder(byte_order)
    )


def _array(stored: _Array) -> np.ndarray:
    shape, dtype, is_fortran, data = stored.state[-4:]
    return _numbers(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy()


_BUILTINS = ("__builtin__", "builtins")
_MULTIARRAY = ("numpy.core.multiarray", "numpy._core.multiarray")
_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "dtype"): _DType,
    ("numpy", "ndarray"): _Stored,
    **{(module, "_reconstruct"): _Array for module in _MULTIARRAY},
    **{(module, "scalar"): lambda dtype, data: _numbers(data, dtype)[0] for module in _MULTIARRAY},
    **{(module, kind.__name__): kind for module in _BUILTINS for kind in (set, frozenset)},
    **{(module, "object"): _Stored for module in _BUILTINS},
    ("collections", "OrderedDict"): dict,
    ("copy_reg", "_reconstructor"): _Stored,
    # How Python 3 writes bytes in Python 2's protocols.
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("__builtin__", "bytes"): lambda: b"",
}


class _Unpickler(pickle._Unpickler):
    """The pure-Python unpickler: the C one allocates as much as a damaged index tells it to."""

    def find_class(self, module: str, name: str) -> Any:
        # Always a new object, because a pickle can set attributes on whatever it is given.
        if module == "options":
            return type("Option", (_Stored,), {})
        if (module, name) not in _STAND_INS:
            raise _Refused(f"names the forbidden class {module}.{name}; only arrays and plain containers are allowed")
        return lambda *arguments: _STAND_INS[module, name](*arguments)


def _with_arrays(value: Any, seen: dict[int, tuple[Any, Any]]) -> Any:
    """Replace stored arrays by real ones. Layers refer to each other, so each object is visited once."""
    if id(value) not in seen:
        seen[id(value)] = value, value
        if isinstance(value, _Array):
            seen[id(value)] = value, _array(value)
        elif isinstance(value, tuple):
            seen[id(value)] = value, tuple(_with_arrays(entry, seen) for entry in value)
        elif isinstance(value, list | dict):
            for key in range(len(value)) if isinstance(value, list) else value:
                value[key] = _with_arrays(value[key], seen)
    return seen[id(value)][1]


@contextmanager
def _contents(file: IO[bytes]) -> Iterator[IO[bytes]]:
    file.seek(0)
    magic = file.read(2)
    file.seek(0)
    if magic == b"\x1f\x8b":
        with gzip.open(file) as stream:
            yield cast(IO[bytes], stream)
    elif magic == b"PK":
        with zipfile.ZipFile(file) as archive:
            if archive.namelist() != ["data"]:
                raise _Refused(f"is not a checkpoint: a zipped one has the one member 'data', not {archive.namelist()}")
            # zipfile inflates the other methods without any bound on one read.
            if archive.getinfo("data").compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise _Refused("is not a checkpoint: a zipped one is stored or deflated")
            with archive.open("data") as member:
                yield member
    else:
        yield file


def _size(file: IO[bytes]) -> int:
    """Read to the end without keeping anything, which also checks an archive's checksum."""
    size = 0
    try:
        with _contents(file) as stream:
            while size <= LARGEST_CHECKPOINT and (chunk := stream.read(1 << 20)):
                size += len(chunk)
    except _Refused:
        raise
    except Exception as error:
        raise _Refused(f"is a truncated or damaged archive ({error})") from error
    if size > LARGEST_CHECKPOINT:
        raise _Refused(f"inflates past the limit of {LARGEST_CHECKPOINT / 2**30:g} GiB")
    return size


def _layers(file: IO[bytes]) -> list[dict[str, Any]]:
    size = _size(file)
    with _contents(file) as stream:
        try:
            stored = _Unpickler(stream, encoding="latin1").load()
        except _Refused:
            raise
        except Exception as error:  # A damaged pickle can raise anything.
            cause = (
                "is truncated, or is not a checkpoint"
                if stream.tell() >= size
                else "is not a checkpoint, or is damaged"
            )
            raise _Refused(f"{cause} ({error!r})") from error
    state = stored.get("model_state") if isinstance(stored, dict) else None
    layers = state.get("layers") if isinstance(state, dict) else stored
    if not (isinstance(layers, list) and layers and all(isinstance(layer, dict) for layer in layers)):
        raise _Refused("is not a checkpoint: it holds neither a list of layers nor a 'model_state' with 'layers'")
    seen: dict[int, tuple[Any, Any]] = {}
    for layer in layers:
        try:
            _with_arrays(layer, seen)
        except _Refused:
            raise
        except Exception as error:
            raise _Refused(f"has a damaged array in layer {layer.get('name')!r} ({error})") from error
    return layers


def load(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Read the layers of a cuda-convnet checkpoint, and run nothing from the file.

    Parameters
    ----------
    path : str or path
        A checkpoint that is plain, gzipped or zipped. It may take at most 2 GiB once it is inflated.

    Returns
    -------
    list of dict
        The settings and weights of each layer.

    Raises
    ------
    ValueError
        If the file is damaged or is no checkpoint. Also if it names any class but NumPy's arrays of numbers, plain
        containers and cuda-convnet's options.

    See Also
    --------
    translate

    Examples
    --------
    >>> from nbconv.compat import cuda_convnet
    >>> layers = cuda_convnet.load("tests/recordings/cifar_checkpoint.gz")
    >>> layers[-2]["name"], layers[-2]["type"]
    ('probs', 'softmax')
    """
    with open(path, "rb") as file:
        try:
            return _layers(file)
        except _Refused as refusal:
            raise ValueError(f"{os.fspath(path)} {refusal}") from refusal.__cause__
