"""What can be tried of `make gpu-check` without a GPU."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench import gpu, gpu_check, layers
from tests.processes import python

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
    assert capsys.readouterr().out.endswith(f"geometric mean {1 / time:.2f}, target 0.8: {verdict}\n")


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")) or not shutil.which("make"), reason="needs make, and no GPU")
def test_with_no_gpu_it_says_so_and_fails():
    done = subprocess.run(
        ["make", "gpu-check", f"PYTHON={sys.executable}"], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode
    assert "no NVIDIA GPU" in done.stderr


def test_stages_go_on_past_a_failure_and_a_hang(tmp_path, monkeypatch):
    saw_the_first = f"import json; print(json.load(open({str(tmp_path / 'summary.json')!r}))['fails']['outcome'])"
    stages = {"fails": (["-c", "1 / 0"], 60), "hangs": (["-c", "import time; time.sleep(99)"], 1)}
    monkeypatch.setattr(gpu_check, "STAGES", stages | {"last": (["-c", saw_the_first], 60)})
    assert not gpu_check.run_stages(list(gpu_check.STAGES), tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [stage["outcome"] for stage in summary.values()] == ["failed", "timed out", "passed"]
    assert "ZeroDivisionError" in (tmp_path / "fails.log").read_text()
    assert (tmp_path / "last.log").read_text() == "failed\n"


@pytest.mark.softgpu
def test_the_smoke_stage(tmp_path):
    python("-m", "bench.gpu_check", "smoke", "--output", tmp_path)
    assert "cupy: passed" in (tmp_path / "smoke.log").read_text()
