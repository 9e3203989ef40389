"""Fused functions against the plain ones."""

import numpy as np
import pytest
from scipy import special

import nbconv
from nbconv import ndimage
from tests.backends import mapped
from tests.graph.compositions import assert_same, composition, inputs
from tests.helpers import normal
from tests.operators import FORMS, OPERATORS, leaves


@pytest.mark.parametrize("seed", range(150))
def test_random_compositions(seed):
    function, arrays = composition(seed), inputs(seed)
    before, want = arrays.copy(), function(*arrays)
    fused = nbconv.fuse(function)
    assert_same(fused(*arrays), want)
    assert_same(fused(*arrays), want)  # now with its weights packed
    if seed % 3 == 0:
        results = tuple(np.full(y.shape, np.nan, y.dtype) for y in want)
        fused.plan(*arrays).run(*arrays, *results)
        assert_same(results, want)
    assert np.array_equal(arrays, before)


@pytest.mark.parametrize("seed", range(200, 212))
def test_random_compositions_on_each_back_end(backend, seed):
    function, arrays = composition(seed), inputs(seed)
    assert_same(backend.wrap(nbconv.fuse(function))(*arrays), function(*arrays))


@pytest.mark.parametrize("form", FORMS)
def test_arrays_as_they_come(form):
    for seed in range(300, 306):
        function, arrays = composition(seed), inputs(seed)
        assert_same(nbconv.fuse(function)(*map(FORMS[form], arrays)), function(*arrays))


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_every_operator_and_its_gradient(rng, operator, dtype):
    if dtype == "c16" and not operator.is_linear:
        dtype = "f8"
    arrays = operator.arrays(rng, dtype)
    assert_same(nbconv.fuse(operator.both_ways)(arrays), operator.both_ways(arrays))
    (name, x), *_ = arrays.items()
    with_fixed_weights = nbconv.fuse(
        lambda x: mapped(lambda y: y if y is None else 2 * y, operator.forward(arrays | {name: x}))
    )
    assert_same(leaves(with_fixed_weights(x)), [2 * y for y in leaves(operator.forward(arrays))])


@pytest.mark.parametrize("algorithm", ["direct", "winograd", "im2col", "fft"])
def test_like_layers_keep_their_own_weights(rng, algorithm):
    x, (w, v) = normal(rng, (2, 16, 12, 14), "f4"), normal(rng, (2, 16, 16, 3, 3), "f4")
    options = {"padding": 1, "algorithm": algorithm}
    first, second = nbconv.Conv(w, **options), nbconv.Conv(v, **options)

    def function(x):
        shared = nbconv.conv_transpose(x, w, **options), nbconv.conv(np.concatenate([x, x], 1), w, groups=2, **options)
        return second(first(x)), nbconv.conv(x, v, **options) * 2, second(x) * 3, *shared

    fused = nbconv.fuse(function)
    for part in (x, x, x[:1, :, 1:], x):
        assert_same(fused(part), function(part))


def test_a_value_that_is_used_twice_is_not_folded_or_overwritten(rng):
    x, w = normal(rng, (2, 8, 9, 10), "f4"), normal(rng, (8, 8, 3, 3), "f4")

    def function(x):
        y = nbconv.conv(x, w, padding=1)
        z = np.maximum(2 * y + 1, 0)
        block = nbconv.conv(z, w, padding=1) + z
        return block - y, z[:, ::-1] + z, nbconv.conv(np.tanh(y), w, padding=1) + y, x, x

    got = nbconv.fuse(function)(x)
    assert_same(got, function(x))
    assert not np.shares_memory(got[-1], x)
    assert not np.shares_memory(got[-1], got[-2])


def test_a_whole_block_becomes_one_step_for_each_layer(rng):
    x, (w, v) = normal(rng, (2, 16, 9, 10), "f4"), normal(rng, (2, 16, 16, 1, 1), "f4")
    scale, shift = normal(rng, (2, 16, 1, 1), "f4")

    @nbconv.fuse
    def block(x):
        y = nbconv.conv(x, w) * scale + shift
        y = np.maximum((nbconv.conv(y * special.expit(y), v) - shift) / scale + x, 0)
        return np.concatenate([y, np.clip(nbconv.conv(y, w), 0, 6)], axis=1)

    text = nbconv.explain(block, x)
    assert "elementwise" not in text
    assert [line.partition(", with ")[2] for line in text.splitlines() if line.startswith("conv")] == [
        "bias, silu:",
        "bias, residual, relu:",
        "relu6:",
    ]


def test_arithmetic_is_one_pass(rng):
    fused = nbconv.fuse(lambda x, y: np.where(x > y, np.sqrt(x * x + y * y), np.exp(x - y)) / 3)
    assert len(nbconv.explain(fused, *normal(rng, (2, 50, 60))).splitlines()) == 1


def test_long_formulas_are_cut_to_fit(backend, rng):
    arrays = list(normal(rng, (30, 5, 7)))

    def function(*arrays):
        total = sum((number + 1.5) * each for number, each in enumerate(arrays))
        for _ in range(60):
            total = np.tanh(total) * total + 0.1 - total * 0.5
        return total

    assert_same(backend.wrap(nbconv.fuse(function))(*arrays), function(*arrays))


def test_thousands_of_steps(rng):
    def function(u):
        for _ in range(600):
            u = nbconv.avg_pool(u, 3, stride=1, padding=1, layout="spatial") + 0.01
        return u

    u = normal(rng, (6, 7))
    assert_same(nbconv.fuse(function)(u), function(u))


def test_filters_and_missing_values(rng):
    image = rng.integers(0, 4000, (3, 30, 41), "u2")

    def function(image):
        clean = ndimage.white_tophat(ndimage.median_filter(image, (1, 3, 3)), (1, 5, 5))
        x = np.where(image > 3500, np.nan, clean.astype("f4"))
        smooth = nbconv.conv(x, np.ones((3, 3)), padding=1, axes=(1, 2), nan_policy="omit")
        return clean, ndimage.sobel(image, output="f4"), ndimage.uniform_filter(x, 3, nan_policy="omit"), smooth

    assert_same(nbconv.fuse(function)(image), function(image))


def test_an_empty_batch():
    function, arrays = composition(3, is_local=True), np.zeros((2, 0, 8, 10, 12), "f4")
    assert_same(nbconv.fuse(function)(*arrays), function(*arrays))
