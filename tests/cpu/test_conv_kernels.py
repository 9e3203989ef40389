"""Each algorithm against the reference, on either side of every vector, panel, tile, box and chunk."""

from functools import partial

import numpy as np
import pytest
from hypothesis import strategies as st

import nbconv
from nbconv.cpu.microkernels.dense import panel_of
from tests import reference, strategies
from tests.backends import sampled
from tests.cpu.forcing import DIRECT_KERNELS, cut_fft_blocks, prefer
from tests.helpers import assert_close, in_layout, inner, normal

algorithms = pytest.mark.parametrize("algorithm", ["direct", "im2col", "winograd", "fft"])


def check(backend, rng, layout, dtype, x_shape, w_shape, algorithm="auto", **options):
    x, w, bias = (normal(rng, shape, dtype) for shape in (x_shape, w_shape, w_shape[:1]))
    y = in_layout(layout, backend.conv, x, w, bias, algorithm=algorithm, **options)
    assert_close(y, reference.conv(x, w, bias, **options), dtype)
    dy = normal(rng, y.shape, dtype)
    gradients = in_layout(layout, backend.conv_backward, dy, x, w, bias, algorithm=algorithm, **options)
    for got, want in zip(gradients, reference.conv_backward(dy, x, w, **options), strict=True):
        assert_close(got, want, dtype)


on_the_microkernel = pytest.mark.parametrize("algorithm", ["direct", "winograd"])


@pytest.fixture(params=DIRECT_KERNELS)
def direct_kernel(request, monkeypatch):
    """Force one of the kernels behind algorithm="direct"."""
    prefer(monkeypatch, DIRECT_KERNELS[request.param])


@on_the_microkernel
def test_channel_counts(rng, layout, dtype, algorithm):
    counts = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257]
    for channels, filters in zip(counts, counts[::-1], strict=True):
        check(nbconv, rng, layout, dtype, (2, channels, 6, 19), (filters, channels, 3, 3), algorithm, padding=1)


@on_the_microkernel
def test_sizes(rng, layout, dtype, algorithm):
    for width in [*range(1, 19), 31, 32, 33, 63, 64, 65, 257, 1030]:
        check(
            nbconv,
            rng,
            layout,
            dtype,
            (1 + width % 3, 17, 1 + width * 5 % 11, width),
            (19, 17, 3, 3),
            algorithm,
            padding=1,
        )


@algorithms
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((3, 33, 45, 70), (35, 33, 3, 3), {"padding": "same"}),
        ((2, 260, 7, 9), (270, 260, 3, 3), {"padding": 1}),
        ((2, 34, 21, 30), (38, 17, 3, 3), {"groups": 2, "padding": [(0, 3), (2, 1)]}),
        ((2, 16, 29, 38), (20, 16, 3, 3), {"dilation": (2, 5), "padding": "same", "padding_mode": "reflect"}),
        ((2, 18, 11, 14, 23), (21, 18, 3, 3, 3), {"padding": 1, "padding_mode": ["circular", "zeros", "symmetric"]}),
        ((1, 9, 16, 10, 13), (17, 9, 2, 3, 3), {"stride": (3, 1, 1), "dilation": (7, 1, 1)}),
        ((2, 5, 3, 4, 5, 6, 7), (6, 5, 2, 1, 2, 3, 3), {"padding": "same"}),
        ((1, 2, 500, 600), (3, 2, 3, 3), {"padding": 1}),
    ],
)
def test_three_by_three(rng, layout, dtype, algorithm, x_shape, w_shape, options):
    check(nbconv, rng, layout, dtype, x_shape, w_shape, algorithm, **options)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 3, 61, 75), (40, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((3, 300, 13, 15), (70, 300, 1, 1), {}),
        ((3, 40, 26, 31), (24, 40, 1, 1), {"stride": 2}),
        ((2, 20, 5000), (33, 20, 7), {"padding": "same"}),
        ((2, 6, 900), (5, 6, 3), {"dilation": 400, "stride": 7}),
        ((2, 20, 8, 12, 18), (33, 20, 2, 2, 2), {"stride": 2}),
        ((3, 40, 45, 50), (70, 40, 3, 2), {"stride": (3, 2)}),
        ((2, 43, 25, 35), (1, 43, 3, 3), {"stride": 2, "padding": 1}),
        ((2, 70, 19, 23), (14, 35, 3, 2), {"groups": 2, "padding": "same"}),
        ((1, 130, 7, 9, 8), (2, 130, 4, 3, 5), {"padding": 1}),
        ((2, 37, 30, 41), (37, 1, 3, 3), {"groups": 37, "padding": 1}),
        ((2, 19, 30, 41), (38, 1, 5, 7), {"groups": 19, "padding": "same", "stride": 2}),
        ((2, 36, 17, 22), (36, 4, 3, 3), {"groups": 9, "padding": 1}),
        ((1, 1, 90, 110), (1, 1, 31, 29), {"padding": "same"}),
        ((1, 1, 12, 50, 300), (1, 1, 3, 3, 3), {"padding": 1, "padding_mode": "replicate"}),
    ],
)
def test_other_kernels(rng, layout, dtype, direct_kernel, x_shape, w_shape, options):
    check(nbconv, rng, layout, dtype, x_shape, w_shape, **options)


