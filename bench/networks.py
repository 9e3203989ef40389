"""Whole networks for inference, with batch norm folded. Each is written once, on the steps that a builder offers."""

from functools import partial

RESNET_WIDTHS = (64, 128, 256, 512)
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _resnet_blocks(counts):
    for stage, (width, count) in enumerate(zip(RESNET_WIDTHS, counts, strict=True)):
        for number in range(count):
            yield width, 2 if stage and not number else 1, number == 0


def _stem(net, x):
    return net.max_pool(net.conv(x, 64, 7, stride=2, activation="relu"), 3, 2)


def _classifier(net, x):
    return net.conv(net.global_mean(x), 1000, 1)


def resnet18(net, x):
    x = _stem(net, x)
    for width, stride, _ in _resnet_blocks((2, 2, 2, 2)):
        inner = net.conv(x, width, 3, stride=stride, activation="relu")
        x = net.conv(inner, width, 3, activation="relu", residual=net.conv(x, width, 1, stride=2) if stride > 1 else x)
    return _classifier(net, x)


def _bottleneck(net, x, width, stride, is_first):
    inner = net.conv(net.conv(x, width, 1, activation="relu"), width, 3, stride=stride, activation="relu")
    shortcut = net.conv(x, 4 * width, 1, stride=stride) if is_first else x
    return net.conv(inner, 4 * width, 1, activation="relu", residual=shortcut)


def resnet50(net, x):
    x = _stem(net, x)
    for block in _resnet_blocks((3, 4, 6, 3)):
        x = _bottleneck(net, x, *block)
    return _classifier(net, x)


def oct_resnet50(net, x):
    """With alpha 0.5, and a plain last stage."""
    bands = _stem(net, x), None
    for width, stride, is_first in _resnet_blocks((3, 4, 6, 3)):
        if width < RESNET_WIDTHS[-1]:
            inner = net.octave(net.octave(bands, width, 1, activation="relu"), width, 3, stride, "relu")
            shortcut = net.octave(bands, 4 * width, 1, stride) if is_first else bands
            bands = net.octave(inner, 4 * width, 1, activation="relu", residual=shortcut)
        elif is_first:
            inner = net.conv(net.octave(bands, width, 1, 1, "relu", alpha=0)[0], width, 3, stride=2, activation="relu")
            x = net.conv(
                inner, 4 * width, 1, activation="relu", residual=net.octave(bands, 4 * width, 1, 2, alpha=0)[0]
            )
        else:
            x = _bottleneck(net, x, width, 1, False)
    return _classifier(net, x)


def mobilenet_v2(net, x):
    x = net.conv(x, 32, 3, stride=2, activation="relu6")
    for expansion, filters, count, stride in MOBILENET_STAGES:
        for number in range(count):
            width = expansion * net.channels(x)
            inner = net.conv(x, width, 1, activation="relu6") if expansion > 1 else x
            inner = net.conv(inner, width, 3, stride=1 if number else stride, groups=width, activation="relu6")
            x = net.conv(inner, filters, 1, residual=x if number else None)
    return _classifier(net, net.conv(x, 1280, 1, activation="relu6"))


def unet(widths, net, x):
    def twice(x, width):
        return net.conv(net.conv(x, width, 3, activation="relu"), width, 3, activation="relu")

    skips = []
    for width in widths[:-1]:
        skips.append(twice(x, width))
        x = net.max_pool(skips[-1], 2, 2)
    x = twice(x, widths[-1])
    for width, skip in zip(widths[-2::-1], skips[::-1], strict=True):
        x = twice(net.double_and_join(x, skip), width)
    return net.conv(x, 2, 1)


# Each with its input's shape, channels first, and its target against the best peer.
NETWORKS = {
    "Oct-ResNet-50 8x224x224": (oct_resnet50, (8, 3, 224, 224), 1.5),
    "ResNet-50 8x224x224": (resnet50, (8, 3, 224, 224), 1.35),
    "ResNet-50 1x224x224": (resnet50, (1, 3, 224, 224), 1.25),
    "ResNet-18 8x224x224": (resnet18, (8, 3, 224, 224), 2.0),
    "MobileNetV2 8x224x224": (mobilenet_v2, (8, 3, 224, 224), 1.1),
    "U-Net 1x256x256": (partial(unet, (32, 64, 128, 256)), (1, 1, 256, 256), 2.2),
    "U-Net 1x64x64x64": (partial(unet, (16, 32, 64)), (1, 1, 64, 64, 64), 2.3),
}
