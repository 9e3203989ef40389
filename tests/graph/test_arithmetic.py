"""NumPy's functions on traced arrays, against NumPy."""

import itertools
import operator
import warnings

import numpy as np
import pytest
from scipy import special

import nbconv
from tests.backends import Host
from tests.graph.compositions import assert_same
from tests.helpers import normal

REALS = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
BINARY = [getattr(operator, name) for name in "add sub mul truediv floordiv mod lt le gt ge eq ne".split()]  # noqa: SIM905
BINARY += [np.maximum, np.minimum, np.logical_and, np.logical_or, lambda a, b: np.where(a, a, b)]


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def awkward(rng, dtype, count=96):
    """Random values of all sizes, and the type's special ones."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    if dtype.kind == "f":
        values = (rng.standard_normal(count) * 10.0 ** rng.integers(-2, 3, count)).astype(dtype)
        values[:16] = [0, 1, -1, 2, np.nan, np.inf, -np.inf, 0.5] * 2
    else:
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, count, dtype, endpoint=True) >> rng.integers(
            0, limits.bits, count, dtype
        )
        values[:12] = [0, 1, 2, limits.max, limits.max - 1, limits.min + 1] * 2
    return rng.permutation(values)


def assert_alike(got, want):
    """Each element to a few units of its own last place."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
    else:
        limits = np.finfo(want.dtype)
        np.testing.assert_allclose(got, want, rtol=4 * limits.eps, atol=limits.tiny)


def check_all(backend, functions, *arrays):
    """Those that NumPy refuses must be refused too."""
    kept = []
    for function in functions:
        try:
            kept.append((function, function(*arrays)))
        except (TypeError, OverflowError) as error:
            with pytest.raises(TypeError if isinstance(error, TypeError) else OverflowError):
                nbconv.fuse(function)(*arrays)
    results = backend.wrap(nbconv.fuse(lambda *arrays: [function(*arrays) for function, _ in kept]))(*arrays)
    for got, (function, want) in zip(results, kept, strict=True):
        try:
            assert_alike(got, want)
        except AssertionError as error:
            error.add_note(f"in {function}")
            raise


def supported(first, second):
    common = np.result_type(first, second)
    if {np.dtype(first).kind, np.dtype(second).kind} == {"i", "u"} and common.kind == "f":
        return BINARY[:4]
    return [each for each in BINARY if not (common == "u8" and each in (operator.floordiv, operator.mod))]


@pytest.mark.parametrize("dtype", REALS)
def test_two_arrays_of_one_type(backend, rng, dtype):
    check_all(backend, supported(dtype, dtype), awkward(rng, dtype), awkward(rng, dtype))


@pytest.mark.parametrize("first", REALS)
def test_mixed_types(rng, first):
    for second in REALS[REALS.index(first) + 1 :]:
        check_all(Host(), supported(first, second), awkward(rng, first), awkward(rng, second))


@pytest.mark.parametrize("dtype", REALS)
def test_numbers_keep_numpys_types(backend, rng, dtype):
    numbers = [3, -2, 300, 0.1, True, np.float32(2.5), np.int16(7), np.array(1.5)]
    functions = [operator.add, operator.mul, operator.truediv, operator.gt, operator.eq, np.maximum]
    pairs = [(f, n) for f, n in itertools.product(functions, numbers) if not (dtype == "u8" and type(n) is np.int16)]
    check_all(backend, [lambda x, f=f, n=n: f(x, n) for f, n in pairs] + [lambda x: 1 - x], awkward(rng, dtype))


@pytest.mark.parametrize("dtype", REALS)
def test_functions_of_one_array(backend, rng, dtype):
    functions = [np.negative, abs, np.sqrt, np.exp, np.log, np.tanh, special.expit, special.erf, np.square, np.isnan]
    functions += [
        np.logical_not,
        lambda x: np.clip(x, -3, 1000),
        lambda x: x.clip(max=1.5),
        lambda x: np.where(x, 1, 0),
    ]
    functions += [lambda x, power=power: np.power(x, power) for power in (0, 1, 2, 3, 7, -1.0, 1.7)]
    functions += [lambda x: abs(x) ** 0.5]
    check_all(backend, functions, awkward(rng, dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("function", [np.exp, np.log, np.tanh, special.expit, special.erf], ids=lambda f: f.__name__)
def test_transcendental_functions_over_their_whole_range(rng, function, dtype):
    limits = np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(limits.smallest_subnormal), np.log(limits.max), 20_000))
    x = np.concatenate([sizes, rng.uniform(0, 5, 20_000), np.linspace(0, np.log(limits.max) + 20, 5000), [limits.max]])
    x = np.concatenate([x, -x, 1 + rng.normal(0, 1e-3, 1000)]).astype(dtype)
    want = function(x.astype(np.longdouble if function is not special.erf else float)).astype(dtype)
    np.testing.assert_allclose(nbconv.fuse(function)(x), want, rtol=4 * limits.eps, atol=4 * limits.tiny)


@pytest.mark.parametrize("source", REALS)
def test_casts(backend, rng, source):
    x = awkward(rng, source)
    small = np.nan_to_num(x, posinf=0, neginf=0).clip(-100, 100) if x.dtype.kind == "f" else x
    for values, targets in ((x, ["?", "f2", "f4", "f8", "c8"]), (small, ["i1", "i2", "i4", "i8"]), (abs(small), REALS)):
        check_all(backend, [lambda x, target=target: x.astype(target) for target in targets], values)


