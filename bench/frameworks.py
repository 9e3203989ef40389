"""Whole PyTorch models after `nbconv.nn.convert` against the same before, and the cost of an eager call."""

import copy
import timeit
from functools import partial

import numpy as np
import torch
from torch import nn

import nbconv
import nbconv.nn
from bench.races import Contender, Race

OVERHEAD_LIMIT = 50e-6  # seconds


def _unit(rank, inputs, outputs, kernel, stride=1, groups=1, activation=nn.ReLU):
    """A convolution, its batch norm, and an activation in place."""
    conv = getattr(nn, f"Conv{rank}d")(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight)  # So that the signal reaches the last layer, where results are compared.
    return nn.Sequential(conv, getattr(nn, f"BatchNorm{rank}d")(outputs), *([activation(True)] if activation else []))


class UNet(nn.Module):
    def __init__(self, rank, channels, widths):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(_unit(rank, inputs, outputs, 3), _unit(rank, outputs, outputs, 3))

        self.pool = getattr(nn, f"MaxPool{rank}d")(2)
        self.encoders = nn.ModuleList(map(block, (channels, *widths), widths))
        steps = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.ups = nn.ModuleList(getattr(nn, f"ConvTranspose{rank}d")(wide, narrow, 2, 2) for wide, narrow in steps)
        self.decoders = nn.ModuleList(block(2 * narrow, narrow) for _, narrow in steps)
        self.head = getattr(nn, f"Conv{rank}d")(widths[0], 2, 1)

    def forward(self, x):
        skips = [self.encoders[0](x)]
        for encoder in self.encoders[1:]:
            skips.append(encoder(self.pool(skips[-1])))
        x = skips.pop()
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class Residual(nn.Module):
    def __init__(self, branch, shortcut, activation):
        super().__init__()
        self.branch, self.shortcut, self.activation = branch, shortcut, activation

    def forward(self, x):
        return self.activation(self.branch(x).add_(self.shortcut(x)))


def _classifier(layers, features):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000))


