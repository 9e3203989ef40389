"""Fused functions on Dask arrays."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest

import nbconv
from nbconv import ndimage
from nbconv.graph.fused import Compiled
from tests.graph.compositions import assert_same, composition, inputs
from tests.helpers import normal
from tests.operators import OPERATORS, leaves


def computed(results):
    """Each chunk must have the shape that was declared for it."""
    for array in leaves(results):
        for place in {(0,) * array.ndim, tuple(count - 1 for count in array.numblocks)}:
            chunk = dask.get(dict(array.dask), (array.name, *place))
            assert chunk.shape == tuple(along[i] for along, i in zip(array.chunks, place, strict=True))
    return dask.compute(results, scheduler="sync")[0]


@pytest.fixture
def blocks(monkeypatch):
    """The shape of the first input in each run of a fused program."""
    shapes, run = [], Compiled.run
    monkeypatch.setattr(
        Compiled, "run", lambda self, inputs, kept: shapes.append(inputs[0].shape) or run(self, inputs, kept)
    )
    return shapes


@pytest.mark.parametrize("seed", range(60))
def test_random_compositions(seed):
    function, rng = composition(seed, is_local=True), np.random.default_rng(seed)
    x, y = inputs(seed, (1 + seed % 2, 3, *rng.permutation([rng.integers(50, 110), rng.integers(10, 20)])))
    chunks = (1, -1, *(max(size // 4, 9) for size in x.shape[2:]))
    second = da.from_array(y, (1, -1, 23, 31)) if seed % 3 else y
    assert_same(computed(nbconv.fuse(function)(da.from_array(x, chunks), second)), function(x, y))


@pytest.mark.parametrize("operator", [each for each in OPERATORS if each.name not in ("gemm", "max_unpool")], ids=str)
def test_every_operator_either_agrees_or_is_refused(rng, operator):
    arrays = operator.arrays(rng, "f8", (2, 4, 9, 40))
    data = {name: x for name, x in arrays.items() if name.startswith(("x", "cols"))}
    chunked = {name: da.from_array(x, (1, -1, -1, 11)) for name, x in data.items()}
    fused = nbconv.fuse(lambda data: operator.forward(arrays | data))
    if operator.options.get("upsample") == "linear" or operator.options.get("return_indices"):
        with pytest.raises(ValueError, match="reaches across axis 3"):
            fused(chunked)
    else:
        assert_same(computed(fused(chunked)), operator.forward(arrays))


def unet(x):
    rng = np.random.default_rng(0)

    def layer(x, filters):
        return np.maximum(nbconv.conv(x, normal(rng, (filters, x.shape[1], 3, 3), "f4") / 6, padding=1), 0)

    skip = layer(x, 8)
    low = layer(nbconv.max_pool(skip, 2), 16)
    return layer(
        np.concatenate([skip, nbconv.conv_transpose(low, normal(rng, (16, 8, 2, 2), "f4") / 4, stride=2)], 1), 2
    )


def test_one_task_for_each_chunk_with_only_the_halo_that_it_needs(rng, blocks):
    x = normal(rng, (1, 1, 128, 160), "f4")
    y = nbconv.fuse(unet)(da.from_array(x, 32))
    assert y.chunks[2:] == ((32,) * 4, (32,) * 5)
    assert_same(y.compute(scheduler="threads"), unet(x))
    assert len(blocks) == 20
    assert max(blocks) == (1, 1, 32 + 2 * 5, 32 + 2 * 5)


def test_a_chunk_of_a_huge_array_costs_only_its_own_work(blocks):
    y = nbconv.fuse(unet)(da.ones((1, 1, 1 << 16, 1 << 10), chunks=256, dtype="f4"))
    assert_same(y[..., 1024:1030, 300:310].compute(), unet(np.ones((1, 1, 60, 60), "f4"))[..., 20:26, 20:30])
    assert len(blocks) == 1


def test_results_share_a_task_and_the_graph_can_be_pickled(rng, blocks):
    def function(x):
        smooth = ndimage.gaussian_filter(x, 1, mode="wrap") * weights
        return smooth, np.stack([smooth, x], -1), smooth.T, x[40]

    x, weights = normal(rng, (2, 50, 60))
    results = nbconv.fuse(function)(da.from_array(x, (25, 30)))
    assert_same(dask.compute(*pickle.loads(pickle.dumps(results)), scheduler="sync"), function(x))
    assert len(blocks) == 4 + 2


def test_chunked_channels_are_gathered(rng):
    x, w = normal(rng, (1, 3, 20)), normal(rng, (2, 3, 3))
    assert_same(nbconv.fuse(lambda x: nbconv.conv(x, w))(da.from_array(x, (1, 1, 7))).compute(), nbconv.conv(x, w))


def test_matrix_products(rng):
    a, b = normal(rng, (4, 9, 5)), normal(rng, (11, 5))
    fused = nbconv.fuse(lambda a, b: nbconv.gemm(a, b, a[..., :1], trans_b=True))
    assert_same(computed(fused(da.from_array(a, (2, 4, 5)), da.from_array(b, (6, 5)))), a @ b.T + a[..., :1])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x - x.mean(axis=(2, 3), keepdims=True), "a sum, mean"),
        (lambda x: x * nbconv.adaptive_avg_pool(x, 1), "adaptive_avg_pool"),
        (lambda x: x.reshape(1, 2, -1), "reshape"),
        (lambda x: x @ x, "gemm|joins"),
        (lambda x: x + x.mT, "joins two"),
        (lambda x: nbconv.conv_backward(x, x, np.ones((2, 2, 1, 1))).w, "conv_backward"),
    ],
)
def test_a_step_that_reaches_across_a_chunked_axis_is_refused(rng, function, words):
    x, fused = normal(rng, (1, 2, 12, 12)), nbconv.fuse(function)
    with pytest.raises(ValueError, match=f"({words}).* reaches across axis .* Rechunk"):
        fused(da.from_array(x, 4))
    assert_same(computed(fused(da.from_array(x, -1))), function(x))
