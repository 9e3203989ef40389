"""What can be tried of `make gpu-check` without a GPU."""

import shutil
import subprocess
from pathlib import Path

import pytest

from bench import gpu, layers

CASES = [
    (layers.Layer(2, 4, 6, (9, 8), stride=2), False),
    (layers.Layer(2, 4, 6, (9, 8), groups=2), True),
    (layers.Layer(1, 4, 2, (3, 4, 5), 2, 2, transposed=True), False),
    *((stream._replace(shape=(1, 3, *[6] * (len(stream.shape) - 2))), False) for stream in layers.STREAMS),
]


@pytest.mark.parametrize(("time", "verdict"), [(1.0, "met"), (2.0, "MISSED")])
def test_the_races_agree_on_host_tensors_and_are_judged(monkeypatch, capsys, layout, time, verdict):
    races = [(case, gpu.race(case, layout, backward, "cpu")) for case, backward in CASES]
    ours = [race.ours for _, race in races]
    monkeypatch.setattr(gpu, "seconds", lambda call, ahead: time if call in ours else 1.0)
    assert gpu.run_group("dense", races, 1, 1e9, print) == (verdict == "met")
    assert capsys.readouterr().out.endswith(f"geometric mean {1 / time:.2f}, target 0.6: {verdict}\n")


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")) or not shutil.which("make"), reason="needs make, and no GPU")
def test_with_no_gpu_it_says_so_and_fails():
    done = subprocess.run(["make", "gpu-check"], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode
    assert "no NVIDIA GPU" in done.stderr
