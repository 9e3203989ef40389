from functools import partial

import numpy as np
import pytest
from hypothesis import strategies as st

import nbconv
from nbconv import OctaveWeights
from nbconv.cpu.conv.winograd import WINOGRAD
from tests import reference, strategies
from tests.backends import sampled
from tests.cpu.forcing import prefer
from tests.helpers import assert_close, in_layout, inner, normal

KINDS = {
    "first": "hh hl",
    "middle": "hh hl lh ll",
    "last": "hh lh",
    "depthwise": "hh ll",
    "crossed": "hl lh",
    "merging down": "hl ll",
    "plain": "hh",
}


def layer(rng, kind, sizes, channels=(4, 2), filters=(6, 2), groups=1, dtype="f8", batch=2, kernel=3):
    """Random `x_h, x_l, weights`."""
    paths, band = KINDS[kind].split(), {"h": 0, "l": 1}
    parts = {
        name: normal(rng, (filters[band[name[1]]], channels[band[name[0]]] // count, *[kernel] * len(sizes)), dtype)
        for name, count in zip(OctaveWeights._fields, reference.each(groups, 4), strict=False)
        if name in paths
    }
    parts |= {f"bias_{name[1]}": normal(rng, filters[band[name[1]]], dtype) for name in paths}
    x_l = normal(rng, (batch, channels[1], *((size + 1) // 2 for size in sizes)), dtype)
    x_h = normal(rng, (batch, channels[0], *sizes), dtype)
    return x_h, x_l if {"lh", "ll"} & set(paths) else None, OctaveWeights(**{"hh": None, **parts})


def like(rng, arrays):
    return [None if array is None else normal(rng, array.shape, array.dtype) for array in arrays]


def check(backend, rng, layout, x_h, x_l, weights, algorithm="auto", **options):
    """Outputs against the reference; each gradient against the reference's slope in a random direction."""
    ys = in_layout(layout, backend.octave_conv, x_h, x_l, weights, algorithm=algorithm, **options)
    for got, want in zip(ys, reference.octave_conv(x_h, x_l, weights, **options), strict=True):
        assert_close(got, want, x_h.dtype)
    dys = like(rng, ys)
    gradients = in_layout(layout, backend.octave_conv_backward, dys, x_h, x_l, weights, algorithm=algorithm, **options)
    arguments = [x_h, x_l, *weights]
    for i, (gradient, step) in enumerate(zip([*gradients[:2], *gradients.weights], like(rng, arguments), strict=True)):
        assert (gradient is None) == (step is None)
        if step is not None:
            assert (gradient.shape, gradient.dtype) == (step.shape, step.dtype)
            ends = [
                [reference.wide(a) + sign * step if j == i else a for j, a in enumerate(arguments)] for sign in (1, -1)
            ]
            ahead, behind = (inner(dys, reference.octave_conv(*end[:2], end[2:], **options)) for end in ends)
            tolerance = 1e-5 if gradient.real.itemsize == 4 else 1e-10
            slope = inner(reference.wide(step), gradient)
            assert slope == pytest.approx((ahead - behind) / 2, abs=tolerance * (10 + float(np.linalg.norm(gradient))))


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@pytest.mark.parametrize(("stride", "upsample"), [(1, "nearest"), (1, "linear"), (2, "nearest")])
@pytest.mark.parametrize(
    ("sizes", "channels", "filters"), [((37, 70), (33, 17), (70, 9)), ((7, 10, 21), (16, 9), (15, 32))]
)
def test_tuned_sizes(rng, layout, dtype, algorithm, stride, upsample, sizes, channels, filters):
    arguments = layer(rng, "middle", sizes, channels, filters, dtype=dtype)
    check(nbconv, rng, layout, *arguments, algorithm, stride=stride, upsample=upsample)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("sizes", "kernel", "options", "is_in_passing"),
    [
        ((37, 70), 3, {"groups": 2}, True),
        ((40, 33), 3, {"padding_mode": "reflect"}, True),
        ((9, 7), 2, {}, True),
        ((19, 30), 5, {}, True),
        ((1201,), 3, {}, True),
        ((4, 13, 6), 3, {}, True),
        ((29, 26), 3, {"dilation": 2}, False),
    ],
)
def test_pooling_made_in_passing(rng, monkeypatch, layout, stride, sizes, kernel, options, is_in_passing):
    """Winograd's boxes must hold whole pairs, or else pooling is a pass of its own."""
    prefer(monkeypatch, [WINOGRAD])
    groups = options.get("groups", 1)
    x_h, x_l, weights = layer(rng, "middle", sizes, (42, 38), (44, 46), groups, kernel=kernel)
    options, marks = {"stride": stride, **options}, np.zeros_like(x_h)
    steps = in_layout(layout, partial(nbconv.explain, nbconv.octave_conv), x_h, x_l, weights, **options)
    assert ("also halves its input" in steps) == is_in_passing
    marks[1, 5].flat[[0, -1]] = 1
    wanted = reference.octave_conv(x_h, x_l, weights, **options)
    reached = reference.octave_conv(marks, 0 * x_l, OctaveWeights(*map(abs, weights[:4])), **options)
    ys = in_layout(layout, nbconv.octave_conv, np.where(marks, np.nan, x_h), x_l, weights, **options)
    for got, want, is_spoiled in zip(ys, wanted, (each > 0 for each in reached), strict=True):
        np.testing.assert_array_equal(np.isnan(got), is_spoiled)
        assert_close(got[~is_spoiled], want[~is_spoiled])


@pytest.mark.parametrize("algorithm", ["im2col", "fft"])
def test_other_algorithms(rng, layout, algorithm):
    check(nbconv, rng, layout, *layer(rng, "middle", (9, 14)), algorithm, upsample="linear")


def test_long_rows(rng, layout, dtype):
    check(nbconv, rng, layout, *layer(rng, "middle", (2501,), (10, 3), (9, 5), dtype=dtype), upsample="linear")


@sampled(
    kind=st.sampled_from(list(KINDS)),
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=3) | st.lists(st.integers(1, 3), min_size=4, max_size=5),
    layout=strategies.layouts,
    groups=st.sampled_from([1, 2, (2, 1, 1, 2)]),
    dtype=st.sampled_from(["f8", "f8", "c16"]),
    kernel=st.integers(1, 3),
    options=st.fixed_dictionaries(
        {
            "stride": st.integers(1, 2),
            "dilation": st.integers(1, 2),
            "upsample": st.sampled_from(["nearest", "linear"]),
            "padding_mode": st.sampled_from(strategies.MODES),
        }
    ),
    seed=strategies.seeds,
)
def test_any_layer(backend, kind, sizes, layout, groups, dtype, kernel, options, seed):
    rng, kernel = np.random.default_rng(seed), min(kernel, 3 if len(sizes) < 4 else 2)
    check(
        backend,
        rng,
        layout,
        *layer(rng, kind, sizes, groups=groups, dtype=dtype, kernel=kernel),
        groups=groups,
        **options,
    )


def test_depthwise(backend, rng, layout):
    arguments = layer(rng, "depthwise", (13, 18), (12, 5), (12, 5), groups=(12, 1, 1, 5))
    check(backend, rng, layout, *arguments, groups=(12, 1, 1, 5))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("upsample", ["nearest", "linear"])
def test_every_element_by_finite_differences(rng, stride, upsample):
    x_h, x_l, weights = layer(rng, "middle", (5, 4), (2, 1), (1, 2), batch=1)
    options = {"stride": stride, "upsample": upsample}
    dys = like(rng, nbconv.octave_conv(x_h, x_l, weights, **options))
    gradients = nbconv.octave_conv_backward(dys, x_h, x_l, weights, **options)
    for array, gradient in zip([x_h, x_l, *weights], [*gradients[:2], *gradients.weights], strict=True):
        for index in np.ndindex(array.shape):
            losses = []
            for change in (1e-4, -2e-4, 1e-4):
                array[index] += change
                losses.append(inner(dys, nbconv.octave_conv(x_h, x_l, weights, **options)))
            assert gradient[index] == pytest.approx((losses[0] - losses[1]) / 2e-4, abs=1e-7)


def test_a_large_batch_is_taken_in_parts(backend, rng, layout, monkeypatch):
    monkeypatch.setattr("nbconv.ops.octave.plan._TEMPORARY_ELEMENTS", 400)
    check(backend, rng, layout, *layer(rng, "middle", (6, 8), batch=7))


@pytest.mark.parametrize("kind", ["middle", "crossed"])
@pytest.mark.parametrize("mode", strategies.MODES)
def test_a_large_sample_is_taken_in_slabs(rng, kind, mode, monkeypatch):
    monkeypatch.setattr("nbconv.ops.octave.plan._TEMPORARY_ELEMENTS", 30)
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})
    for sizes, dilation in [((73, 3), 1), ((50,), 11)]:
        for options in ({"upsample": "linear"}, {"upsample": "nearest"}, {"stride": 2}):
            check(
                nbconv, rng, "channels_last", *layer(rng, kind, sizes), dilation=dilation, padding_mode=mode, **options
            )


@sampled(
    kind=st.sampled_from(list(KINDS)),
    sizes=st.tuples(st.integers(9, 45)) | st.tuples(st.integers(9, 27), st.integers(1, 4)),
    layout=strategies.layouts,
    dtype=st.sampled_from(["f8", "f8", "c16"]),
    kernel=st.integers(1, 4),
    longest_addend=st.sampled_from([0, 99]),
    options=st.fixed_dictionaries(
        {
            "stride": st.integers(1, 2),
            "dilation": st.sampled_from([1, 1, 7]),
            "upsample": st.sampled_from(["nearest", "linear"]),
            "padding_mode": st.sampled_from(strategies.MODES),
        }
    ),
    seed=strategies.seeds,
)
def test_any_layer_in_slabs(backend, kind, sizes, layout, dtype, kernel, longest_addend, options, seed):
    rng = np.random.default_rng(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbconv.ops.octave.plan._TEMPORARY_ELEMENTS", 1)
        patch.setattr("nbconv.ops.octave.passes._LONGEST_ADDEND", longest_addend)
        patch.setattr("nbconv.dispatch.calls._programs", {})
        check(backend, rng, layout, *layer(rng, kind, sizes, dtype=dtype, kernel=kernel), **options)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
@pytest.mark.parametrize(("dilation", "padding"), [(5, 0), (1, 11)])
def test_slabs_of_a_result_that_is_shorter_or_longer_than_its_input(rng, monkeypatch, mode, dilation, padding):
    monkeypatch.setattr("nbconv.ops.octave.plan._TEMPORARY_ELEMENTS", 1)
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})
    arguments = layer(rng, "merging down", (43,))
    check(nbconv, rng, "channels_first", *arguments, dilation=dilation, padding=padding, padding_mode=mode)


