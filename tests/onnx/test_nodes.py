"""Single operators: ONNX's own tests, and random attributes against ONNX Runtime."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import nbconv
from nbconv.onnx._table import TABLE
from tests.onnx.models import assert_agrees, assert_same, in_runtime, parsed, single

REFUSED = (
    *(
        "the type ",
        "other than a tensor",
        "where 11 to",
        "training_mode",
        "tf_crop_and_resize",
        "count_include_pad together",
    ),
    *("floor_divide of uint64", "array of exponents", "Gather with sizes, indices"),
)
NEWEST = onnx.defs.onnx_opset_version()


def noise(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def test_onnxs_own_tests_agree_or_are_refused():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        cases = [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]
    agreed = defaultdict(int)
    for case in cases:
        operator, (inputs, wanted) = case.model.graph.node[0].op_type, case.data_sets[0]
        try:
            got = nbconv.onnx.load(case.model)(*map(as_array, inputs))
        except ValueError as error:
            reason = str(error)
        else:
            reason, agreed[operator] = "", agreed[operator] + 1
            for y, want in zip(got if isinstance(got, tuple) else [got], map(as_array, wanted), strict=True):
                np.testing.assert_allclose(y, want, case.rtol, case.atol, err_msg=case.name, strict=True)
        assert not reason or any(text in reason for text in (REFUSED if operator in TABLE else [operator])), case.name
    assert TABLE.keys() - agreed.keys() == {"And", "Or", "Xor", "Not"}  # whose tests are of old opsets


def test_every_attribute_of_every_opset_is_known():
    for schema in onnx.defs.get_all_schemas_with_history():
        is_current = schema.name in TABLE and not schema.domain and onnx.defs.has(schema.name, NEWEST)
        if is_current and (schema.since_version >= 11 or schema.since_version == _version_at_11(schema.name)):
            lacked = TABLE[schema.name].lacks(dict.fromkeys(schema.attributes, 0), 1)
            assert not [reason for reason in lacked if reason.startswith("the attribute")], schema.name


def _version_at_11(name):
    return onnx.defs.has(name, 11) and onnx.defs.get_schema(name, 11).since_version


@st.composite
def windows(draw, least_padding=False):
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel, auto_pad = each(1, 3), draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    options = {"kernel_shape": kernel, "strides": each(1, 3), "auto_pad": auto_pad}
    if auto_pad == "NOTSET":
        pads = [min(pad, size - 1) for pad, size in zip(each(0, 2) + each(0, 2), 2 * kernel, strict=True)]
        options |= {"pads": pads, "dilations": each(1, 2)}
    elif least_padding:  # ONNX Runtime makes negative padding of a stride that is longer than the kernel.
        options["strides"] = list(map(min, options["strides"], kernel))
    return noise(2, 4, *(7, 6, 9)[:rank]), options


@given(windows(), st.sampled_from([1, 2, 4]), st.booleans())
def test_conv(case, groups, has_bias):
    x, options = case
    w = noise(8, 4 // groups, *options["kernel_shape"])
    assert_agrees(single("Conv", x, w, noise(8) if has_bias else None, group=groups, **options), x)


@given(windows(least_padding=True), st.sampled_from([1, 2]), st.sampled_from(["", "output_padding", "output_shape"]))
def test_conv_transpose(case, groups, extra):
    x, options = case
    w = noise(4, 3, *options["kernel_shape"])
    if extra == "output_padding":
        options[extra] = [stride - 1 for stride in options["strides"]]
    elif extra and options["auto_pad"] == "NOTSET":
        options[extra] = in_runtime(single("ConvTranspose", x, w, **options), x)[0].shape[2:]
        del options["pads"]
    assert_agrees(single("ConvTranspose", x, w, noise(3 * groups), group=groups, **options), x)


@given(windows(least_padding=True), st.integers(0, 1), st.integers(0, 1), st.integers(1, 2))
def test_max_pool(case, ceil_mode, storage_order, outputs):
    x, options = case
    assert_agrees(
        single("MaxPool", x, opset=22, outputs=outputs, ceil_mode=ceil_mode, storage_order=storage_order, **options), x
    )


@given(windows(least_padding=True), st.integers(0, 1), st.integers(0, 1))
def test_average_pool(case, ceil_mode, counts_padding):
    x, options = case
    assume(not (ceil_mode and counts_padding and 2 in options.get("dilations", ())))
    assert_agrees(
        single("AveragePool", x, opset=22, ceil_mode=ceil_mode, count_include_pad=counts_padding, **options), x
    )


@given(
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "linear", "cubic"]),
    st.lists(st.sampled_from([0.25, 0.5, 0.75, 1, 1.25, 2, 4]), min_size=2, max_size=2),
    st.sampled_from([(2, 3), (1, 2), (3, 0)]),
    *[st.booleans()] * 3,
)
def test_resize(coordinates, mode, scales, axes, by_sizes, antialias, excludes):
    """Against ONNX's reference, since ONNX Runtime lacks some of these."""
    x, options = noise(4, 8, 5, 9), {"coordinate_transformation_mode": coordinates, "axes": axes}
    if mode in ("linear", "cubic"):
        options |= {
            "mode": mode,
            "antialias": antialias,
            "exclude_outside": excludes,
            "cubic_coeff_a": -0.75 + excludes / 4,
        }
    else:
        options["nearest_mode"] = mode
    sizes = np.int64([2 ** round(np.log2(scale)) * x.shape[axis] for scale, axis in zip(scales, axes, strict=True)])
    model = single("Resize", x, None, *((None, sizes) if by_sizes else [np.float32(scales)]), **options)
    assert_same(nbconv.onnx.load(model)(x), ReferenceEvaluator(model).run(None, {"x": x}))


