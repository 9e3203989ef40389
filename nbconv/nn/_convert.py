"""Moves a model's modules onto nbconv, by changing their class and nothing else."""

from typing import TypeVar

import torch
from torch.nn.utils import parametrize

from nbconv.nn._modules import SUBCLASSES

Model = TypeVar("Model", bound=torch.nn.Module)


def convert(model: Model) -> Model:
    """Make a model's convolution, pooling and `Upsample` modules run on nbconv, in place.

    Parameters, `state_dict`, hooks, `isinstance`, copying and pickling are as before. A call that nbconv would not
    speed up, and any on a GPU, still runs on PyTorch. So do your own subclasses of those modules.

    Parameters
    ----------
    model : torch.nn.Module
        The model, or a single module.

    Returns
    -------
    torch.nn.Module
        The same model.

    See Also
    --------
    OctaveConv, nbconv.onnx.load

    Examples
    --------
    >>> import torch, nbconv.nn
    >>> layer = nbconv.nn.convert(torch.nn.Conv2d(32, 64, 3))
    >>> layer(torch.ones(1, 32, 66, 66)).shape
    torch.Size([1, 64, 64, 64])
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
