"""Describe this installation of nbconv, or compile its kernels ahead of a job."""

import argparse
import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module, metadata

import numpy as np

import nbconv

_LIBRARIES = "numba", "llvmlite", "numpy", "scipy", "array-api-compat", "dask", "torch", "jax", "numba-cuda"
_BAR_WIDTH = 30


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _cache_folder() -> str | None:
    """Numba keeps a folder for each of the source's. This is the one that holds them all."""
    from numba.core.caching import FunctionCache

    from nbconv.cpu.microkernels import dense
    from nbconv.cpu.runtime import driver

    try:
        return os.path.commonpath([str(FunctionCache(each).cache_path) for each in (driver.drive, dense.multiply)])
    except RuntimeError:  # No folder is writable.
        return None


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

    from nbconv.cpu import tuning

    facts = {
        "nbconv": nbconv.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{library: _version(library) or "not installed" for library in _LIBRARIES},
        "processor": tuning.CPU_NAME,
        "tuning": tuning.KIND,
        "vector width": f"{tuning.VECTOR_BYTES} bytes",
        "threads": f"{numba.get_num_threads()} ({numba.threading_layer()})",
        "cache folder": _cache_folder() or "none is writable, so every process compiles; set NUMBA_CACHE_DIR",
        "CUDA": _cuda(),
    }
    for name, value in facts.items():
        print(f"{name:18}{value}")


def _compilations() -> dict[str, Callable[[], object]]:
    """All CPU code is a worker, for either precision, or the driver that calls one. So no operator need be run."""
    from nbconv.cpu.jit import compiler
    from nbconv.cpu.runtime import driver

    import_module("nbconv.cpu.program")  # and through it, every worker
    jobs: dict[str, Callable[[], object]] = {
        "serial driver": partial(compiler.compile_driver, driver.drive, False),
        "parallel driver": partial(compiler.compile_driver, driver.drive, True),
    }
    for real in map(np.dtype, ("float32", "float64")):
        jobs |= {f"{real} {worker.name}": partial(worker.address, real) for worker in compiler.WORKERS}
    return jobs


def _show_progress(done: int, total: int, label: str) -> None:
    """A terminal gets one line that is redrawn; a log gets them all."""
    line = f"[{'#' * (_BAR_WIDTH * done // total):{_BAR_WIDTH}}] {done:2}/{total} {label}"
    if sys.stderr.isatty():
        print(f"\r{line:79}", end="\n" * (done == total), file=sys.stderr, flush=True)
    else:
        print(line, file=sys.stderr, flush=True)


def _warmup() -> None:
    start, folder = time.perf_counter(), _cache_folder()
    if folder is None:
        sys.exit("No cache folder is writable, so nothing would be kept. Set NUMBA_CACHE_DIR to one that is.")
    jobs = _compilations()
    for done, (name, job) in enumerate(jobs.items()):
        _show_progress(done, len(jobs), name)
        job()
    _show_progress(len(jobs), len(jobs), "done")
    print(f"{len(jobs)} kernels are ready in {folder}, after {time.perf_counter() - start:.1f} s.")


def _main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m nbconv", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("info", help="versions, vector width, threads, cache folder and CUDA").set_defaults(run=_info)
    commands.add_parser("warmup", help="compile every CPU kernel into the disk cache").set_defaults(run=_warmup)
    parser.parse_args(arguments).run()


if __name__ == "__main__":
    _main()
