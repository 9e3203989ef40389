"""Races of `nbconv.onnx`, on files exported from networks that others wrote."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import nbconv.onnx
from bench import exporting, peers
from bench.races import Contender, Race
from bench.trained import PHOTOGRAPHS, photograph

_FOLDER = Path(__file__).parents[1] / "build" / "onnx"


def file_and_input(name):
    """A file is exported once, by a process of its own."""
    path, shape = _FOLDER / f"{name.replace(' ', '-')}.onnx", (exporting.VOLUMES | exporting.PICTURES)[name][1]
    if not path.exists():
        _FOLDER.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "bench.exporting", name, path], check=True)
    if name in exporting.PICTURES:
        return str(path), photograph(PHOTOGRAPHS[0])
    return str(path), np.random.default_rng(0).standard_normal(shape, np.float32)


def running(networks):
    for name, (_, shape, target) in networks.items():
        path, x = file_and_input(name)
        ours = {"onnx": Contender(partial(nbconv.onnx.load(path), x), lambda y: [y])}
        yield Race(f"{name} {'x'.join(map(str, shape))}", (0, x.nbytes), ours, peers.runtimes(path, x), target=target)


def _by_nbconv(path, x):
    return [nbconv.onnx.load(path)(x)]


def _by_openvino(path, x):
    contender = peers.in_openvino(path, x)
    return contender.result(contender.call())


def loading():
    for name in exporting.VOLUMES | exporting.PICTURES:
        path, x = file_and_input(name)
        ours, peer = (Contender(partial(first_run, path, x), list) for first_run in (_by_nbconv, _by_openvino))
        yield Race(name, (0, x.nbytes), {"onnx": ours}, {"openvino": peer})
