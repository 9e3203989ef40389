"""However the arrays are chunked, the result is that of the whole arrays."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import nbconv
from tests import reference, strategies
from tests.api.test_octave import KINDS, layer
from tests.helpers import assert_close, normal
from tests.interop.chunking import assert_same, check, computed, in_order, no_computing, ragged
from tests.operators import OPERATORS, each_array

SUPPORTED = [operator for operator in OPERATORS if operator.name not in ("im2col", "col2im", "gemm", "max_unpool")]
fewer = settings(max_examples=settings().max_examples // 2)
dtypes = st.sampled_from(["f8", "f8", "f8", "c16"])


def like(rng, arrays):
    return each_array(lambda array: normal(rng, array.shape, array.dtype), arrays)


@given(strategies.convolutions(), strategies.layouts, st.tuples(dtypes, dtypes, dtypes), strategies.seeds)
def test_any_convolution_its_gradients_and_its_transpose(case, layout, types, seed):
    rng, (x_shape, w_shape, options) = np.random.default_rng(seed), case
    x, w, bias = in_order(layout, tuple(map(normal, [rng] * 3, (x_shape, w_shape, w_shape[0]), types)))
    dy = like(rng, check(rng, nbconv.conv, x, w, bias, layout=layout, **options))
    check(rng, nbconv.conv_backward, dy, x, w, bias, layout=layout, **options)
    bias = normal(rng, x_shape[1])
    check(rng, nbconv.conv_transpose, dy, w, bias, output_size=x_shape[2:], layout=layout, **options)


@pytest.mark.parametrize("mode", strategies.MODES)
@pytest.mark.parametrize(("chunk", "stride", "dilation"), [(1, 1, 1), (2, 3, 7), (3, 2, 11), (4, 6, 1)])
def test_chunks_thinner_than_the_kernel_and_padding_wider_than_the_array(rng, mode, chunk, stride, dilation):
    x, w = normal(rng, (1, 2, 17)), normal(rng, (3, 2, 4))
    options = {"stride": stride, "dilation": dilation, "padding": [(19, 38)], "padding_mode": mode}
    lazy_x, want = da.from_array(x, (1, 2, chunk)), reference.conv(x, w, **options)
    assert_close(computed(nbconv.conv(lazy_x, w, **options)), want)
    dy = like(rng, want)
    gradients = nbconv.conv_backward(da.from_array(dy, (1, 3, chunk)), lazy_x, w, np.zeros(3), **options)
    assert_same(tuple(gradients), reference.conv_backward(dy, x, w, **options))


@pytest.mark.parametrize("options", [{"stride": 3, "output_padding": 2}, {"dilation": 4, "output_padding": 3}])
def test_output_padding(rng, options):
    check(rng, nbconv.conv_transpose, normal(rng, (2, 4, 7, 9)), normal(rng, (4, 3, 2, 3)), normal(rng, 3), **options)


@given(strategies.pools(), strategies.layouts, st.booleans(), strategies.seeds)
def test_any_pool(case, layout, count_include_pad, seed):
    rng, (shape, options) = np.random.default_rng(seed), case
    try:
        nbconv.pool_shape(shape, **options)
    except ValueError:
        reject()
    x = in_order(layout, normal(rng, shape))
    check(rng, nbconv.avg_pool, x, count_include_pad=count_include_pad, layout=layout, **options)
    with_ties = np.where(x > 2, np.nan, x.round())
    check(rng, nbconv.max_pool, with_ties, exactly=True, return_indices=True, layout=layout, **options)


@fewer
@given(strategies.resizings(), strategies.layouts, strategies.seeds)
def test_any_adaptive_pool(case, layout, seed):
    rng, (shape, size) = np.random.default_rng(seed), case
    x = in_order(layout, normal(rng, shape))
    check(rng, nbconv.adaptive_avg_pool, x, output_size=size, layout=layout)
    check(rng, nbconv.adaptive_max_pool, x, exactly=True, output_size=size, layout=layout)


@fewer
@given(strategies.windows(), strategies.layouts, dtypes, strategies.seeds)
def test_any_unpooling(case, layout, dtype, seed):
    rng, (lengths, kernel, options) = np.random.default_rng(seed), case
    x, padding = in_order(layout, normal(rng, (2, 3, *lengths), dtype)), [(size // 2, 0) for size in kernel]
    check(rng, nbconv.unpool, x, kernel_size=kernel, stride=options["stride"], padding=padding, layout=layout)


RESIZINGS = [{"mode": "nearest"}, {"mode": "nearest-exact"}] + [
    {"mode": mode, **extra} for mode in ("linear", "cubic") for extra in ({}, {"align_corners": 1}, {"antialias": 1})
]


@given(strategies.resizings(), st.sampled_from(RESIZINGS), strategies.layouts, dtypes, strategies.seeds)
def test_any_interpolation(case, options, layout, dtype, seed):
    rng, (shape, size) = np.random.default_rng(seed), case
    check(rng, nbconv.interpolate, in_order(layout, normal(rng, shape, dtype)), size=size, layout=layout, **options)


@fewer
@given(strategies.images(), st.integers(1, 12), strategies.layouts, strategies.seeds)
def test_any_normalisation(shape, size, layout, seed):
    rng = np.random.default_rng(seed)
    check(rng, nbconv.lrn, in_order(layout, normal(rng, shape)), size=size, alpha=0.7, layout=layout)


@fewer
@given(
    kind=st.sampled_from(["middle", *KINDS]),
    sizes=st.lists(st.integers(1, 15), min_size=1, max_size=3, unique=True),
    layout=strategies.layouts,
    dtype=dtypes,
    options=st.fixed_dictionaries(
        {
            "groups": st.sampled_from([1, 2, (2, 1, 1, 2)]),
            "stride": st.integers(1, 2),
            "dilation": st.integers(1, 2),
            "upsample": st.sampled_from(["nearest", "linear"]),
            "padding_mode": st.sampled_from(strategies.MODES),
        }
    ),
    seed=strategies.seeds,
)
def test_any_octave_layer_and_its_gradients(kind, sizes, layout, dtype, options, seed):
    rng = np.random.default_rng(seed)
    arrays = in_order(layout, layer(rng, kind, sizes, groups=options["groups"], dtype=dtype))
    dys = like(rng, check(rng, nbconv.octave_conv, *arrays, layout=layout, **options))
    check(rng, nbconv.octave_conv_backward, dys, *arrays, layout=layout, **options)


@pytest.mark.parametrize("dtype", ["f2", ">f4", "u1", "i8", "?"])
@pytest.mark.parametrize("operator", SUPPORTED, ids=str)
def test_types(rng, operator, dtype):
    arrays = operator.arrays(rng, "f8")
    for name in {"x", "x_h", "x_l"} & set(arrays):
        values = arrays[name] if "f" in dtype else rng.integers(-(2**62), 2**62, arrays[name].shape)
        arrays[name] = values > 0 if dtype == "?" else values.astype(dtype)
    check(rng, operator.forward, arrays, exactly=operator.keeps_integers)


def test_float16_is_rounded_once(rng):
    """Small integers are exact in float32, so one rounding at the end can give only one answer."""
    x, w, dy = (rng.integers(-40, 40, shape).astype("f2") for shape in [(2, 3, 9, 11), (3, 3, 3, 3), (2, 3, 9, 11)])
    options = {"padding": 1, "padding_mode": "reflect", "algorithm": "direct", "exactly": True}
    check(rng, nbconv.conv_backward, dy, x, w, w[0, 0, 0], **options)
    check(rng, nbconv.conv_transpose, x, w, w[0, 0, 0], **options)
    check(rng, nbconv.octave_conv, x, x[..., ::2, ::2], nbconv.OctaveWeights(w, w, w, w), **options)


@pytest.mark.parametrize("operator", SUPPORTED, ids=str)
def test_nan_reaches_the_same_outputs(rng, operator):
    arrays = operator.arrays(rng, "f4")
    x = next(iter(arrays.values()))
    x[0, 3, 4, 9], x[1, 11, 0, 19] = np.nan, np.nan
    y = check(rng, operator.forward, arrays)
    assert 0 < np.isnan(y[0] if isinstance(y, tuple) else y).mean() < 0.5


@pytest.mark.parametrize("operator", SUPPORTED, ids=str)
def test_empty_batch(rng, operator):
    arrays = operator.arrays(rng, "f4", (0, 4, 9, 20))
    y = check(rng, operator.forward, arrays)
    if operator.name in ("conv", "octave_conv"):
        check(rng, operator.backward, y, arrays, exactly=True)


@pytest.mark.parametrize("bias_shape", [(), (1,)])
def test_bare_images(rng, bias_shape):
    x, w, bias = normal(rng, (13, 18)), normal(rng, (3, 4)), normal(rng, bias_shape)
    options = {"layout": "spatial", "padding": "same", "padding_mode": ("circular", "zeros")}
    dy = like(rng, check(rng, nbconv.conv, x, w, bias, **options))
    check(rng, nbconv.conv_backward, dy, x, w, bias, **options)
    check(rng, nbconv.conv_transpose, x, w, bias, **options)
    check(rng, nbconv.conv_transpose, x, w, bias, layout="spatial")
    arrays = x, normal(rng, (7, 9)), nbconv.OctaveWeights(w, -w, 2 * w, 3 * w, bias, normal(rng, bias_shape))
    dys = like(rng, check(rng, nbconv.octave_conv, *arrays, **options))
    check(rng, nbconv.octave_conv_backward, dys, *arrays, **options)
    check(rng, nbconv.max_pool, x, kernel_size=3, return_indices=True, layout="spatial")
    check(rng, nbconv.interpolate, x, scale_factor=0.6, layout="spatial")
    check(rng, nbconv.lrn, x, size=3, alpha=0.7, layout="spatial")


@pytest.mark.parametrize("name", ["dy", "x", "w", "bias"])
def test_one_dask_array_makes_all_results_lazy(rng, name):
    shapes = {"dy": (2, 6, 7, 9), "x": (2, 4, 9, 11), "w": (6, 2, 3, 3), "bias": 6}
    arrays = {key: normal(rng, shape) for key, shape in shapes.items()}
    want = nbconv.conv_backward(**arrays, groups=2)
    lazy = nbconv.conv_backward(**arrays | {name: ragged(rng, arrays[name].copy())}, groups=2)
    for array in arrays.values():
        array[...] = np.nan
    assert_same(lazy, want)


def test_shapes_stand_in_for_inputs(rng):
    x_h, x_l, weights = layer(rng, "middle", (9, 14), dtype="f4")
    dys = like(rng, nbconv.octave_conv(x_h, x_l, weights))
    check(rng, nbconv.conv_backward, dys[0], x=x_h.shape, w=weights.hh, padding=1, wrt="x")
    for wrt in ("x_h", "x_l"):
        check(rng, nbconv.octave_conv_backward, dys, x_h=x_h.shape, x_l=x_l.shape, weights=weights, wrt=wrt)


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_prepared_layers(rng, mode):
    x_h, x_l, weights = layer(rng, "middle", (9, 14), channels=(6, 2))
    options = {"activation": "relu", "stride": 2, "padding": "same", "padding_mode": mode}
    assert check(rng, nbconv.Conv(weights.hh, weights.bias_h, **options), x_h).min() == 0
    assert check(rng, nbconv.ConvTranspose(weights.hh, weights.bias_h, **options), x_h).min() == 0
    assert check(rng, nbconv.OctaveConv(weights, **options), x_h, x_l)[1].min() == 0


def test_windows_that_span_many_chunks(rng):
    x = rng.integers(-(2**62), 2**62, (1, 2, 31, 40))
    for function, options in [
        (nbconv.adaptive_avg_pool, {"output_size": 1}),
        (nbconv.adaptive_max_pool, {"output_size": (2, 30)}),
        (nbconv.max_pool, {"kernel_size": (20, 2), "stride": 5, "padding": (3, 0), "return_indices": True}),
        (nbconv.avg_pool, {"kernel_size": (2, 17), "padding": (0, 4), "ceil_mode": True}),
        (nbconv.interpolate, {"size": (3, 2), "mode": "cubic", "antialias": True}),
    ]:
        with no_computing():
            lazy = function(da.from_array(x, (1, 2, 4, 7)), **options)
        assert_same(lazy, function(x, **options))
