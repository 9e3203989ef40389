"""Label a Zarr volume with an ONNX network on a Dask cluster. By default the volume is larger than the workers' memory.

Run it as `python -m examples.zarr_network`.
"""

import argparse
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import onnx
from distributed import Client

import nbconv
from examples.zarr_volume import local_cluster, report_memory, save

UNET = """
    <ir_version: 10, opset_import: ["": 18]>
    unet (float[batch, 1, depth, height, width] volume) => (float[batch, 3, depth, height, width] scores) {
        first = Conv<pads=[1, 1, 1, 1, 1, 1]>(volume, w_first)
        fine = Relu(first)
        halved = MaxPool<kernel_shape=[2, 2, 2], strides=[2, 2, 2]>(fine)
        second = Conv<pads=[1, 1, 1, 1, 1, 1]>(halved, w_second)
        coarse = Relu(second)
        doubled = ConvTranspose<strides=[2, 2, 2]>(coarse, w_doubled)
        both = Concat<axis=1>(fine, doubled)
        scores = Conv(both, w_scores)
    }
"""
SHAPES = {"first": (8, 1, 3, 3, 3), "second": (16, 8, 3, 3, 3), "doubled": (16, 8, 2, 2, 2), "scores": (3, 16, 1, 1, 1)}
CHECKED = 64  # the side of the cube whose middle is labelled again, in one piece


def small_unet():
    """With random weights, so that its labels mean nothing."""
    model, rng = onnx.parser.parse_model(UNET), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        weights = rng.standard_normal(shape, np.float32) * np.prod(shape[1:]).item() ** -0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w_{name}"))
    return model


def labels_of(model, volume):
    return model(volume[None, None])[0].argmax(0).astype(np.uint8)


def agreement(model, volume, labels):
    """Around the middle of the volume, where chunks meet."""
    start = (len(volume) - CHECKED) // 32 * 16
    cube, middle = (slice(start, start + CHECKED),) * 3, (slice(CHECKED // 2 - 8, CHECKED // 2 + 8),) * 3
    return np.mean(labels_of(model, volume[cube].compute())[middle] == labels[cube][middle].compute())


def demonstrate(client, folder, model, size, chunk):
    noise = da.random.default_rng(0).standard_normal((size,) * 3, dtype=np.float32, chunks=chunk)
    save(client, noise, folder / "volume.zarr")
    volume = da.from_zarr(folder / "volume.zarr")
    save(client, labels_of(model, volume), folder / "labels.zarr")
    report_memory(client, volume)
    share = agreement(model, volume, da.from_zarr(folder / "labels.zarr"))
    print(f"Where chunks meet, {share:.2%} of the labels are those of an unchunked run")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", help="an ONNX file that takes (1, 1, D, H, W) of any size; by default, a small U-Net"
    )
    parser.add_argument("--size", type=int, default=768, help=f"the volume's side, even and at least {CHECKED}")
    parser.add_argument("--chunk", type=int, default=64, help="a chunk's side")
    parser.add_argument("--memory", default="640MiB", help="each worker's limit")
    parser.add_argument("--folder", help="where to keep the volumes until the end")
    arguments = parser.parse_args()
    model = nbconv.onnx.load(arguments.model or small_unet())
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
        local_cluster(arguments.memory) as cluster,
        Client(cluster) as client,
    ):
        demonstrate(client, Path(folder), model, arguments.size, arguments.chunk)


if __name__ == "__main__":
    main()
