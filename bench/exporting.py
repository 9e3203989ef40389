"""Exports networks that others wrote to ONNX files: `python -m bench.exporting NAME PATH`."""

import sys
from functools import partial
from importlib import import_module
from unittest.mock import MagicMock

import torch

_VOLUME, _PICTURE = (1, 1, 64, 64, 64), (1, 3, 224, 224)
_NNUNET_STAGES = {"n_stages": 5, "features_per_stage": (32, 64, 128, 256, 320), "strides": (1, 2, 2, 2, 2)}


def _nnunet(kind, **blocks):
    return getattr(import_module("dynamic_network_architectures.architectures.unet"), kind)(
        input_channels=1,
        num_classes=3,
        conv_op=torch.nn.Conv3d,
        kernel_sizes=3,
        n_conv_per_stage_decoder=2 if "n_conv_per_stage" in blocks else 1,
        conv_bias=True,
        norm_op=torch.nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=torch.nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        **_NNUNET_STAGES,
        **blocks,
    )


def _monai(kind, **options):
    return getattr(import_module("monai.networks.nets"), kind)(spatial_dims=3, in_channels=1, out_channels=3, **options)


def _timm(kind, **options):
    """timm imports torchvision, which these networks do not use, and whose wheels do not suit every PyTorch."""
    parts = "", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"
    stand_ins = {f"torchvision{part}": MagicMock(FrozenBatchNorm2d=type("Unused", (), {})) for part in parts}
    sys.modules.update(stand_ins)
    timm = import_module("timm")
    for name in stand_ins:
        del sys.modules[name]
    return timm.create_model(kind, **options)


# Each with its input's shape, and its target against the better runtime.
VOLUMES = {
    "nnU-Net": (partial(_nnunet, "PlainConvUNet", n_conv_per_stage=2), _VOLUME, 1.3),
    "nnU-Net ResEnc": (partial(_nnunet, "ResidualEncoderUNet", n_blocks_per_stage=(1, 3, 4, 6, 6)), _VOLUME, 1.3),
    "MONAI UNet": (
        partial(_monai, "UNet", channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2),
        (1, 1, 96, 96, 96),
        1.3,
    ),
    "MONAI BasicUNet": (partial(_monai, "BasicUNet"), _VOLUME, 1.3),
    "MONAI SegResNet": (partial(_monai, "SegResNet", init_filters=16), _VOLUME, 1.3),
}
PICTURES = {
    "ResNet-50": (partial(_timm, "resnet50.a1_in1k", pretrained=True), _PICTURE, 1.25),
    "MobileNetV2": (partial(_timm, "mobilenetv2_100"), _PICTURE, 1),
    "EfficientNet-B0": (partial(_timm, "efficientnet_b0"), _PICTURE, 1),
    "DenseNet-121": (partial(_timm, "densenet121"), _PICTURE, 1),
    "ConvNeXt-T": (partial(_timm, "convnext_tiny", ls_init_value=0.5), _PICTURE, 1),
}


def export(name, path):
    build, shape, _ = (VOLUMES | PICTURES)[name]
    torch.manual_seed(0)
    network, x = build(), torch.randn(shape)
    if not build.keywords.get("pretrained"):  # Give the batch norms statistics, so that values keep their size.
        for module in network.modules():
            module.momentum = 1
        with torch.no_grad():
            network.train()(x)
    torch.onnx.export(network.eval(), (x,), path, verbose=False)


if __name__ == "__main__":
    export(*sys.argv[1:])