def test_a_narrowing_cast_rounds_even_inside_a_formula():
    x = np.array([0.1, 1e300, 1 / 3])
    assert np.array_equal(nbconv.fuse(lambda x: x.astype("f4") - x)(x), x.astype("f4") - x)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_numbers(backend, rng, dtype):
    def function(z, w):
        made = z * w - 2j, z / w, 1 / w, abs(z * 1e30), z.conj() + w.real, z**3, -z.imag, np.where(z.real > 0, z, 1)
        return *made, z == z[::-1], z.sum(0), z.mean(), z.var(1), z @ w.T, np.concatenate([z, w.real])

    z, w = normal(rng, (2, 5, 7), dtype)
    assert_same(backend.wrap(nbconv.fuse(function))(z, w), function(z, w))


@pytest.mark.parametrize("dtype", REALS)
def test_reductions(backend, rng, dtype):
    x = awkward(rng, dtype, 3 * 5 * 7).reshape(3, 5, 7)
    x = np.nan_to_num(x, posinf=1, neginf=1).clip(-9, 9) if dtype == "f2" else x

    def function(x):
        every = (np.sum, np.max, np.min, np.mean, np.var)
        return [f(x, axis=axis, keepdims=axis == 0) for f in every for axis in (None, 0, (0, 2), -1, ())]

    for got, want in zip(backend.wrap(nbconv.fuse(function))(x), function(x), strict=True):
        assert_same(np.asarray(got), np.asarray(want))


@pytest.mark.parametrize(
    "shape", [(70_001,), (3, 50_000), (50_000, 3), (40, 1300), (2, 900, 24), (700, 2, 40), (5, 33, 2, 65)]
)
def test_large_reductions_in_any_order_of_memory(rng, shape):
    x = normal(rng, shape, "f4")
    for count in range(1, len(shape) + 1):
        for axes in itertools.combinations(range(len(shape)), count):
            fused = nbconv.fuse(lambda x, axes=axes: (x.sum(axes), (2 * x).max(axes)))
            for view in (x, x.copy("F")):
                total, largest = fused(view)
                np.testing.assert_allclose(total, x.sum(axes, float), rtol=2e-7, atol=1e-9)
                assert np.array_equal(largest, 2 * x.max(axes))


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e6), ("f8", 1e14)])
def test_means_and_variances_of_data_with_a_large_offset(backend, rng, dtype, offset):
    x = (offset + normal(rng, (20_000, 3)) / 4).astype(dtype)
    small = x.astype(float) - offset
    mean, variance = backend.wrap(nbconv.fuse(lambda x: (x.mean(0), x.var(0, ddof=1))))(x)
    assert np.abs(mean - offset - small.mean(0)).max() <= 2 * np.spacing(x[0, 0])
    np.testing.assert_allclose(variance, small.var(0, ddof=1), rtol=1e-6)


def test_flat_data_has_no_variance():
    for dtype in ("f4", "f8"):
        assert nbconv.fuse(lambda x: x.std())(np.full(100_000, 1234.567, dtype)) == 0


def test_empty_reductions():
    x = np.zeros((0, 3), "f4")
    with warnings.catch_warnings(action="ignore"):
        assert_same(nbconv.fuse(lambda x: (x.sum(0), x.mean(0), x.max(1)))(x), (x.sum(0), x.mean(0), x.max(1)))
    with pytest.raises(ValueError, match="at least one element"):
        nbconv.fuse(lambda x: x.max(0))(x)


@pytest.mark.parametrize("dtype", ["f4", "i8", "?"])
def test_views_joins_and_padding(backend, rng, dtype):
    x = awkward(rng, dtype, 3 * 4 * 5).reshape(3, 4, 5)

    def function(x):
        views = x[1], x[..., None, ::-2], x[-1, 1:3, 4], x[:, 3:1], x.T, x.mT.reshape(-1, 6), x.swapaxes(0, 1).ravel()
        views += (
            np.moveaxis(x, 0, -1),
            np.expand_dims(x, (0, 2)),
            x[:, :1].squeeze(),
            np.broadcast_to(x[0], (2, 4, 5)),
            *x,
        )
        joins = np.concatenate([x, np.ones((3, 4, 1), "u1"), x[..., :0]], -1), np.stack([x, x[::-1]], -1)
        pads = [np.pad(x, [(0, 1), (9, 2), (1, 12)], mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
        return (
            *views,
            *joins,
            *pads,
            np.pad(x, 1, constant_values=(1, 0)),
            np.zeros_like(x),
            np.concatenate([x, x], None),
        )

    for got, want in zip(backend.wrap(nbconv.fuse(function))(x), function(x), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_matrix_products(backend, rng, dtype):
    a, b = (9 * normal(rng, (2, 3, 5, 5))).astype(dtype)

    def function(x):
        return x @ x, x @ b[0], b @ x, x[0] @ b[0], x[0, 0] @ b[0], x @ b[0, 0], b[0, 0] @ x, (x[0, 0] @ x[0, 1])[None]

    assert_same(backend.wrap(nbconv.fuse(function))(a), function(a))
