"""`nbconv.ndimage`, with SciPy as the oracle."""

import pickle
import tracemalloc

import dask.array
import numpy as np
import pytest
import scipy.ndimage
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nbconv
from nbconv.ndimage import convolve, correlate
from tests.helpers import assert_close, filter_tiles_of, normal
from tests.operators import FORMS

MODES = "reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-constant", "grid-wrap"
INTEGERS = "?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"
LAPLACIAN = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
both_functions = pytest.mark.parametrize("name", ["convolve", "correlate"])
more_examples = settings(max_examples=2 * settings().max_examples)


@st.composite
def calls(draw):
    """A function's name, the two shapes, the options, the size of tiles, and a generator."""
    rank = draw(st.sampled_from([1, 2, 2, 3, 3, 4, 5]))
    longest, widest = [(70, 9), (24, 7), (9, 5), (5, 3), (5, 3)][rank - 1]
    shape = draw(st.lists(st.integers(1, longest), min_size=rank, max_size=rank, unique=True))
    axes = draw(st.none() | st.lists(st.integers(-rank, rank - 1), min_size=1, unique_by=lambda axis: axis % rank))
    listed = list(range(rank)) if axes is None else [axis % rank for axis in axes]
    # SciPy's own "reflect" goes wrong four lengths past the edge.
    kernel = {axis: draw(st.integers(1, min(widest, 4 * shape[axis]))) for axis in sorted(listed)}
    sizes = [kernel[axis] for axis in (listed if len(listed) < rank else range(rank))]
    options = {
        "mode": draw(st.sampled_from(MODES) | st.just("constant")),
        "cval": draw(st.sampled_from([0.0, -2.5])),
        "origin": draw(st.just(0) | st.tuples(*(st.integers(-(size // 2), (size - 1) // 2) for size in sizes))),
        "axes": axes,
    }
    name, tile = draw(st.sampled_from(["convolve", "correlate"])), draw(st.sampled_from([30, 1 << 18]))
    return name, shape, list(kernel.values()), options, tile, np.random.default_rng(draw(st.integers(0, 99)))


def ours_and_scipys(name, x, w, tile=1 << 18, **options):
    with filter_tiles_of(tile):
        got = getattr(nbconv.ndimage, name)(x, w, **options)
    with np.errstate(invalid="ignore"):
        return got, getattr(scipy.ndimage, name)(x, w, **options)


def assert_same(name, x, w, tile=1 << 18, **options):
    got, want = ours_and_scipys(name, x, w, tile, **options)
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got.real, want.real)
    np.testing.assert_array_equal(got.imag, want.imag)


@more_examples
@given(calls(), st.sampled_from("fdFD"), st.sampled_from("fddD"), st.sampled_from([None, None, "f", "d"]))
def test_floats_and_complex_numbers(call, data, weights, output):
    name, shape, kernel, options, tile, rng = call
    x, w = normal(rng, shape, data), normal(rng, kernel, weights)
    if output and (np.iscomplexobj(x) or np.iscomplexobj(w)):
        output = output.upper()
    if np.iscomplexobj(x):
        options["cval"] *= 1 - 2j
    got, want = ours_and_scipys(name, x, w, tile, output=output, **options)
    assert got.dtype == want.dtype
    # With complex weights, SciPy rounds half of each sum to the input's type.
    assert_close(got.astype("F") if data + weights == "FD" else got, want)


@more_examples
@given(calls(), st.sampled_from(INTEGERS), st.sampled_from([None, None, *INTEGERS, "f", "d"]))
def test_integers_truncate_and_wrap(call, data, output):
    name, shape, kernel, options, tile, rng = call
    x = rng.integers(-100 * (data[0] == "i"), 2 if data == "?" else 100, shape).astype(data)
    got, want = ours_and_scipys(
        name, x, rng.integers(-9, 10, kernel) / 4, tile, output=output and np.dtype(output), **options
    )
    # SciPy leaves bytes other than 0 and 1 in a bool array.
    np.testing.assert_array_equal(got, want.view("u1") != 0 if want.dtype == bool else want, strict=True)


@more_examples
@given(calls(), st.sampled_from("fdD"), st.sampled_from("ddD"), st.sampled_from([0, 0, 3, np.nan, np.inf]))
def test_only_nonzero_weights_pass_on_nan_and_inf(call, data, weights, cval):
    name, shape, kernel, options, tile, rng = call
    x, w = (4 * normal(rng, shape, data)).round(), normal(rng, kernel, weights).round()
    x.flat[rng.integers(x.size, size=3)] = rng.choice([np.nan, np.inf, -np.inf, 1], 3)
    assert_same(name, x, w, tile, **options | {"cval": cval})


@pytest.mark.parametrize("origin", [-1, 0, 1])
def test_a_lone_nan_is_noticed_anywhere(rng, origin):
    w = np.stack([LAPLACIAN, 0 * LAPLACIAN, -LAPLACIAN])
    for place in np.ndindex(5, 6, 2):
        x = normal(rng, (5, 6, 2)).round()
        x[place] = np.nan
        assert_same("correlate", x, w, mode="constant", origin=origin)


@given(calls(), st.booleans())
def test_means_of_integers_truncate_as_scipys_do(call, is_uniform):
    """Many of these sums are whole but for rounding."""
    name, shape, kernel, options, tile, rng = call
    w = np.ones(kernel) if is_uniform else rng.choice([-1, 0, 1, 2, 4], kernel)
    assert_same(name, rng.integers(200, 202, shape, "u1"), w / (w.sum() or 3), tile, **options)


def test_any_weights_truncate_as_scipys_do(rng):
    assert_same("correlate", rng.integers(256, size=(70, 90), dtype="u1"), np.arange(9).reshape(3, 3) / 36)


def test_integer_images_are_summed_in_float64():
    x = np.array([65535, 65534, 3], "u2")
    assert_same("correlate", x, [2**24 + 1, -(2**24)], output="f4")
    assert_same("correlate", np.array([2**63 + 2**11, 5], "u8"), [1])


def test_tiny_and_huge_weights_count():
    np.testing.assert_allclose(correlate(np.float32([1e30, 2e30]), [1e-50]), [1e-20, 2e-20], rtol=1e-6)
    np.testing.assert_allclose(correlate(np.float32([1e-30, 2e-30]), [1e50]), [1e20, 2e20], rtol=1e-6)
    np.testing.assert_allclose(correlate(np.float32([1]), [1e-30, 0], None, "constant", 1e50), [1e20], rtol=1e-6)
    assert np.isnan(correlate(np.float32([np.nan]), [1e-300])).all()


def test_weights_that_are_not_finite():
    assert_same("correlate", [1.0, -2, 3, np.inf, 0, 1], [np.nan, 1, np.inf])


def test_a_fill_value_stays_in_its_window(rng):
    x = normal(rng, (100, 120), "f4").round()
    x[50, 60] = 2.0**70
    assert_same("convolve", x, rng.integers(1, 5, (15, 17)))


@pytest.mark.parametrize("cast", [float, int])
@pytest.mark.parametrize(
    ("mode", "numpys"), [("reflect", "symmetric"), ("mirror", "reflect"), ("wrap", "wrap"), ("nearest", "edge")]
)
def test_kernels_far_longer_than_the_input(rng, mode, numpys, cast):
    x, w = np.array([3, -1, 8], cast), rng.integers(-9, 10, 41)
    np.testing.assert_array_equal(correlate(x, w, mode=mode), np.correlate(np.pad(x, 20, numpys), w))


@pytest.mark.parametrize("cval", [0, 2])
@pytest.mark.parametrize("form", FORMS)
def test_arrays_as_they_come(rng, form, cval):
    x, w = normal(rng, (2, 12, 9, 20), "f4"), normal(rng, (2, 1, 3, 4))
    want, odd = convolve(x, w, mode="constant", cval=cval), FORMS[form]
    output = None if form == "read-only" else odd(np.full_like(x, np.nan))
    got = convolve(odd(x), odd(w), output, "constant", cval)
    assert output is None or got is output
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("dtype", ["f4", "i2", "c16"])
def test_output_may_overlap_input_and_weights(rng, dtype):
    x = (9 * normal(rng, (41, 50), dtype if dtype == "c16" else float)).round().astype(dtype)
    want = scipy.ndimage.convolve(x[1:], x[:3, :4].real)
    with filter_tiles_of(200):
        np.testing.assert_array_equal(convolve(x[1:], x[:3, :4].real, x[:-1]), want)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty_input(shape):
    assert_same("convolve", np.ones(shape, "i2"), LAPLACIAN)


def test_types_and_axes_that_scipy_refuses(rng):
    x = normal(rng, (5, 7), "f2")
    assert_close(convolve(x, LAPLACIAN), scipy.ndimage.convolve(x.astype(float), LAPLACIAN), "f2")
    np.testing.assert_array_equal(convolve(x, [1, 2], axes=-1), convolve(x, [[1, 2]]))


def test_a_real_dtype_is_promoted_for_a_complex_result():
    with pytest.warns(UserWarning, match="promoting") as caught:
        assert convolve([1, 2], [1j], np.float32).dtype == np.complex64
    assert caught[0].filename == __file__
    assert_same("correlate", np.uint8([1, 200]), [2 - 1j])


def test_tensors_come_back_as_tensors(rng):
    x = normal(rng, (5, 7))
    got, output = convolve(torch.from_numpy(x), torch.from_numpy(LAPLACIAN)), torch.empty(5, 7, dtype=torch.float64)
    assert convolve(x, LAPLACIAN, output) is output
    assert torch.equal(got, output)
    assert_close(got.numpy(), scipy.ndimage.convolve(x, LAPLACIAN))


@pytest.mark.parametrize(("dtype", "cval", "most"), [("f4", 0, 1 << 17), ("f4", np.nan, 12 << 20), ("u1", 0, 12 << 20)])
def test_no_copy_of_the_whole_input(dtype, cval, most):
    x, output = np.ones((2, 2048, 4096), dtype)
    convolve(x, LAPLACIAN, output, "constant", cval)
    tracemalloc.start()
    convolve(x, LAPLACIAN, output, "constant", cval)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < most
    assert not output[1:-1, 1:-1].any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": np.float64(1), "output": None}, ValueError, "input must have at least one axis"),
        ({"input": np.ma.ones((4, 5))}, TypeError, "input is a masked array"),
        ({"weights": dask.array.ones((3, 2))}, TypeError, "weights is a Dask array"),
        ({"weights": torch.ones(3, 3, requires_grad=True)}, TypeError, "weights requires grad"),
        ({"weights": [1, 2]}, ValueError, "weights must have 2 axes"),
        ({"weights": [[]]}, ValueError, "none empty"),
        ({"weights": [["a"]]}, TypeError, "weights must hold"),
        ({"weights": [[1j]]}, TypeError, "output must be complex"),
        ({"mode": "symmetric"}, ValueError, "mode must be one of 'reflect'"),
        ({"mode": ["wrap", "wrap"]}, TypeError, "mode must be one of"),
        ({"cval": 1j}, ValueError, "cval must be real"),
        ({"cval": "0"}, TypeError, "cval must be a number"),
        ({"origin": (0, 1)}, ValueError, "origin, for 2 weights along axis 1, must be at most 0"),
        ({"origin": -2}, ValueError, "must be at least -1"),
        ({"origin": (0, 0, 0)}, ValueError, "origin must be one value or one for each"),
        ({"origin": 0.5}, TypeError, "must be an integer"),
        ({"axes": (0, -2)}, ValueError, "axes must not repeat"),
        ({"axes": (0, 2)}, ValueError, "axes must be at most 1"),
        ({"output": np.ones((5, 4))}, ValueError, "output must have the shape of input"),
        ({"output": np.broadcast_to(1, (4, 5))}, ValueError, "output is read-only"),
        ({"output": [[0] * 5] * 4}, TypeError, "output must be an array or a dtype"),
        ({"output": str}, TypeError, "output must hold"),
    ],
)
@both_functions
def test_refusals_write_nothing(name, change, error, message):
    output = np.full((4, 5), 7.0)
    with pytest.raises(error, match=message):
        getattr(nbconv.ndimage, name)(
            **{"input": np.ones((4, 5)), "weights": np.ones((3, 2)), "output": output} | change
        )
    assert np.all(output == 7)


@both_functions
def test_names_pickle(name):
    function = getattr(nbconv.ndimage, name)
    assert b"_weights" not in pickle.dumps(function)
    assert pickle.loads(pickle.dumps(function)) is function