def test_a_nan_reaches_only_its_windows(rng, layout):
    x_h, x_l, weights = layer(rng, "middle", (30, 41), (16, 16), (16, 16), dtype="f4")
    clean = reference.octave_conv(x_h, x_l, weights)
    x_h[0, 2, 9, 40] = x_l[1, 15, 7, 7] = np.nan
    spoiled = np.zeros((2, 16, 30, 41), bool), np.zeros((2, 16, 15, 21), bool)
    spoiled[0][0, :, 8:11, 39:] = spoiled[0][1, :, 12:18, 12:18] = True
    spoiled[1][0, :, 3:6, 19:] = spoiled[1][1, :, 6:9, 6:9] = True
    for got, want, mask in zip(in_layout(layout, nbconv.octave_conv, x_h, x_l, weights), clean, spoiled, strict=True):
        np.testing.assert_array_equal(np.isnan(got), mask)
        assert_close(got[~mask], want[~mask])


def test_wrt_and_shapes_for_inputs(backend, rng):
    x_h, x_l, weights = layer(rng, "middle", (6, 9))
    dys = like(rng, backend.octave_conv(x_h, x_l, weights))
    full = backend.octave_conv_backward(dys, x_h, x_l, weights)
    only_low = backend.octave_conv_backward(dys, x_h.shape, x_l.shape, weights, wrt=["x_l"])
    only_weights = backend.octave_conv_backward(dys, x_h, x_l, weights, wrt="weights")
    np.testing.assert_equal(tuple(only_low), (None, full.x_l, None))
    np.testing.assert_equal(tuple(only_weights), (None, None, full.weights))


