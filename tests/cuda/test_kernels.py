"""The CUDA kernels on either side of every tile, block, split and slab."""

import numpy as np
import pytest

import nbconv
from nbconv.compat import cuda_convnet
from nbconv.cuda.runtime import kernels, launches
from nbconv.cuda.runtime.toolkit import cuda
from nbconv.dispatch import calls
from tests import reference
from tests.api.test_octave import check as check_octave
from tests.api.test_octave import layer
from tests.cpu.test_conv_kernels import check
from tests.cuda.spying import names
from tests.helpers import assert_close, in_layout, normal
from tests.operators import OPERATORS, each_array, leaves

pytestmark = pytest.mark.usefixtures("launched")


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "dtype"),
    [
        (127, 31, 7, "f4"),
        (128, 32, 8, "f4"),
        (129, 33, 9, "f4"),
        (64, 63, 17, "f4"),
        (257, 65, 3, "f4"),
        (130, 129, 1, "f4"),
        (24, 9, 25, "f8"),
        (129, 33, 9, "f8"),
    ],
)
def test_gemm_across_tile_edges(gpu, rng, launched, rows, columns, depth, dtype):
    a, b, c = (normal(rng, shape, dtype) for shape in [(rows, depth), (depth, columns), (rows, columns)])
    assert_close(gpu.gemm(a, b, c, alpha=-2, beta=0.5), -2 * reference.wide(a) @ b + 0.5 * c, dtype)
    assert names(launched) == ["tiled"]


@pytest.mark.parametrize(
    ("layout", "dtype", "x_shape", "w_shape", "options"),
    [
        ("channels_first", "f4", (1, 9, 10, 13), (33, 9, 3, 1), {"padding": "same"}),
        ("channels_last", "f4", (2, 9, 5, 13), (10, 9, 2, 3), {"padding": [(0, 1), (2, 0)], "dilation": (2, 1)}),
        ("channels_first", "f8", (2, 18, 31), (20, 9, 3), {"groups": 2, "padding": 2, "padding_mode": "reflect"}),
        ("channels_last", "f8", (1, 12, 3, 4, 9), (9, 12, 1, 1, 2), {"stride": (1, 1, 2), "padding": (0, 0, 1)}),
        ("channels_first", "c8", (1, 5, 29), (6, 5, 3), {"padding": 1}),
    ],
)
def test_dense_layers_are_tiled_both_ways(gpu, rng, launched, layout, dtype, x_shape, w_shape, options):
    check(gpu, rng, layout, dtype, x_shape, w_shape, **options)
    assert names(launched).count("tiled") >= 3


def test_rows_that_fill_tiles_become_layers(gpu, rng, launched, monkeypatch):
    monkeypatch.setattr("nbconv.cuda.contraction.tiled._MOST_MERGED_ROWS", 0)
    x, w = normal(rng, (2, 2, 127), "f4"), normal(rng, (9, 2, 3), "f4")
    assert_close(gpu.conv(x, w, padding=1), reference.conv(x, w, padding=1))
    assert [(name, grid) for name, _, grid in launched] == [("tiled", (2, 1))]


def test_a_split_tile_keeps_its_epilogue(gpu, rng, launched, layout, monkeypatch):
    monkeypatch.setattr("nbconv.cuda.contraction.tiled._LEAST_STEPS", 2)
    x_h, x_l, weights = layer(rng, "last", (5, 6), (5, 1), (9, 1), dtype="f4", batch=1)

    def run(x_h, x_l, weights, layout="channels_first"):
        return gpu.OctaveConv(weights, activation="relu", layout=layout)(x_h, x_l)[0]

    assert_close(in_layout(layout, run, x_h, x_l, weights), np.maximum(reference.octave_conv(x_h, x_l, weights)[0], 0))
    assert ("tiled", (1, 3)) in [(name, grid) for name, _, grid in launched]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("transposed", "channels", "filters", "dtype"),
    [(False, 3, 9, "f4"), (False, 200, 9, "f4"), (False, 1, 1, "f4"), (False, 3, 2, "f2"), (True, 3, 9, "f4")],
)
def test_a_residual(gpu, rng, in_place, transposed, channels, filters, dtype):
    x, w, bias = (normal(rng, shape, dtype) for shape in [(2, channels, 7, 8), (filters, channels, 3, 3), filters])
    options = {"activation": ("leaky_relu", 0.25), "stride": 1 + transposed}
    if transposed:
        w = w.swapaxes(0, 1)
        sums = reference.conv_backward(x, np.zeros((2, filters, 15, 17)), w, stride=2)[0] + bias[:, None, None]
    else:
        sums = reference.conv(x, w, bias)
    residual = normal(rng, sums.shape, dtype)
    run, placed = (nbconv.ConvTranspose if transposed else nbconv.Conv)(w, bias, **options), gpu.place(residual)
    if in_place and type(placed).__module__.startswith("jax"):
        pytest.skip("JAX's arrays cannot be written")
    y = run(gpu.place(x), placed if in_place else None, residual=placed)
    assert_close(gpu.fetch(y), np.maximum(sums + residual, 0.25 * (sums + residual)), dtype)


