"""Plans that do not grow with the data, and the tiles, loops and shared temporaries that make that possible."""

import ast
import inspect

import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

import nbconv
from nbconv import ndimage
from nbconv.core.arena import Arena
from tests import reference
from tests.helpers import assert_close, normal
from tests.spies import threads_of_each_drive

W = np.ones((3, 3), "f4")
NO_OPERATORS = ("shape", "operator", "explain", "Grads", "Weights", "fuse", "Plan")
SPATIAL = {"layout": "spatial"}
# Each is given an image `(rows, 2048)` of this type.
CALLS = {
    "gaussian": ("f4", ndimage.gaussian_filter, [2], {}),
    "magnitude of integers": ("u2", ndimage.gaussian_gradient_magnitude, [2], {"mode": "wrap"}),
    "omitting filter": ("f4", ndimage.uniform_filter, [9], {"nan_policy": "omit"}),
    "omitting conv": ("f4", nbconv.conv, [W], {"nan_policy": "omit", "padding": "same", **SPATIAL}),
    "omitting pool": ("f4", nbconv.avg_pool, [3], {"nan_policy": "omit", "stride": 2, "padding": 1, **SPATIAL}),
    "rounded pool": ("u1", nbconv.avg_pool, [2], {"dtype": "u1", **SPATIAL}),
    "wide pool": ("f4", nbconv.max_pool, [31], {"stride": 1, **SPATIAL}),
}


def steps_of(operator, *arguments, **options):
    return len(nbconv.explain(operator, *arguments, **options).splitlines())


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_does_not_grow_with_the_image(name):
    dtype, operator, arguments, options = CALLS[name]
    images = (np.empty((rows, 2048), dtype) for rows in (1 << 15, 1 << 19))
    few, many = (steps_of(operator, x, *arguments, **options) for x in images)
    assert many <= 1.5 * few


@pytest.mark.cuda
def test_a_filters_plan_does_not_grow_on_a_gpu(monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr("nbconv.cuda.filters.plan._TILE_BYTES", 1 << 14)
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})
    few, many = (steps_of(ndimage.gaussian_filter, cupy.empty((n, 64 * n), "f4"), 1) for n in (256, 512))
    assert few == many


def test_a_plan_grows_with_neither_the_stride_nor_the_traces():
    def steps(traces, stride):
        x, w = np.empty((traces, 1, 3000), "f4"), np.empty((1, 1, 20 * stride + 1), "f4")
        return steps_of(nbconv.conv_transpose, x, w, stride=stride)

    assert steps(2, 40) == steps(2, 1000) == steps(500, 40)


def test_upsampling_is_scipys(rng):
    x, w = normal(rng, (3, 50)), normal(rng, (321,))
    assert_close(nbconv.conv_transpose(x[:, None], w[None, None], stride=160)[:, 0], scipy.signal.upfirdn(w, x, 160))


def check_upsampling(library, rng, stride, extra, padding, groups, channels, axis):
    kernel, strides, pads = [3, 3], [1, 1], [(1, 0), (1, 0)]
    kernel[axis], strides[axis], pads[axis] = stride + extra, stride, padding
    x, w = normal(rng, (2, 2 * groups, 4, 5)), normal(rng, (2 * groups, channels, *kernel))
    bias, options = normal(rng, (groups * channels,)), {"stride": strides, "padding": pads, "groups": groups}
    x[0, 0, 2, 2] = np.nan
    shape = nbconv.conv_transpose_shape(x.shape, w.shape, **options)
    want = reference.conv_backward(x, np.zeros(shape), w, **options)[0] + bias[:, None, None]
    residual = normal(rng, want.shape)
    got = library.ConvTranspose(w, bias, activation="relu", **options)(x, residual=residual)
    np.testing.assert_allclose(got, np.maximum(want + residual, 0), atol=1e-12)


@given(
    st.integers(33, 45),
    st.integers(0, 80),
    st.tuples(*[st.integers(0, 60)] * 2),
    *[st.integers(1, 3)] * 2,
    st.integers(0, 1),
)
def test_long_strides_along_one_axis(stride, extra, padding, groups, channels, axis):
    check_upsampling(nbconv, np.random.default_rng(extra), stride, extra, padding, groups, channels, axis)


def test_long_strides_on_a_gpu(gpu, rng):
    check_upsampling(gpu, rng, 35, 41, (7, 3), 2, 2, 1)


def test_one_fork_serves_all_the_steps(rng, monkeypatch):
    x, forks = normal(rng, (4, 600, 700), "f4"), threads_of_each_drive(monkeypatch.setattr)
    assert " times:" in nbconv.explain(nbconv.avg_pool, x, 3, stride=1, axes=(1, 2), nan_policy="omit")
    forks.clear()
    nbconv.avg_pool(x[:, None], 3, stride=1, nan_policy="omit")
    assert len(forks) == 1


def test_only_blas_returns_to_python(rng):
    x, w = normal(rng, (2, 4, 9, 11), "F"), normal(rng, (4, 1, 3, 3), "F")
    texts = [
        nbconv.explain(nbconv.conv_backward, x, x, w, w[:, 0, 0, 0], groups=4, padding=1, padding_mode="reflect"),
        nbconv.explain(nbconv.conv_backward, x, x, w, groups=4, padding=1, algorithm="fft"),
        nbconv.explain(nbconv.interpolate, x.real, 5, dtype="i2"),
        nbconv.explain(nbconv.gemm, np.ones((3, 4), "i4"), np.ones((4, 5), "i4")),
        nbconv.explain(nbconv.max_unpool, x, np.zeros(x.shape, int), 20),
    ]
    assert not any("NumPy" in text for text in texts)


