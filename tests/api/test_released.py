"""Each release has two files in `stored`: its signatures, and its pickles with their results."""

import inspect
import json
import pickle
import pkgutil
from pathlib import Path

import numpy as np
import pytest

STORED = Path(__file__).parents[1] / "stored"
REQUIRED = repr(inspect.Parameter.empty)
SIGNATURES = [
    pytest.param(name, parameters, id=f"{file.stem}-{name}")
    for file in sorted(STORED.glob("*.json"))
    for name, parameters in json.loads(file.read_text()).items()
]
OBJECTS = [
    pytest.param(*case, id=f"{file.stem}-{name}")
    for file in sorted(STORED.glob("*.json"))
    for name, case in pickle.loads(file.with_suffix(".pickle").read_bytes()).items()
]


@pytest.mark.parametrize(("name", "parameters"), SIGNATURES)
def test_old_calls_still_bind(name, parameters):
    signature = inspect.signature(pkgutil.resolve_name(name))
    named = [(parameter, kind, default) for parameter, kind, default in parameters if not kind.startswith("VAR")]
    by_position = [parameter for parameter, kind, _ in named if kind.startswith("POSITIONAL")]
    by_name = {parameter: parameter for parameter, _, _ in named if parameter not in by_position}
    bound = signature.bind(*by_position, **by_name).arguments
    assert all(bound[parameter] == parameter for parameter, _, _ in named)
    defaults = {parameter: default for parameter, _, default in named if default != REQUIRED}
    assert {parameter: repr(signature.parameters[parameter].default) for parameter in defaults} == defaults


@pytest.mark.parametrize(("stored", "arguments", "results"), OBJECTS)
def test_old_pickles_give_their_results(stored, arguments, results):
    loaded = pickle.loads(stored)
    got = loaded if arguments is None else loaded(*arguments)
    for array, want in zip(got if isinstance(got, tuple) else [got], results, strict=True):
        np.testing.assert_allclose(array, want, rtol=0, atol=1e-4, strict=True)
