"""Absurd arguments, bounded memory, and very large arrays."""

import gc
import sys
import tracemalloc
from functools import partial

import numba
import numpy as np
import pytest

import nbconv
from tests import reference
from tests.helpers import assert_close, normal
from tests.operators import leaves
from tests.processes import words

SCRATCH_BUDGET = 64 << 20

ABSURD_CALLS = """
import inspect, math, resource
import numpy as np
import nbconv
from nbconv.core import tables
from nbconv.compat import chainer, mycaffe
from tests.operators import OPERATORS, leaves

SIZES = "kernel_size", "stride", "dilation", "padding", "size", "output_size", "output_padding", "groups"
FACTORS = "scale_factor", "alpha", "beta", "k"
HUGE = 2**31 - 1, 2**31, 2**63 - 1, 2**63, -(2**63), np.uint64(2**64 - 1), 10**400
x, rng, calls = np.ones((1, 1, 4, 5), "f4"), np.random.default_rng(0), []

for operator in OPERATORS:
    arrays = operator.arrays(rng, "f4")
    y, name = operator.forward(arrays), next(iter(arrays))
    for option in inspect.signature(getattr(nbconv, operator.name)).parameters:
        values = HUGE if option in SIZES else (math.nan, math.inf, 10**400) if option in FACTORS else ()
        for value in (*values, 2.0**63) if option == "scale_factor" else values:
            change = {option: value} | ({"size": None} if option == "scale_factor" else {})
            calls += [(operator.forward, (arrays,), change), (operator.backward, (y, arrays), change)]
    for size in HUGE if "adaptive" not in operator.name and operator.name != "interpolate" else HUGE[2:]:
        change = {name: (*arrays[name].shape[:-1], size)} | ({"wrt": name} if len(arrays) > 1 else {})
        calls += [(operator.backward, (y, arrays), change)] * operator.is_linear
calls += [
    (nbconv.interpolate, (x, 2**28), {}),
    (nbconv.conv, (x, x), {"padding": 2**24, "padding_mode": "reflect"}),
    (nbconv.max_pool, (x, 2**24), {"padding": "full", "stride": 1}),
    (nbconv.im2col, (x, 2**24), {"padding": "same"}),
    (chainer.unpooling_2d, (x, 2**31), {}),
    (mycaffe.interp, (x,), {"zoom_factor": 2**31}),
]

resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
tables.Taps.__init__ = None  # so that building any table is an error of another kind
for function, arguments, options in calls:
    try:
        function(*arguments, **options)
        print("accepted", function, options)
    except ValueError:
        pass
print(len(calls))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_absurd_arguments_are_refused_before_any_table_is_built():
    (count,) = words("-c", ABSURD_CALLS, NUMBA_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1, MALLOC_ARENA_MAX=2)
    assert int(count) > 700


def extra_memory(call):
    """The peak, less the results, with plans and scratch counted but not compilation."""
    call()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbconv.dispatch.calls._programs", {})
        for scratch in ("runtime.table._scratch", "runtime.steps._temporaries"):
            patch.setattr(f"nbconv.cpu.{scratch}.kept", (np.empty(0, np.uint8), 0))
        tracemalloc.start()
        try:
            results = call()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    return peak - sum(result.nbytes for result in leaves(results) if not isinstance(result, np.memmap))


@pytest.fixture(autouse=True)
def two_threads():
    most = numba.get_num_threads()
    numba.set_num_threads(min(most, 2))
    yield
    numba.set_num_threads(most)


@pytest.mark.parametrize("algorithm", ["direct", "winograd", "im2col", "fft"])
def test_a_big_endian_memory_map_is_converted_piece_by_piece(rng, tmp_path, algorithm):
    x = np.memmap(tmp_path / "x", ">u2", "w+", shape=(1, 4, 2100, 2400))
    out = np.memmap(tmp_path / "y", ">f4", "w+", shape=(1, 4, 2098, 2398))
    x[...], w = rng.integers(1 << 16, size=x.shape, dtype=np.uint16), normal(rng, (4, 4, 3, 3))
    assert out.nbytes > SCRATCH_BUDGET > extra_memory(lambda: nbconv.conv(x, w, algorithm=algorithm, out=out))
    assert_close(out[..., -40:, -50:], reference.conv(x[..., -42:, -52:], w))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("avg_pool", {"kernel_size": 5, "stride": 3}),
        ("max_pool", {"kernel_size": 5, "stride": 3}),
        ("unpool", {"kernel_size": 3, "stride": 2}),
        ("interpolate", {"scale_factor": 1.5, "mode": "cubic"}),
        ("interpolate", {"size": 1_234_567}),
        ("im2col", {"kernel_size": 5, "stride": 2, "padding": 3, "padding_mode": "circular"}),
        ("conv", {"w": np.ones(5), "stride": 2, "padding": 3, "padding_mode": "reflect"}),
    ],
)
def test_a_long_signal_needs_no_long_table(rng, name, options):
    x, forward, backward = normal(rng, 4_000_000, "f4"), getattr(nbconv, name), getattr(nbconv, f"{name}_backward")

    def both_ways():
        y = forward(x, layout="spatial", **options)
        return y, backward(y, x, layout="spatial", **options)

    assert extra_memory(both_ways) < SCRATCH_BUDGET


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 4, 3000, 2400), {"padding_mode": "circular"}),
        ((1, 1, 6_000_001), {"upsample": "linear", "padding_mode": "reflect"}),
    ],
    ids=["image", "signal"],
)
def test_a_huge_octave_layer_keeps_to_the_budget(shape, options):
    x_h, w = np.ones(shape, "f4"), np.ones((shape[1], shape[1], *[3] * (len(shape) - 2)), "f4")
    arguments = x_h, x_h[(..., *[slice(None, None, 2)] * (w.ndim - 2))], nbconv.OctaveWeights(w, w, w, w)

    def both_ways():
        ys = nbconv.octave_conv(*arguments, **options)
        assert ys[0].min() == pytest.approx(2 * w[0].size) == ys[1].max()
        return ys, nbconv.octave_conv_backward(ys, *arguments, **options)

    assert extra_memory(both_ways) < SCRATCH_BUDGET


@pytest.mark.parametrize(
    ("function", "shape", "arguments", "options"),
    [
        (nbconv.ndimage.uniform_filter, (512, 512, 3), [201], {}),
        (nbconv.ndimage.maximum_filter, (20, 20, 20), [1001], {"mode": "wrap"}),
        (nbconv.ndimage.uniform_filter, (200, 260, 300), [151], {"nan_policy": "omit"}),
        (nbconv.ndimage.uniform_filter, (6_000_000,), [1_000_000], {}),
        (nbconv.interpolate, (10**7,), [3], {"mode": "conservative", "layout": "spatial"}),
        (nbconv.interpolate, (2 * 10**6,), [3], {"antialias": True, "layout": "spatial"}),
    ],
)
def test_wide_windows_keep_to_the_budget(function, shape, arguments, options):
    assert extra_memory(partial(function, np.ones(shape, "f4"), *arguments, **options)) < SCRATCH_BUDGET


@pytest.mark.parametrize("shape", [(1, 1, 64, 70), (6, 64, 110_000)])
def test_a_reflected_gradient_at_a_long_dilation_keeps_to_the_budget(shape):
    dy, w = np.ones((shape[0], 1, *shape[2:]), "f4"), np.ones((1, shape[1], *[3] * (len(shape) - 2)), "f4")
    options = {"dilation": 4096, "padding": "same", "padding_mode": "reflect", "wrt": "x"}
    assert nbconv.conv_backward(dy, shape, w, **options).x.sum(dtype=float) == dy.size * w.size
    assert extra_memory(partial(nbconv.conv_backward, dy, shape, w, **options)) < SCRATCH_BUDGET


def test_memory_stays_flat_over_ten_thousand_shapes():
    w, counts = np.ones((2, 2, 3), "f4"), []
    functions = partial(nbconv.conv, w=w), partial(nbconv.avg_pool, kernel_size=2), nbconv.ConvTranspose(w)
    # Both counts follow the same shapes, so that the bounded caches hold the same plans.
    for numbers in (range(1_500), [*range(1_500, 10_000), *range(1_500)]):
        for number in numbers:
            functions[number % 3](np.ones((1 + number % 100, 2, 3 + number // 100), "f4"))
        gc.collect()
        counts.append(sys.getallocatedblocks())
    assert counts[1] - counts[0] < 2_000


def test_the_cache_of_plans_is_bounded_in_bytes():
    def resize(length):
        return nbconv.interpolate(np.ones(length, "f4"), 120_001, mode="cubic", layout="spatial")

    resize(9)
    tracemalloc.start()
    for number in range(20):
        resize(125_000 + number)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < SCRATCH_BUDGET


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1, 46400, 46400), (1, 3, 900, 900, 900), (1, 1, 2**31 + 2**20)], ids=str)
def test_past_two_to_the_31_elements_a_corner_equals_its_crop(rng, shape):
    """Needs 16 GiB."""
    rank = len(shape) - 2
    x, corner = np.zeros(shape, "f2"), (..., *[slice(-40, None)] * rank)
    x[corner] = rng.integers(-9, 9, x[corner].shape)
    w, crop = rng.integers(-3, 3, (shape[1], shape[1], *[3] * rank)), x[corner].copy()
    for function in (
        lambda x: nbconv.conv(x, w, algorithm="direct"),
        lambda x: nbconv.conv_transpose(x, w, algorithm="direct"),
        lambda x: nbconv.max_pool(x, 2),
        lambda x: nbconv.avg_pool_backward(nbconv.avg_pool(x, 2), x, 2),
        *[lambda x: nbconv.interpolate(x, scale_factor=0.5)] * (rank > 1),  # One axis would pass the limit on sizes.
        lambda x: nbconv.lrn(x, 3),
    ):
        want = function(crop)
        np.testing.assert_array_equal(function(x)[(..., *(slice(-size, None) for size in want.shape[2:]))], want)
    padded = np.pad(crop, [(0, 0)] * 2 + [(2, 0)] * rank)
    got, want = (nbconv.conv_backward(a, a, w, padding=1, algorithm="direct", wrt="w").w for a in (x, padded))
    np.testing.assert_array_equal(got, want)
    x[(..., *[-1] * rank)] = 99
    assert nbconv.max_pool(x, 4, return_indices=True)[1].max() == x[0, 0].size - 1
