"""Compiled kernels on disk. Numba's own cache never finds closures again."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

from nbconv.core import store
from nbconv.cuda.runtime import toolkit


@cache
def _fingerprint() -> str:
    return toolkit.versions() + store.source_digest("cuda")


def folders() -> list[Path]:
    return store.cache_folders(
        "nbconv-cubins", os.environ.get("NBCONV_CUDA_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR")
    )


def cached(key: str, compile_it: Callable[[], tuple[bytes, str]]) -> tuple[bytes, str]:
    """A cubin and its entry's name."""
    if content := store.read(folders(), _fingerprint() + key):
        entry, _, cubin = content.partition(b"\0")
        return cubin, entry.decode()
    cubin, name = compile_it()
    store.write(folders(), _fingerprint() + key, name.encode() + b"\0" + cubin)
    return cubin, name
