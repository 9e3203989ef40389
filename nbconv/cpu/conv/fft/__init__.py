"""Convolution by overlap-save, on a Fourier transform that is made for it. It is for large kernels."""

from nbconv.cpu.conv.algorithm import Algorithm
from nbconv.cpu.conv.fft import forward, gradient, sizes

FFT = Algorithm(
    name="fft",
    family="fft",
    applies=lambda problem: True,
    cost=sizes.cycles,
    forward=forward.forward,
    weight_gradient=gradient.weight_gradient,
    fuses_addend=False,
)