@pytest.mark.parametrize("scale", [1 / 3, 0.7, 3, 1.1])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_scales_that_float32_has_rounded(scale, mode):
    x, options = noise(1, 2, 30, 10), {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert_agrees(
        single("Resize", x, np.float32([]), np.float32([1, 1, scale, scale]), opset=11, mode=mode, **options), x
    )


def test_nearest_resizing_copies_labels_exactly():
    x = 2**60 + np.arange(12).reshape(1, 1, 3, 4)
    y = nbconv.onnx.load(single("Resize", x, None, np.float32([1, 1, 1, 0.5]), nearest_mode="ceil"))(x)
    assert np.array_equal(y, x[..., 1::2])


@pytest.mark.parametrize("size", [2, 3, 4])
def test_lrn_windows_lean_as_onnx_says(size):
    x = noise(2, 7, 3, 4)
    squares = np.pad(np.float64(x) ** 2, [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)])
    want = x / (2 + 0.5 / size * sum(squares[:, i : i + 7] for i in range(size))) ** 0.6
    assert_same(nbconv.onnx.load(single("LRN", x, size=size, alpha=0.5, beta=0.6, bias=2.0))(x), [np.float32(want)])


X = noise(2, 6, 4, 5)
OLD_AND_ODD = [
    single("Softmax", X, opset=11),
    single("Softmax", X, opset=12, axis=2),
    single("LogSoftmax", X, opset=11, axis=-2),
    single("ReduceMean", X, opset=11, axes=[0, -1], keepdims=0),
    single("ReduceSum", X, opset=11, axes=[1]),
    single("ReduceMax", X, opset=13),
    single("Split", X, opset=11, outputs=2, axis=1, split=[2, 4]),
    single("Split", X, opset=13, outputs=3, axis=-3),
    single("Unsqueeze", X, opset=11, axes=[0, -1]),
    single("Squeeze", X, opset=11),
    single("Dropout", X, opset=11, ratio=0.3),
    single("Flatten", X, opset=11, axis=-1),
    single("Clip", X, None, np.float32(0.5), opset=11),
    single("Clip", X, np.float32(1), np.float32(-1), opset=11),
    single("Pad", X, np.int64([0, 0, -1, 2, 0, 1, 2, -2]), opset=11, mode="reflect"),
    single("Pad", X, np.int64([0, 0, -1, 2, 0, 1, 2, -2]), np.float32(3), opset=11),
    single("Slice", X, *np.int64([[-9, 2**62], [-(2**63), 0], [2, 3], [-1, -2]]), opset=11),
    single("Gather", X, np.int64([[0, 2, 4], [5, -1, 1]]), axis=1),
    single("PRelu", X, noise(6, 1, 1), opset=11),
    single("PRelu", X, np.float32([1.5]), opset=11),
    single(
        "Resize",
        X,
        None,
        np.float32([1, 1, 0.6, 1.5]),
        mode="linear",
        coordinate_transformation_mode="half_pixel_symmetric",
    ),
    single("Pow", X, np.float32(3), opset=11),
    single("GroupNormalization", X, noise(3), noise(3) + 1, opset=18, num_groups=3),
    single(
        "Resize",
        X,
        np.float32([]),
        np.float32([1, 1, 2, 3]),
        opset=11,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    ),
]


@pytest.mark.parametrize("model", OLD_AND_ODD, ids=lambda model: model.graph.node[0].op_type)
def test_older_opsets_and_odd_arguments(model):
    if model.graph.node[0].op_type == "GroupNormalization":  # ONNX Runtime has dropped this form.
        assert_same(nbconv.onnx.load(model)(X), ReferenceEvaluator(model).run(None, {"x": X}))
    else:
        assert_agrees(model, X)


def test_logic_and_the_division_of_integers():
    body = "q = Div(a, b) l = Less(a, b) e = Equal(q, a) n = Not(l) o = Or(n, e) x = Xor(o, l) y = And(x, n)"
    a, b = np.int32([-7, 7, -7, 7, 6, -6, 0]), np.int32([2, -2, -2, 1, -3, 3, -5])
    assert_agrees(parsed("(int32[n] a, int32[n] b) => (int32[n] q, bool[n] y)", body), a, b)


@pytest.mark.parametrize("operator", ["InstanceNormalization", "LayerNormalization"])
def test_a_norm_is_accurate_on_a_large_offset(operator):
    x, axes = X + np.float32(1000), (2, 3) if operator[0] == "I" else 3
    ones = np.ones(6 if operator[0] == "I" else 5, "f4")
    want = (x - x.mean(axes, float, keepdims=True)) / np.sqrt(x.var(axes, float, keepdims=True) + 1e-5)
    assert_same(nbconv.onnx.load(single(operator, x, ones, 0 * ones))(x), [np.float32(want)], 1e-4)
