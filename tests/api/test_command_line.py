"""`python -m nbconv`."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
import pytest
from numba.core.caching import CacheImpl

import nbconv
from nbconv import __main__ as command_line
from tests.processes import python


def facts(output):
    return dict(re.split(r"\s{2,}", line, maxsplit=1) for line in output.splitlines())


def test_info_reports_this_process(tmp_path):
    settings = {"NBCONV_VECTOR_BYTES": "16", "NUMBA_NUM_THREADS": "3", "CUDA_VISIBLE_DEVICES": ""}
    found = facts(python("-m", "nbconv", "info", NUMBA_CACHE_DIR=str(tmp_path), **settings))
    assert (found["nbconv"], found["numba"]) == (nbconv.__version__, numba.__version__)
    assert (found["vector width"], found["threads"].split()[0]) == ("16 bytes", "3")
    assert Path(found["cache folder"]).is_relative_to(tmp_path)
    assert found["CUDA"].startswith("not available")


def broken():
    raise OSError("the driver\nis too old")


@pytest.mark.parametrize(
    ("version", "is_available", "report"),
    [
        (None, broken, "not available: numba-cuda is not installed"),
        ("1", lambda: False, "not available: no driver or no GPU was found"),
        ("1", broken, "not available: OSError: the driver is too old"),
        ("1", lambda: True, "First, Second"),
    ],
)
def test_info_on_each_state_of_cuda(monkeypatch, capsys, version, is_available, report):
    gpus = [SimpleNamespace(name=b"First"), SimpleNamespace(name="Second")]
    monkeypatch.setitem(sys.modules, "numba.cuda", SimpleNamespace(is_available=is_available, gpus=gpus))
    monkeypatch.setattr(command_line, "_version", lambda library: version)
    command_line._main(["info"])
    assert facts(capsys.readouterr().out)["CUDA"] == report


def test_without_a_writable_cache_info_says_so_and_warmup_fails(monkeypatch, capsys):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    command_line._main(["info"])
    assert "NUMBA_CACHE_DIR" in facts(capsys.readouterr().out)["cache folder"]
    with pytest.raises(SystemExit, match="NUMBA_CACHE_DIR"):
        command_line._main(["warmup"])


def test_warmup_leaves_nothing_to_compile():
    """A load from disk is trapped as a compilation is, so a cache that other tests have filled hides nothing."""
    script = """
        import sys
        from pathlib import Path
        import numpy as np, nbconv.__main__
        from numba.core import event
        from nbconv.cpu.jit import compiler
        from tests.operators import OPERATORS

        sys.stderr = sys.stdout
        nbconv.__main__._main(["warmup"])
        kept = Path(nbconv.__main__._cache_folder()).rglob(f"*_{compiler.fingerprint()}*.nbi")
        print("on disk:", len(list(kept)))
        compiler._compile = lambda function, *_: sys.exit(f"{function.__module__}.{function.__name__} was left")
        with event.install_recorder("numba:compile") as compilations:
            for dtype in ("f4", "f8"):
                for operator in OPERATORS:
                    operator.both_ways(operator.arrays(np.random.default_rng(0), dtype))
                nbconv.ndimage.convolve(np.ones((500, 600), dtype), np.ones((3, 3)))
                nbconv.gemm(*np.ones((2, 64, 64), dtype))
        print("compiled:", len(compilations.buffer))
    """
    output = python("-c", script, NUMBA_NUM_THREADS="2")
    done, total, on_disk = map(int, re.search(r"#\] (\d+)/(\d+) done\n.*\non disk: (\d+)", output).groups())
    assert on_disk >= done == total
    assert output.endswith("compiled: 0\n")


@pytest.mark.parametrize("arguments", [[], ["compile"]])
def test_a_command_is_required(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        command_line._main(arguments)
    assert "{info,warmup}" in capsys.readouterr().err
