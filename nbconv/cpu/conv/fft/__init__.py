"""Convolution by overlap-save on `scipy.fft`, for large kernels."""

from nbconv.cpu.conv.algorithm import Algorithm
from nbconv.cpu.conv.fft import blocks, gradient, outputs

FFT = Algorithm(
    name="fft",
    family="fft",
    applies=lambda problem: True,
    cost=blocks.cycles,
    forward=outputs.forward,
    weight_gradient=gradient.weight_gradient,
    fuses_addend=False,
)
