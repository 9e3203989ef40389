"""`python -m nbconv`."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
import pytest

import nbconv
from nbconv import __main__ as command_line
from nbconv.cpu import ahead
from tests.processes import python


def facts(output):
    return dict(re.split(r"\s{2,}", line, maxsplit=1) for line in output.splitlines())


def test_info_reports_this_process(tmp_path):
    settings = {"NBCONV_VECTOR_BYTES": "16", "NUMBA_NUM_THREADS": "3", "CUDA_VISIBLE_DEVICES": ""}
    found = facts(python("-m", "nbconv", "info", NUMBA_CACHE_DIR=str(tmp_path), **settings))
    assert (found["nbconv"], found["numba"]) == (nbconv.__version__, numba.__version__)
    assert (found["vector width"], found["threads"].split()[0]) == ("16 bytes", "3")
    assert Path(found["cache folder"]).is_relative_to(tmp_path)
    assert re.fullmatch(r"0 in the package, 0 in the cache, \d{3} compiled when first used", found["kernels"])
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
    monkeypatch.setattr(numba.config, "CACHE_DIR", __file__)
    command_line._main(["info"])
    assert "NUMBA_CACHE_DIR" in facts(capsys.readouterr().out)["cache folder"]
    with pytest.raises(SystemExit, match="NUMBA_CACHE_DIR"):
        command_line._main(["warmup"])


def test_warmup_compiles_only_what_is_missing(monkeypatch, capsys, tmp_path):
    few = sorted(ahead.every_object(), key=lambda each: each.function.__code__.co_stacksize)[:3]
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ahead, "_FEWEST_FOR_A_PROCESS", 1)
    for count, compiled in ((2, 2), (3, 1), (3, 0)):
        monkeypatch.setattr(ahead, "every_object", lambda count=count: few[:count])
        command_line._main(["warmup"])
        assert re.match(rf"Compiled {compiled} kernels .* {count} in the cache, 0 compiled", capsys.readouterr().out)


def test_warmup_leaves_nothing_to_compile():
    script = """
        import sys
        import numpy as np, nbconv.__main__
        from nbconv.cpu.jit import objects
        from tests.operators import OPERATORS

        nbconv.__main__._main(["warmup"])
        declared = len(objects.OBJECTS)
        objects.Object.translated = lambda each: sys.exit(f"{each.symbol} was left")
        for dtype in ("f4", "f8"):
            for operator in OPERATORS:
                operator.both_ways(operator.arrays(np.random.default_rng(0), dtype))
            nbconv.ndimage.convolve(np.ones((500, 600), dtype), np.ones((3, 3)))
            nbconv.gemm(*np.ones((2, 64, 64), dtype))
        print(declared == len(objects.OBJECTS))
    """
    assert python("-c", script, NUMBA_NUM_THREADS="2").endswith(" 0 compiled when first used.\nTrue\n")


@pytest.mark.parametrize(
    ("call", "unused"),
    [
        ("conv(np.ones((2, 32, 40, 40), 'f4'), np.ones((32, 32, 3, 3), 'f4'))", "convert|halve|residual|direct|pixels"),
        ("max_pool(np.ones((2, 3, 40, 40), 'f4'), 2)", "convert|conv|blend_elements"),
        ("ndimage.gaussian_filter(np.ones((40, 40), 'f4'), 2)", "convert|conv|join_terms|missing|fork"),
    ],
)
def test_a_call_loads_only_what_it_runs(call, unused):
    script = f"import numpy as np, nbconv; nbconv.{call}; print(*nbconv.cpu.jit.objects._addresses)"
    loaded = python("-c", script).replace("nbconv.", "")
    assert "driver.walk" in loaded
    assert not re.findall(f"{unused}|float64", loaded)


@pytest.mark.parametrize("arguments", [[], ["compile"]])
def test_a_command_is_required(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        command_line._main(arguments)
    assert "{info,warmup}" in capsys.readouterr().err
