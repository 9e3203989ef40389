"""No quiet wrong number under the defaults: an output's error is bounded by its own window, whatever lies around it."""

import dask.array
import numba
import numpy as np
import pytest
import scipy.signal
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nbconv
from nbconv.cpu.conv.fft import FFT
from nbconv.cpu.conv.winograd import WINOGRAD
from tests import reference, strategies
from tests.cpu.forcing import cut_fft_blocks, prefer
from tests.helpers import in_layout, normal

BOUND = {4: 1e-4, 8: 1e-12}
PLACES = {"numpy": np.asarray, "dask": lambda x: dask.array.from_array(x, [-(-size // 2) for size in x.shape])}
everywhere = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


def gaussian(size, sigma):
    line = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)
    return np.outer(line, line) / line.sum() ** 2


def smoothed(place, x, w):
    assert "by fft" in nbconv.explain(nbconv.conv, x, w, padding="same", layout="spatial")
    return np.asarray(nbconv.conv(place(x), w, padding="same", layout="spatial"))


def summed(x, w):
    """Separately from nbconv, and with no transform."""
    padded = np.pad(np.float64(x), [((size - 1) // 2, size // 2) for size in w.shape])
    stretches = np.lib.stride_tricks.sliding_window_view(padded, w.shape[1], axis=1)
    with np.errstate(invalid="ignore"):
        return sum(np.einsum("ijk,k", stretches[i : i + len(x)], row) for i, row in enumerate(np.float64(w)))


@everywhere
@pytest.mark.parametrize("fill", [1e20, -9.96921e36, np.inf, np.nan])
def test_a_fill_value_reaches_only_its_windows(rng, place, fill):
    x, w = rng.uniform(270, 300, (300, 340)).astype("f4"), rng.random((41, 41)) / 2000
    x[100:130, 200:220] = fill
    np.testing.assert_allclose(smoothed(place, x, w), summed(x, w), rtol=5e-6)


@everywhere
def test_a_fill_value_in_a_layer(rng, place):
    x, w = normal(rng, (1, 32, 40, 44), "f4"), normal(rng, (32, 32, 3, 3), "f4")
    x[..., 10:17, 20:25] = 1e20
    assert "by winograd" in nbconv.explain(nbconv.conv, x, w)
    assert_within_bound(np.asarray(nbconv.conv(place(x), w)), x, w, {})


@everywhere
def test_a_hot_pixel_leaves_the_sky_at_zero(place):
    x, w = np.zeros((300, 340), "f4"), gaussian(61, 4)
    x[150, 90] = 6e4
    np.testing.assert_allclose(smoothed(place, x, w), summed(x, w), rtol=1e-5, atol=0)


@everywhere
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("sigma", [3, 8])
@pytest.mark.parametrize(("value", "hole"), [(20, np.s_[:, 170:]), (-3, np.s_[100:140, 60:100])])
def test_normalised_convolution(place, dtype, sigma, value, hole):
    mask, w = np.ones((300, 340), dtype), gaussian(49, sigma)
    mask[hole] = 0
    with np.errstate(invalid="ignore"):
        ratio = smoothed(place, value * mask, w) / smoothed(place, mask, w)
    np.testing.assert_allclose(ratio, np.where(summed(mask, w) > 0, value, np.nan), rtol=1e-4)


@everywhere
@pytest.mark.parametrize(("dtype", "most"), [("?", 2), ("u2", 6000), ("i4", 1 << 31), ("i8", 1 << 41)])
def test_counts_are_exact(rng, place, dtype, most):
    x, w = rng.integers(most, size=(300, 340)).astype(dtype), np.ones((51, 51), int)
    np.testing.assert_array_equal(
        smoothed(place, x, w),
        scipy.signal.convolve2d(scipy.signal.convolve2d(x.astype(int), w[:1], "same"), w[:, :1], "same"),
    )


@everywhere
def test_counts_are_exact_in_layers_and_their_gradients(rng, place):
    x, w = rng.integers(9, size=(1, 32, 40, 44), dtype="u1"), rng.integers(-9, 9, (32, 32, 3, 3), "i1")
    np.testing.assert_array_equal(nbconv.conv(place(x), w, padding=1), reference.conv(x, w, padding=1))
    for got, want in zip(
        nbconv.conv_backward(place(x), place(x), w, padding=1)[:2],
        reference.conv_backward(x, x, w, padding=1),
        strict=False,
    ):
        np.testing.assert_array_equal(got, want)
    low, weights = x[..., ::2, ::2], nbconv.OctaveWeights(w, w, w, w)
    for got, want in zip(
        nbconv.octave_conv(place(x), place(low), weights), reference.octave_conv(x, low, weights), strict=True
    ):
        np.testing.assert_array_equal(got, want)


def window_maxima(x, w_shape, options):
    """The largest magnitude in each window, over the channels of its group, for each filter."""
    groups, others = options.get("groups", 1), {name: value for name, value in options.items() if name != "groups"}
    sizes = np.abs(x).reshape(len(x), groups, -1, *x.shape[2:]).max(2)
    return reference.im2col(sizes, w_shape[2:], **others).max(2).repeat(w_shape[0] // groups, 1)


def assert_within_bound(y, x, w, options):
    totals = np.abs(w).reshape(len(w), -1).sum(1).reshape(-1, *[1] * (x.ndim - 2))
    allowed = BOUND[y.itemsize] * totals * window_maxima(x, w.shape, options)
    assert (np.abs(y - reference.conv(x, w, **options)) <= allowed).all()


def wild(rng, shape, dtype, is_signed):
    """Ordinary values, with patches and points of zeros and of sizes from 1e-12 to 1e12."""
    x = normal(rng, shape) * (rng.random(shape) < rng.choice([0.02, 1, 1]))
    for _ in range(rng.integers(6)):
        patch = tuple(
            slice(*sorted(rng.integers(size + 1, size=2))) if rng.random() < 0.7 else slice(None) for size in shape
        )
        x[patch] = normal(rng, x[patch].shape) * rng.choice([0, 10 ** rng.uniform(-12, 12), 10 ** rng.uniform(-3, 3)])
    x.flat[rng.integers(x.size, size=rng.integers(3))] = 10 ** rng.uniform(0, 12)
    return (x if is_signed else np.abs(x)).astype(dtype)


@st.composite
def larger_convolutions(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2]))
    kernel = [draw(st.integers(2, [70, 17, 4][rank - 1])) for _ in range(rank)]
    channels, filters = (draw(st.sampled_from([1, 1, 2, 35 if np.prod(kernel) < 30 else 3])) for _ in range(2))
    sizes = [size + draw(st.integers(size, [900, 70, 15][rank - 1])) for size in kernel]
    options = {"groups": groups, "padding": draw(st.sampled_from(["valid", "same", "full"]))}
    options |= draw(st.sampled_from([{}, {}, {"stride": 2}, {"dilation": 2}, {"padding_mode": "reflect"}]))
    return (draw(st.integers(1, 2)), groups * channels, *sizes), (groups * filters, channels, *kernel), options


@pytest.mark.parametrize("preferred", [None, WINOGRAD, FFT], ids=["auto", "winograd", "fft"])
@settings(max_examples=max(settings.default.max_examples, 100))
@given(
    strategies.convolutions() | larger_convolutions(),
    strategies.layouts,
    st.sampled_from(["f4", "f8"]),
    st.booleans(),
    strategies.seeds,
)
def test_errors_are_local_and_signs_are_kept(preferred, case, layout, dtype, is_signed, seed):
    (x_shape, w_shape, options), rng = case, np.random.default_rng(seed)
    x, dy = (wild(rng, shape, dtype, is_signed) for shape in (x_shape, nbconv.conv_shape(x_shape, w_shape, **options)))
    w = normal(rng, w_shape, dtype) if is_signed else rng.random(w_shape, dtype) ** (1 + seed % 3 * 4)
    with pytest.MonkeyPatch.context() as patch:
        if preferred:
            prefer(patch, [preferred])
            cut_fft_blocks(patch, 2000 << seed % 8)
        y = in_layout(layout, nbconv.conv, x, w, **options)
        dx, dw, _ = in_layout(layout, nbconv.conv_backward, dy, x, w, **options)
    assert_within_bound(y, x, w, options)
    want_dx, want_dw, _ = reference.conv_backward(dy, x, w, **options)
    allowed = (np.abs(dy) * window_maxima(x, w_shape, options)).sum((0, *range(2, dy.ndim)))
    assert (np.abs(dw - want_dw).reshape(len(w), -1).max(1) <= BOUND[y.itemsize] * allowed).all()
    # What reaches an input is at least the largest gradient in its window.
    reaching = reference.conv_backward(np.abs(dy), x, np.ones(w_shape), **options)[0]
    assert (np.abs(dx - want_dx) <= BOUND[y.itemsize] * np.abs(w).sum() * reaching).all()
    assert is_signed or min(y.min(), dx.min(), dw.min()) >= 0


@given(
    strategies.convolutions() | larger_convolutions(),
    st.sampled_from(["?", "i1", "u2", "i4"]),
    st.booleans(),
    strategies.seeds,
)
def test_any_count_is_exact(case, dtype, by_fft, seed):
    (x_shape, w_shape, options), rng = case, np.random.default_rng(seed)
    w = rng.integers(-3, 4, w_shape)
    most = min((2**53 if dtype == "i4" else 2**24) // (3 * w[0].size + 1), 1 if dtype == "?" else np.iinfo(dtype).max)
    x = (rng.integers(most + 1, size=x_shape) * (rng.random(x_shape) < rng.random())).astype(dtype)
    y = nbconv.conv(x, w, algorithm="fft" if by_fft else "auto", **options)
    np.testing.assert_array_equal(y, reference.conv(x, w, **options))


@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(3, 1, 1), (7, 2, 1), (3, 1, 2), (4, 1, 1)])
def test_a_single_faint_window_keeps_its_digits_wherever_it_lies(rng, monkeypatch, kernel, stride, dilation):
    prefer(monkeypatch, [WINOGRAD])
    bright, w = normal(rng, (1, 9, 31, 34), "f4"), normal(rng, (5, 9, kernel, kernel), "f4")
    options, reach = {"stride": stride, "dilation": dilation}, dilation * (kernel - 1) + 1
    assert "by winograd" in nbconv.explain(nbconv.conv, bright, w, **options)
    for output in np.ndindex(nbconv.conv_shape(bright.shape, w.shape, **options)[2:]):
        x, window = bright.copy(), (0, ..., *(slice(i * stride, i * stride + reach, dilation) for i in output))
        x[window] *= 1e-9
        terms = w * x[window].astype("f8")
        error = nbconv.conv(x, w, **options)[0, :, *output] - terms.sum((1, 2, 3))
        assert (abs(error) <= 1e-4 * abs(terms).sum((1, 2, 3))).all()


def test_bits_do_not_depend_on_the_threads(rng):
    x, results = wild(rng, (2, 32, 150, 170), "f4", True), []
    for count in (1, numba.config.NUMBA_NUM_THREADS):
        numba.set_num_threads(count)
        results.append(
            [nbconv.conv(x, x[0, :, None, :3, :3].repeat(32, 1) % 1), nbconv.conv(x[:, :1], np.ones((1, 1, 45, 45)))]
        )
    np.testing.assert_equal(*results)


class Variable:
    """Like netCDF4's, which has a switch named `mask`, and gives masked arrays."""

    def __init__(self, mask=None):
        self.mask = mask

    def __array__(self, dtype=None, copy=None):
        return np.ma.masked_equal([280.0, -9999, 282, 284], -9999)


class WithMask(np.ndarray):
    mask = np.array([False, True, False, False])


@pytest.mark.parametrize(
    "x", [Variable(), Variable(True), [Variable()], np.ones(4).view(WithMask), [np.ones(4).view(WithMask)]]
)
def test_whatever_carries_a_mask_is_refused(x):
    for call in (
        lambda: nbconv.avg_pool(x, 1, layout="spatial"),
        lambda: nbconv.Conv(x, layout="spatial"),
        lambda: nbconv.conv(dask.array.ones(9), x, layout="spatial"),
        lambda: nbconv.ndimage.correlate(x, [1], axes=-1),
    ):
        with pytest.raises(TypeError, match="masked"):
            call()


def test_a_method_named_mask_is_no_mask():
    class Series(list):
        def mask(self, condition): ...

    assert nbconv.avg_pool(Series([1, 3]), 2, layout="spatial") == 2


def test_a_tensor_that_is_conjugated_or_negated_lazily_is_refused_as_out():
    x = torch.ones(2, 2, dtype=torch.complex64)
    for data, out in ((x, torch.zeros_like(x).conj()), (x.real, torch.zeros_like(x).conj().imag)):
        for call in (
            lambda: nbconv.avg_pool(data, 1, layout="spatial", out=out),  # noqa: B023
            lambda: nbconv.gemm(data, data, out, out=out),  # noqa: B023
            lambda: nbconv.ndimage.correlate(data, [[1]], out),  # noqa: B023
        ):
            with pytest.raises(ValueError, match="cannot be written"):
                call()


@pytest.mark.parametrize(("data", "weights"), [(1e-42, 1e9), (1e9, 1e-42), (1e-20, 1e-19)])
def test_winograd_on_numbers_that_are_nearly_too_small(rng, monkeypatch, data, weights):
    prefer(monkeypatch, [WINOGRAD])
    x, w = (normal(rng, (2, 16, 14, 17)) * data).astype("f4"), (normal(rng, (24, 16, 3, 3)) * weights).astype("f4")
    dy = (normal(rng, (2, 24, 12, 15)) * weights).astype("f4")
    want = reference.conv(x, w), reference.conv_backward(dy, x, w)[1]
    for got, exact in zip((nbconv.conv(x, w), nbconv.conv_backward(dy, x, w).w), want, strict=True):
        assert np.abs(got - exact).max() <= 3e-5 * np.abs(exact).max()


@everywhere
@pytest.mark.parametrize(
    ("shape", "size"), [((1000,), 7), ((50_001,), 7), ((37, 300), (5, 101)), ((9, 20_000), (4, 3))]
)
def test_a_conservative_mean_of_equal_whole_numbers_is_exact(place, shape, size):
    y = nbconv.interpolate(place(np.full(shape, 65535, "u2")), size, mode="conservative", layout="spatial")
    assert np.all(np.asarray(y) == 65535)


@pytest.mark.parametrize(
    "options", [{"mode": "conservative"}, {"antialias": True}, {"mode": "cubic", "antialias": True}]
)
def test_shrinking_by_very_much(rng, options):
    x, dy = normal(rng, (2, 3, 5, 200_003)), normal(rng, (2, 3, 2, 3))
    y, dx = nbconv.interpolate(x, (2, 3), **options), nbconv.interpolate_backward(dy, x, (2, 3), **options)
    if options.get("antialias"):
        mode = "bicubic" if "mode" in options else "bilinear"
        want = torch.nn.functional.interpolate(torch.from_numpy(x), (2, 3), mode=mode, antialias=True).numpy()
    else:
        want = x.repeat(2, 2).repeat(3, 3).reshape(2, 3, 2, 5, 3, -1).mean((3, 5))
    np.testing.assert_allclose(y, want, atol=1e-13)
    assert np.vdot(dx, x) == pytest.approx(np.vdot(dy, want), abs=1e-12)
