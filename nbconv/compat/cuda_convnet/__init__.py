"""Loads cuda-convnet's checkpoints and runs them, with the numbers that DeCAF gave."""

from nbconv.compat.cuda_convnet._checkpoint import load
from nbconv.compat.cuda_convnet._layers import register_translator
from nbconv.compat.cuda_convnet._net import Net, translate

__all__ = ["Net", "load", "register_translator", "translate"]
