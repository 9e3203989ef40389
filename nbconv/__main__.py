"""Describe this installation of nbconv, or compile its kernels ahead of a job."""

import argparse
import platform
import sys
import time
from collections import Counter
from collections.abc import Sequence
from importlib import import_module, metadata
from pathlib import Path

import nbconv
from nbconv.core import store

_LIBRARIES = "numba", "llvmlite", "numpy", "scipy", "array-api-compat", "dask", "torch", "jax", "numba-cuda"
_BAR_WIDTH = 20
_NO_FOLDER = "No cache folder can be written, so nothing would be kept. Set NUMBA_CACHE_DIR to one that can."


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _cache_folder() -> Path | None:
    """The first that can be written."""
    from nbconv.cpu.jit.objects import cache_folders

    return store.write(cache_folders(), "a trial", b"")


def _kernels() -> str:
    from nbconv.cpu.ahead import every_object

    places = Counter("package" if each.in_package() else "cache" if each.in_cache() else "" for each in every_object())
    return f"{places['package']} in the package, {places['cache']} in the cache, {places['']} compiled when first used"


def _cuda() -> str:
    if not _version("numba-cuda"):
        return "not available: numba-cuda is not installed"
    try:
        cuda = import_module("numba.cuda")
        if cuda.is_available() and (gpus := list(cuda.gpus)):
            names = (gpu.name.decode() if isinstance(gpu.name, bytes) else gpu.name for gpu in gpus)
            return ", ".join(names)
    except Exception as error:  # A broken installation can raise anything, and is what a user wants reported.
        return f"not available: {type(error).__name__}: {' '.join(str(error).split())}"
    return "not available: no driver or no GPU was found"


def _info() -> None:
    import numba

    from nbconv.cpu import targets, tuning

    facts = {
        "nbconv": nbconv.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{library: _version(library) or "not installed" for library in _LIBRARIES},
        "processor": targets.HOST.processor,
        "tuning": tuning.KIND,
        "vector width": f"{tuning.VECTOR_BYTES} bytes",
        "threads": f"{numba.get_num_threads()} ({numba.threading_layer()})",
        "kernels": _kernels(),
        "cache folder": _cache_folder() or "none is writable, so every process compiles; set NUMBA_CACHE_DIR",
        "CUDA": _cuda(),
    }
    for name, value in facts.items():
        print(f"{name:18}{value}")


def _show_progress(done: int, total: int, label: str) -> None:
    """A terminal gets one line that is redrawn; a log gets them all."""
    line = f"[{'#' * (_BAR_WIDTH * done // total):{_BAR_WIDTH}}] {done:3}/{total} {label}"
    if sys.stderr.isatty():
        print(f"\r{line:79.79}", end="\n" * (done == total), file=sys.stderr, flush=True)
    else:
        print(line, file=sys.stderr, flush=True)


def _warmup() -> None:
    from nbconv.cpu.ahead import compile_all, every_object
    from nbconv.cpu.jit.objects import cache_folders

    start = time.perf_counter()
    missing = [each for each in every_object() if not (each.in_package() or each.in_cache())]
    if missing and not _cache_folder():
        sys.exit(_NO_FOLDER)
    for done, (each, content) in enumerate(compile_all(missing), 1):
        if not store.write(cache_folders(), each.cache_key, content):
            sys.exit(_NO_FOLDER)
        _show_progress(done, len(missing), each.symbol.removeprefix("nbconv.cpu."))
    print(f"Compiled {len(missing)} kernels in {time.perf_counter() - start:.1f} s. There are now {_kernels()}.")


def _main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m nbconv", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("info", help="versions, processor, threads, kernels and CUDA").set_defaults(run=_info)
    commands.add_parser("warmup", help="compile the CPU kernels that are not yet on disk").set_defaults(run=_warmup)
    parser.parse_args(arguments).run()


if __name__ == "__main__":
    _main()
