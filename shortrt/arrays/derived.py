"""The methods of ndarray that give another array on the device, made of DeviceArray's own views and copies."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from shortrt.arrays.kernels.casting import cast
from shortrt.arrays.methods import HostMethods
from shortrt.dtypes import as_dtype
from shortrt.hal import recording
from shortrt.hal.allocation import ALIGNMENT
from shortrt.layout import make_layout


class Derived(HostMethods):
    """The base of DeviceArray that gives it these."""

    __slots__ = ()

    def ravel(self: Any, order: str = "C") -> Any:
        """The elements along one axis: a view if they are contiguous, and else a copy on the device."""
        axes = sorted(range(self.ndim), key=lambda axis: -abs(self._layout.strides[axis]))
        backwards = order == "F" or (order == "A" and self.T.is_contiguous and not self.is_contiguous)
        return (self.transpose(axes) if order == "K" else self.T if backwards else self).contiguous().reshape(self.size)

    def swapaxes(self: Any, axis1: int, axis2: int) -> Any:
        """A view with two axes exchanged."""
        axes, (a, b) = list(range(self.ndim)), (normalize_axis_index(axis, self.ndim) for axis in (axis1, axis2))
        axes[a], axes[b] = b, a
        return self.transpose(axes)

    @property
    def mT(self: Any) -> Any:
        """A view with the last two axes exchanged."""
        return self.swapaxes(-2, -1)

    def diagonal(self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
        """A view of the diagonals over two axes, as the last axis."""
        both = normalize_axis_tuple((axis1, axis2), self.ndim)
        moved = self.transpose([*(axis for axis in range(self.ndim) if axis not in both), *both])
        part = moved[..., max(-offset, 0) :, max(offset, 0) :]._layout
        shape, strides = (*part.shape[:-2], min(part.shape[-2:])), (*part.strides[:-2], sum(part.strides[-2:]))
        return self._with(make_layout(shape, strides, part.offset))

    @property
    def real(self: Any) -> Any:
        """A view of the real parts."""
        return self[..., None].bitcast(np.finfo(self._dtype).dtype)[..., 0] if self._dtype.kind == "c" else self

    @property
    def imag(self: Any) -> Any:
        """A view of the imaginary parts, or zeros that cannot be written."""
        if self._dtype.kind == "c":
            return self[..., None].bitcast(np.finfo(self._dtype).dtype)[..., 1]
        (zero := self._blank((), self._dtype)).fill(0)
        return zero.broadcast_to(self.shape)

    def astype(
        self: Any, dtype: DTypeLike, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        """The values as another type, converted on the device as NumPy would. The result is contiguous.

        >>> asarray([1.5, -2.5]).astype(np.int8).tolist()
        [1, -2]
        """
        wanted, device = as_dtype(dtype), self._allocation.device
        if not np.can_cast(self._dtype, wanted, casting) and casting != "unsafe":
            raise TypeError(
                f"Cannot cast array data from {self._dtype!r} to {wanted!r} according to the rule {casting!r}"
            )
        if wanted == self._dtype:
            return self.copy() if copy else self
        recording.refuse_reading()
        count = self.size + (0 if device.is_cpu else -self.size % 4)  # a GPU's kernels take whole words
        source, target = self, self._blank(count, wanted)
        if not self.is_contiguous or self.storage.offset % ALIGNMENT or count != self.size:
            source = self._blank(count, self._dtype)
            source[: self.size].reshape(self.shape).copy_from(self)
        result = target[: self.size].reshape(self.shape)
        if count and not cast(device, target.storage, wanted, source.storage.subspan(0, source.nbytes), self._dtype):
            result.copy_from(self.numpy().astype(wanted))
        return result
