"""`nbconv.nn`: converted models, and the octave module."""

import copy
import pickle
import pickletools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import nbconv
import nbconv.nn
from nbconv.interop.pytorch import kernel
from nbconv.nn import OctaveConv, _verdict, convert
from tests.interop import test_torch_transforms

pytestmark = test_torch_transforms.pytestmark


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls that reach nbconv's kernels."""
    torch.manual_seed(0)
    monkeypatch.setattr(kernel, "evaluate", spy := mock.Mock(wraps=kernel.evaluate))
    return spy


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(_verdict, "gains", lambda *_: True)


def data(rank, channels=4):
    return torch.randn(2, channels, *(5, 6, 7)[-rank:], dtype=torch.float64)


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def result_and_gradients(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


def small_model():
    return nn.Sequential(
        nn.Conv2d(4, 6, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.ConvTranspose2d(6, 2, 3)
    ).double()


TAKEN = [
    (1, nn.Conv1d(4, 6, 4, padding="same", padding_mode="circular")),
    (2, nn.Conv2d(4, 6, (2, 3), padding=(1, 2), padding_mode="reflect", groups=2)),
    (2, nn.Conv2d(4, 4, 3, stride=(2, 1), dilation=(1, 2), padding=1, groups=4, bias=False)),
    (3, nn.Conv3d(4, 3, 3, padding="same")),
    (1, nn.ConvTranspose1d(4, 2, 3, stride=2, output_padding=1)),
    (2, nn.ConvTranspose2d(4, 6, 4, stride=2, padding=1, groups=2)),
    (3, nn.ConvTranspose3d(4, 2, 2, dilation=2, output_padding=1)),
    (1, nn.MaxPool1d(3, 2, 1)),
    (2, nn.MaxPool2d((3,), 2, 1, ceil_mode=True)),
    (3, nn.MaxPool3d(2)),
    (1, nn.AvgPool1d(2, ceil_mode=True)),
    (2, nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
    (3, nn.AvgPool3d(3, 2, 1, count_include_pad=False)),
    (2, nn.AdaptiveAvgPool2d((None, 3))),
    (3, nn.AdaptiveMaxPool3d(4)),
    (1, nn.Upsample(scale_factor=3)),
    (2, nn.Upsample(size=(4, 11), mode="bicubic")),
    (2, nn.Upsample(scale_factor=(2, 1), mode="nearest-exact")),
    (2, nn.UpsamplingBilinear2d(scale_factor=2)),
    (3, nn.Upsample(scale_factor=2, mode="trilinear")),
]


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


LEFT = [
    (2, nn.Upsample(scale_factor=1.5, mode="bilinear")),
    (2, nn.Upsample(size=9)),
    (2, nn.Upsample(size=3, mode="area")),
    (2, nn.AvgPool2d(2, divisor_override=3)),
    (2, nn.MaxPool2d(2, dilation=2)),
    (2, nn.MaxPool3d(2)),  # To it, this input has no batch axis.
    (1, nn.Conv2d(2, 3, 3)),  # Likewise.
    (2, Standardised(4, 2, 3)),
]


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(("rank", "module"), TAKEN, ids=str)
def test_converted_modules_agree_and_keep_the_memory_format(calls, rank, module):
    original = copy.deepcopy(module).double()
    converted, x = convert(copy.deepcopy(original)), data(rank)
    want = result_and_gradients(original, x)
    for arrange in (torch.Tensor.contiguous, last)[: 1 + (rank > 1)]:
        calls.reset_mock()
        got = result_and_gradients(converted, arrange(x))
        assert calls.call_count == 2
        assert_close(got, want, rtol=1e-12, atol=1e-12)
        assert got[0].stride() == original(arrange(x)).stride()
        assert got[0]._base is None  # An in-place activation on a view would copy its gradient.


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(("rank", "module"), LEFT, ids=str)
def test_what_nbconv_would_compute_differently_stays_on_pytorch(calls, rank, module):
    original, x = copy.deepcopy(module).double(), data(rank)
    assert torch.equal(convert(copy.deepcopy(original))(x), original(x))
    assert not calls.called


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_upsampling_picks_pytorchs_elements(mode):
    x = torch.arange(5001.0)[None, None]
    for factor in _verdict._EXACT_NEAREST_FACTORS:
        want = nn.Upsample(scale_factor=factor, mode=mode)(x)
        assert torch.equal(nbconv.interpolate(x, scale_factor=factor, mode=mode), want)


@pytest.mark.parametrize(
    ("module", "size", "is_taken"),
    [
        (nn.Conv2d(16, 16, 3), 48, True),
        (nn.Conv2d(16, 16, 3), 4, False),
        (nn.Conv2d(16, 64, 1), 48, False),
        (nn.ConvTranspose2d(16, 16, 2, 2), 48, False),
        (nn.MaxPool2d(2), 96, True),
        (nn.MaxPool2d(2), 4, False),
        (nn.AdaptiveAvgPool2d(1), 48, False),
    ],
    ids=str,
)
def test_only_what_gains_is_taken(calls, module, size, is_taken):
    convert(copy.deepcopy(module).double())(torch.ones(1, 16, size, size).double())
    assert calls.called == is_taken


@pytest.mark.parametrize(
    ("module", "shape", "is_training", "is_taken"),
    [
        (nn.Conv2d(64, 64, 3), (1, 64, 48, 48), False, True),
        (nn.Conv2d(64, 64, 3), (1, 64, 16, 16), False, False),
        (nn.Conv2d(64, 128, 3, 2), (8, 64, 48, 48), False, False),
        (nn.Conv2d(64, 128, 3, 2), (8, 64, 48, 48), True, True),
        (nn.Conv2d(64, 64, 3, groups=64), (2, 64, 48, 48), True, False),
        (nn.Conv2d(64, 64, 5, groups=64), (2, 64, 48, 48), True, True),
        (nn.Conv2d(1152, 1152, 5, padding=2, groups=1152), (1, 1152, 7, 7), False, False),
        (nn.Conv2d(3, 3, 5, groups=3), (1, 3, 256, 256), False, True),
    ],
    ids=str,
)
def test_what_pytorch_is_tuned_for_is_left_to_it(calls, module, shape, is_training, is_taken):
    with torch.set_grad_enabled(is_training):
        convert(copy.deepcopy(module))(torch.ones(shape))
    assert calls.called == is_taken


def test_a_call_that_was_left_to_pytorch_keeps_no_other_there(calls):
    pool, x = convert(nn.MaxPool2d(2)), torch.randn(1, 16, 96, 96)
    stored = pickle.dumps(pool)
    for other in (last(x), x[..., :4], x.to("meta"), x.to_mkldnn(), x.bfloat16()):
        for _ in range(2):
            pool(other)
    assert not calls.called
    assert pickle.dumps(pool) == stored
    pool(x)
    assert calls.called


@pytest.mark.usefixtures("at_any_size")
class TestConvertedModel:
    def test_it_is_the_same_model(self, calls):
        model, seen = small_model(), []
        model[0].register_forward_hook(lambda module, args, y: seen.append(module))
        before, parameters, keys = repr(model), list(model.parameters()), list(model.state_dict())
        assert convert(convert(model)) is model
        model(data(2))
        assert (list(model.state_dict()), seen, calls.call_count) == (keys, [model[0]], 3)
        assert repr(model).count(", backend=nbconv)") == 3
        assert repr(model).replace(", backend=nbconv", "") == before
        assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
        assert isinstance(model[0], nn.Conv2d)

    def test_copies_stay_converted_and_use_their_own_weights(self, calls):
        model, x = convert(small_model()), data(2)
        want, copies = model(x), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        nn.init.zeros_(model[0].weight)
        for each in copies:
            calls.reset_mock()
            assert torch.equal(each(x), want)
            assert calls.call_count == 3

    def test_pickles_name_only_lasting_modules(self):
        stored = pickle.dumps([convert(small_model()), OctaveConv(2, 2, 3)], protocol=2)
        names = {name for code, name, _ in pickletools.genops(stored) if code.name == "GLOBAL" and "nbconv" in name}
        assert names == {"nbconv.nn _blank", "nbconv.nn OctaveConv"}

    def test_weights_are_never_stale(self, calls):
        plain, x = nn.Conv2d(4, 3, 3).double(), data(2)
        converted = convert(copy.deepcopy(plain))
        for change in (
            lambda conv: conv.weight.data.mul_(2),
            lambda conv: conv.weight.detach().numpy().fill(0.5),
            lambda conv: setattr(conv, "weight", nn.Parameter(conv.weight.cumsum(1))),
            lambda conv: prune.l1_unstructured(conv, "weight", 0.25),
            lambda conv: setattr(conv, "stride", (2, 1)),
        ):
            converted(x)
            change(plain), change(converted)
            assert_close(converted(x), plain(x))
        assert calls.call_count == 10

    @pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
    def test_parametrised_weights_are_computed_once(self, calls, kind):
        plain, x = parametrizations.spectral_norm(kind(4, 3, 3).double()), data(2)
        converted = convert(copy.deepcopy(plain))
        assert_close(result_and_gradients(converted, x), result_and_gradients(plain, x), rtol=1e-12, atol=1e-12)
        assert calls.call_count == 2
        parametrize.remove_parametrizations(converted, "weight")
        converted(x)
        assert calls.call_count == 3

    def test_output_size(self, calls):
        plain, x = nn.ConvTranspose2d(4, 3, 3, stride=2).double(), data(2)
        assert_close(convert(copy.deepcopy(plain))(x, output_size=(14, 15)), plain(x, output_size=(14, 15)))
        assert calls.called

    def test_one_channel_follows_the_weights_format(self):
        conv = convert(nn.Conv2d(1, 3, 3).double())
        assert conv(data(2, 1)).is_contiguous()
        assert conv.to(memory_format=torch.channels_last)(data(2, 1)).is_contiguous(memory_format=torch.channels_last)

    def test_other_devices_types_and_tracers_stay_on_pytorch(self, calls):
        model, x = convert(small_model()), data(2)
        torch.fx.symbolic_trace(model)(x)
        with torch.autocast("cpu"):
            assert model.float()(x.float()).dtype == torch.bfloat16
        model.to("meta")(x.float().to("meta"))
        assert not calls.called

    @test_torch_transforms.needs_torchscript
    def test_torchscript_stays_on_pytorch(self, calls):
        model, x = convert(small_model().append(nn.Upsample(scale_factor=1.5))), data(2)
        want = model(x)
        calls.reset_mock()
        assert_close(torch.jit.trace(model, x, check_trace=False)(x), want)
        assert_close(torch.jit.script(model)(x), want)
        assert not calls.called

    def test_it_compiles_once_for_all_sizes(self, calls):
        plain = small_model().append(nn.Upsample(scale_factor=2))
        compiled = torch.compile(convert(copy.deepcopy(plain)), fullgraph=True, dynamic=True, backend="aot_eager")
        for size, stance in ((9, "default"), (12, "fail_on_recompile")):
            x = last(torch.randn(3, 4, size, size + 2, dtype=torch.float64))
            with torch.compiler.set_stance(stance):
                assert_close(result_and_gradients(compiled, x), result_and_gradients(plain, x))
        assert calls.call_count == 2 * 8

    def test_the_operator_declares_its_memory_format(self):
        text = "(1, 'conv', 'forward', ('x', 'w'), ('y',), {}, True)"
        operands = [last(data(2)).requires_grad_(), torch.randn(3, 4, 2, 2, dtype=torch.float64, requires_grad=True)]
        torch.library.opcheck(torch.ops.nbconv.call.default, (text, operands))


def test_exports():
    assert nbconv.nn.__all__ == ["EachBand", "OctaveConv", "convert"]
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        convert(nn.Conv2d)


def test_an_octave_module_is_the_function_in_either_memory_format():
    module = OctaveConv(6, 8, 3, alpha_out=0.25, stride=2, padding_mode="reflect").double()
    shapes = {name: tuple(parameter.shape[:2]) for name, parameter in module.named_parameters()}
    assert shapes == {"hh": (6, 3), "hl": (2, 3), "lh": (6, 3), "ll": (2, 3), "bias_h": (6,), "bias_l": (2,)}
    x_h, x_l = torch.randn(2, 3, 9, 8).double(), torch.randn(2, 3, 5, 4).double()
    want = nbconv.octave_conv(x_h, x_l, nbconv.OctaveWeights(*module.parameters()), stride=2, padding_mode="reflect")
    assert_close(module(x_h, x_l), want, check_stride=True)
    assert_close(module(last(x_h), last(x_l)), tuple(map(last, want)), check_stride=True)


@pytest.mark.parametrize("options", [{}, {"layout": "channels_last", "groups": 2, "bias": False}], ids=str)
def test_octave_modules_train(options):
    torch.manual_seed(0)

    def pair():
        first, second = (
            OctaveConv(4, 4, 3, rank=1, alpha_in=0, **options),
            OctaveConv(4, 4, 1, rank=1, alpha_out=0, **options),
        )
        return nn.ModuleList([first, second]).double()

    student, teacher = pair(), pair()
    x = torch.randn(8, 16, 4).double() if options else torch.randn(8, 4, 16).double()
    with torch.no_grad():
        target, no_low_band = teacher[1](*teacher[0](x))
    optimiser, losses = torch.optim.Adam(student.parameters(), 0.03), []
    for _ in range(200):
        optimiser.zero_grad()
        losses.append(nn.functional.mse_loss(student[1](*student[0](x))[0], target))
        losses[-1].backward()
        optimiser.step()
    assert no_low_band is None
    assert losses[-1] < losses[0] / 50
    assert all(parameter.grad.any() for parameter in student.parameters())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"strides": 2}, TypeError, "strides is not an option"),
        ({"stride": 3}, ValueError, "stride must be 1 or 2"),
        ({"groups": 3}, ValueError, "groups must divide hh's 2 inputs"),
        ({"groups": 4, "alpha_out": 0}, ValueError, "its result needs a low band"),
        ({"alpha_in": 1}, ValueError, "alpha_in must be below 1"),
        ({"rank": 6}, ValueError, "rank must be at most 5"),
        ({"layout": "spatial"}, ValueError, "axis for the channels"),
    ],
)
def test_an_octave_module_checks_its_arguments_at_once(options, error, message):
    with pytest.raises(error, match=message):
        OctaveConv(4, 4, 3, **options)
