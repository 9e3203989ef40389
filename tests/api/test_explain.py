from functools import partial

import dask.array
import numpy as np
import pytest
import torch

import nbconv
from tests.operators import OPERATORS

X, W = np.ones((8, 64, 56, 56), "f4"), np.ones((64, 64, 3, 3), "f4")


def test_it_names_the_winner_the_losers_the_tasks_and_the_scratch():
    choice, *steps = nbconv.explain(nbconv.conv, X, W, padding=1).splitlines()
    assert choice.startswith("cpu: ")
    assert choice.index("by winograd") < choice.index("not direct")
    assert any("winograd" in step and "tasks" in step and "scratch" in step for step in steps)


@pytest.mark.parametrize("algorithm", ["direct", "im2col", "winograd", "fft"])
def test_it_follows_a_forced_algorithm(algorithm):
    assert f"by {algorithm}" in nbconv.explain(nbconv.Conv(W, algorithm=algorithm), X)


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_every_operator_and_gradient(rng, operator):
    arrays = operator.arrays(rng, "f4")
    arguments, y = arrays | operator.options_for(arrays), operator.forward(arrays)
    assert nbconv.explain(getattr(nbconv, operator.name), **arguments).startswith("cpu: ")
    assert nbconv.explain(getattr(nbconv, f"{operator.name}_backward"), y, **arguments).startswith("cpu: ")


def test_nothing_is_run_and_later_calls_are():
    x, out = torch.ones(1, 1, 4, requires_grad=True), np.zeros((1, 1, 2), "f4")
    nbconv.explain(nbconv.max_pool, x, 2, out=out)
    assert not out.any()
    assert nbconv.max_pool(x.detach(), 2, out=out).all()


def test_device_arrays(gpu):
    x = gpu.place(np.ones((1, 2, 5), "f4"))
    assert all(line.startswith("cuda: ") for line in nbconv.explain(nbconv.conv, x, x).splitlines())


def test_refusals():
    with pytest.raises(ValueError, match="must have 64 channels"):
        nbconv.explain(nbconv.conv, X[:, :3], W)
    with pytest.raises(TypeError, match="Dask"):
        nbconv.explain(nbconv.conv, dask.array.from_array(X), W)
    for other in ("conv", np.convolve, nbconv.conv_shape, nbconv.Conv, partial(nbconv.conv)):
        with pytest.raises(TypeError, match="operator must be"):
            nbconv.explain(other, X, W)
