"""The targets that are counts, and so do not depend on the machine's load; and softgpu's own tests."""

import pytest

from tests.processes import ROOT, python

pytestmark = pytest.mark.softgpu


def test_instructions_and_sectors():
    assert python("-m", "bench.gpu_targets", "--counts").count(" met\n") == 10


def test_softgpu_catches_planted_faults():
    """In the mode of this run. Outside softgpu, the script goes through every mode."""
    assert " 0 failed" in python(ROOT / "tests/softgpu/selftest.py")
