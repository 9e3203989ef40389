"""A filter's input, whatever kind of array it is, and the way from it to a result of the same kind."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array
from nbconv.core.shapes import MAX_RANK
from nbconv.core.views import DType
from nbconv.dispatch import libraries, named, options
from nbconv.dispatch.arrays import host_copy, intake
from nbconv.dispatch.libraries import is_data_array
from nbconv.dispatch.versions import require
from nbconv.ndimage._arguments import checked_output, input_array, is_type, result_type
from nbconv.ndimage._missing import Omitting
from nbconv.ndimage._separable import Chain, Combination
from nbconv.ndimage._stencil import Stencil

Filter = Stencil | Chain | Combination


class Image:
    def __init__(self, input: Array, nan_policy: Any) -> None:
        self._omits = options.choice("nan_policy", nan_policy, ("propagate", "omit")) == "omit"
        self._labelled = input if is_data_array(input) else None
        self._given: Array = input
        self._attrs: dict[Hashable, Any] = {}
        if self._labelled is not None:
            require("xarray")
            masked = named.with_fill_values_masked("input", input) if self._omits else None
            self._given, self._attrs = masked or (input.data, input.attrs)
        self._is_lazy = is_dask_array(self._given)
        # Of a Dask array, an empty sample of its chunks.
        self._x = input_array(self._given._meta if self._is_lazy else self._given, self._omits)
        self.dims: tuple[Hashable, ...] = () if self._labelled is None else input.dims
        self.dtype, self.rank = self._x.dtype, self._x.ndim
        if not 1 <= self.rank <= MAX_RANK:
            raise ValueError(f"input must have 1 to {MAX_RANK} axes, got shape {self._x.shape}")

    def axis(self, axis: Any, name: str = "axis") -> int:
        if self.dims and isinstance(axis, str):
            return self.dims.index(options.choice(name, axis, [dim for dim in self.dims if isinstance(dim, str)]))
        return options.integer(name, axis, -self.rank, self.rank - 1) % self.rank

    def axes(self, axes: Any) -> list[int]:
        if axes is None:
            return list(range(self.rank))
        is_several = np.iterable(axes) and not isinstance(axes, str)
        listed = [self.axis(axis, "axes") for axis in (axes if is_several else [axes])]
        if len(set(listed)) < len(listed):
            raise ValueError(f"axes must not repeat, got {axes!r}")
        return listed

    def window(self, name: str, values: Array, axes: list[int]) -> np.ndarray:
        """Weights or a footprint along `axes`. Their values decide the plan, so they are fetched from a GPU."""
        if self.dims:
            values = named.in_order(name, values, [self.dims[axis] for axis in axes], "the filtered dimensions")
        values = values.data if is_data_array(values) else values
        return host_copy(name, values) if isinstance(self._x, DeviceArray) else intake(name, values)

    def weights(self, weights: Array, axes: list[int]) -> np.ndarray:
        """With one axis for each of `axes`, in ascending order."""
        w = self.window("weights", weights, sorted(axes))
        if w.ndim != len(axes) or not w.size:
            raise ValueError(
                f"weights must have {len(axes)} axes, one for each filtered axis, none empty; got {w.shape}"
            )
        return w

    def filtered(self, plain: Filter, output: Any) -> Array:
        is_complex = self.dtype.kind == "c" or (isinstance(plain, Stencil) and plain.weights.dtype.kind == "c")
        if is_type(output):
            return self._with_labels(self._new_result(plain, result_type(output, self.dtype, is_complex)))
        if self._is_lazy:
            raise TypeError("output must be a dtype, as input is a Dask array; use dask.array.store to write a result")
        target = named.in_order("output", output, self.dims, "the dimensions of input") if self.dims else output
        target = target.data if is_data_array(target) else target
        if isinstance(self._x, DeviceArray):
            from nbconv.ndimage import _gpu  # Imported late, and CUDA with it.

            on_gpu = checked_output(target, self._x, is_complex)
            _gpu.write(self._under_policy(plain, on_gpu.dtype), self._x, on_gpu)
        else:
            y = checked_output(target, self._x, is_complex)
            self._write(plain, self._x.copy("K") if np.may_share_memory(self._x, y) else self._x, y)
        libraries.note_written(target)
        return output

    def _new_result(self, plain: Filter, dtype: DType) -> Array:
        if self._is_lazy:
            require("dask")
            from nbconv.ndimage import _chunked  # Imported late, and Dask with it.

            return _chunked.filtered(self._under_policy(plain, dtype), self._given, dtype)
        if isinstance(self._x, DeviceArray):
            from nbconv.ndimage import _gpu

            return _gpu.filtered(self._under_policy(plain, dtype), self._x, dtype)
        y = np.empty(self._x.shape, dtype)
        self._write(plain, self._x, y)
        return libraries.like(self._given, y)

    def _write(self, plain: Filter, x: np.ndarray, y: np.ndarray) -> None:
        operation = self._under_policy(plain, y.dtype)
        if x.size:
            with np.errstate(all="ignore"):
                operation.apply(x, y)

    def _under_policy(self, plain: Filter, result: DType) -> Filter | Omitting:
        if not self._omits:
            return plain
        if isinstance(plain, Combination) or any(w.dtype.kind == "c" or w.min() < 0 for w in Omitting(plain).weights):
            raise ValueError('nan_policy="omit" takes no negative or complex weights, and so no derivatives')
        # Dask often declares plain chunks and delivers masked ones.
        may_be_masked = np.ma.isMaskedArray(self._x) or (self._is_lazy and result.kind in "fc")
        if self.dtype.kind in "biu" and not may_be_masked and not np.isnan(plain.fill):
            return plain  # Nothing can be missing.
        if result.kind in "biu":
            raise TypeError(f'nan_policy="omit" may give NaN, which {result} cannot hold; pass a floating output')
        return Omitting(plain)

    def _with_labels(self, y: Array) -> Array:
        if (model := self._labelled) is None:
            return y
        return named.labelled(named.variable(model.dims, y, self._attrs), model.coords, model.name)
