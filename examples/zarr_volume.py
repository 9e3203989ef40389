"""Blur and halve a Zarr volume on a Dask cluster. By default it is four times as large as the workers' memory."""

import argparse
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
from dask.utils import format_bytes
from distributed import Client, LocalCluster, progress
from scipy import ndimage

import nbconv

WORKERS = 2
BINOMIAL = np.array([1, 4, 6, 4, 1]) / 16
KERNEL = np.einsum("i,j,k", BINOMIAL, BINOMIAL, BINOMIAL)


def blur_and_halve(volume):
    blurred = nbconv.conv(volume, KERNEL, padding="same", padding_mode="symmetric", layout="spatial")
    return nbconv.avg_pool(blurred, 2, layout="spatial")


def local_cluster(memory_limit):
    """On loopback only. Even without a dashboard the scheduler serves its status, so that gets a free port."""
    return LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


def save(client, array, path):
    print(f"Writing {path.name}: {array.shape}, {format_bytes(array.nbytes)} in {array.npartitions} chunks")
    writing = client.compute(array.to_zarr(path, compute=False))
    progress(writing)
    writing.result()


def report_memory(client, volume):
    limit = sum(worker["memory_limit"] for worker in client.scheduler_info()["workers"].values())
    print(f"The volume is {volume.nbytes / limit:.1f} times the workers' total memory limit of {format_bytes(limit)}")
    peaks = client.run(lambda dask_worker: max(dask_worker.monitor.quantities["memory"]))
    print(f"Largest memory use sampled on each worker: {', '.join(map(format_bytes, peaks.values()))}")


def error_in_the_middle(volume, halved):
    """Against SciPy, on a cube that lies across the chunks' borders."""
    start = len(halved) // 2 - 4
    cube = volume[(slice(2 * start - 2, 2 * start + 18),) * 3].compute()
    want = ndimage.correlate(cube, KERNEL, np.float64)[2:-2, 2:-2, 2:-2].reshape(8, 2, 8, 2, 8, 2).mean((1, 3, 5))
    return np.linalg.norm(halved[(slice(start, start + 8),) * 3].compute() - want) / np.linalg.norm(want)


def demonstrate(client, folder, size, chunk):
    noise = da.random.default_rng(0).standard_normal((size,) * 3, dtype=np.float32, chunks=chunk)
    save(client, noise, folder / "volume.zarr")
    volume = da.from_zarr(folder / "volume.zarr")
    save(client, blur_and_halve(volume), folder / "halved.zarr")
    report_memory(client, volume)
    print(f"Relative error against SciPy: {error_in_the_middle(volume, da.from_zarr(folder / 'halved.zarr')):.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="the volume's side, at least 24")
    parser.add_argument("--chunk", type=int, default=128, help="a chunk's side")
    parser.add_argument("--memory", default="512MiB", help="each worker's limit")
    parser.add_argument("--folder", help="where to keep the volumes until the end")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
        local_cluster(arguments.memory) as cluster,
        Client(cluster) as client,
    ):
        demonstrate(client, Path(folder), arguments.size, arguments.chunk)


if __name__ == "__main__":
    main()
