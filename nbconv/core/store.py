"""Compiled code on disk, for both back ends.

A *key* holds all that shaped the code. A file starts with a checksum of its key and its content together, so one that
is damaged, stale or made for another machine reads as missing.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
_CHECKSUM_BYTES = 32


@cache
def source_digest(back_end: str) -> str:
    """Of every file that this back end's kernels may take code or constants from."""
    sources = [path for folder in (back_end, "core") for path in sorted(PACKAGE.glob(f"{folder}/**/*.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def cache_folders(name: str, chosen: str | None) -> list[Path]:
    """In order of preference, which is Numba's."""
    if chosen:
        return [Path(chosen, name)]
    return [
        PACKAGE / "__pycache__" / name,
        Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), name),
    ]


def _file_name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(folders: Iterable[Path], key: str) -> bytes | None:
    for folder in folders:
        with suppress(OSError):
            stored = (folder / _file_name(key)).read_bytes()
            if stored[:_CHECKSUM_BYTES] == _checksum(key, content := stored[_CHECKSUM_BYTES:]):
                return content
    return None


def write(folders: Iterable[Path], key: str, content: bytes) -> Path | None:
    """Into the first folder that takes it, which is returned. A full or read-only disk is no error."""
    for folder in folders:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as hidden:  # Other processes may be reading.
                Path(hidden, "new").write_bytes(_checksum(key, content) + content)
                Path(hidden, "new").replace(folder / _file_name(key))
            return folder
    return None
