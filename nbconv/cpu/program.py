"""The CPU's `Program`."""

from nbconv.cpu.combine import combine
from nbconv.cpu.conv import conv, conv_input_gradient, conv_weight_gradient
from nbconv.cpu.resample import resample
from nbconv.cpu.steps import Steps
from nbconv.cpu.sums import channel_sums


class CpuProgram(Steps):
    conv = conv
    conv_input_gradient = conv_input_gradient
    conv_weight_gradient = conv_weight_gradient
    channel_sums = channel_sums
    resample = resample
    combine = combine
