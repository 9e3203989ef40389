"""A converted model does all that the original did: strides, exports, subclasses and unusual settings."""

import copy
import itertools

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from nbconv.nn import EachBand, OctaveConv, convert
from tests.interop import test_nn
from tests.interop.test_nn import TAKEN, data, last, result_and_gradients

calls, at_any_size = test_nn.calls, test_nn.at_any_size


def arrangements(x):
    """Every order of the axes in memory; and views with gaps, with repeats and with a made-up batch axis."""
    for order in itertools.permutations(range(x.dim())):
        if order[0] < 2 or order[-1] < 2:
            yield x.permute(order).contiguous().permute(*np.argsort(order))
    yield last(x.repeat_interleave(2, 1))[:, ::2]
    yield last(x)[:1].expand_as(x)
    yield last(x)[:, :1].expand_as(x)
    yield x[0].movedim(0, -1).contiguous().movedim(-1, 0)[None]


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("rank", "module"), TAKEN, ids=str)
def test_results_have_pytorchs_strides(calls, rank, module, dtype):
    original = copy.deepcopy(module).to(dtype)
    formats = [torch.contiguous_format, *{2: [torch.channels_last], 3: [torch.channels_last_3d]}.get(rank, [])]
    for weights in formats if hasattr(module, "weight") else formats[:1]:
        converted = convert(copy.deepcopy(original.to(memory_format=weights)))
        for channels in (4,) if hasattr(module, "weight") else (4, 1):
            for x in arrangements(data(rank, channels).to(dtype)):
                calls.reset_mock()
                assert_close(converted(x), original(x), check_stride=True)
                assert calls.called


def test_a_picture_with_a_new_batch_axis_can_be_viewed(calls):
    x = torch.rand(305, 305, 3).permute(2, 0, 1)[None]
    assert torch.equal(convert(nn.MaxPool2d(2))(x).view(1, -1), nn.MaxPool2d(2)(x).view(1, -1))
    assert calls.called


def network():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(16, 8, 3, 2),
        nn.Upsample(scale_factor=2),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d(1),
    ).eval()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("size", [32, 256])
def test_an_exported_program_takes_any_size(calls, size, strict):
    original = network()
    dims = {0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    example = torch.randn(2, 3, size, size + 2)
    program = torch.export.export(convert(copy.deepcopy(original)), (example,), dynamic_shapes=[dims], strict=strict)
    for shape in ((2, 3, 10, 14), (9, 3, 120, 102)):
        x = torch.randn(shape)
        assert_close(program.module()(x), original(x))
    assert calls.call_count == 2 * {32: 0, 256: 3}[size]  # The traced size decides which modules gain.


def test_sizes_on_both_sides_of_a_threshold_compile_once(calls):
    original = network()
    compiled = torch.compile(convert(copy.deepcopy(original)), fullgraph=True, dynamic=True, backend="aot_eager")
    for size, stance in ((256, "default"), (12, "fail_on_recompile"), (300, "fail_on_recompile")):
        x = torch.randn(2, 3, size, size + 2)
        with torch.compiler.set_stance(stance), torch.no_grad():
            assert_close(compiled(x), original(x))
    assert calls.call_count == 3 * 5


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    "module", [nn.Upsample(size=(12, 14)), nn.AdaptiveAvgPool2d((None, 1)), nn.MaxPool2d(2)], ids=str
)
def test_no_size_is_fixed_that_pytorch_leaves_free(module):
    free = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC, 2: Dim.DYNAMIC}
    program = torch.export.export(convert(copy.deepcopy(module)), (data(2),), dynamic_shapes=[free])
    x = torch.randn(3, 5, 9, 7, dtype=torch.float64)
    assert_close(program.module()(x), module(x))


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.ConvTranspose1d(2, 2, 3, stride=2, dilation=3, output_padding=2), (1, 2, 5)),
        (nn.ConvTranspose1d(2, 2, 3, padding=3), (1, 2, 9)),
        (nn.Conv1d(2, 2, 3), (0, 2, 5)),
        (nn.MaxPool1d(2, stride=2**31 - 1), (1, 2, 5)),
        (nn.MaxPool1d(3, 2, ceil_mode=True), (1, 2, 2)),
        (nn.AvgPool1d(3, 2, ceil_mode=True), (1, 2, 2)),
    ],
    ids=str,
)
def test_whatever_pytorch_takes_is_taken(module, shape):
    x, converted = torch.randn(shape), convert(copy.deepcopy(module))
    assert_close(converted(x), module(x))
    torch.compiler.reset()
    assert_close(torch.compile(converted, fullgraph=True, backend="aot_eager")(x), module(x))


