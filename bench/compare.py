"""The regression run: time a commit and the working tree in turns, and name the rows that moved."""

import argparse
import json
import multiprocessing
import multiprocessing.connection
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from bench.turns import Turns

ROOT = Path(__file__).parent.parent
SUITE = "bench/test_operators.py"
SIDES = ("base", "tree")
# Ratios of times, either way: to be measured again; for one such measurement to agree; and for their median.
SUSPECT, AGREES, MOVED = 1.10, 1.05, 1.15
# Turns, and the least seconds in each. Arrays that just fit the last cache take many calls to settle there.
QUICK, THOROUGH = (6, 0.012), (6, 0.05)
TIMES_AGAIN = 10  # each in new processes, since where a process' memory happens to lie can set its pace for good


def exported(reference, folder):
    """A folder that holds the commit's package. It is kept, and with it the compiled kernels."""
    found = subprocess.run(
        ["git", "rev-parse", "-q", "--verify", f"{reference}^{{commit}}"], cwd=ROOT, capture_output=True
    )
    if found.returncode:
        sys.exit(f"BASE must name a commit, got {reference!r}")
    commit = found.stdout.decode().strip()
    if not (folder / commit).exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            subprocess.run(["git", "archive", "-o", f"{scratch}/package.zip", commit, "nbconv"], cwd=ROOT, check=True)
            shutil.unpack_archive(f"{scratch}/package.zip", f"{scratch}/unpacked")
            Path(scratch, "unpacked").rename(folder / commit)
    return folder / commit


def _run_side(package, turns, arguments, report):
    os.chdir(ROOT)
    sys.path.insert(0, str(package))
    import_module("nbconv")  # before pytest puts the working tree first on the path
    with report.with_suffix(".log").open("w") as log, redirect_stdout(log):
        status = pytest.main(["-q", "-p", "no:cacheprovider", f"--benchmark-json={report}", *arguments], [turns])
    sys.exit(status)


def _best_of_each_turn(report):
    rows = json.loads(report.read_text() or '{"benchmarks": []}')["benchmarks"]
    return {row["name"]: np.reshape(row["stats"]["data"], (row["extra_info"]["turns"], -1)).min(1) for row in rows}


def measure(packages, arguments, effort, stem):
    """Each benchmark's median, over the turns, of the tree's time over the base's. None if the base cannot run it."""
    context = multiprocessing.get_context("spawn")
    barrier, reports = context.Barrier(2), [stem.with_name(f"{stem.name}-{side}.json") for side in SIDES]
    processes = [
        context.Process(target=_run_side, args=(package, Turns(side, barrier, *effort), arguments, report))
        for side, (package, report) in enumerate(zip(packages, reports, strict=True))
    ]
    for process in processes:
        process.start()
    multiprocessing.connection.wait([process.sentinel for process in processes])
    barrier.abort()  # If one side has crashed, the other is waiting for it.
    for process in processes:
        process.join()
    # The base may lack what a new benchmark calls.
    for process, report, allowed in zip(processes, reports, [(0, pytest.ExitCode.TESTS_FAILED), (0,)], strict=True):
        if process.exitcode not in allowed:
            log = report.with_suffix(".log")
            sys.exit(f"{log.read_text()[-2000:]}\nThe benchmarks did not run through; see {log}")
    base, tree = map(_best_of_each_turn, reports)
    return {name: float(np.median(times / base[name])) if name in base else None for name, times in tree.items()}


def _size(ratio, first):
    """How far a ratio moved in the direction of the first one."""
    return ratio if first > 1 else 1 / ratio


def confirmed(firsts, measure_again):
    """The rows that moved, judged by new measurements alone: the first one was picked for being extreme.

    All of them but one must agree. Noise, however large, seldom falls on one side that often.
    """
    suspects = {name: [] for name, first in firsts.items() if _size(first, first) > SUSPECT}
    for number in range(TIMES_AGAIN):
        if not suspects:
            break
        for name, ratio in measure_again(list(suspects), number).items():
            suspects[name].append(ratio)
            if sum(_size(each, firsts[name]) < AGREES for each in suspects[name]) > 1:
                del suspects[name]
    medians = {name: statistics.median(again) for name, again in suspects.items()}
    return {name: ratio for name, ratio in medians.items() if _size(ratio, firsts[name]) > MOVED}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    parser.add_argument("base", help="a git commit, branch or tag")
    parser.add_argument("-k", default="", help="only the benchmarks that match, as in pytest")
    parser.add_argument("--folder", type=Path, default=ROOT / ".benchmarks/paired", help="for the JSON and the logs")
    options = parser.parse_args(arguments)
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    packages = exported(options.base, folder), ROOT
    for stale in folder.glob("again*"):
        stale.unlink()

    def measure_again(names, number):
        print(f"Measuring {len(names)} suspects again, in new processes", flush=True)
        return measure(packages, [f"{SUITE}::{name}" for name in names], THOROUGH, folder / f"again{number + 1}")

    print(f"Timing {options.base} and the working tree in turns", flush=True)
    found = measure(packages, [SUITE, "-k", options.k], QUICK, folder / "all")
    ratios = {name: ratio for name, ratio in found.items() if ratio is not None}
    if not ratios:
        sys.exit(f"No benchmark runs on {options.base}; see {folder / 'all-base.log'}")
    moved = confirmed(ratios, measure_again)
    slower = sum(ratio > 1 for ratio in moved.values())
    print(f"pytest-benchmark's JSON is in {folder}")
    mean = statistics.geometric_mean(ratios.values())
    print(f"{len(ratios)} benchmarks take {mean:.3f} of the base's time: {slower} slower, {len(moved) - slower} faster")
    for name in found.keys() - ratios.keys():
        print(f"  new           {name}")
    for name, ratio in sorted(moved.items(), key=lambda row: row[1]):
        print(f"  {'SLOWER' if ratio > 1 else 'faster'} {ratio:5.2f}x {name}")
    return int(slower > 0)


if __name__ == "__main__":
    sys.exit(main())
