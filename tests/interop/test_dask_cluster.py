"""Two worker processes on loopback."""

import re

import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client
from scipy import ndimage

import nbconv
from examples import zarr_network, zarr_volume
from tests.helpers import assert_close, normal
from tests.interop.test_dask import SUPPORTED
from tests.onnx.models import in_runtime
from tests.operators import each_array, leaves
from tests.spies import threads_of_each_drive


@pytest.fixture(scope="module")
def client():
    with zarr_volume.local_cluster("2GiB") as cluster, Client(cluster) as client:
        yield client


def results_of(operator, arrays):
    both = operator.name in ("conv", "octave_conv")
    return leaves(operator.both_ways(arrays) if both else operator.forward(arrays))


@pytest.mark.parametrize("operator", SUPPORTED, ids=str)
def test_operators(client, rng, operator):
    arrays = operator.arrays(rng, "f4")
    wanted = results_of(operator, arrays)
    lazy = results_of(operator, each_array(lambda array: da.from_array(array, (8, 12, 5, 11)[: array.ndim]), arrays))
    for got, want in zip(client.compute(lazy, sync=True), wanted, strict=True):
        assert_close(got, want, want.dtype)


def _watch_launches(dask_worker):
    dask_worker.launches = threads_of_each_drive()


def _uses_threads(dask_worker):
    return {threads > 1 for threads in dask_worker.launches}


def test_each_worker_runs_kernels_on_its_one_thread(client, rng):
    client.run(_watch_launches)
    x, w = da.random.default_rng(0).normal(size=(8, 16, 64, 70), chunks=(1, -1, -1, -1)), normal(rng, (16, 16, 3, 3))
    for worker in client.nthreads():
        client.compute(nbconv.conv(x, w := w + 1), workers=[worker], sync=True)
    assert list(client.run(_uses_threads).values()) == [{False}, {False}]


def test_only_loopback_is_listened_on(client):
    processes = map(psutil.Process, [None, *(worker.pid for worker in client.cluster.workers.values())])
    sockets = [socket for process in processes for socket in process.net_connections() if socket.status == "LISTEN"]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


def test_the_network_example(client, tmp_path, capsys):
    model = nbconv.onnx.load(proto := zarr_network.small_unet())
    zarr_network.demonstrate(client, tmp_path, model, size=64, chunk=32)
    assert float(re.search(r"meet, (\S+)%", capsys.readouterr().out)[1]) > 99.9
    volume, labels = (da.from_zarr(tmp_path / name).compute() for name in ("volume.zarr", "labels.zarr"))
    assert np.mean(labels == in_runtime(proto, volume[None, None])[0][0].argmax(0)) > 0.9999
    assert len(np.unique(labels)) == 3


def test_the_zarr_example(client, tmp_path, capsys):
    zarr_volume.demonstrate(client, tmp_path, size=40, chunk=20)
    printed = capsys.readouterr().out
    assert printed.count("100% Completed") >= 2
    assert float(re.search(r"SciPy: (\S+)", printed)[1]) < 5e-6
    volume, halved = (da.from_zarr(tmp_path / name).compute() for name in ("volume.zarr", "halved.zarr"))
    blurred = ndimage.correlate(volume, zarr_volume.KERNEL, np.float64, mode="reflect")
    assert_close(halved, blurred.reshape(20, 2, 20, 2, 20, 2).mean((1, 3, 5)), np.float32)
