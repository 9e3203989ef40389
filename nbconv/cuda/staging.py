"""Brings views of any type to kernels that take only aligned, native ones: through temporaries, a slab at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from nbconv.core import tiling
from nbconv.core.program import Program
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View
from nbconv.cuda.elementwise import combine
from nbconv.cuda.runtime.steps import Steps

_SLAB_BYTES = 64 << 20
_LONGEST_STRETCH = 1 << 19


def offsets(view: View | None, axis: int) -> Any:
    """Of each position along an axis, in real numbers."""
    if view is None:
        return 0
    return np.arange(view.shape[axis]) * (view.strides[axis] // view.part(False).dtype.itemsize)


def is_native(view: View, dtype: DType) -> bool:
    return view.aligned and view.part(False).dtype == dtype


def has_flat_planes(view: View) -> bool:
    """Whether one stride walks over all spatial axes."""
    axes = [(size, stride) for size, stride in zip(view.shape[2:], view.strides[2:], strict=True) if size > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))


def temporary_like(steps: Steps, view: View, shape: Shape | None = None, dtype: DType | None = None) -> View:
    """With its axes in the same order in memory. A complex view gets complex numbers."""
    order = view.order
    space = steps.temporary(tuple((shape or view.shape)[axis] for axis in order), view.is_complex, dtype=dtype)
    return space.transpose(*np.argsort(order).tolist())


def _stand_in(steps: Steps, view: View, dtype: DType | None, flat: bool) -> View:
    if not view.is_complex and flat:
        return steps.temporary(view.shape, channels_last=view.has_channels_innermost, dtype=dtype)
    return temporary_like(steps, view, dtype=None if view.is_complex else dtype)


def _suits(steps: Steps, view: View, dtype: DType | None, flat: bool) -> bool:
    return is_native(view, steps.real if dtype is None else dtype) and (not flat or has_flat_planes(view))


def readable(steps: Steps, view: View, dtype: DType | None = None, flat: bool = False) -> View:
    """The view, or a copy of it. The type is by default the working precision."""
    if _suits(steps, view, dtype, flat):
        return view
    core = view if flat else view[tuple(slice(None) if stride else slice(1) for stride in view.strides)]
    copy = _stand_in(steps, core, dtype, flat)
    combine(steps, copy, [(1, core)])
    return copy.broadcast(view.shape)


@contextmanager
def writable(steps: Steps, view: View, dtype: DType | None = None, flat: bool = False) -> Iterator[View]:
    """The view, or a temporary that is copied into it at the end."""
    target = view if _suits(steps, view, dtype, flat) else _stand_in(steps, view, dtype, flat)
    yield target
    if target is not view:
        combine(steps, view, [(1, target)])


def slabs(steps: Steps, *views: View | None, extra: int = 0) -> Iterator[list[View]]:
    """The views' samples, as many at a time as keeps small their copies, and `extra` further reals for each sample.

    As in `tiling.slabs`, steps that are added for one slab are repeated for the like ones. The first slab stands alone,
    so that it can start a sum to which the others add.
    """
    copied = [view for view in views if view and not is_native(view, steps.real)]
    size = (sum(math.prod(view.shape[1:]) * (1 + view.is_complex) for view in copied) + extra) * steps.real.itemsize
    samples = max(1, _SLAB_BYTES // size if size else cast(View, views[0]).shape[0])
    for part in (slice(samples), slice(samples, None)):
        yield from tiling.slabs(cast(Program, steps), (samples,), *(view and view[part] for view in views))


def stretches(sizes: Sequence[int]) -> list[tuple[slice, ...]]:
    """Cuts very long axes, such as a signal's, into boxes. Those away from the ends can share their tables."""
    along = (
        [slice(start, min(start + _LONGEST_STRETCH, size)) for start in range(0, size, _LONGEST_STRETCH)]
        for size in sizes
    )
    return list(itertools.product(*along))
