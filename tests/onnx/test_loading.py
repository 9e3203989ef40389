"""Files, refusals and inputs."""

import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import nbconv
from nbconv.onnx import load
from tests.onnx.models import assert_agrees, parsed, single
from tests.operators import FORMS
from tests.processes import python

VECTORS = "(float[n] x) => (float[n] y)"
W = np.arange(600, dtype="f4").reshape(30, 20)
X = np.linspace(-1, 1, 60, dtype="f4").reshape(2, 30)


def layer():
    return parsed("(float[n,30] x) => (float[n,20] y)", "y = MatMul(x, w)", w=W)


def test_one_error_names_all_that_is_lacked():
    body = """
        a = Sin(x)
        b = custom.Magic(a)
        c = LeakyRelu<alpha=0.1, beta=2.0>(b)
        d = Resize<coordinate_transformation_mode="tf_crop_and_resize">(c, , s)
        e = Cast<to=16>(d)
        f = Cast<to=7>(e)
        g = Reshape(x, f)
        r = RandomNormal<shape=[1]>()
        unused = Cos(x)
        y = Add(g, r)
    """
    with pytest.raises(ValueError, match="cannot run this model") as error:
        load(parsed("(float[n,m] x) => (float[n,m] y)", body, s=np.float32([1, 2])))
    assert [line.strip() for line in str(error.value).splitlines()[1:]] == [
        "Sin",
        "custom.Magic",
        "LeakyRelu with the attribute beta",
        "Resize with coordinate_transformation_mode='tf_crop_and_resize'",
        "Cast with the type bfloat16",
        "Reshape with sizes, indices or settings that depend on the data's values",
        "RandomNormal",
    ]


@pytest.mark.parametrize("opset", [10, 999])
def test_unknown_opsets(opset):
    with pytest.raises(ValueError, match=f"opset {opset}"):
        load(parsed(VECTORS, "y = Relu(x)", opset))


def test_any_operator_is_folded_on_constants_and_shapes():
    body = """
        n = Size(x)
        steps = Range(zero, n, one)
        angles = Cast<to=1>(steps)
        wave = Sin(angles)
        ones = ConstantOfShape<value=float[1]{1.5}>(shape)
        sums = CumSum(ones, zero)
        total = ReduceProd(sums)
        y = Sum(x, wave, total)
    """
    assert_agrees(parsed(VECTORS, body, zero=np.int64(0), one=np.int64(1), shape=np.int64([3])), X[0])


def test_a_loop_is_not_run():
    step = "b (int64 i, bool c, float a) => (bool d, float e) { d = Identity(c) e = Neg(a) }"
    body = f"k = Loop(many, yes, one) <body = {step}> y = Add(x, k)"
    model = parsed(VECTORS, body, many=np.int64(2**62), yes=np.True_, one=np.float32(1))
    with pytest.raises(ValueError, match="Loop"):
        load(model)


def test_a_models_own_functions():
    text = """
        <ir_version: 10, opset_import: ["": 18, "own": 1]> model (float[n] x) => (float[n] y) { y = own.Twice(x) }
        <domain: "own", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }
    """
    assert_agrees(onnx.parser.parse_model(text), X[0])


@pytest.mark.parametrize(
    "body",
    [
        "c = ConstantOfShape(huge)",
        "c = Expand(row, huge)",
        "c = Tile(row, huge)",
        "c = Range(zero, far, one)",
        "column = Transpose(row) c = Add(row, column)",
        "column = Transpose(row) c = MatMul(column, row)",
        "pads = Concat<axis=0>(huge, huge) c = Pad(row, pads)",
    ],
)
def test_a_huge_constant_is_refused_before_it_is_made(body):
    numbers = {"zero": np.float32(0), "far": np.float32(1e9), "one": np.float32(1)}
    model = parsed(
        VECTORS, body + " y = Add(x, c)", huge=np.int64([30_000] * 2), row=np.ones((1, 30_000), "f4"), **numbers
    )
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="computed constants may take only"):
            load(model)
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


def test_external_data(tmp_path):
    path, data = tmp_path / "layer.onnx", tmp_path / "weights.bin"
    onnx.save(layer(), path, save_as_external_data=True, location=data.name)
    assert np.allclose(load(path)(X), X @ W, atol=1e-2)
    with pytest.raises(ValueError, match="external data that has not been loaded"):
        load(onnx.load(path, load_external_data=False))
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"external data of .* is missing or damaged|'w' is damaged"):
        load(path)
    data.unlink()
    with pytest.raises(ValueError, match=r"missing or damaged: .*weights\.bin"):
        load(path)


def test_damaged_files(tmp_path):
    whole, path = layer().SerializeToString(), tmp_path / "damaged.onnx"
    for content in (b"", b"<html>Not found</html>", whole[:40], whole[:-9], whole[:-4]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            load(path)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="a path or an"):
        load(whole)


