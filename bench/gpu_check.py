"""Check nbconv on a real GPU, in stages that go on past a failure. Each writes its log as it runs.

The time limits add up to under ten minutes. Compiled kernels are kept, so a second run gets further.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = [f"tests/cuda/test_{name}.py" for name in ("kernels", "windows", "arrays", "reach")]
TESTS += [f"tests/api/test_{name}.py" for name in ("recordings", "operators", "octave", "layers")]
TESTS += ["tests/cpu/test_conv_kernels.py", "tests/compat"]
# Python's arguments, and the seconds allowed. Without the cap, a large machine's workers would fill the GPU.
STAGES = {
    "smoke": (["-m", "tests.cuda.smoke"], 60),
    "tests": (
        ["-m", "pytest", "-v", "--tb=short", "-m", "cuda and not softgpu", "-n", "auto", "--maxprocesses", "8", *TESTS],
        300,
    ),
    "races": (["-m", "bench.gpu"], 210),
}


def run_stage(arguments, limit, log):
    environment = os.environ | {"NBCONV_TEST_GPU": "1", "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0) as process:
        try:
            return "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # The stage's workers would disturb the next one.


def run_stages(names, folder, patience=1):
    """Returns whether all passed."""
    folder.mkdir(parents=True, exist_ok=True)
    summary = {}
    for name in names:
        (arguments, limit), start = STAGES[name], time.perf_counter()
        with open(folder / f"{name}.log", "w") as log:
            outcome = run_stage(arguments, limit * patience, log)
        summary[name] = {"outcome": outcome, "seconds": round(time.perf_counter() - start)}
        (folder / "summary.json").write_text(json.dumps(summary, indent=2))
        print(f"{name}: {outcome} after {summary[name]['seconds']} s; see {log.name}", flush=True)
    return all(stage["outcome"] == "passed" for stage in summary.values())


def has_gpu():
    with suppress(OSError):
        return "GPU" in subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return False


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"some of {', '.join(STAGES)}; by default all")
    parser.add_argument("--output", type=Path, default=Path(os.environ.get("OUT", "gpu-check")))
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"unknown stages: {', '.join(sorted(unknown))}")
    if "SOFTGPU_MODE" in os.environ:
        print("This is a rehearsal under softgpu, where the races cannot run.")
    elif not has_gpu():
        sys.exit("gpu-check: no NVIDIA GPU was found")
    sys.exit(not run_stages(options.stages or list(STAGES), options.output, options.patience))


if __name__ == "__main__":
    main()