def test_thin_layers(rng, layout, dtype, direct_kernel):
    for number, width in enumerate([1, 2, 3, 7, 8, 9, 15, 16, 17, 33, 65, 130]):
        groups, channels, filters = [1, 17, 70][number % 3], 1 + number % 2, 1 + number % 7
        options = {
            "groups": groups,
            "stride": (1, 1 + number % 4),
            "padding": "same",
            "padding_mode": strategies.MODES[number % 5],
        }
        check(
            nbconv, rng, layout, dtype, (2, groups * channels, 5, width), (groups * filters, channels, 2, 5), **options
        )


@pytest.mark.parametrize("algorithm", ["auto", "direct", "fft"])
def test_a_large_kernel_over_many_blocks(rng, dtype, algorithm, monkeypatch):
    cut_fft_blocks(monkeypatch, 3000)
    options = {"padding": "same", "padding_mode": ("reflect", "zeros")}
    check(nbconv, rng, "channels_first", dtype, (1, 1, 130, 171), (1, 1, 21, 24), algorithm, **options)


@pytest.mark.parametrize(("groups", "channels", "filters"), [(1, 1, 1), (2, 3, 2), (1, 2, 1)])
def test_fft_on_long_strided_traces(rng, layout, dtype, groups, channels, filters, monkeypatch):
    cut_fft_blocks(monkeypatch, 3000)
    options = {"groups": groups, "stride": 3, "dilation": 2, "padding": [(17, 4)]}
    x_shape, w_shape = (2, groups * channels, 7001), (groups * filters, channels, 37)
    check(nbconv, rng, layout, dtype, x_shape, w_shape, "fft", **options)


@pytest.mark.parametrize("algorithm", ["direct", "winograd", "fft"])
def test_real_weights_on_rows_of_complex_numbers(rng, algorithm):
    x, w = normal(rng, (2, 3, 9, 37), "c16"), normal(rng, (6, 1, 3, 3))
    options = {"groups": 3, "padding": [(1, 0), (3, 2)], "dilation": (1, 2)}
    y = reference.conv(x, w, **options)
    assert_close(nbconv.conv(x, w, algorithm=algorithm, **options), y)
    dx = nbconv.conv_backward(y, x, w, algorithm=algorithm, **options)[0]
    assert_close(dx, reference.conv_backward(y, x, w, **options)[0])


def test_a_complex_fft_block_that_is_all_padding():
    y = nbconv.conv([1j], [1j], 2, stride=2, padding=[(1, 0)], layout="spatial", algorithm="fft")
    assert y.tolist() == [2]


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_a_few_channels_from_many_under_a_stride(rng, layout, dtype, direct_kernel, channels):
    """The input gradient then has few filters, and its phases share a pass."""
    for kernel in (2, 4, 7):
        check(nbconv, rng, layout, dtype, (2, channels, 22, 28), (37, channels, kernel, kernel), stride=2)


@pytest.mark.parametrize(("channels", "filters"), [(32, 3), (35, 19), (48, 70), (21, 263)])
def test_pointwise_layers_on_any_view(rng, layout, dtype, direct_kernel, channels, filters):
    """These are read where they lie, and as one row, if their strides allow."""
    check(nbconv, rng, layout, dtype, (2, 2 * channels, 9, 31), (2 * filters, channels, 1, 1), groups=2)
    base, w = normal(rng, (3, channels, 11, 26), dtype), normal(rng, (filters, channels, 1, 1), dtype)
    base[1, 0, 3, 5] = np.nan
    if layout == "channels_last":
        base = np.moveaxis(np.moveaxis(base, 1, -1).copy(), -1, 1)
    for x in (base, base[::-1, :, ::-1, ::-1], base[:, ::-1, 1:, 2:-1], base[..., 5:6], base[:, :, 3:4, 1::2]):
        for stride in (1, (3, 2)):
            y = nbconv.conv(x, w, stride=stride)
            np.testing.assert_array_equal(y, nbconv.conv(x.copy(), w, stride=stride))
            want = reference.conv(x, w, stride=stride)
            np.testing.assert_array_equal(np.isnan(y), np.isnan(want))
            assert_close(np.nan_to_num(y), np.nan_to_num(want))


