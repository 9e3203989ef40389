"""Finds a kernel's machine code: in the package, in the cache, or by compiling it."""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import llvmlite
import numba
from numba.core.compiler_lock import global_compiler_lock

from nbconv.core import store
from nbconv.cpu import tuning
from nbconv.cpu.jit import machine, translation
from nbconv.cpu.jit.records import numba_type
from nbconv.cpu.targets import HOST, LEVELS, TARGET

SHIPPED = store.PACKAGE / "cpu" / "shipped"  # Only a wheel from `make wheel` has this folder.
_SOURCES = store.source_digest("cpu")  # Read now, in case they are edited while this process runs.
# Those of Numba's settings that change the code which it makes.
_SETTINGS = "OPT", "BOUNDSCHECK", "DEBUGINFO_DEFAULT", "DEBUG_JIT", "JIT_COVERAGE", "LOOP_VECTORIZE", "SLP_VECTORIZE"


def cache_folders() -> list[Path]:
    return store.cache_folders("nbconv-kernels", numba.config.CACHE_DIR)


@cache
def _announce() -> None:
    """Tell a person who is waiting, once, why. A program's log is left alone."""
    if sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules):
        print("nbconv: compiling kernels, which takes some seconds. Later runs load them from disk.", file=sys.stderr)


class Object(NamedTuple):
    """A function for one floating type, as an object file of its own.

    The stored form is a line with the symbols of the other objects that it calls, and then the machine code.
    """

    function: Callable[..., None]
    real: str
    is_parallel: bool = False  # If so, it calls Numba's threads, in a way that may change with Numba's version.

    @property
    def symbol(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}.{self.real}"

    @property
    def argument_types(self) -> tuple[Any, ...]:
        hints = get_type_hints(self.function, include_extras=True)
        return tuple(numba_type(hint, getattr(numba, self.real)) for name, hint in hints.items() if name != "return")

    @property
    def shipped_key(self) -> str:
        version = numba.__version__ if self.is_parallel else None
        return repr((self.symbol, _SOURCES, tuning.compiled_constants(), LEVELS.get(tuning.KIND), version))

    @property
    def cache_key(self) -> str:
        settings = [repr(getattr(numba.config, name)) for name in _SETTINGS]
        return repr((self.shipped_key, TARGET, numba.__version__, llvmlite.__version__, settings))

    def in_package(self) -> bytes | None:
        level = LEVELS.get(tuning.KIND)
        return store.read([SHIPPED], self.shipped_key) if level and HOST.can_run(level) else None

    def in_cache(self) -> bytes | None:
        return store.read(cache_folders(), self.cache_key)

    def compiled(self) -> bytes:
        translate = translation.translated_in_parallel if self.is_parallel else translation.translated
        with global_compiler_lock, translation.jit_enabled():
            modules = translation.whole_code(translate(self.function, self.argument_types), self.symbol)
            code, called = machine.object_file(modules, self.symbol)
        return " ".join(name for name in called if name in OBJECTS).encode() + b"\n" + code

    def found(self) -> bytes:
        if content := self.in_package() or self.in_cache():
            return content
        _announce()
        store.write(cache_folders(), self.cache_key, content := self.compiled())
        return content

    def address(self) -> int:
        """Loads it, and all that it calls."""
        with global_compiler_lock:
            if self.symbol not in _addresses:
                called, _, code = self.found().partition(b"\n")
                for symbol in called.decode().split():
                    OBJECTS[symbol].address()
                _addresses[self.symbol] = machine.load(code, self.symbol)
            return _addresses[self.symbol]


OBJECTS: dict[str, Object] = {}  # by their symbols
_addresses: dict[str, int] = {}


def declare(function: Callable[..., None], real: str, is_parallel: bool = False) -> Object:
    declared = Object(function, real, is_parallel)
    OBJECTS[declared.symbol] = declared
    return declared
