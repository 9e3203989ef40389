"""The benchmark's networks give PyTorch's results, and the Oct-ResNet-50 example runs."""

import sys

import numpy as np
import pytest
import torch

import nbconv
from bench import builders, networks
from examples import oct_resnet


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_a_network_matches_pytorch(rng, name):
    network, (batch, channels, *sizes), _ = networks.NETWORKS[name]
    x = rng.standard_normal((min(batch, 2), channels, *(96, 64, 16)[: len(sizes)]), np.float32)
    want = builders.Torch(network, len(sizes), torch.contiguous_format)(torch.from_numpy(x)).numpy()
    got = nbconv.fuse(builders.Ours(network, len(sizes)))(x)
    assert np.linalg.norm(got - want) < 2e-5 * np.linalg.norm(want)


def test_the_example_runs_on_an_odd_size(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["oct_resnet", "--batch", "1", "--size", "75"])
    oct_resnet.main()
    assert capsys.readouterr().out.count("shape (1, 1000)") == 2
