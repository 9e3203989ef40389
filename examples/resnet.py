"""Classify a photograph with a pretrained ResNet-18, computed by nbconv and NumPy alone.

The weights are `timm/resnet18.a1_in1k`, from PyTorch Image Models, under the Apache 2.0 licence.
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from skimage import color, data, io, util

import nbconv

MODEL = "timm/resnet18.a1_in1k"
# How pictures are prepared for it, from the model's config.json.
SIZE, CROP_SHARE = 224, 0.95
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
EPSILON = 1e-5
NORM_PARAMETERS = "running_mean", "running_var", "weight", "bias"


def download():
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def resnet18(state):
    """From pictures `(N, H, W, 3)` to logits `(N, 1000)`. `fuse` moves the norms, sums and ReLUs into the layers."""

    def layer(x, conv, norm, stride=1):
        w = state[f"{conv}.weight"]
        mean, variance, scale, shift = (state[f"{norm}.{name}"][:, None, None] for name in NORM_PARAMETERS)
        y = nbconv.conv(x, w, stride=stride, padding=w.shape[-1] // 2)
        return (y - mean) / np.sqrt(variance + EPSILON) * scale + shift

    def block(x, name):
        halves = f"{name}.downsample.0.weight" in state
        inner = np.maximum(layer(x, f"{name}.conv1", f"{name}.bn1", 2 if halves else 1), 0)
        shortcut = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if halves else x
        return np.maximum(layer(inner, f"{name}.conv2", f"{name}.bn2") + shortcut, 0)

    @nbconv.fuse
    def network(pictures):
        x = np.maximum(layer(np.moveaxis(pictures, -1, 1), "conv1", "bn1", 2), 0)
        x = nbconv.max_pool(x, 3, stride=2, padding=1)
        for stage in (1, 2, 3, 4):
            x = block(block(x, f"layer{stage}.0"), f"layer{stage}.1")
        return x.mean(axis=(2, 3)) @ state["fc.weight"].T + state["fc.bias"]

    return network


def prepared(photograph):
    """The middle of a photograph, resized and normalised, as a batch of one."""
    x = util.img_as_float32(np.atleast_3d(photograph))
    x = x[..., :3] if x.shape[2] > 2 else color.gray2rgb(x[..., 0])
    height, width = (int(SIZE / CROP_SHARE) * length // min(x.shape[:2]) for length in x.shape[:2])
    x = nbconv.interpolate(x[None], (height, width), mode="cubic", antialias=True, layout="channels_last")
    top, left = (height - SIZE) // 2, (width - SIZE) // 2
    return (x[:, top : top + SIZE, left : left + SIZE] - MEAN) / DEVIATION


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", help="by default, scikit-image's cat")
    parser.add_argument("--labels", type=Path, help="a text file with ImageNet's 1000 class names, one on each line")
    arguments = parser.parse_args()
    labels = arguments.labels.read_text().splitlines() if arguments.labels else [f"class {n}" for n in range(1000)]
    if len(labels) != 1000:
        parser.error(f"{arguments.labels} has {len(labels)} lines, not 1000")

    photograph = io.imread(arguments.photograph) if arguments.photograph else data.chelsea()
    logits = resnet18(download())(prepared(photograph))[0]
    odds = np.exp(logits - logits.max())
    for best in np.argsort(-logits)[:5]:
        print(f"{odds[best] / odds.sum():6.1%}  {labels[best]}")


if __name__ == "__main__":
    main()
