"""Compiled kernels on disk. Numba's own cache never finds closures again."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from nbconv.cuda.runtime import toolkit

_PACKAGE = Path(__file__).parents[2]
_DIGEST_BYTES = 32


@cache
def _fingerprint() -> bytes:
    digest = hashlib.sha256(toolkit.versions().encode())
    for source in sorted([*_PACKAGE.glob("cuda/**/*.py"), *_PACKAGE.glob("core/**/*.py")]):
        digest.update(source.read_bytes())
    return digest.digest()


def folders() -> list[Path]:
    """In order of preference, which is Numba's."""
    if chosen := os.environ.get("NBCONV_CUDA_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "nbconv-cubins")]
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [_PACKAGE / "cuda" / "__pycache__" / "cubins", Path(caches, "nbconv-cubins")]


def _write(path: Path, content: bytes) -> None:
    """All at once, since other processes may be reading."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.write_bytes(content)
        partial.replace(path)


def cached(key: str, compile_it: Callable[[], tuple[bytes, str]]) -> tuple[bytes, str]:
    """A cubin and its entry's name. A damaged file is replaced, and a full or read-only disk only costs time."""
    paths = [folder / hashlib.sha256(_fingerprint() + key.encode()).hexdigest()[:32] for folder in folders()]
    for path in paths:
        with suppress(OSError):
            content = path.read_bytes()
            if hashlib.sha256(content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
                entry, _, cubin = content[_DIGEST_BYTES:].partition(b"\0")
                return cubin, entry.decode()
    cubin, name = compile_it()
    content = name.encode() + b"\0" + cubin
    for path in paths:
        with suppress(OSError):
            _write(path, hashlib.sha256(content).digest() + content)
            break
    return cubin, name
