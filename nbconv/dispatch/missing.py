"""Intake of arrays with missing values, and each back end's steps for them."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, Protocol, cast

import numpy as np

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Program
from nbconv.core.reaches import Reach
from nbconv.core.views import View
from nbconv.dispatch import libraries
from nbconv.dispatch.arrays import intake, intake_anywhere


class MissingSteps(Protocol):
    """The module `missing` of a back end. All views but `x` and `mask` are in working precision."""

    TILE_ELEMENTS: int  # that are best done at a time

    def separate(
        self,
        program: Program,
        x: View,
        twin: int,
        mask: View | None,
        reaches: Sequence[Reach],
        neutral: float,
        values: View,
        presence: View,
    ) -> None:
        """Copy a reach along each axis of a real `x` to `values`, and write ones to `presence`.

        What is missing gives `neutral` and zero. An element is missing too if the one `twin` bytes on is NaN.
        `values` and `presence` are contiguous, with their axes in the same order.
        """

    def divide(
        self,
        program: Program,
        sums: View,
        weights: View,
        factor: float,
        scale: View | None,
        bias: View | None,
        out: View,
    ) -> None:
        """`sums / weights * factor * scale + bias`, or NaN where there is no weight.

        All have one shape, and the first two the same strides. `out` may be `sums`.
        """


def missing_steps(program: Program) -> MissingSteps:
    backend = type(program).__module__.rpartition(".")[0]
    return cast(MissingSteps, import_module(f"{backend}.missing"))


def intake_masked(name: str, value: Any) -> tuple[np.ndarray | DeviceArray, np.ndarray | None]:
    """The array, and its mask if it has one, which is true where a value is missing. Neither is copied."""
    is_at_hand = isinstance(value, DeviceArray) or libraries.is_on_gpu(value) or libraries.is_foreign(value)
    if is_at_hand or type(value) is np.ndarray or not hasattr(value, "__array__"):
        return intake_anywhere(name, value), None
    array = np.asanyarray(value)
    masks = (getattr(holder, "mask", None) for holder in (array, value))
    mask = next((mask for mask in masks if isinstance(mask, np.ndarray | np.bool_)), None)
    if mask is None:
        return intake(name, value if hasattr(value, "mask") else array), None  # It refuses other kinds of mask.
    data = intake(name, np.asarray(array))
    if mask.dtype != bool or mask.shape not in ((), data.shape):
        raise TypeError(f"the mask of {name} must be bools of shape {data.shape}, got {mask.dtype} {mask.shape}")
    if not (mask.ndim or mask) and data.dtype.kind in "fc":
        return data, None
    return data, np.broadcast_to(mask, data.shape)
