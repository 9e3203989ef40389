"""Finds a kernel's machine code: in the package, in the cache, or by compiling it."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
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
_SWITCH_SECONDS = 2e-5  # The thread that runs LLVM needs the GIL back after each of hundreds of short calls.


def cache_folders() -> list[Path]:
    return store.cache_folders("nbconv-kernels", numba.config.CACHE_DIR)


@cache
def _announce() -> None:
    """Tell a person who is waiting, once, why. A program's log is left alone."""
    if sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules):
        print("nbconv: compiling kernels, which takes some seconds. Later runs load them from disk.", file=sys.stderr)


@contextmanager
def _settings_for_compiling() -> Iterator[None]:
    usual = numba.config.DISABLE_JIT, sys.getswitchinterval(), gc.isenabled()
    try:
        # `NUMBA_DISABLE_JIT` is meant for the user's own functions. Kernels use addresses, and cannot run as Python.
        numba.config.DISABLE_JIT = False
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.disable()  # It would take an eighth of the time, and free little.
        yield
    finally:
        numba.config.DISABLE_JIT = usual[0]
        sys.setswitchinterval(usual[1])
        if usual[2]:
            gc.enable()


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

    def translated(self) -> tuple[list[str], list[str]]:
        """Its intermediate code, and the symbols of the objects that it calls."""
        translate = translation.translated_in_parallel if self.is_parallel else translation.translated
        with global_compiler_lock, _settings_for_compiling():
            modules, called = translation.whole_code(translate(self.function, self.argument_types), self.symbol)
        return modules, sorted(called & OBJECTS.keys())

    def compiled(self, modules: list[str], called: list[str]) -> bytes:
        return " ".join(called).encode() + b"\n" + machine.object_file(modules, self.symbol)


OBJECTS: dict[str, Object] = {}  # by their symbols
_addresses: dict[str, int] = {}


def declare(function: Callable[..., None], real: str, is_parallel: bool = False) -> Object:
    declared = Object(function, real, is_parallel)
    OBJECTS[declared.symbol] = declared
    return declared


def addresses_of(objects: Iterable[Object]) -> list[int]:
    """Loads them, and all that they call."""
    symbols = [each.symbol for each in objects]
    with global_compiler_lock:
        found = _find([symbol for symbol in dict.fromkeys(symbols) if symbol not in _addresses])
        _addresses.update(machine.load({symbol: content.partition(b"\n")[2] for symbol, content in found.items()}))
    return [_addresses[symbol] for symbol in symbols]


def _find(symbols: list[str]) -> dict[str, bytes]:
    """Compiling has two halves, Numba's and LLVM's. A second thread does LLVM's, while the next kernel is begun."""
    found: dict[str, bytes] = {}
    translated: dict[str, tuple[list[str], list[str]]] = {}

    def finish(each: Object) -> None:
        found[each.symbol] = content = each.compiled(*translated[each.symbol])
        store.write(cache_folders(), each.cache_key, content)

    second_thread = ThreadPoolExecutor(1, "nbconv-llvm")
    try:
        for symbol in symbols:
            each = OBJECTS[symbol]
            if content := each.in_package() or each.in_cache():
                found[symbol], called = content, content.partition(b"\n")[0].decode().split()
            else:
                _announce()
                _, called = translated[symbol] = each.translated()
                with suppress(RuntimeError):  # Python starts no thread while it exits.
                    second_thread.submit(finish, each)
            symbols += [name for name in called if name not in symbols and name not in _addresses]
        second_thread.shutdown()
    finally:
        second_thread.shutdown(cancel_futures=True)
    for symbol in translated.keys() - found.keys():  # What that thread failed to do is done here, or raises here.
        finish(OBJECTS[symbol])
    return found