def test_a_changed_byte_loads_or_is_a_value_error(rng, tmp_path):
    body = "a = Conv<pads=[1,1], strides=[2]>(x, w) b = Reshape(a, s) y = Softmax<axis=1>(b)"
    whole = parsed("(float[1,2,8] x) => (float[1,?] y)", body, w=np.ones((1, 2, 3), "f4"), s=np.int64([1, -1]))
    outcomes, path = set(), tmp_path / "changed.onnx"
    for position in range(whole.ByteSize()):
        content = bytearray(whole.SerializeToString())
        content[position] ^= 1 << int(rng.integers(8))
        path.write_bytes(content)
        try:
            outcomes.add(type(load(path)))
        except ValueError:
            outcomes.add(ValueError)
    assert outcomes == {nbconv.onnx.Model, ValueError}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, lost)", "reads 'lost', which nothing"),
        ("z = Relu(x)", "nothing makes its output 'y'"),
        ("y = Relu(x, x)", "Relu node 'y' is damaged"),
        ("y = MatMul(x, w)", r"MatMul node 'y' cannot run on inputs of shape \(3,\), \(30, 20\)"),
    ],
)
def test_damaged_graphs(body, message):
    with pytest.raises(ValueError, match=message):
        load(parsed("(float[3] x) => (float[3] y)", body, w=W))


def test_the_callers_model_is_neither_changed_nor_followed():
    proto = layer()
    proto.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, W.shape))  # as old exporters list weights
    before, model = proto.SerializeToString(), load(proto)
    assert proto.SerializeToString() == before
    proto.graph.initializer[0].raw_data = bytes(W.nbytes)
    assert (model.input_names, model.output_names) == (("x",), ("y",))
    assert np.allclose(model(X), X @ W, atol=1e-2)


def test_inputs_by_position_and_by_name():
    model = load(parsed("(float[n] a, float[n] self) => (float[n] y, float[n] a)", "y = Sub(a, self)"))
    for args, named in [(([5], [2]), {}), (([5],), {"self": [2]}), ((), {"self": [2], "a": [5]})]:
        assert [y.tolist() for y in model(*args, **named)] == [[3], [5]]
    for args, named in [(([5],), {}), (([5], [2], [1]), {}), (([5], [2]), {"a": [1]}), (([5],), {"b": [2]})]:
        with pytest.raises(TypeError, match=r"takes the inputs \('a', 'self'\)"):
            model(*args, **named)


def test_wrong_inputs():
    model = load(layer())
    for x in (X[0], X[:, :29], X[None]):
        with pytest.raises(ValueError, match=r"'x' must have shape \(n, 30\), got"):
            model(x)
    with pytest.raises(TypeError, match="'x' must hold float32, got complex64"):
        model(X * 1j)
    with pytest.raises(TypeError, match="'x' must hold int32, got float32"):
        load(single("Relu", np.int32([1])))(X[0])
    with pytest.raises(TypeError, match="mask"):
        model(np.ma.masked_less(X, 0))


def test_arrays_as_users_hold_them():
    model, counts = load(layer()), np.uint16(100 * (X + 1))
    for x in (*(form(X) for form in FORMS.values()), np.float64(X), counts, X.tolist(), X[:0]):
        y = model(x)
        assert y.dtype == np.float32
        assert np.allclose(y, np.float64(x) @ W, atol=1e-2)
    assert torch.equal(model(torch.from_numpy(X)), torch.from_numpy(model(X)))
    assert np.array_equal(nbconv.fuse(lambda x: model(x).max(1))(X), model(X).max(1))


def test_a_shape_may_be_an_input():
    model = load(parsed("(float[n,m] x, int64[k] shape) => (float[?,?] y)", "y = Reshape(x, shape)"))
    assert [model(X, shape).shape for shape in ([3, -1], np.int64([0, 30]), [3, -1])] == [(3, 20), (2, 30), (3, 20)]


def test_a_stored_pickle_opens():
    stored = (Path(__file__).parents[1] / "stored" / "onnx-1.pickle").read_bytes()
    assert np.allclose(pickle.loads(stored)(X), X @ W, atol=1e-2)
    with pytest.raises(ValueError, match="by a newer nbconv"):
        load(layer()).__setstate__({"format": 2})


def test_it_needs_no_pytorch_and_onnx_only_when_used():
    script = """
        import sys, nbconv
        before, load = "onnx" in sys.modules, nbconv.onnx.load
        text = '<opset_import: ["": 17]> m (float[1] x) => (float[1] y) { y = Neg(x) }'
        print(load(sys.modules["onnx"].parser.parse_model(text))([2]), before, "torch" in sys.modules)
    """
    assert python("-c", script).strip() == "[-2.] False False"
