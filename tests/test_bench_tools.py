"""The judgement of the regression run and of the cost fit, on made-up times."""

import dataclasses

import numpy as np
import pytest

from bench import compare, fit_costs
from nbconv.core.shapes import Axis, ConvGeometry
from nbconv.cpu import tuning
from nbconv.cpu.conv.algorithm import Problem
from nbconv.cpu.conv.select import PANELS, SPATIAL


def test_only_a_row_that_moves_again_and_again_is_named():
    again = {
        "slower": [1.3, 0.9, *[1.3] * 8],
        "faster": [0.7] * 10,
        "noisy": [1.6, 1.5, 0.8, 1.4, 0.9, *[1.5] * 5],
        "a little slower": [1.1] * 10,
        "the other way": [0.5] * 10,
    }
    firsts = {"steady": 1.05, "faster": 0.7} | {name: 1.3 for name in again if name != "faster"}
    moved = compare.confirmed(firsts, lambda names, number: {name: again[name][number] for name in names})
    assert moved == {"slower": 1.3, "faster": 0.7}


def test_a_base_that_is_no_commit_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="BASE must name a commit"):
        compare.main(["no such thing", "--folder", str(tmp_path)])


def test_the_fit_learns_that_an_algorithm_is_slower_than_was_thought(monkeypatch):
    for name, term in dataclasses.asdict(tuning.COSTS).items():
        monkeypatch.setattr(tuning.COSTS, name, term)  # so that it is put back
    geometries = (ConvGeometry(1, 1, c, m, (Axis(999, 991, 9),)) for c in (4, 9, 40, 90) for m in range(1, 33))
    problems = [Problem(geometry, np.dtype("f4")) for geometry in geometries]
    measured = [(problem, {PANELS: PANELS.cost(problem), SPATIAL: 3 * SPATIAL.cost(problem)}) for problem in problems]
    assert fit_costs.losses(measured).max() > 2
    fit_costs.fit(measured)
    assert fit_costs.losses(measured).max() < 1.3
