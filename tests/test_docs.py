"""The manual's examples and the demo run."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from skimage import io

import nbconv
from examples import denoise

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, monkeypatch):
    assert "assert " in code
    monkeypatch.chdir(ROOT)
    exec(code, {"np": np, "nbconv": nbconv})


def test_a_short_demo_already_removes_noise(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "demo.png"
    monkeypatch.setattr(sys, "argv", ["denoise", "--steps", "150", "--output", str(picture)])
    denoise.main()
    noisy, _, denoised = map(float, re.findall(r"PSNR ([\d.]+)", capsys.readouterr().out))
    assert denoised > noisy + 4
    labels, panels = np.vsplit(io.imread(picture), [denoise.LABEL_HEIGHT])
    assert panels.shape == (512, 4 * 512, 3)
    assert all(label.min() < 64 and np.median(label) == 255 for label in np.hsplit(labels, 4))
