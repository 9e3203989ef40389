"""The network of examples/resnet.py in PyTorch, as its oracle and its peer."""

import torch
import torch.nn.functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights


def resnet18(state, memory_format=torch.contiguous_format):
    """A function from `(N, 3, H, W)` to logits. As in ours, batch norm is folded, and sums and ReLUs are in place."""
    tensors = {name: torch.tensor(array) for name, array in state.items()}

    def layer(conv, norm, stride=1):
        mean, variance, scale, shift = (
            tensors[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")
        )
        w, bias = fuse_conv_bn_weights(tensors[f"{conv}.weight"], None, mean, variance, 1e-5, scale, shift)
        w = w.contiguous(memory_format=memory_format)
        return lambda x: F.conv2d(x, w, bias, stride, w.shape[-1] // 2)

    def block(name, stride):
        first, second = layer(f"{name}.conv1", f"{name}.bn1", stride), layer(f"{name}.conv2", f"{name}.bn2")
        shortcut = layer(f"{name}.downsample.0", f"{name}.downsample.1", stride) if stride > 1 else lambda x: x
        return lambda x: second(first(x).relu_()).add_(shortcut(x)).relu_()

    stem = layer("conv1", "bn1", 2)
    strides = {"1.0": 1, "1.1": 1, "2.0": 2, "2.1": 1, "3.0": 2, "3.1": 1, "4.0": 2, "4.1": 1}
    blocks = [block(f"layer{name}", stride) for name, stride in strides.items()]

    @torch.inference_mode()
    def network(x):
        x = F.max_pool2d(stem(x).relu_(), 3, 2, 1)
        for each in blocks:
            x = each(x)
        return F.linear(F.adaptive_avg_pool2d(x, 1).flatten(1), tensors["fc.weight"], tensors["fc.bias"])

    return network
