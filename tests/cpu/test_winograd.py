"""Winograd convolution of any kernel, on each set of axes that it can transform."""

import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import nbconv
from nbconv.cpu.conv.winograd import WINOGRAD
from nbconv.cpu.conv.winograd import plan as winograd_plan
from nbconv.cpu.conv.winograd.scheme import choices
from tests import reference, strategies
from tests.cpu.forcing import prefer
from tests.cpu.test_conv_kernels import check
from tests.helpers import assert_close, in_layout, normal

CASES = [
    *(((2, 19, 301), (21, 19, kernel), {"padding": "same"}) for kernel in (2, 3, 4, 5, 6, 7, 8, 11)),
    ((1, 9, 4000), (17, 9, 15), {"stride": 2, "padding": 4}),
    ((2, 9, 700), (5, 9, 7), {"dilation": 5, "padding": "same", "padding_mode": "circular"}),
    ((2, 17, 31, 43), (35, 17, 5, 2), {"padding": "same"}),
    ((2, 10, 29, 38), (20, 5, 4, 7), {"groups": 2, "padding": [(0, 5), (3, 1)]}),
    ((2, 3, 61, 75), (40, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((1, 75, 33, 46), (70, 75, 3, 3), {"stride": 2, "padding": 1}),
    ((1, 3, 70, 83), (18, 3, 11, 10), {"stride": (4, 3), "padding": 2, "padding_mode": "reflect"}),
    ((2, 8, 40, 37), (9, 8, 9, 5), {"dilation": (2, 3), "padding": "same"}),
    ((2, 12, 23, 14), (16, 12, 7, 1), {"padding": "same"}),
    ((1, 9, 13, 16, 19), (17, 9, 5, 3, 4), {"stride": (1, 2, 1), "padding": 2}),
]


def forget_plans():
    for planner in (winograd_plan.best_scheme, winograd_plan.forward_plan, winograd_plan.gradient_plan):
        planner.cache_clear()
    nbconv.dispatch.calls._programs.clear()


@pytest.fixture
def force(monkeypatch):
    """Makes "auto" transform the given choice of axes, counted cyclically, wherever it can."""

    def force_choice(number):
        def one_choice(geometry):
            every = list(choices(geometry))
            return every and [every[number % len(every)]]

        monkeypatch.setattr(winograd_plan, "choices", one_choice)
        forget_plans()

    prefer(monkeypatch, [WINOGRAD])
    yield force_choice
    forget_plans()


@pytest.mark.parametrize(("x_shape", "w_shape", "options"), CASES)
def test_each_choice_of_axes(force, rng, layout, dtype, x_shape, w_shape, options):
    for number in range(math.comb(len(x_shape) - 1, 2)):
        force(number)
        check(nbconv, rng, layout, dtype, x_shape, w_shape, **options)


def test_any_convolution(force):
    @given(strategies.convolutions(), strategies.layouts, st.sampled_from(["f4", "f8", "c16"]), strategies.seeds)
    def matches(case, layout, dtype, seed):
        x_shape, w_shape, options = case
        assume(max(w_shape[2:]) > 1)
        force(seed)
        check(nbconv, np.random.default_rng(seed), layout, dtype, x_shape, w_shape, **options)

    matches()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(("x_shape", "w_shape", "options"), CASES[5:])
def test_non_finite_values_reach_only_their_windows(force, rng, poison, x_shape, w_shape, options):
    force(0)
    x, w, dy = (normal(rng, shape) for shape in (x_shape, w_shape, nbconv.conv_shape(x_shape, w_shape, **options)))
    x.flat[[0, x.size // 3, -1]] = dy.flat[dy.size // 2 + dy.shape[-1] // 2] = poison
    with np.errstate(invalid="ignore"):
        wanted = reference.conv(x, w, **options), reference.conv_backward(dy, x, w, **options)[0]
    results = nbconv.conv(x, w, **options), nbconv.conv_backward(dy, x, w, **options).x
    for got, want in zip(results, wanted, strict=True):
        finite = np.isfinite(want)
        np.testing.assert_array_equal(np.isfinite(got), finite)
        assert_close(got[finite], want[finite])


def test_a_prepared_layer_keeps_a_packing_for_each_choice(rng):
    w = normal(rng, (48, 40, 5, 5))
    layer = nbconv.Conv(w, padding=2)
    for size in [(30, 34), (1, 500), (500, 1)] * 2:
        x = normal(rng, (1, 40, *size))
        assert_close(layer(x), reference.conv(x, w, padding=2))
    assert len(layer._kept) == 3


def test_weights_packed_by_the_tasks_give_the_same_bits(rng, layout, dtype):
    x, w = normal(rng, (3, 270, 7, 9), dtype), normal(rng, (566, 135, 3, 3), dtype)
    options = {"padding": 1, "groups": 2, "algorithm": "winograd"}
    y = in_layout(layout, nbconv.conv, x, w, **options)
    np.testing.assert_array_equal(y, nbconv.Conv(w, **options)(x))
    assert_close(y, reference.conv(x, w, padding=1, groups=2))


def test_large_weights_for_few_tiles_are_never_packed_whole(rng):
    x, w = normal(rng, (2, 512, 7, 8), "f4"), normal(rng, (512, 512, 3, 3), "f4")
    nbconv.conv(x[:1, :8], w[:8, :8], algorithm="winograd")
    tracemalloc.start()
    with ThreadPoolExecutor(1, initializer=numba.set_num_threads, initargs=[1]) as fresh:  # which has no scratch yet
        fresh.submit(nbconv.conv, x, w, algorithm="winograd").result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < w.nbytes