def test_empty_batch(backend, rng):
    x_h, x_l, weights = layer(rng, "middle", (6, 9), batch=0)
    ys = backend.octave_conv(x_h, x_l, weights)
    gradients = backend.octave_conv_backward(ys, x_h, x_l, weights)
    assert [a.shape for a in (*ys, *gradients[:2])] == [(0, 6, 6, 9), (0, 2, 3, 5), x_h.shape, x_l.shape]
    np.testing.assert_equal(tuple(gradients.weights), tuple(np.zeros_like(w) for w in weights))


def test_bare_images(backend, rng):
    x_h, x_l, weights = layer(rng, "middle", (6, 9), (1, 1), (1, 1), batch=1)
    bare = OctaveWeights(*(w.squeeze() for w in weights))
    got = backend.octave_conv(x_h[0, 0], x_l[0, 0], bare, layout="spatial")
    np.testing.assert_equal(got, tuple(y[0, 0] for y in backend.octave_conv(x_h, x_l, weights)))


def test_float16_is_rounded_once(backend, rng):
    x_h, x_l, weights = layer(rng, "middle", (9, 12), dtype="f2")
    wide = backend.octave_conv(x_h.astype("f4"), x_l, weights)
    for got, want in zip(backend.octave_conv(x_h, x_l, weights), wide, strict=True):
        np.testing.assert_array_equal(got, want.astype("f2"), strict=True)