def test_an_octave_layers_residuals(gpu, rng):
    x_h, x_l, weights = layer(rng, "middle", (25,), (9, 9), (9, 9), dtype="f4")
    sums = reference.octave_conv(x_h, x_l, weights)
    residuals = tuple(normal(rng, band.shape, "f4") for band in sums)
    bands = gpu.OctaveConv(weights, activation="relu")(x_h, x_l, residual=residuals)
    for got, band, residual in zip(bands, sums, residuals, strict=True):
        assert_close(got, np.maximum(band + residual, 0), "f4")


def test_a_dense_octave_layer(gpu, rng, launched):
    check_octave(gpu, rng, "channels_last", *layer(rng, "middle", (25,), (9, 9), (9, 9), dtype="f4"))
    assert "tiled" in names(launched)


def test_a_dense_weight_gradient_is_split(gpu, rng, launched):
    x, w, dy = (normal(rng, shape, "f4") for shape in [(3, 3, 12, 11), (9, 3, 3, 3), (3, 9, 12, 11)])
    assert_close(gpu.conv_backward(dy, x, w, padding=1, wrt="w").w, reference.conv_backward(dy, x, w, padding=1)[1])
    assert [(name, grid[1]) for name, _, grid in launched] == [("tiled", 2), ("thin", 1)]


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 3, 17, 19), (3, 1, 3, 3), {"groups": 3, "padding": 1}),
        ((1, 6, 5, 7), (15, 2, 2, 3), {"groups": 3, "stride": (1, 2), "padding": "same"}),
        ((1, 1, 1030), (1, 1, 4), {"padding": 2}),
        ((1, 1, 9, 40), (1, 1, 1, 33), {"padding": "same"}),  # more overhanging taps than there are bits
    ],
)
def test_thin_layers(gpu, rng, launched, layout, x_shape, w_shape, options):
    check(gpu, rng, layout, np.float32, x_shape, w_shape, **options)
    assert "tiled" not in names(launched)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_non_finite_values_reach_only_their_windows(gpu, rng, poison):
    x, w = normal(rng, (1, 3, 6, 7), "f4"), normal(rng, (9, 3, 3, 3), "f4")
    x[0, 2, 5, 6] = x[0, 0, 0, 3] = poison
    with np.errstate(invalid="ignore"):
        want = np.maximum(reference.conv(x, w, padding=1), 0)
    np.testing.assert_allclose(gpu.Conv(w, padding=1, activation="relu")(x), want, atol=1e-5)


@pytest.mark.parametrize("trans_b", [False, True])
def test_a_long_narrow_product_is_split(gpu, rng, launched, trans_b):
    a, b = normal(rng, (1, 1501), "f4"), normal(rng, (1501, 5), "f4")
    assert_close(gpu.gemm(a, b.T if trans_b else b, trans_b=trans_b), reference.wide(a) @ b)
    assert names(launched) == ["thin", "thin"]


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "i8", "u8"])
def test_integer_products_are_exact(gpu, rng, dtype):
    a, b, c = (rng.integers(-(2**62), 2**62, shape).astype(dtype) for shape in [(2, 5, 3), (3, 6), (6,)])
    a[0] = 0
    np.testing.assert_array_equal(gpu.gemm(a, b, c), a @ b + c, strict=True)
    np.testing.assert_array_equal(gpu.gemm(a[..., :0], b[:0], c), np.broadcast_to(c, (2, 5, 6)), strict=True)


def test_long_windows_take_two_passes(gpu, rng, launched, layout):
    x = normal(rng, (1, 3, 23, 41), "f4")
    windows = reference.adaptive_windows(x.shape, (1, 2))
    assert_close(in_layout(layout, gpu.adaptive_avg_pool, x, output_size=(1, 2)), reference.avg_pool(x, windows))
    got = in_layout(layout, gpu.adaptive_max_pool, -abs(x), output_size=(1, 2))
    np.testing.assert_array_equal(got, reference.max_pool(-abs(x), windows)[0])
    assert names(launched) == ["windows"] * 4


def test_repeated_indices_are_summed_in_order(gpu, rng):
    dy, indices = (
        normal(rng, (1, 2, 150), "f4") * 10 ** rng.uniform(-4, 4, 150).astype("f4"),
        rng.integers(150, size=(1, 2, 150)),
    )
    indices[0, 1, 20:130] = 7  # long enough to give up on its list
    want = np.zeros_like(dy)
    np.add.at(want, (0, [[0], [1]], indices[0]), dy[0])
    np.testing.assert_array_equal(gpu.max_pool_backward(dy, dy.shape, 1, indices=indices), want)


