"""Replays calls recorded from other systems. Each file in `recordings` names its source."""

import functools
import json
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import nbconv
from nbconv.compat import cuda_convnet
from tests.backends import backend_named

FOLDER = Path(__file__).parents[1] / "recordings"
TOLERANCE = {2: 2e-3, 4: 2e-5, 8: 1e-11}  # of the largest value, by bytes in a real number
CASES = [
    pytest.param(file.stem, case, id=f"{file.stem}-{number}-{case['call']}")
    for file in sorted(FOLDER.glob("*.json"))
    for number, case in enumerate(json.loads(file.read_text())["cases"])
]


@functools.cache
def recorded_arrays(name):
    with np.load(FOLDER / f"{name}.npz") as archive:
        return dict(archive)


def decoded(name, value):
    match value:
        case {"array": key}:
            return recorded_arrays(name)[key].copy()
        case {"values": values}:
            return np.array(values, value.get("dtype", float))
        case {"octave_weights": parts}:
            return nbconv.OctaveWeights(*decoded(name, parts))
        case dict():
            return {key: decoded(name, entry) for key, entry in value.items()}
        case list():
            return [decoded(name, entry) for entry in value]
    return value


def assert_matches(got, want):
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_matches(*pair)
    elif isinstance(want, np.ndarray):
        margin = (
            TOLERANCE[want.itemsize] * np.abs(want[np.isfinite(want)]).max(initial=0) if want.dtype.kind == "f" else 0
        )
        np.testing.assert_allclose(got, want, rtol=0, atol=margin, strict=True)
    else:
        assert got == want


def run_checkpoint(case, x):
    net = cuda_convnet.translate(cuda_convnet.load(FOLDER / case["checkpoint"]))
    return [net(x), *net.features(x, case["features"]).values()]


def replay(backend, name, case):
    function = pkgutil.resolve_name(f"nbconv.{case['call']}")
    if "checkpoint" in case:
        function = functools.partial(run_checkpoint, case)
    call = functools.partial(
        backend.wrap(function), *decoded(name, case["args"]), **decoded(name, case.get("kwargs", {}))
    )
    if case.get("raises"):
        with pytest.raises(ValueError, match=r"\w"):
            call()
    else:
        assert_matches(call(), decoded(name, case["expect"]))


@pytest.mark.parametrize(("name", "case"), CASES)
def test_recording(name, case):
    replay(backend_named("cpu"), name, case)


@pytest.mark.parametrize(("name", "case"), CASES)
def test_recording_on_device_arrays(gpu, name, case):
    replay(gpu, name, case)
