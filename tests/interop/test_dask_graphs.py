"""The graphs themselves: their chunks, names and size, what they refuse, and the threads that they use."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numba
import numpy as np
import pytest
from dask.core import get_deps

import nbconv
from nbconv.cpu.runtime import table
from tests.helpers import assert_close, normal
from tests.interop.chunking import assert_same, computed, no_computing, ragged
from tests.interop.test_dask import SUPPORTED
from tests.operators import OPERATORS, each_array, leaves
from tests.spies import threads_of_each_drive

X, W = np.ones((2, 4, 9, 12)), np.ones((4, 4, 3, 3))
OCTAVE = nbconv.OctaveWeights(W, W, W, W)


def chunks_read(source, result, place):
    """The places of the chunks of `source` on which one chunk of `result` depends."""
    dependencies, _ = get_deps(dict(result.dask))
    found, waiting = set(), [(result.name, *place)]
    while waiting:
        new = dependencies[waiting.pop()] - found
        found |= new
        waiting += new
    return {key[1:] for key in found if key[0] == source.name}


def test_chunks_follow_those_of_the_input():
    x, w = da.ones((4, 6, 25), chunks=(3, 2, 8)), np.ones((6, 1, 3))
    assert nbconv.conv(x, w, groups=6, padding="same").chunks == x.chunks
    assert nbconv.conv(x, w, groups=6, padding=7).chunks[2] == (8, 8, 8, 8, 5)
    assert nbconv.conv(x, np.ones((5, 6, 3)), stride=2).chunks == ((3, 1), (5,), (4, 4, 4))
    assert nbconv.conv_transpose(x, w, groups=6, stride=2).chunks == ((3, 1), (2, 2, 2), (16, 16, 16, 3))
    assert nbconv.max_pool(x, 3).chunks[2] == (3, 3, 2)
    assert nbconv.interpolate(x, scale_factor=2).chunks[2] == (16, 16, 16, 2)
    assert nbconv.lrn(x, 5).chunks == x.chunks
    assert nbconv.conv_backward(np.ones((4, 5, 23)), x, np.ones((5, 6, 3))).x.chunks == x.chunks


@pytest.mark.parametrize(
    ("options", "place", "chunks"),
    [
        ({"padding": 1}, 50, {49, 50, 51}),
        ({"padding": 1, "padding_mode": "reflect"}, 0, {0, 1}),
        ({"padding": 1, "padding_mode": "circular"}, 0, {99, 0, 1}),
        ({"padding": 300, "dilation": 300}, 50, {20, 50, 80}),
    ],
)
def test_a_block_reads_only_the_chunks_under_its_taps(options, place, chunks):
    x = da.ones(1000, chunks=10)
    assert chunks_read(x, nbconv.conv(x, np.ones(3), layout="spatial", **options), [place]) == {(i,) for i in chunks}
    transposed = nbconv.conv_transpose(x, np.ones(3), layout="spatial", **options)
    assert {(i,) for i in chunks} <= (read := chunks_read(x, transposed, [place]))
    assert len(read) <= 5


def test_no_task_of_a_reduction_holds_much(rng):
    x, w = da.from_array(normal(rng, (1, 2, 60, 70)), (1, 2, 6, 5)), normal(rng, (3, 2, 3, 3))
    dy = nbconv.conv(x, w, padding=1)
    gradients = nbconv.conv_backward(dy, x, w, np.ones(3), padding=1, wrt=("w", "bias"))
    for gradient in gradients[1:]:
        assert max(map(len, get_deps(dict(gradient.dask))[0].values())) <= 3 * 3 + 1
    assert_same(gradients, nbconv.conv_backward(*dask.compute(dy, x), w, np.ones(3), padding=1, wrt=("w", "bias")))
    dependencies, _ = get_deps(dict(nbconv.adaptive_avg_pool(x, 1).dask))
    assert max(sum(key[0] == x.name for key in keys) for keys in dependencies.values()) == 1


def test_a_very_long_signal_needs_no_table_of_its_length():
    x = da.arange(10**12, chunks=((10**12 - 1000, 600, 400),), dtype="f8")
    pooled = nbconv.avg_pool(nbconv.conv(x, np.ones(3), layout="spatial", algorithm="direct"), 2, layout="spatial")
    assert pooled.shape == (10**12 // 2 - 1,)
    assert pooled[-1].compute() == 3 * (10**12 - 2.5)


@pytest.mark.parametrize("operator", SUPPORTED, ids=str)
def test_names_depend_on_the_call_alone(rng, operator):
    arrays = operator.arrays(rng, "f4")
    first = next(iter(arrays))

    def keys(arrays, chunks):
        results = operator.forward(arrays | {first: da.from_array(arrays[first], chunks)})
        return {key for result in leaves(results) for key in result.dask}

    assert keys(arrays, 6) == keys(pickle.loads(pickle.dumps(arrays)), 6) != keys(arrays, 7)


def test_calls_that_differ_in_one_argument_can_share_a_graph(rng):
    x, w = normal(rng, (2, 4, 9, 12)), normal(rng, W.shape)

    def variants(x):
        return (
            *(nbconv.conv(x, w, padding=2, padding_mode=mode) for mode in ("zeros", "reflect", "symmetric")),
            *(nbconv.conv(x, *weights, padding=2) for weights in ([-w], [w, w[:, 0, 0, 0]])),
            nbconv.Conv(w, padding=2, activation="relu")(x),
            *(nbconv.avg_pool(x, 3, padding=1, count_include_pad=include) for include in (False, True)),
            *nbconv.max_pool(x, 3, padding=1, return_indices=True),
            *(nbconv.interpolate(x, (11, 17), align_corners=align) for align in (False, True)),
            *(nbconv.lrn(x, 3, alpha=alpha) for alpha in (0.5, 0.6)),
        )

    for got, want in zip(dask.compute(*variants(da.from_array(x, 5))), variants(x), strict=True):
        assert_close(got, want, want.dtype)


def test_a_task_takes_one_thread_and_gives_the_setting_back(rng, monkeypatch):
    if numba.get_num_threads() == 1:
        pytest.skip("needs two threads")
    x, w = normal(rng, (4, 16, 64, 70)), normal(rng, (16, 16, 3, 3))
    threads = threads_of_each_drive(monkeypatch.setattr)
    monkeypatch.setattr(table.pool.pacer, "allows_threads", lambda *times: True)  # whatever else is running
    with ThreadPoolExecutor(1) as pool:
        got = nbconv.conv(da.from_array(x, (2, 16, 64, 70)), w).compute(scheduler="threads", pool=pool)
        assert set(threads) == {1}
        assert_close(got, pool.submit(nbconv.conv, x, w).result())
        assert max(threads) > 1


BAD_CALLS = [
    lambda x: nbconv.conv(x, W[:, :3]),
    lambda x: nbconv.conv(x, None),
    lambda x: nbconv.conv(x, W, np.ones(3)),
    lambda x: nbconv.conv(x, W, dilation=5),
    lambda x: nbconv.conv(x, W, layout="NCW"),
    lambda x: nbconv.conv(x, W, stride=2, algorithm="winograd"),
    lambda x: nbconv.conv(x.astype("U3"), W),
    lambda x: nbconv.conv(x, np.ma.array(W)),
    lambda x: nbconv.Conv(W * 1j, activation="relu")(x),
    lambda x: nbconv.conv_backward(x, x, W),
    lambda x: nbconv.conv_backward(None, x, W),
    lambda x: nbconv.conv_backward(x * 1j, x, W, padding=1),
    lambda x: nbconv.conv_backward(x, X.shape, W, padding=1),
    lambda x: nbconv.conv_backward(x, (2, 4, 0, 12), W, wrt="x"),
    lambda x: nbconv.conv_backward(x, (4, 9, 12), W, wrt="x"),
    lambda x: nbconv.conv_transpose(x, W, output_padding=1),
    lambda x: nbconv.max_pool(x * 1j, 2),
    lambda x: nbconv.max_pool(x, 2, return_indices="yes"),
    lambda x: nbconv.avg_pool(x, 2, padding=2),
    lambda x: nbconv.adaptive_max_pool(x * 1j, 2),
    lambda x: nbconv.adaptive_avg_pool(x[:, :0], 2),
    lambda x: nbconv.unpool(x, 2, output_size=30),
    lambda x: nbconv.interpolate(x),
    lambda x: nbconv.lrn(x, 0),
    lambda x: nbconv.octave_conv(x, x, OCTAVE),
    lambda x: nbconv.octave_conv(x, None, OCTAVE),
    lambda x: nbconv.octave_conv_backward((x, x), x, x[..., ::2, ::2], OCTAVE),
    lambda x: nbconv.octave_conv_backward((x, x), x, None, nbconv.OctaveWeights(W)),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_bad_arguments_raise_at_once_with_the_usual_message(call):
    with pytest.raises((TypeError, ValueError)) as usual:
        call(X)
    with no_computing(), pytest.raises(usual.type, match=f"^{re.escape(str(usual.value))}$"):
        call(da.from_array(X, 3))


class OtherChunk(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for a sparse or device array."""

    shape, ndim, dtype = (0, 0, 0, 0), 4, X.dtype

    def __getitem__(self, _):
        return self


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nbconv.conv(x, W, padding=1, out=X.copy()), TypeError, "dask.array.store"),
        (lambda x: nbconv.avg_pool(X, 1, out=x), TypeError, "dask.array.store"),
        (lambda x: nbconv.Conv(W, padding=1)(x, X.copy()), TypeError, "dask.array.store"),
        (lambda x: nbconv.Conv(x), TypeError, r"w\.compute\(\)"),
        (lambda x: nbconv.lrn(x[x[:, 0, 0, 0] > 0], 3), ValueError, "compute_chunk_sizes"),
        (lambda x: nbconv.lrn(da.ma.masked_less(x, 0), 3), TypeError, "ma.filled"),
        (lambda x: nbconv.lrn(da.Array(x.dask, x.name, x.chunks, meta=OtherChunk()), 3), TypeError, "NumPy chunks"),
        (lambda x: nbconv.conv(x, [x[0], x[1]]), TypeError, "w holds a Dask collection"),
        (lambda x: nbconv.conv(x, W, stride=[1, x.max().astype(int)]), TypeError, "stride holds a Dask collection"),
    ],
)
def test_refusals(call, error, message):
    with no_computing(), pytest.raises(error, match=message):
        call(da.from_array(X, 3))


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_other_operators_are_refused(rng, operator):
    arrays = operator.arrays(rng, "f4")
    y, lazy = operator.forward(arrays), each_array(lambda array: ragged(rng, array), arrays)
    with no_computing():
        if operator not in SUPPORTED:
            with pytest.raises(TypeError, match=f"^{operator.name} does not take Dask arrays"):
                operator.forward(lazy)
        if operator.name in ("conv", "octave_conv"):
            assert all(isinstance(gradient, da.Array) for gradient in leaves(operator.backward(y, lazy)))
        else:
            with pytest.raises(TypeError, match=f"^{operator.name}_backward does not take Dask arrays"):
                operator.backward(y, lazy)


def test_a_mask_that_was_not_declared_is_not_dropped():
    x = da.from_array(X, 3).map_blocks(np.ma.array, meta=X[:0])
    with pytest.raises(TypeError, match="masked"):
        computed(nbconv.conv(x, W))
