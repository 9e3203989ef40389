"""ResNet-50 with trained weights, on photographs. The time of skipping zeros depends on both.

The weights are `timm/resnet50.a1_in1k`, from PyTorch Image Models, under the Apache 2.0 licence.
"""

from functools import partial

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from skimage import data

from bench import networks
from examples.resnet import EPSILON, prepared

PHOTOGRAPHS = "chelsea", "astronaut", "coffee", "rocket", "camera", "coins", "brick", "hubble_deep_field"


def _parameters(state):
    """With batch norm folded, in the order in which the network reaches them."""

    def folded(conv, norm):
        scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + EPSILON)
        bias = state[f"{norm}.bias"] - scale * state[f"{norm}.running_mean"]
        return state[f"{conv}.weight"] * scale[:, None, None, None], bias

    yield folded("conv1", "bn1")
    for stage, count in enumerate((3, 4, 6, 3), 1):
        for block in (f"layer{stage}.{number}" for number in range(count)):
            for conv, norm in (("conv1", "bn1"), ("conv2", "bn2"), ("downsample.0", "downsample.1"), ("conv3", "bn3")):
                if f"{block}.{conv}.weight" in state:
                    yield folded(f"{block}.{conv}", f"{block}.{norm}")
    yield state["fc.weight"][..., None, None], state["fc.bias"]


def _resnet50(parameters, net, x):
    net.trained = iter(parameters)
    return networks.resnet50(net, x)


def photograph(name):
    """As a batch of one, with channels first."""
    return np.moveaxis(prepared(getattr(data, name)()), -1, 1).copy()


def resnet50():
    """The network, and a batch with channels first."""
    state = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    return partial(_resnet50, list(_parameters(state))), np.concatenate(list(map(photograph, PHOTOGRAPHS)))
