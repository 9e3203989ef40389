"""Fit the terms of `nbconv.cpu.tuning.Costs` to this machine, by timing every algorithm on random layers.

It prints the row to put in `nbconv/cpu/tuning.py`, and how much time the choices lose before and after.
"""

import argparse
import dataclasses
import math
import timeit
from functools import partial
from unittest.mock import patch

import numpy as np
from scipy.optimize import least_squares

import nbconv
from bench import layers
from nbconv.cpu import tuning
from nbconv.cpu.conv import passes, select
from nbconv.cpu.conv.winograd.plan import best_scheme
from nbconv.dispatch import calls

HOPELESS = 4  # An algorithm that is estimated to be so many times slower than the best is not timed.
CAUTION = 0.5  # How firmly a term is held to its present value, where the timings say little of it.
NAMES = [field.name for field in dataclasses.fields(tuning.Costs)]


def _timed(call, algorithm):
    with patch.object(select, "ALGORITHMS", [algorithm]), patch.object(calls, "_programs", {}):
        call()
        return min(timeit.repeat(call, number=1, repeat=5))


def timings(layer, layout, dtype):
    """The layer's problem, and the seconds that each algorithm with a chance takes."""
    x, w = layers.arranged(layout, layer.data(dtype)[:2])
    options = {"layout": layout, **layer.options}
    with patch.object(passes, "select", wraps=select.select) as chooser, patch.object(calls, "_programs", {}):
        nbconv.explain(nbconv.conv, x, w, **options)
    problem = chooser.call_args.args[0]
    costs = {each: each.cost(problem) for each in select.ALGORITHMS if each.applies(problem)}
    if select.DEPTHWISE in costs or select.BUNDLED in costs:
        del costs[select.SPATIAL]
    hopeful = (each for each, cost in costs.items() if cost < HOPELESS * min(costs.values()))
    return problem, {each: _timed(partial(nbconv.conv, x, w, **options), each) for each in hopeful}


def _rounded(layer):
    """Most networks' widths are multiples of 16, which random ones seldom are."""
    unit = 16 * layer.groups
    channels, filters = (count // unit * unit or count for count in (layer.channels, layer.filters))
    return layer._replace(channels=channels, filters=filters)


def _use(terms):
    vars(tuning.COSTS).update(zip(NAMES, terms, strict=True))
    best_scheme.cache_clear()


def _errors(measured):
    """Only the order within a layer matters, so each layer's mean error is taken out."""
    for problem, seconds in measured:
        errors = np.log([each.cost(problem) / time for each, time in seconds.items()])
        yield from errors - errors.mean()


def losses(measured):
    """For each layer, the time of the algorithm that would be chosen over that of the best."""
    return np.array(
        [
            seconds[min(seconds, key=lambda each: each.cost(problem))] / min(seconds.values())
            for problem, seconds in measured
        ]
    )


def fit(measured):
    """Leaves the fitted terms in `tuning.COSTS`."""
    present = np.array(dataclasses.astuple(tuning.COSTS), float)

    def residuals(changes):
        _use(present * np.exp(changes))
        return np.array([*_errors(measured), *(CAUTION * changes)])

    changes = least_squares(residuals, np.zeros(len(present)), loss="soft_l1", f_scale=0.2, ftol=1e-3).x
    _use([float(f"{term:.2g}") for term in present * np.exp(changes)])


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m bench.fit_costs", description=__doc__)
    parser.add_argument("--layers", type=int, default=400)
    count = parser.parse_args(arguments).layers
    # The first hundred are the benchmark's own, and are left to judge the result.
    unseen = layers.random_layers(100 + count)[100:]
    drawn = [(i, _rounded(layer) if i % 3 else layer) for i, layer in enumerate(unseen)]
    measured = [timings(layer, layers.LAYOUTS[i % 2], np.float64 if i % 5 == 4 else np.float32) for i, layer in drawn]
    before = losses(measured)
    fit(measured)
    for name, lost in (("before", before), ("after", losses(measured))):
        mean = math.exp(np.log(lost).mean())
        print(f"{name}: the choices take {mean:.3f} of the best time, and at worst {lost.max():.2f}")
    print(f"{tuning.KIND}: {tuning.COSTS}")


if __name__ == "__main__":
    main()
