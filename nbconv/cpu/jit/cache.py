"""Numba's disk cache, made safe against damaged files, full disks, and edits that it would overlook."""

import hashlib
import pickle
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from nbconv.cpu import tuning


@cache
def fingerprint() -> str:
    """Numba overlooks edits to helpers, and our tuning, so both go into each cached name."""
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(repr((tuning.TRIPLE, tuning.CPU_NAME, tuning.FEATURES, tuning.TUNING)).encode())
    for source in sorted([*package.glob("cpu/**/*.py"), *package.glob("core/**/*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


class _Checksummed(CompileResultCacheImpl):
    """Damaged machine code would load without complaint, and then crash or miscalculate."""

    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        data = dumps(super().reduce(compiled))
        return hashlib.sha256(data).digest(), data

    def rebuild(self, context: Any, payload: tuple[bytes, bytes]) -> Any:
        digest, data = payload
        if hashlib.sha256(data).digest() != digest:
            raise ValueError("the cached kernel is damaged")
        rtsys.initialize(context)
        return super().rebuild(context, pickle.loads(data))


class KernelCache(FunctionCache):
    """Making one raises `RuntimeError` if there is no writable folder."""

    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own version first imports all that it needs to compile, which takes longer than the loading.
        try:
            return self._load_overload(signature, context)
        except Exception:  # A damaged file can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)
