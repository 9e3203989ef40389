"""The deblurring, sea temperature, spot and ResNet examples."""

import re
import sys

import numpy as np
import pytest
import torch
from skimage import data, io

import nbconv
from bench.torch_resnet import resnet18
from examples import deblur, deconvolve, resnet, sea_temperature, spots
from tests.onnx.models import assert_same, in_runtime
from tests.onnx.test_networks import export

CATS = range(281, 286)  # ImageNet's classes for house cats


def test_deblurring_sharpens(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "deblur.png"
    monkeypatch.setattr(sys, "argv", ["deblur", "--size", "128", "--output", str(picture)])
    deblur.main()
    blurred, restored = map(float, re.findall(r"PSNR ([\d.]+)", capsys.readouterr().out))
    assert restored > blurred + 6
    assert io.imread(picture).shape == (128, 3 * 128)


def test_cloud_gaps_are_filled(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "sea_temperature.png"
    monkeypatch.setattr(sys, "argv", ["sea_temperature", "--output", str(picture)])
    sea_temperature.main()
    printed = capsys.readouterr().out
    observed, filled = map(float, re.findall(r"([\d.]+)% of the sea", printed))
    assert observed > 25
    assert filled < 1
    assert float(re.search(r"clouds: ([\d.]+)", printed)[1]) < 0.5
    assert "{'lat': 90, 'lon': 180}, from lat 89.0, lon 1.0" in printed
    panels = [panel for row in np.vsplit(io.imread(picture), 2) for panel in np.hsplit(row, 2)]
    assert all(panel[: sea_temperature.LABEL_HEIGHT].min() < 64 for panel in panels)


@pytest.fixture(scope="module")
def state():
    try:
        return resnet.download()
    except OSError as error:
        pytest.skip(f"{resnet.MODEL} cannot be downloaded: {error}")


def test_resnet_matches_pytorch(state):
    x = np.concatenate([resnet.prepared(photograph) for photograph in (data.chelsea(), data.coffee(), data.camera())])
    want = resnet18(state)(torch.from_numpy(x).permute(0, 3, 1, 2))
    np.testing.assert_allclose(resnet.resnet18(state)(x), want.numpy(), rtol=0, atol=1e-3, strict=True)


def test_the_pretrained_resnet_from_an_onnx_file(state, tmp_path):
    network = torch.nn.Module()
    network.forward = resnet18(state)
    x = np.moveaxis(resnet.prepared(data.chelsea()), -1, 1).copy()
    path = export(network, x.shape, tmp_path / "resnet.onnx", dynamo=False)
    logits = nbconv.onnx.load(path)(x)
    assert_same(logits, in_runtime(path, x))
    assert logits.argmax() in CATS


def test_resnet_sees_a_cat(state, tmp_path, monkeypatch, capsys):
    labels = tmp_path / "labels.txt"
    labels.write_text("\n".join("cat" if number in CATS else "other" for number in range(1000)))
    monkeypatch.setattr(resnet, "download", lambda: state)
    monkeypatch.setattr(sys, "argv", ["resnet", "--labels", str(labels)])
    resnet.main()
    assert sum(map(float, re.findall(r"([\d.]+)%  cat", capsys.readouterr().out))) > 90


def test_spots_are_found_as_scipy_finds_them(tmp_path, capsys):
    spots.main(["--shape", "9", "150", "200", "--output", str(tmp_path / "spots.png")])
    assert re.match(
        r"Found (\d\d) of \1 spots, and 0 that are not there.\nSciPy finds the same", capsys.readouterr().out
    )
    assert io.imread(tmp_path / "spots.png").shape == (150, 400, 3)


def test_deconvolution_gives_scikit_images_result(tmp_path, capsys):
    deconvolve.main(["--shape", "40", "80", "96", "--steps", "8", "--output", str(tmp_path / "deconvolve.png")])
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"from (\S+) to (\S+)\.", printed).groups())
    assert after < before - 2
    assert float(re.search(r"by (\S+)\.\n", printed)[1]) < 1e-5
    assert io.imread(tmp_path / "deconvolve.png").shape == (120, 3 * 96)
