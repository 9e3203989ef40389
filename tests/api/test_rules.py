"""The rules of docs/rules.md, on every line of `OPERATORS`."""

import inspect

import numba
import numpy as np
import pytest

import nbconv
from nbconv.dispatch.arrays import real_type
from tests.helpers import assert_close, inner, normal
from tests.operators import FORMS, OPERATORS, SHAPE, each_array, leaves, read_only


def operators(taking=None, suffix="", where=lambda operator: True):
    """Those whose function, or `_backward` function, has a parameter."""

    def takes(operator):
        return taking is None or taking in inspect.signature(getattr(nbconv, operator.name + suffix)).parameters

    return pytest.mark.parametrize("operator", [each for each in OPERATORS if takes(each) and where(each)], ids=str)


def assert_all_close(got, want, dtype=None):
    for result, expected in zip(leaves(got), leaves(want), strict=True):
        assert_close(result, expected, dtype)


def assert_identical(got, want):
    for result, expected in zip(leaves(got), leaves(want), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def cast(arrays, dtype):
    return each_array(lambda array: array.astype(dtype), arrays)


def with_data(arrays, function):
    name = next(iter(arrays))
    return arrays | {name: function(arrays[name])}


def replaced(arrays, old, new):
    return each_array(lambda array: new if array is old else array, arrays)


def check_gradients(rng, operator, arrays):
    """Against central differences of the reference, one argument at a time."""
    dy = each_array(lambda y: normal(rng, y.shape, y.dtype), operator.forward(arrays))
    for argument, gradient in zip(leaves(arrays), leaves(operator.backward(dy, arrays)), strict=True):
        assert (gradient.shape, gradient.dtype) == (argument.shape, argument.dtype)
        step, size = normal(rng, argument.shape, argument.dtype), 1 if operator.is_linear else 1e-7
        ahead, behind = (
            inner(operator.expected(replaced(arrays, argument, moved)), dy)
            for moved in (argument + size * step, argument - size * step)
        )
        assert inner(gradient, step) == pytest.approx((ahead - behind) / (2 * size), rel=1e-12 / size, abs=1e-12 / size)


def test_the_table_has_every_operator():
    assert {f"{each.name}_backward" for each in OPERATORS} == {name for name in nbconv.__all__ if "backward" in name}


@operators()
@pytest.mark.parametrize("sizes", [(11,), (5, 8), (4, 3, 6), (2, 3, 1, 5), (1, 2, 3, 1, 4)], ids=len)
def test_every_rank(rng, operator, sizes):
    arrays = operator.arrays(rng, "f8", (2, 3, *sizes))
    if len(sizes) == 1 and operator.options.get("algorithm") == "winograd":
        with pytest.raises(ValueError, match="last two axes"):
            operator.forward(arrays)
        return
    assert_all_close(operator.forward(arrays), operator.expected(arrays))
    check_gradients(rng, operator, arrays)


@operators()
def test_accuracy(rng, operator):
    arrays = operator.arrays(rng, "f4", (2, 35, 18, 21))
    y, gradients = operator.both_ways(arrays)
    assert_all_close(y, operator.expected(arrays), "f4")
    assert_all_close(gradients, operator.backward(y, cast(arrays, "f8")), "f4")


@operators("layout")
@pytest.mark.parametrize("layout", ["channels_last", "nhwc"])
def test_channels_last(rng, operator, layout):
    def moved(value, source, target):
        return each_array(lambda a: np.moveaxis(a, source, target).copy() if a.ndim > 1 else a, value)

    # Columns keep their order only if each channel is a group.
    arrays, extra = operator.arrays(rng, "f8"), {"groups": SHAPE[1]} if "col" in operator.name else {}
    got = operator.both_ways(moved(arrays, 1, -1), layout=layout, **extra)
    assert_all_close(moved(got, -1, 1), operator.both_ways(arrays, **extra))
    with pytest.raises(ValueError, match="axes"):
        operator.forward(arrays, layout="NCDHW")


@operators("layout", where=lambda operator: "col" not in operator.name)
def test_bare_images(rng, operator):
    def bare(value):
        return each_array(lambda a: a[0, 0] if a.ndim > 1 else a, value)

    arrays = operator.arrays(rng, "f8", (1, 1, 9, 20))
    assert_identical(operator.both_ways(bare(arrays), layout="spatial"), bare(operator.both_ways(arrays)))


@operators("stride")
def test_forms_of_a_per_axis_option(rng, operator):
    arrays, stride = operator.arrays(rng, "f8"), operator.options.get("stride", 1)
    for form in ([stride] * 2, (stride, np.uint8(stride)), np.int16(stride), np.full(2, stride)):
        assert_identical(operator.both_ways(arrays, stride=form), operator.both_ways(arrays))
    for bad, error in [(0, ValueError), ([1] * 3, ValueError), (1.0, TypeError), ("1", TypeError), (True, TypeError)]:
        with pytest.raises(error, match="stride"):
            operator.forward(arrays, stride=bad)


@operators("padding", where=lambda operator: operator.name not in ("col2im", "octave_conv"))
def test_forms_of_padding(rng, operator):
    arrays = operator.arrays(rng, "f8")
    for form, meant in [("valid", 0), (np.ones((2, 2), int), 1), ([1, (0, 1)], [(1, 1), (0, 1)])]:
        assert_identical(operator.both_ways(arrays, padding=form), operator.both_ways(arrays, padding=meant))
    stride, is_transposed = operator.options.get("stride", 1), operator.name in ("conv_transpose", "unpool")
    sizes = tuple(size * stride if is_transposed else -(-size // stride) for size in SHAPE[2:])
    assert operator.forward(arrays, padding="same").shape[2:] == sizes
    with pytest.raises(ValueError, match="padding must be at least 0"):
        operator.forward(arrays, padding=-1)


@operators(where=lambda operator: operator.name in ("conv", "im2col"))
@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", ("wrap", "constant")], ids=str)
def test_padding_wider_than_the_input(rng, operator, mode):
    arrays, options = operator.arrays(rng, "f8", (2, 3, 2, 5)), {"padding": [(7, 2), (1, 12)], "padding_mode": mode}
    assert_all_close(operator.forward(arrays, **options), operator.expected(arrays, **options))


@operators("wrt", "_backward")
def test_wrt(rng, operator):
    arrays = operator.arrays(rng, "f4")
    y, gradients = operator.both_ways(arrays)
    for name in arrays:
        only = operator.backward(y, arrays, wrt=name)
        assert_identical(only, getattr(gradients, name))
        assert getattr(only, name) is not None


@operators(where=lambda operator: operator.is_linear)
def test_a_shape_may_stand_in_for_the_data(rng, operator):
    arrays = operator.arrays(rng, "f4")
    (y, gradients), name = operator.both_ways(arrays), next(iter(arrays))
    extra = {name: arrays[name].shape} | ({"wrt": name} if len(arrays) > 1 else {})
    assert_identical(operator.backward(y, arrays, **extra), leaves(gradients)[0])


@operators(where=lambda operator: operator.name != "gemm")
def test_precision_follows_the_data(rng, operator):
    arrays = with_data(operator.arrays(rng, "f8"), lambda x: x.astype("f4"))
    y, gradients = operator.both_ways(arrays)
    assert_all_close(y, operator.expected(arrays), "f4")
    assert [gradient.dtype for gradient in leaves(gradients)] == [array.dtype for array in leaves(arrays)]


@operators()
def test_float16_is_computed_in_float32_and_rounded_once(rng, operator):
    arrays = each_array(lambda array: array / 8, operator.arrays(rng, "f2"))
    y, gradients = operator.both_ways(arrays)
    wide = cast(arrays, "f4")
    assert_identical((y, gradients), cast((operator.forward(wide), operator.backward(y, wide)), "f2"))


@operators(where=lambda operator: operator.name != "gemm")
@pytest.mark.parametrize(("given", "floating"), [("?", "f4"), ("u2", "f4"), ("i4", "f8")])
def test_integers(rng, operator, given, floating):
    arrays = with_data(operator.arrays(rng, floating), lambda x: rng.integers(4, size=x.shape).astype(given))
    (y, gradients), want = operator.both_ways(arrays), operator.both_ways(cast(arrays, floating))
    assert_identical((y, gradients), (cast(want[0], given) if operator.keeps_integers else want[0], want[1]))


@operators()
def test_complex_operands(rng, operator):
    arrays = operator.arrays(rng, "c16", (2, 3, 5, 8))
    if not operator.is_linear:
        with pytest.raises(TypeError, match="must be real"):
            operator.forward(arrays)
        return
    assert_all_close(operator.forward(arrays), operator.expected(arrays), "c16")
    check_gradients(rng, operator, arrays)
    if len(arrays) > 1:
        mixed = with_data(arrays, np.real)
        assert_all_close(operator.forward(mixed), operator.expected(mixed), "c16")


@operators()
@pytest.mark.parametrize("form", FORMS)
def test_arrays_as_they_come(rng, operator, form):
    arrays = operator.arrays(rng, "f4")
    (y, gradients), given = operator.both_ways(arrays), each_array(FORMS[form], arrays)
    assert_identical(operator.forward(given), y)
    assert_identical(operator.backward(each_array(FORMS[form], y), given), gradients)
    assert_identical(cast(given, "f4"), arrays)


@operators()
def test_lists_broadcasts_and_memory_maps(rng, operator, tmp_path):
    arrays = with_data(operator.arrays(rng, "f8"), lambda x: np.broadcast_to(x[:1, :, :1], x.shape))
    want, options = operator.forward(with_data(arrays, np.copy)), operator.options_for(arrays)
    np.save(tmp_path / "x.npy", leaves(arrays)[0])
    mapped = with_data(arrays, lambda _: np.load(tmp_path / "x.npy", mmap_mode="r"))
    for given in (arrays, mapped, each_array(np.ndarray.tolist, arrays)):
        got = getattr(nbconv, operator.name)(**given, **options)
        assert {type(result) for result in leaves(got)} == {np.ndarray}
        assert_identical(got, want)


@operators("out")
def test_out(rng, operator):
    arrays = operator.arrays(rng, "f4")
    y, x = operator.forward(arrays), leaves(arrays)[0]
    for form in FORMS.keys() - {"read-only"}:
        out = FORMS[form](np.full_like(y, np.nan))
        assert operator.forward(arrays, out=out) is out
        np.testing.assert_array_equal(out, y)
    memory = np.ones(max(x.size, y.size), "f4")
    sharing = with_data(arrays, lambda x: memory[: x.size].reshape(x.shape))
    for out, message in [
        (memory[: y.size].reshape(y.shape), "out overlaps"),
        (np.ones(3, "f4"), "out must have shape"),
        (np.ones(y.shape, "f8"), "out must have dtype"),
        (read_only(np.ones_like(y)), "out is read-only"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            operator.forward(sharing, out=out)
        assert (out == 1).all()


@operators()
def test_empty_batch(rng, operator):
    full = operator.forward(operator.arrays(rng, "f4"))
    arrays = operator.arrays(rng, "f4", (0, *SHAPE[1:]))
    y, gradients = operator.both_ways(arrays)
    assert_identical((y, gradients), (each_array(lambda y: y[:0], full), each_array(np.zeros_like, arrays)))


@operators()
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_non_finite_values_reach_only_their_windows(rng, operator, poison):
    def changed(array, value):
        array = array.copy()
        array[1, 5, -1, 0] = array[0, 0, 2, 6] = value
        return array

    def check(got, clean, moved):
        """The window is wherever a large finite value makes a difference."""
        for result, before, after in zip(leaves(got), leaves(clean), leaves(moved), strict=True):
            reached = np.abs(after - before) > 1e-6
            np.testing.assert_array_equal(np.isfinite(result), ~reached)
            assert_close(result[~reached], before[~reached])

    arrays = operator.arrays(rng, "f8")
    if operator.name == "lrn":
        poison = np.nan  # An infinite neighbour gives zero.
    poisoned, moved = (with_data(arrays, lambda x, value=value: changed(x, value)) for value in (poison, 1e3))
    check(operator.forward(poisoned), operator.expected(arrays), operator.expected(moved))
    if operator.is_linear:
        dy = each_array(lambda y: normal(rng, y.shape), operator.forward(arrays))
        dys = (each_array(lambda y, value=value: changed(y, value), dy) for value in (poison, 0, 1e3))
        check(*(leaves(operator.backward(each, arrays))[0] for each in dys))


@operators()
def test_any_thread_count_gives_the_same_bits(rng, operator):
    arrays, most = operator.arrays(rng, "f4", (3, 40, 50, 61)), numba.get_num_threads()
    want = operator.both_ways(arrays)
    try:
        for threads in (1, most):
            numba.set_num_threads(threads)
            assert_identical(operator.both_ways(arrays), want)
    finally:
        numba.set_num_threads(most)


@operators()
def test_bad_arrays(rng, operator):
    arrays = operator.arrays(rng, "f8")
    name, y = next(iter(arrays)), operator.forward(arrays)
    for bad, message in [(np.ma.array, rf"{name}\.filled\(\)"), (lambda x: x.astype(str), f"{name} must hold")]:
        with pytest.raises(TypeError, match=message):
            operator.forward(with_data(arrays, bad))
    with pytest.raises(TypeError, match=f"{name} must be"):
        operator.forward(arrays, **{name: None})
    with pytest.raises(ValueError, match=r"dy\w* must have the result's shape"):
        operator.backward(each_array(lambda y: y[:1], y), arrays)


def test_a_long_double_of_eight_bytes_is_computed_in_double_precision():
    """Where it is longer, as on x86-64 Linux, intake refuses it. So only the rule can be asked here."""
    for dtype in (np.longdouble, np.clongdouble):
        assert real_type(np.dtype(dtype)) == np.float64