@pytest.mark.parametrize("activation", [None, "relu6", "leaky_relu"])
@pytest.mark.parametrize(("groups", "channels", "filters"), [(1, 300, 7), (3, 5, 41)])
def test_pointwise_layers_along_planes(rng, dtype, monkeypatch, activation, groups, channels, filters):
    """They get the bits that the plain kernel gives, which takes their place where the arrays do not suit."""
    w, bias = normal(rng, (groups * filters, channels, 1), dtype), normal(rng, groups * filters, dtype)
    for length in (panel_of(np.dtype(np.float32)) + extra for extra in (0, 1, 8, 15, 29, 999)):
        x, residual = (normal(rng, (2, groups * count, length), dtype) for count in (channels, filters))
        results = []
        for kernel in ("planar", "panels"):
            prefer(monkeypatch, DIRECT_KERNELS[kernel])
            layer, wider = nbconv.Conv(w, bias, groups=groups, activation=activation), np.pad(residual, 2)
            assert ("along planes" in str(nbconv.explain(layer, x))) == (kernel == "planar")
            layer(x, wider[2:-2, 2:-2, 2:-2], residual=wider[2:-2, 2:-2, 2:-2])
            results += [wider, np.pad(layer(x, residual=residual), 2)]
        y = reference.conv(x, w, bias, groups=groups) + residual
        y = {None: y, "relu6": y.clip(0, 6), "leaky_relu": np.maximum(y, y / 100)}[activation]
        assert_close(results[0], np.pad(y, 2), dtype)
        assert all(np.array_equal(each, results[0]) for each in results)


@pytest.mark.parametrize(("groups", "channels", "filters"), [(8, 5, 32), (6, 3, 37), (14, 9, 50), (2, 13, 123)])
@pytest.mark.parametrize("kernel", [1, 3])
def test_small_groups_stored_together(rng, dtype, monkeypatch, groups, channels, filters, kernel):
    prefer(monkeypatch, [])
    x_shape, w_shape = (2, groups * channels, 13, 22), (groups * filters, channels, kernel, kernel)
    check(nbconv, rng, "channels_last", dtype, x_shape, w_shape, groups=groups)
    x, w = normal(rng, x_shape, dtype), normal(rng, w_shape, dtype)
    assert "groups at a time" in in_layout("channels_last", partial(nbconv.explain, nbconv.conv), x, w, groups=groups)
    x[1, channels, 4, 7] = np.nan
    y = in_layout("channels_last", nbconv.conv, x, w, groups=groups)
    np.testing.assert_array_equal(y, nbconv.conv(x, w, groups=groups))
    assert np.isnan(y).sum() == filters * kernel**2


@pytest.mark.parametrize(
    ("layout", "kernels", "groups", "channels", "filters", "kernel"),
    [
        ("channels_last", "panels", 1, 40, 96, 1),
        ("channels_last", "panels", 4, 5, 32, 1),
        ("channels_first", "spatial", 4, 5, 32, 1),
        ("channels_first", "spatial", 3, 2, 3, 3),
    ],
)
def test_results_written_in_place(rng, monkeypatch, layout, dtype, kernels, groups, channels, filters, kernel):
    prefer(monkeypatch, DIRECT_KERNELS[kernels])
    x, w = normal(rng, (5, groups * channels, 27, 48), dtype), normal(rng, (groups * filters, channels, kernel, kernel))
    bias, options = normal(rng, len(w)), {"groups": groups, "padding": "same"}
    want = np.maximum(reference.conv(x, w, bias, **options), 0)
    if layout == "channels_last":
        x, w, want = (np.moveaxis(array, 1, -1).copy() for array in (x, w, want))
    layer = nbconv.Conv(w, bias, activation="relu", layout=layout, **options)
    assert "writing in place" in nbconv.explain(layer, x)
    assert_close(layer(x), want, dtype)
    for margins in ([0, 0, 0, 3], [0, 2, 0, 0], [0, 0, 1, 0]):
        frame = np.full(np.add(want.shape, margins), -7, dtype)
        out = frame[tuple(slice(margin, None) for margin in margins)]
        np.testing.assert_array_equal(layer(x, out=out), layer(x))
        assert (frame == -7).sum() == frame.size - out.size