def test_softmax_over_more_classes_than_threads(gpu, rng):
    layers = [{"type": "data", "name": "x"}, {"type": "softmax", "name": "y", "inputs": [0]}]
    net, x = cuda_convnet.translate(layers, (3, 5, 20)), normal(rng, (2, 3, 5, 20), "f4") + np.float32(200)
    powers = np.exp(np.moveaxis(reference.wide(x), -1, 1).reshape(2, -1))
    assert_close(gpu.wrap(net)(x), powers / powers.sum(1, keepdims=True), "f4")


ON_THE_GPU = [op for op in OPERATORS if op.options.get("algorithm", "direct") == "direct"]
SMALL = (2, 2, 4, 5)


def arguments_for(operator, arrays):
    return arrays | operator.options_for(arrays)


def both_ways(backend, operator, arrays):
    arguments = arguments_for(operator, arrays)
    y = getattr(backend, operator.name)(**arguments)
    return leaves((y, getattr(backend, f"{operator.name}_backward")(y, **arguments)))


@pytest.mark.parametrize("operator", ON_THE_GPU, ids=str)
def test_long_indices_give_the_same_bits(gpu, rng, launched, operator, monkeypatch):
    arrays = operator.arrays(rng, "f4", SMALL)
    want = both_ways(gpu, operator, arrays)
    assert {variant.index for _, variant, _ in launched} == {np.int32}
    monkeypatch.setattr(launches, "LARGEST_NARROW_INDEX", 0)
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})
    launched.clear()
    np.testing.assert_equal(both_ways(gpu, operator, arrays), want)
    assert {variant.index for _, variant, _ in launched} == {np.int64}


def test_long_indices_in_tiles(gpu, rng, launched, dtype, monkeypatch):
    monkeypatch.setattr(launches, "LARGEST_NARROW_INDEX", 0)
    x, w = normal(rng, (2, 3, 67), dtype), normal(rng, (9, 3, 3), dtype)
    assert_close(gpu.conv(x, w, padding=1), reference.conv(x, w, padding=1))
    assert [(name, variant.index) for name, variant, _ in launched] == [("tiled", np.int64)]


@pytest.mark.parametrize("operator", ON_THE_GPU, ids=str)
def test_float16_in_slabs_is_float32_rounded_once(gpu, rng, operator, monkeypatch):
    monkeypatch.setattr("nbconv.cuda.staging._SLAB_BYTES", 1)
    arrays = operator.arrays(rng, "f2", SMALL)
    arguments, wide = arguments_for(operator, arrays), arguments_for(operator, each_array(np.float32, arrays))
    y = getattr(gpu, operator.name)(**arguments)
    want = getattr(gpu, operator.name)(**wide)
    np.testing.assert_equal(leaves(y), leaves(each_array(np.float16, want)))
    backward = getattr(gpu, f"{operator.name}_backward")
    for got, exact in zip(leaves(backward(y, **arguments)), leaves(backward(y, **wide)), strict=True):
        assert_close(got, exact, "f2")


@pytest.mark.parametrize("operator", ON_THE_GPU, ids=str)
def test_long_axes_are_cut(gpu, rng, operator, monkeypatch):
    arrays = operator.arrays(rng, "f8", (1, 2, 3, 7))
    wanted = both_ways(gpu, operator, arrays)
    monkeypatch.setattr("nbconv.cuda.staging._LONGEST_STRETCH", 3)
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})
    for got, want in zip(both_ways(gpu, operator, arrays), wanted, strict=True):
        assert_close(got, want)


def test_the_stretches_of_a_signal_share_their_tables(gpu, rng, monkeypatch):
    monkeypatch.setattr("nbconv.cuda.staging._LONGEST_STRETCH", 16)
    for length in (64, 160):
        x, w = normal(rng, (1, 1, length)), normal(rng, (1, 1, 3))
        assert_close(gpu.conv(x, w, padding=1), reference.conv(x, w, padding=1))
    short, long = (len(program._table_bytes) for program, _ in calls._programs.values())
    assert short == long


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize("index", kernels.WIDTHS)
def test_division_by_multiplying_is_exact(rng, index):
    divide, most, divisor = kernels.divider(kernels.Variant(None, index)), np.iinfo(index).max, kernels.Divisor
    values = [1, 2, 3, 7, 2**16, 2**30 + 1, most - 1, most, *rng.integers(1, 2**31, 50).tolist()]
    pairs = [(n, v) for v in values for n in (0, v - 1, v, most // v * v - 1, most // v * v, most)]

    @cuda.jit
    def kernel(cases, out):
        case = cases[cuda.blockIdx.x]
        found = divide(index(case[0]), divisor(index(case[1]), case[2], np.uint32(case[3])))
        out[cuda.blockIdx.x, 0], out[cuda.blockIdx.x, 1] = found

    out = cuda.device_array((len(pairs), 2), index)
    kernel[len(pairs), 1](cuda.to_device(np.array([(n, *divisor.of(v)) for n, v in pairs], np.uint64)), out)
    assert out.copy_to_host().tolist() == [list(divmod(*pair)) for pair in pairs]