class Tagged(torch.Tensor):
    """As MONAI's MetaTensor: it passes each call on, and copies its tag to the result."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        if isinstance(result, Tagged) and isinstance(args[0], Tagged):
            result.history = [*getattr(args[0], "history", []), func.__name__]
        return result


class Doubling(torch.Tensor):
    """It changes the settings of a convolution."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        args = (*args[:3], (2, 2), *args[4:]) if func is torch.conv2d else args
        return super().__torch_function__(func, types, args, kwargs or {})


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(("rank", "module"), TAKEN, ids=str)
def test_a_subclass_that_tags_runs_on_nbconv_and_keeps_its_tags(calls, rank, module):
    original, x = copy.deepcopy(module).double(), data(rank).as_subclass(Tagged)
    converted = convert(copy.deepcopy(original))
    got, want = result_and_gradients(converted, x), result_and_gradients(original, x)
    assert (type(got[0]), got[0].history, calls.call_count) == (Tagged, want[0].history, 2)
    assert_close(got, want, rtol=1e-12, atol=1e-12)


@pytest.mark.usefixtures("at_any_size")
def test_a_subclass_with_its_own_rule_keeps_it(calls):
    conv, x = nn.Conv2d(4, 2, 3).double(), data(2).as_subclass(Doubling)
    assert torch.equal(convert(copy.deepcopy(conv))(x), conv(x))
    assert not calls.called


def through_onnx(model, example, *others):
    """ONNX Runtime's results for each input, from one export in which axes 0 and 2 have any length."""
    free = dict.fromkeys((0, 2), Dim.DYNAMIC)
    program = torch.onnx.export(model.eval(), (example,), dynamic_shapes=[free], verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return [
        torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]) for x in (example, *others)
    ]


quiet_exporter = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@quiet_exporter
def test_a_converted_model_gives_standard_onnx():
    model, x = convert(network()), torch.randn(2, 3, 256, 258)
    assert_close(through_onnx(model, x)[0], model(x), atol=1e-5, rtol=1e-4)


@quiet_exporter
@pytest.mark.parametrize(
    ("rank", "kernel", "options"),
    [
        (2, 3, {}),
        (2, (4, 3), {"padding_mode": ("symmetric", "circular"), "upsample": "linear", "groups": 2}),
        (3, 3, {"padding_mode": ("reflect", "replicate", "zeros"), "dilation": 2, "bias": False}),
        (1, 2, {}),
        (2, 3, {"layout": "channels_last"}),
    ],
    ids=str,
)
def test_octave_layers_give_standard_onnx(rank, kernel, options):
    model = nn.Sequential(
        OctaveConv(4, 8, kernel, rank=rank, alpha_in=0, **options),
        EachBand(nn.Tanh()),
        OctaveConv(8, 8, kernel, rank=rank, stride=2, **options),
        OctaveConv(8, 4, kernel, rank=rank, alpha_out=0, **options),
        EachBand(nn.Identity()),
    )
    inputs = [torch.randn(batch, 4, *(length, 13, 10)[:rank]) for batch, length in ((2, 16), (3, 11))]
    if "layout" in options:
        inputs = [torch.randn(batch, *(17, length)[:rank], 4) for batch, length in ((2, 16), (3, 11))]
    for got, x in zip(through_onnx(model, *inputs), inputs, strict=True):
        assert_close(got, model(x), atol=1e-5, rtol=1e-4)


def test_octave_layers_chain():
    first, second = OctaveConv(3, 8, 3, alpha_in=0, dtype=torch.float64), OctaveConv(8, 2, 3, alpha_out=0).double()
    model, x = nn.Sequential(first, EachBand(nn.Tanh(), nn.ReLU()), second, EachBand(nn.Tanh())), data(2, 3)
    high, low = first(x)
    assert torch.equal(model(x), second(high.tanh(), low.relu())[0].tanh())
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
    assert all(parameter.is_meta for parameter in OctaveConv(4, 4, 3, device="meta").parameters())
    with pytest.raises(TypeError, match="two arguments, or as one pair"):
        second((high, low), low)


def test_a_depthwise_octave_layer_filters_each_channel_alone():
    module = OctaveConv(8, 16, 3, alpha_in=0.25, alpha_out=0.25, groups=8, dtype=torch.float64)
    x_h, x_l = data(2, 6), torch.randn(2, 2, 3, 4, dtype=torch.float64)
    want = [
        nn.functional.conv2d(x, w, bias, padding=1, groups=x.shape[1])
        for x, w, bias in ((x_h, module.hh, module.bias_h), (x_l, module.ll, module.bias_l))
    ]
    assert (module.hl, module.lh) == (None, None)
    assert_close(list(module(x_h, x_l)), want)
