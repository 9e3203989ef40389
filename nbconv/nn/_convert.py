"""Moves a model's modules onto nbconv, by changing their class and nothing else."""

from typing import TypeVar

import torch
from torch.nn.utils import parametrize

from nbconv.nn._modules import SUBCLASSES

Model = TypeVar("Model", bound=torch.nn.Module)


def convert(model: Model) -> Model:
    """Make a model's convolution, pooling and `Upsample` modules run on nbconv, in place. Returns the model.

    Parameters, `state_dict`, hooks, `isinstance`, copying and pickling are as before. A call that nbconv would not
    speed up, and any on a GPU, still runs on PyTorch. So do your own subclasses of those modules.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        kind = type(module)
        if kind in SUBCLASSES:
            module.__class__ = SUBCLASSES[kind]
        elif kind.__module__ == parametrize.__name__ and kind.__base__ in SUBCLASSES:
            # A new class, because copies of the module share the one that PyTorch made for it.
            module.__class__ = type(kind.__name__, (SUBCLASSES[kind.__base__],), dict(vars(kind)))
    return model