def test_split(backend, rng, layout):
    w, bias = normal(rng, (7, 5, 3, 2)), normal(rng, 7)
    parts = in_layout(layout, backend.wrap(OctaveWeights.split), w, bias, alpha_in=0.5, alpha_out=0.3)
    np.testing.assert_equal(tuple(parts), (w[:5, :3], w[5:, :3], w[:5, 3:], w[5:, 3:], bias[:5], bias[5:]))
    assert not any(np.shares_memory(part, whole) for part in parts for whole in (w, bias))
    first, last = OctaveWeights.split(w, alpha_in=0), OctaveWeights.split(w, bias, alpha_out=0)
    assert [part is not None for part in first] == [True, True, False, False, False, False]
    assert [part is not None for part in last] == [True, False, True, False, True, False]


@pytest.mark.parametrize("kind", KINDS)
def test_prepared_layer_with_relu(backend, rng, kind):
    x_h, x_l, weights = layer(rng, kind, (9, 12))
    got = backend.OctaveConv(weights, activation="relu", upsample="linear")(x_h, x_l)
    for y, want in zip(got, reference.octave_conv(x_h, x_l, weights, upsample="linear"), strict=True):
        assert_close(y, None if want is None else np.maximum(want, 0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x_l": None}, ValueError, "weights.lh is given, but x_l is None"),
        ({"x_h": None}, TypeError, "x_h must be"),
        ({"x_l": np.ones((2, 2, 4, 4))}, ValueError, r"half its size, rounded up: \(2, 2, 4, 5\)"),
        ({"x_l": np.ones((1, 2, 4, 5))}, ValueError, "batch of x_h"),
        ({"x_l": np.ones((2, 3, 4, 5))}, ValueError, "x_l must have 2 channels"),
        ({"lh": None, "ll": None}, ValueError, "no path reads it"),
        ({"hh": None, "hl": None}, ValueError, "no path reads x_h"),
        ({"hl": None, "ll": None}, ValueError, "bias_l is given"),
        ({"lh": np.ones((5, 2, 3, 3))}, ValueError, "same number of filters"),
        ({"ll": np.ones((2, 2, 3))}, ValueError, "spatial axes"),
        ({"bias_h": np.ones(5)}, ValueError, r"bias_h must have shape \(6,\)"),
        ({"padding": 0}, ValueError, 'use padding="same"'),
        ({"stride": 3}, ValueError, "stride must be 1 or 2"),
        ({"stride": (1, 2)}, ValueError, "same on every axis"),
        ({"groups": (1, 1)}, ValueError, "four in the order"),
        ({"upsample": "cubic"}, ValueError, "upsample must be one of"),
        ({"weights": (np.ones((6, 4, 3, 3)),)}, TypeError, "must be an OctaveWeights"),
    ],
)
def test_refusals(rng, change, error, message):
    x_h, x_l, weights = layer(rng, "middle", (8, 9))
    weights = weights._replace(**{name: value for name, value in change.items() if name in weights._fields})
    others = {name: value for name, value in change.items() if name not in weights._fields}
    with pytest.raises(error, match=message):
        nbconv.octave_conv(**{"x_h": x_h, "x_l": x_l, "weights": weights} | others)


def test_backward_refusals(rng):
    x_h, x_l, weights = layer(rng, "last", (8, 9))
    y_h, _ = nbconv.octave_conv(x_h, x_l, weights)
    for dy, message in [
        ((None, None), "dy_h must have"),
        ((y_h, x_l), "dy_l must be None"),
        ((x_h, None), "dy_h must have"),
    ]:
        with pytest.raises(ValueError, match=message):
            nbconv.octave_conv_backward(dy, x_h, x_l, weights)
    with pytest.raises(TypeError, match="the pair"):
        nbconv.octave_conv_backward(y_h, x_h, x_l, weights)
    with pytest.raises(TypeError, match="needs the array x_h"):
        nbconv.octave_conv_backward((y_h, None), x_h.shape, x_l, weights)
