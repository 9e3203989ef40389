"""Every public name has a full docstring, whose example runs."""

import doctest
import inspect
from importlib import import_module

import numpy as np
import pytest
from numpydoc.docscrape import NumpyDocString

import nbconv
from nbconv.compat.cuda_convnet import _layers
from tests.processes import ROOT

PORTS = "caffe2", "chainer", "cuda_convnet", "mxnet", "mycaffe"
MODULES = "nbconv", "nbconv.ndimage", "nbconv.nn", "nbconv.onnx", *(f"nbconv.compat.{port}" for port in PORTS)
MADE_BY_A_FUNCTION = "Model", "Net", "Plan"
RETURNING_NOTHING = "register_translator", "run"


def public_objects():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            public = getattr(module, name)
            yield pytest.param(public, id=f"{module.__name__}.{name}")
            for method in vars(public) if inspect.isclass(public) and module.__name__ != "nbconv.nn" else ():
                if callable(getattr(public, method)) and (method == "__call__" or not method.startswith("_")):
                    yield pytest.param(getattr(public, method), id=f"{module.__name__}.{name}.{method}")


each_public = pytest.mark.parametrize("public", list(public_objects()))


@each_public
def test_it_describes_each_parameter_its_result_and_its_relatives(public):
    sections = NumpyDocString(inspect.getdoc(public))
    entries = sections["Parameters"] or sections["Attributes"]
    if public.__name__ not in MADE_BY_A_FUNCTION:
        described = [name.strip(" *") for entry in entries for name in entry.name.split(",")]
        assert sorted(described) == sorted(inspect.signature(public).parameters.keys() - {"self"})
    assert all(entry.desc for entry in entries)
    assert sections["Returns"] or inspect.isclass(public) or public.__name__ in RETURNING_NOTHING
    assert sections["See Also"]


@each_public
def test_its_example_runs(public, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setitem(_layers.TRANSLATORS, "negate", None)  # One example adds this, and it must not stay.
    example = doctest.DocTestParser().get_doctest(
        public.__doc__, {"np": np, "nbconv": nbconv}, public.__name__, None, 0
    )
    assert any(each.want for each in example.examples)
    assert not doctest.DocTestRunner().run(example).failed
