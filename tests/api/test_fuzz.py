"""Every operator, with shapes, types, array forms and options drawn together; and damaged checkpoints.

`pytest tests/test_fuzz.py --hypothesis-profile thorough` searches for longer, with fresh seeds.
"""

import contextlib
import gzip
import pickle

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from nbconv.compat import cuda_convnet
from tests import strategies
from tests.helpers import assert_close
from tests.operators import FORMS, OPERATORS, each_array, leaves
from tests.processes import ROOT

RECORDINGS = ROOT / "tests/recordings"
TYPES = ["f4", "f4", "f8", "f2", "?", "i1", "u2", "i4", "u8", "c8", "c16"]


@given(st.sampled_from(OPERATORS), strategies.images(), strategies.layouts, strategies.seeds, st.data())
def test_any_operator_on_any_arrays(operator, shape, layout, seed, data):
    assume(len(shape) > 3 or operator.options.get("algorithm") != "winograd")
    assume(np.prod(shape) < 20_000)
    rng, extra = np.random.default_rng(seed), {}
    types = st.sampled_from(TYPES[: None if operator.is_linear else -2])

    def typed(array):
        kind = np.dtype(data.draw(types))
        return (array if kind.kind == "c" else array.real if kind.kind == "f" else abs(2 * array) // 1).astype(kind)

    def as_given(array):
        array = np.moveaxis(array, 1, -1).copy() if "layout" in extra and array.ndim > 1 else array
        return data.draw(st.sampled_from([np.asarray, *FORMS.values()]))(array)

    def restored(array):
        return np.moveaxis(array, -1, 1) if "layout" in extra and array.ndim > 1 else array

    arrays = each_array(typed, operator.arrays(rng, "c16", shape))
    if operator.name == "gemm":
        arrays["c"] = arrays["c"].astype(np.result_type(arrays["c"], "f4"))  # Integer products would wrap.
    if operator.name == "conv":
        extra = {"stride": 1 if "winograd" in str(operator) else data.draw(st.integers(1, 3)), "padding": "same"}
        extra["padding_mode"] = data.draw(st.sampled_from(strategies.MODES))
    want, plain = operator.expected(arrays, **extra), dict(extra)
    if layout == "channels_last" and operator.name not in ("gemm", "im2col", "col2im"):
        extra["layout"] = layout

    odd = each_array(as_given, arrays)
    y = operator.forward(odd, **extra)
    for got, expected in zip(leaves(each_array(restored, y)), leaves(want), strict=True):
        assert_close(got, expected) if got.dtype.kind in "fc" else np.testing.assert_array_equal(got, expected)

    dy = each_array(lambda y: rng.integers(-2, 3, y.shape).astype("f4"), want)
    wide = each_array(lambda array: array.astype(np.result_type(array, "f8")), arrays)
    gradients = each_array(restored, operator.backward(each_array(as_given, dy), odd, **extra))
    for got, expected in zip(leaves(gradients), leaves(operator.backward(dy, wide, **plain)), strict=True):
        # A gradient is no more exact than the data's precision.
        assert_close(
            got.astype(got.dtype if got.real.itemsize < 8 else "F" if got.dtype.kind == "c" else "f"), expected
        )


def checkpoints():
    layers = cuda_convnet.load(RECORDINGS / "grouped_90.1")
    plain = [pickle.dumps(layers, protocol) for protocol in (0, 2)]
    return [*plain, gzip.compress(plain[1], mtime=0), (RECORDINGS / "grouped_90.2").read_bytes()]


damage = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=4)


@given(original=st.sampled_from(range(4)), edits=damage)
def test_a_damaged_checkpoint_runs_or_raises_value_error(tmp_path_factory, original, edits):
    data, file = checkpoints()[original], tmp_path_factory.getbasetemp() / "damaged"
    for share, removed, inserted in edits:
        at = int(share * len(data))
        data = data[:at] + inserted + data[at + removed :]
    file.write_bytes(data)
    try:
        net = cuda_convnet.translate(cuda_convnet.load(file), (23, 23, 3))
    except ValueError as error:
        assert "layer" in str(error) or "damaged" in str(error)  # noqa: PT017
        return
    with np.errstate(all="ignore"):
        assert len(net(np.ones((2, 23, 23, 3), "f4"))) == 2


junk = st.sampled_from([None, -1, 0, 2**31, 2**63, 1.5, np.nan, "x", b"", [], [[]], [2**31], {}, np.ones((2, 0)), True])


@given(st.data(), junk)
def test_any_field_may_hold_junk(data, value):
    layers = cuda_convnet.load(RECORDINGS / "grouped_90.1")
    layer = layers[data.draw(st.integers(0, len(layers) - 1))]
    layer[data.draw(st.sampled_from(sorted(layer)))] = value
    net = None
    with contextlib.suppress(ValueError):
        net = cuda_convnet.translate(layers, (23, 23, 3))
    with np.errstate(all="ignore"):
        assert net is None or len(net(np.ones((2, 23, 23, 3), "f4"))) == 2