@given(st.lists(st.tuples(st.integers(1, 999), st.integers(0, 9), st.integers(0, 9)), min_size=1))
def test_temporaries_share_memory_only_if_their_lives_are_apart(lives):
    arena = Arena(0, np.dtype("u1"), 64)
    slots = [arena.temporary((size,)).slot for size, _, _ in lives]
    for step in range(10):
        arena._add(None, [slot for slot, (_, *uses) in zip(slots, lives, strict=True) if step in uses])
    offsets, total = arena._layout
    for step in range(10):
        owners = np.zeros(total, int)
        for slot, (size, *uses) in zip(slots, lives, strict=True):
            owners[offsets[slot] : offsets[slot] + size] += min(uses) <= step <= max(uses)
        assert owners.max() <= 1
    if all(first == last == number for number, (_, first, last) in enumerate(lives)):
        assert not any(offsets.values())


def test_what_is_made_before_a_loop_lasts_through_all_its_rounds():
    arena = Arena(0, np.dtype("u1"), 64)
    before = arena.temporary((64,))
    arena._add(None, [before.slot])
    with arena.repeated(3, [], []):
        arena._add(None, [before.slot])
        inside = arena.temporary((64,))
        arena._add(None, [inside.slot])
    after = arena.temporary((128,))
    arena._add(None, [after.slot])
    assert arena._layout == ({before.slot: 0, inside.slot: 64, after.slot: 0}, 128)


@pytest.mark.parametrize("name", [name for name in nbconv.__all__ if not name.endswith(NO_OPERATORS)])
def test_an_operator_hands_on_its_parameters_in_their_order(name):
    public = getattr(nbconv, name)
    function = public.__call__ if inspect.isclass(public) else public
    tree = ast.parse(
        f"if True:\n{inspect.getsource(function)}" if inspect.isclass(public) else inspect.getsource(function)
    )
    (call,) = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    assert [argument.id for argument in call.args[1:]] == list(inspect.signature(function).parameters)


BOUNDS = {
    "ops.tiles._TILE_BYTES": 1500,
    "ops.omit.tiles._LARGEST_TILE_BYTES": 1500,
    "ops.borders._MOST_TABLED_TAPS": 0,
    "core.lowering._SLAB_BYTES": 1500,
    "core.tiling._PLANE_ELEMENTS": 1,
    "cpu.resample.wide._TEMPORARY_BYTES": 2000,
}


def tiled_call(rng, kind):
    """A function of no arguments, whose axes are long enough for runs of like tiles."""

    def number(low, high):
        return int(rng.integers(low, high + 1))

    shape = (number(1, 3), number(1, 3), *[(number(300, 700),), (number(90, 200), number(5, 60))][number(0, 1)])
    x, rank = normal(rng, shape), len(shape) - 2
    mode = {"padding_mode": ["zeros", "reflect", "circular", "replicate"][number(0, 3)]}
    window = {"stride": number(1, 3), "padding": [(number(0, 2), number(0, 2))] * rank, **mode}
    name, arguments, options = {
        "mean": ("avg_pool", [number(3, 5)], window | {"ceil_mode": bool(number(0, 1))}),
        "maximum": ("max_pool", [number(3, 5)], window),
        "wide": ("avg_pool", [(19, 3)[:rank]], window | {"stride": 1, "padding_mode": "zeros"}),
        "resizing": ("interpolate", [], {"scale_factor": [0.5, 1.5, 2, 0.77][number(0, 3)], "padding_mode": "wrap"}),
        "conv": ("conv", [normal(rng, (2 * shape[1], 1, *[3] * rank)) ** 2], window | {"groups": shape[1]}),
    }[kind]
    forward, backward = getattr(nbconv, name), getattr(nbconv, f"{name}_backward")
    gappy = np.where(rng.random(shape) < 0.3, np.nan, x)

    def call():
        y = forward(x, *arguments, **options)
        dx = backward(y, x, *arguments, **options)
        results = [y, dx[0] if kind == "conv" else dx, forward(gappy, *arguments, **options, nan_policy="omit")]
        return results + ([] if kind in ("conv", "maximum") else [forward(x * 999, *arguments, **options, dtype="i4")])

    return call


@given(st.sampled_from(["mean", "maximum", "wide", "resizing", "conv"]), st.integers(0, 10**6))
def test_runs_of_small_tiles_give_what_one_large_tile_does(kind, seed):
    call = tiled_call(np.random.default_rng(seed), kind)
    want = call()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbconv.dispatch.calls._programs", {})
        patch.setattr("nbconv.ops.borders._MOST_HELD", 64 * 6 if seed % 2 else 1 << 18)
        for name, value in BOUNDS.items():
            patch.setattr(f"nbconv.{name}", value)
        got = call()
    for tiled, whole in zip(got, want, strict=True):
        np.testing.assert_allclose(tiled, whole, rtol=0, atol=1e-11)