def test_a_stride_and_dilation_with_a_common_factor(rng, layout, direct_kernel):
    for groups, filters in ((1, 3), (18, 18)):
        options = {"stride": (4, 2), "dilation": (6, 2), "padding": 3, "groups": groups}
        check(nbconv, rng, layout, np.float64, (2, 18, 41, 53), (filters, 18 // groups, 3, 4), **options)


def test_a_nan_in_a_depthwise_layer(backend, rng, layout):
    x, w, dy = normal(rng, (1, 9, 8, 13)), normal(rng, (9, 1, 3, 3)), normal(rng, (1, 9, 6, 11))
    x[0, 4, 7, 12] = np.nan
    y, dw = (
        in_layout(layout, backend.conv, x, w, groups=9),
        in_layout(layout, backend.conv_backward, dy, x, w, groups=9).w,
    )
    assert [np.argwhere(np.isnan(array)).tolist() for array in (y, dw)] == [[[0, 4, 5, 10]], [[4, 0, 2, 2]]]


@pytest.mark.parametrize("mode", strategies.MODES[1:])
def test_border_gradient_in_slabs(rng, layout, mode, monkeypatch):
    monkeypatch.setattr("nbconv.core.lowering._SLAB_BYTES", 1500)
    options = {"padding": [(9, 2), (1, 2)], "stride": (2, 1), "padding_mode": mode}
    check(nbconv, rng, layout, np.float64, (3, 4, 14, 11), (5, 4, 3, 2), **options)


def test_im2col_in_many_tiles(rng, layout, monkeypatch):
    monkeypatch.setattr("nbconv.cpu.conv.im2col_gemm._TILE_BYTES", 3000)
    check(
        nbconv,
        rng,
        layout,
        np.float64,
        (3, 4, 13, 10),
        (6, 2, 3, 2),
        "im2col",
        groups=2,
        padding=2,
        padding_mode="circular",
    )


@sampled(
    strategies.convolutions(),
    strategies.layouts,
    st.sampled_from(["f4", "f8", "c16"]),
    st.sampled_from(["auto", "auto", "direct", "im2col", "fft"]),
    strategies.seeds,
)
def test_any_convolution_matches_the_reference(backend, case, layout, dtype, algorithm, seed):
    x_shape, w_shape, options = case
    algorithm = "auto" if backend.is_cuda and algorithm == "fft" else algorithm
    check(backend, np.random.default_rng(seed), layout, dtype, x_shape, w_shape, algorithm, **options)


@sampled(strategies.convolutions(), strategies.layouts, strategies.seeds)
def test_gradients_are_adjoint(backend, case, layout, seed):
    (x_shape, w_shape, options), rng = case, np.random.default_rng(seed)
    x, w = normal(rng, x_shape), normal(rng, w_shape)
    y = in_layout(layout, backend.conv, x, w, **options)
    dy = normal(rng, y.shape)
    dx, dw, _ = in_layout(layout, backend.conv_backward, dy, x, w, **options)
    assert y.shape == nbconv.conv_shape(x_shape, w_shape, **options)
    assert [inner(x, dx), inner(w, dw)] == pytest.approx([inner(y, dy)] * 2, rel=1e-10, abs=1e-9)


@algorithms
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_non_finite_values_reach_only_their_windows(rng, layout, dtype, algorithm, poison):
    x, w, dy = (normal(rng, shape, dtype) for shape in ((2, 18, 37, 50), (70, 18, 3, 3), (2, 70, 37, 50)))
    x[0, 3, 0, 0] = x[1, 17, 20, 49] = dy[1, 69, 16, 31] = poison
    options = {"padding": 1, "algorithm": algorithm}
    with np.errstate(invalid="ignore"):
        wanted = reference.conv(x, w, padding=1), *reference.conv_backward(dy, x, w, padding=1)[:2]
    results = (
        in_layout(layout, nbconv.conv, x, w, **options),
        *in_layout(layout, nbconv.conv_backward, dy, x, w, **options)[:2],
    )
    for got, want in zip(results, wanted, strict=True):
        finite = np.isfinite(want)
        np.testing.assert_array_equal(np.isfinite(got), finite)
        assert_close(got[finite], want[finite])


def test_winograd_overflow_is_redone(rng):
    x, w = 2e38 * rng.choice(np.float32([-1, 1]), (1, 8, 12, 14)), normal(rng, (8, 8, 3, 3), "f4") / 1000
    assert_close(nbconv.conv(x, w, algorithm="winograd"), reference.conv(x, w))


def test_direct_is_exact_on_small_integers(backend, rng, layout):
    shape = (2, 20, 15, 18)
    x, w = rng.integers(-9, 9, shape).astype("f4"), rng.integers(-9, 9, (24, 20, 3, 3)).astype("f4")
    np.testing.assert_array_equal(in_layout(layout, backend.conv, x, w, algorithm="direct"), reference.conv(x, w))
