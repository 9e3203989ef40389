"""Networks as exporters write them, against ONNX Runtime."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import torch
from torch import nn

import nbconv
from tests.onnx.models import assert_agrees, assert_same, in_runtime, parsed, single


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


class UNet(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first = nn.Sequential(nn.Conv3d(1, 16, 3, padding=1), norm(16), nn.LeakyReLU())
        self.down = nn.Sequential(nn.MaxPool3d(2), nn.Conv3d(16, 24, 3, padding=1), norm(24), nn.SiLU())
        self.up, self.last = nn.ConvTranspose3d(24, 16, 2, 2), nn.Conv3d(56, 3, 1)

    def forward(self, x):
        coarse = self.down(skip := self.first(x))
        resized = nn.functional.interpolate(coarse, size=skip.shape[2:], mode="trilinear")
        return self.last(torch.cat([skip, self.up(coarse), resized], 1)).softmax(1)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU6())
        self.depthwise = nn.Sequential(nn.Conv2d(16, 16, 5, padding=2, groups=16), nn.Hardswish())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.mixer = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 40), nn.GELU(), nn.Linear(40, 16))
        self.grow = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), nn.PReLU(width), nn.Conv2d(width, 4, 3, padding=1))
            for width in (16, 20, 24)
        )
        self.head = nn.Sequential(
            nn.PixelShuffle(2), nn.ELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(7, 5)
        )

    def forward(self, x):
        x = self.depthwise(self.stem(x))
        x = x * self.gate(x)
        parts = [x + self.mixer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)]
        for layer in self.grow:
            parts.append(layer(torch.cat(parts, 1)))
        left, right = parts[0].chunk(2, 1)
        return self.head(torch.cat(parts, 1)), (left * right)[:, :, ::2].reshape(x.shape[0], -1)


# Each with a shape to export it for, and another.
NETWORKS = {
    "batch": (lambda: UNet(nn.BatchNorm3d), (2, 1, 8, 12, 16), (1, 1, 14, 6, 10)),
    "instance": (
        lambda: UNet(lambda width: nn.InstanceNorm3d(width, affine=True)),
        (2, 1, 8, 12, 16),
        (1, 1, 14, 6, 10),
    ),
    "group": (lambda: UNet(lambda width: nn.GroupNorm(4, width)), (2, 1, 8, 12, 16), (1, 1, 14, 6, 10)),
    "classifier": (Classifier, (2, 3, 20, 24), (3, 3, 17, 30)),
}


def export(network, shape, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.eval(), (torch.from_numpy(noise(*shape)),), path, input_names=["x"], verbose=False, **options
        )
    return path


def exported(name, folder, opset=None):
    """By the exporter on TorchScript if there is an opset, and otherwise by that on `torch.export`."""
    (build, shape, _), path = NETWORKS[name], folder / f"{name}.onnx"
    torch.manual_seed(0)
    network, free = build(), [0, *range(2, len(shape))]
    for key, values in network.state_dict().items():
        if values.ndim == 1:
            values.uniform_(0.5 if "var" in key else -1, 1)
    if opset:
        return export(network, shape, path, dynamo=False, opset_version=opset, dynamic_axes={"x": free})
    return export(network, shape, path, dynamic_shapes=[dict.fromkeys(free, torch.export.Dim.AUTO)])


@pytest.mark.parametrize("opset", [11, 17, None])
@pytest.mark.parametrize("name", NETWORKS)
def test_pytorchs_exports_at_two_sizes(name, opset, tmp_path):
    model = nbconv.onnx.load(path := exported(name, tmp_path, opset))
    for shape in NETWORKS[name][1:]:
        assert_same(model(x := noise(*shape)), in_runtime(path, x))


@pytest.mark.parametrize("name", ["group", "classifier"])
def test_each_back_end(backend, name, tmp_path):
    path, x = exported(name, tmp_path, 17), noise(*NETWORKS[name][2])
    assert_same(backend.wrap(nbconv.onnx.load(path))(x), in_runtime(path, x))


def test_a_group_norm_costs_no_more_steps_than_need_be(tmp_path):
    """It needs no copy into another order, and its scale and activation join its last pass."""
    x = noise(*NETWORKS["group"][1])
    group, instance = (
        nbconv.explain(nbconv.onnx.load(exported(name, tmp_path, 17)), x) for name in ("group", "instance")
    )
    assert group.count("elementwise") <= instance.count("elementwise") + 4  # Two statistics are spread, for two norms.


def test_channels_last_as_keras_writes_it():
    body = """
        a = Transpose<perm=[0,3,1,2]>(x)
        b = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(a, w)
        c = Transpose<perm=[0,2,3,1]>(b)
        d = Add(c, bias)
        e = Relu(d)
        f = Transpose<perm=[0,3,1,2]>(e)
        g = Conv<pads=[1,1,1,1]>(f, v)
        y = Transpose<perm=[0,2,3,1]>(g)
    """
    weights = {"w": noise(16, 3, 3, 3), "bias": noise(16), "v": noise(8, 16, 3, 3)}
    model, x = parsed("(float[n,h,w,3] x) => (float[n,?,?,8] y)", body, 13, **weights), noise(2, 10, 13, 3)
    assert_agrees(model, x)
    steps = nbconv.explain(nbconv.onnx.load(model), x)
    assert "with bias, relu" in steps
    assert "elementwise" not in steps


def test_dask_arrays(tmp_path):
    model, x = nbconv.onnx.load(exported("batch", tmp_path, 17)), noise(1, 1, 20, 24, 12)
    lazy = da.from_array(x, (1, 1, 7, 8, 12))
    assert_same(model(lazy).compute(), [model(x)])
    with pytest.raises(ValueError, match="reaches across axis"):
        nbconv.onnx.load(exported("instance", tmp_path, 17))(lazy)


@pytest.mark.parametrize("mode", ["nearest", "cubic"])
def test_resizing_by_a_table_on_dask_arrays_and_each_back_end(backend, mode):
    x, options = noise(2, 3, 21, 17), {"coordinate_transformation_mode": "asymmetric", "mode": mode}
    model = nbconv.onnx.load(proto := single("Resize", x, None, np.float32([1, 1, 1.5, 0.75]), **options))
    assert_same(backend.wrap(model)(x), wanted := in_runtime(proto, x))
    assert_same(model(da.from_array(x, (1, 2, 6, 5))).compute(), wanted)


def test_pickles_and_threads(tmp_path):
    path = exported("classifier", tmp_path, 17)
    inputs = [noise(1, 3, 12 + number % 3, 16) + number for number in range(12)]
    wanted, model = [in_runtime(path, x) for x in inputs], nbconv.onnx.load(path)
    unused = len(pickle.dumps(model))
    path.unlink()
    with ThreadPoolExecutor(4) as pool:
        for got, want in zip(pool.map(model, inputs), wanted, strict=True):
            assert_same(got, want)
    stored = pickle.dumps(model)
    assert len(stored) == unused
    assert_same(pickle.loads(stored)(inputs[0]), wanted[0])
