"""The options of a sliding window, and the geometry that they give."""

from typing import Any, NamedTuple

from nbconv.core.shapes import ZEROS, Axis, ConvGeometry, Shape, ceil_div, is_winograd
from nbconv.dispatch import options
from nbconv.dispatch.options import Layout, Pads

CONV_OPTIONS = ("stride", "padding", "dilation", "groups", "padding_mode", "layout", "algorithm")
ALGORITHMS = ("auto", "direct", "im2col", "winograd", "fft")


class Window(NamedTuple):
    """Checked options, with one entry for each spatial axis."""

    kernel: Shape
    stride: Shape
    padding: Pads
    dilation: Shape
    modes: Shape

    @classmethod
    def parse(cls, kernel: Shape, stride: Any, padding: Any, dilation: Any, padding_mode: Any = "zeros") -> "Window":
        rank = len(kernel)
        window = cls(
            options.per_axis("the kernel's size", kernel, rank),
            options.per_axis("stride", stride, rank),
            options.pads(padding, rank),
            options.per_axis("dilation", dilation, rank),
            options.padding_modes(padding_mode, rank),
        )
        for number in range(rank):
            options.integer("the dilated kernel's size", window.extent(number), 1)
        return window

    def extent(self, number: int) -> int:
        """The length of the dilated kernel along an axis."""
        return self.dilation[number] * (self.kernel[number] - 1) + 1

    def pads(self, number: int, length: int) -> tuple[int, int]:
        if self.padding == "full":
            return self.extent(number) - 1, self.extent(number) - 1
        if self.padding == "same":
            stride = self.stride[number]
            total = max((ceil_div(length, stride) - 1) * stride + self.extent(number) - length, 0)
            return total // 2, total - total // 2
        return self.padding[number]

    def _axis(self, number: int, length: int, size: int) -> Axis:
        before, after = self.pads(number, length)
        mode = self.modes[number] if before or after else ZEROS
        return Axis(length, size, self.kernel[number], self.stride[number], self.dilation[number], before, mode)

    def axis(self, name: str, number: int, length: int, ceil_mode: bool = False) -> Axis:
        """Slide along spatial axis `number` of the array called `name`."""
        _check_not_empty(name, number, length)
        (before, after), stride = self.pads(number, length), self.stride[number]
        room = before + length + after - self.extent(number)
        size = room // stride + 1
        if ceil_mode:
            size = ceil_div(room, stride) + 1
            size -= (size - 1) * stride >= before + length
        if size < 1:
            raise ValueError(
                f"{name} has length {length} along spatial axis {number}, {before + length + after} with padding, "
                f"but the dilated kernel needs {self.extent(number)}; pad more or use a smaller kernel"
            )
        return self._axis(number, length, size)

    def transposed_size(self, number: int, length: int) -> int:
        """The usual size of an axis along which there are `length` windows."""
        _check_not_empty("x", number, length)
        if self.padding == "same":
            return length * self.stride[number]
        return (length - 1) * self.stride[number] + self.extent(number) - sum(self.pads(number, length))

    def transposed_axis(self, number: int, length: int, size: int, allowed: range) -> Axis:
        """An axis of `size` elements with `length` windows along it."""
        if size < 1:
            raise ValueError(f"the result would have size {size} along spatial axis {number}; use less padding")
        if size not in allowed:
            raise ValueError(
                f"output_size must be from {allowed[0]} to {allowed[-1]} along spatial axis {number}, got {size}"
            )
        return self._axis(number, size, length)


def _check_not_empty(name: str, number: int, length: int) -> None:
    if length < 1:
        raise ValueError(f"{name} is empty along spatial axis {number}; only the batch may be empty")


class ConvSpec(NamedTuple):
    """All that is known of a convolution before its input arrives. `name` is the weights', for messages."""

    name: str
    filters: int
    group_channels: int
    groups: int
    window: Window
    layout: Layout
    algorithm: str

    @staticmethod
    def parse(
        name: str,
        w_shape: Shape,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any,
        padding_mode: Any,
        layout: Any,
        algorithm: Any,
    ) -> "ConvSpec":
        layout = options.layout_named(layout)
        layout.rank_of(name, w_shape)
        if 0 in w_shape:
            raise ValueError(f"{name} must have no empty axis, got shape {w_shape}")
        shape = layout.shape_in(w_shape)
        window = Window.parse(shape[2:], stride, padding, dilation, padding_mode)
        groups = options.integer("groups", groups, 1, None)
        if shape[0] % groups:
            raise ValueError(f"groups must divide the {shape[0]} filters of {name}, got {groups}")
        if options.choice("algorithm", algorithm, ALGORITHMS) == "winograd" and not is_winograd(
            window.kernel, window.stride
        ):
            raise ValueError(
                f"algorithm 'winograd' needs kernel 3 and stride 1 on the last two axes, but {name} has "
                f"kernel {window.kernel} and stride {window.stride}; use 'auto'"
            )
        return ConvSpec(name, shape[0], shape[1], groups, window, layout, algorithm)

    def check_input(self, name: str, shape: tuple[int | None, ...], channels: int) -> None:
        """Check the rank and channels of a shape in the user's layout."""
        rank = len(self.window.kernel)
        if self.layout.rank_of(name, shape) != rank:
            raise ValueError(f"{name} must have {rank} spatial axes, as {self.name} has; got shape {shape}")
        found = self.layout.shape_in(shape)[1]
        if found != channels:
            raise ValueError(
                f"{name} must have {channels} channels to fit {self.name} with groups={self.groups}, "
                f"got {found} (shape {shape} in layout {self.layout.name!r})"
                + ('; a bare volume and kernel take layout="spatial"' if self.layout.name == "channels_first" else "")
            )

    def geometry(self, name: str, shape: Shape) -> ConvGeometry:
        """For an input of this shape, in the user's layout."""
        self.check_input(name, shape, self.groups * self.group_channels)
        batch, _, *lengths = self.layout.shape_in(shape)
        axes = tuple(self.window.axis(name, number, length) for number, length in enumerate(lengths))
        filters = self.filters // self.groups
        return ConvGeometry(batch, self.groups, self.group_channels, filters, axes, self.layout.channels_last)