def resnet50():
    layers, inputs = [_unit(2, 3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, count, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for stride in (first_stride, *[1] * (count - 1)):
            widen = _unit(2, width, 4 * width, 1, activation=None)
            branch = nn.Sequential(_unit(2, inputs, width, 1), _unit(2, width, width, 3, stride), widen)
            shortcut = nn.Identity() if inputs == 4 * width else _unit(2, inputs, 4 * width, 1, stride, activation=None)
            layers.append(Residual(branch, shortcut, nn.ReLU(True)))
            inputs = 4 * width
    return _classifier(layers, inputs)


def mobilenet_v2():
    unit = partial(_unit, 2, activation=nn.ReLU6)
    layers, inputs = [unit(3, 32, 3, 2)], 32
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for expansion, outputs, count, first_stride in stages:
        for stride in (first_stride, *[1] * (count - 1)):
            wide = inputs * expansion
            widen = [unit(inputs, wide, 1)] if expansion > 1 else []
            branch = nn.Sequential(*widen, unit(wide, wide, 3, stride, wide), unit(wide, outputs, 1, activation=None))
            layers.append(Residual(branch, nn.Identity(), nn.Identity()) if inputs == outputs else branch)
            inputs = outputs
    return _classifier([*layers, unit(inputs, 1280, 1)], 1280)


class SqueezeExcite(nn.Module):
    def __init__(self, channels, narrow):
        super().__init__()
        squeeze, excite = nn.Conv2d(channels, narrow, 1), nn.Conv2d(narrow, channels, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, nn.SiLU(True), excite, nn.Sigmoid())

    def forward(self, x):
        return x * self.gate(x)


def efficientnet_b0():
    unit = partial(_unit, 2, activation=nn.SiLU)
    layers, inputs = [unit(3, 32, 3, 2)], 32
    widths, counts = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
    kernels, first_strides = (3, 3, 5, 3, 5, 5, 3), (1, 2, 2, 2, 1, 2, 1)
    for outputs, count, kernel, first_stride in zip(widths, counts, kernels, first_strides, strict=True):
        for stride in (first_stride, *[1] * (count - 1)):
            wide = inputs if outputs == widths[0] else 6 * inputs
            widen = [unit(inputs, wide, 1)] if wide > inputs else []
            middle = unit(wide, wide, kernel, stride, wide), SqueezeExcite(wide, inputs // 4)
            branch = nn.Sequential(*widen, *middle, unit(wide, outputs, 1, activation=None))
            layers.append(Residual(branch, nn.Identity(), nn.Identity()) if inputs == outputs else branch)
            inputs = outputs
    return _classifier([*layers, unit(inputs, 1280, 1)], 1280)


UNETS = {
    "2-D U-Net": (partial(UNet, 2, 3, (64, 128, 256, 512)), (2, 3, 128, 128)),
    "3-D U-Net": (partial(UNet, 3, 1, (32, 64, 128)), (1, 1, 48, 48, 48)),
}
CLASSIFIERS = {
    "ResNet-50": (resnet50, (4, 3, 224, 224)),
    "MobileNetV2": (mobilenet_v2, (8, 3, 224, 224)),
    "EfficientNet-B0": (efficientnet_b0, (1, 3, 224, 224)),
}


def _inference(model, x):
    return Contender(partial(torch.inference_mode()(model.eval()), x), lambda y: [y.numpy()])


def _training(model, x):
    # At a rate of zero the update is still computed, and every contender keeps the same weights.
    optimiser = torch.optim.SGD(model.train().parameters(), lr=0.0, momentum=0.9)

    def step():
        optimiser.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimiser.step()
        return loss

    # Rounding flips a few ReLUs, so in a deep float32 model only the last layer's gradient can be held to it.
    return Contender(step, lambda loss: [loss.detach().numpy()[None], list(model.parameters())[-2].grad.numpy()])


def _multiplications(model, x):
    counts = []

    def count(module, inputs, y):
        counts.append((inputs[0] if module.transposed else y)[:, 0].numel() * module.weight.numel())

    counted = copy.deepcopy(model).to("meta")
    for module in counted.modules():
        if hasattr(module, "transposed"):
            module.register_forward_hook(count)
    counted(x.to("meta"))
    return sum(counts)


def _races(models):
    for name, (build, shape) in models.items():
        torch.manual_seed(0)
        model, x = build(), torch.randn(shape)
        last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        for task, contender, passes in (("inference", _inference, 1), ("training", _training, 3)):
            ours, peers = {}, {}
            for order, memory_format in (("first", torch.contiguous_format), ("last", last)):
                plain, given = copy.deepcopy(model).to(memory_format=memory_format), x.to(memory_format=memory_format)
                ours[f"channels_{order}"] = contender(nbconv.nn.convert(copy.deepcopy(plain)), given)
                peers[f"torch {order}"] = contender(plain, given)
            work = passes * _multiplications(model, x), x.nbytes
            yield Race(f"{name} {'x'.join(map(str, shape))} {task}", work, ours, peers, same_layout=True)


def unets():
    return _races(UNETS)


def classifiers():
    return _races(CLASSIFIERS)


MODULES = [
    (nn.Conv2d(32, 32, 3, padding=1), (1, 32, 16, 16)),
    (nn.Conv2d(64, 64, 3, padding=1), (1, 64, 56, 56)),
    (nn.Conv2d(512, 512, 3, padding=1), (8, 512, 7, 7)),
    (nn.Conv2d(1152, 1152, 5, padding=2, groups=1152), (1, 1152, 7, 7)),
    (nn.Conv2d(144, 144, 5, padding=2, groups=144), (8, 144, 56, 56)),
    (nn.Conv2d(3, 3, 5, padding=2, groups=3), (1, 3, 512, 512)),
    (nn.ConvTranspose2d(64, 32, 3, 2, 1), (4, 64, 32, 32)),
    (nn.MaxPool2d(3, 2, 1), (1, 64, 112, 112)),
    (nn.AvgPool2d(2), (1, 256, 14, 14)),
    (nn.UpsamplingBilinear2d(scale_factor=2), (1, 64, 56, 56)),
]


def modules():
    """Inference on both sides of the rules that leave a call to PyTorch."""
    for module, shape in MODULES:
        x, ours, peers = torch.randn(shape), {}, {}
        for order, memory_format in (("first", torch.contiguous_format), ("last", torch.channels_last)):
            plain, given = copy.deepcopy(module).to(memory_format=memory_format), x.to(memory_format=memory_format)
            ours[f"channels_{order}"] = _inference(nbconv.nn.convert(copy.deepcopy(plain)), given)
            peers[f"torch {order}"] = _inference(plain, given)
        kernel = getattr(module, "kernel_size", None)
        name = f"{type(module).__name__} {'x'.join(map(str, shape))}"
        name += f" k{np.max(kernel)}" if kernel else ""
        name += " depthwise" * (getattr(module, "groups", 1) > 1)
        yield Race(name, (_multiplications(module, x), x.nbytes), ours, peers, same_layout=True)


def eager_overheads(calls=2000):
    """By how many seconds a tiny `conv` on tensors is slower than the same on NumPy arrays."""
    x, w = torch.ones(1, 4, 16, 16), torch.ones(4, 4, 3, 3)

    def seconds(*operands):
        call = partial(nbconv.conv, *operands, padding=1)
        return min(timeit.repeat(call, number=calls, repeat=5)) / calls

    bare = seconds(x.numpy(), w.numpy())
    return {
        "`conv` on tensors": seconds(x, w) - bare,
        "`conv` on tensors that require grad": seconds(x.requires_grad_(), w.requires_grad_()) - bare,
    }
