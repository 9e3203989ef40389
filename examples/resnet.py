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
LAST = {"layout": "channels_last"}


def download():
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def folded(state, conv, norm, **options):
    """A convolution and the batch norm after it, as one prepared layer."""
    scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + EPSILON)
    bias = state[f"{norm}.bias"] - scale * state[f"{norm}.running_mean"]
    w = np.moveaxis(state[f"{conv}.weight"], 1, -1) * scale[:, None, None, None]
    return nbconv.Conv(w, bias, padding=w.shape[1] // 2, **options, **LAST)


class Block:
    def __init__(self, state, name):
        halves = f"{name}.downsample.0.weight" in state
        self.first = folded(state, f"{name}.conv1", f"{name}.bn1", stride=2 if halves else 1, activation="relu")
        self.second = folded(state, f"{name}.conv2", f"{name}.bn2", activation="relu")
        self.shortcut = folded(state, f"{name}.downsample.0", f"{name}.downsample.1", stride=2) if halves else None

    def __call__(self, x):
        return self.second(self.first(x), residual=self.shortcut(x) if self.shortcut else x)


class ResNet18:
    """From pictures `(N, H, W, 3)` to logits `(N, 1000)`."""

    def __init__(self, state):
        self.stem = folded(state, "conv1", "bn1", stride=2, activation="relu")
        self.blocks = [Block(state, f"layer{stage}.{number}") for stage in (1, 2, 3, 4) for number in (0, 1)]
        self.classifier = nbconv.Conv(state["fc.weight"][:, None, None], state["fc.bias"], **LAST)

    def __call__(self, x):
        x = nbconv.max_pool(self.stem(x), 3, stride=2, padding=1, **LAST)
        for block in self.blocks:
            x = block(x)
        return self.classifier(nbconv.adaptive_avg_pool(x, 1, **LAST))[:, 0, 0]


def prepared(photograph):
    """The middle of a photograph, resized and normalised, as a batch of one."""
    x = util.img_as_float32(np.atleast_3d(photograph))
    x = x[..., :3] if x.shape[2] > 2 else color.gray2rgb(x[..., 0])
    height, width = (int(SIZE / CROP_SHARE) * length // min(x.shape[:2]) for length in x.shape[:2])
    x = nbconv.interpolate(x[None], (height, width), mode="cubic", antialias=True, **LAST)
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
    logits = ResNet18(download())(prepared(photograph))[0]
    odds = np.exp(logits - logits.max())
    for best in np.argsort(-logits)[:5]:
        print(f"{odds[best] / odds.sum():6.1%}  {labels[best]}")


if __name__ == "__main__":
    main()
