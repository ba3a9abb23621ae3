"""DeviceArray: a dtype and a layout over storage."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from math import prod
from sys import getrefcount
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike

from shortrt.arrays import copying
from shortrt.arrays.advanced import advanced_key
from shortrt.arrays.copying_mapped import copy_if_idle, write_if_idle
from shortrt.arrays.derived import Derived
from shortrt.arrays.mapping import mapped
from shortrt.arrays.temporaries import OF_A_TEMPORARY
from shortrt.arrays.values import convert
from shortrt.dtypes import BITS, Array, DType, as_dtype, byte_count, describe
from shortrt.errors import ArgumentError
from shortrt.hal import copies, recording
from shortrt.hal.allocation import Allocation, allocate
from shortrt.hal.backend import Backend
from shortrt.hal.device import Device, backend_of
from shortrt.hal.events import completion, deadline_for
from shortrt.hal.recording import recorders
from shortrt.hal.spans import buffer_view, span
from shortrt.hal.storage import Storage
from shortrt.layout import Layout, bitcast_layout, extent, make_layout, splits_byte
from shortrt.layout.strided import IntsLike, as_ints

if TYPE_CHECKING:
    from shortrt.arrays.summary import Summary

MAX_RANK = 64  # NumPy's
_PACKED = frozenset(dtype for dtype, bits in BITS.items() if bits < 8)
_ATOMIC_BYTES = 500  # NumPy copies up to this many elements without letting go of the GIL
_new, _ndarray = object.__new__, np.ndarray


class DeviceArray(Derived):
    """An array on a device. Slicing it gives views, and reading it waits for the work that writes it.

    `DeviceArray(storage, shape, dtype)` lays a row-major array over the start of `storage`.

    >>> x = DeviceArray(Storage.allocate(1024), (4, 4), np.float32)
    >>> x[1].storage.offset, x[1].storage.nbytes
    (16, 16)
    """

    __slots__ = ("__weakref__", "_allocation", "_dtype", "_layout", "_memory", "_ref", "_start", "_storage", "_type")
    _allocation: Allocation
    _start: int  # the byte of the allocation that `_layout` counts from
    _layout: Layout
    _dtype: DType
    _storage: Storage | None  # made on first use
    _type: object  # what a call last found it to be, if it can be passed as it is,
    _ref: Any  # and then the buffer view to pass,
    _memory: Any  # and its buffer

    def __init__(self, storage: Storage, shape: IntsLike, dtype: DTypeLike) -> None:
        if not isinstance(storage, Storage):
            raise ArgumentError(f"DeviceArray() takes a Storage, but got {type(storage).__name__}. Use asarray().")
        self._layout, self._dtype = dense_layout(shape), as_dtype(dtype)
        if self.nbytes > storage._nbytes:
            raise ArgumentError(
                f"{describe(self._dtype, self.shape)} needs {self.nbytes} bytes, but the storage has {storage._nbytes}."
            )
        self._allocation, self._start, self._storage, self._type = storage._allocation, storage._offset, storage, None

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._layout._shape

    @property
    def dtype(self) -> DType:
        """NumPy's type of the elements."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._layout._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self._layout._shape)

    @property
    def nbytes(self) -> int:
        """The bytes of its elements, with 4-bit ones packed."""
        return byte_count(prod(self._layout._shape), self._dtype)

    @property
    def itemsize(self) -> int:
        """The bytes of one element in NumPy."""
        return self._dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis, as in NumPy. `layout` counts in elements."""
        return tuple(stride * self._dtype.itemsize for stride in self._layout.strides)

    @property
    def device(self) -> Device:
        """The device whose memory holds it."""
        device: Device = self._allocation.device.public
        return device

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements are one run of memory, in row-major order."""
        return self._layout.is_contiguous

    @property
    def storage(self) -> Storage:
        """For a view, the subspan from its lowest byte to its highest."""
        if self._storage is None:
            low, high = extent(self._layout)
            bits = BITS[self._dtype]
            first = low * bits >> 3
            nbytes = (high * bits + 7 >> 3) - first
            self._storage = cast("Storage", span(self._allocation, self._start + first, nbytes, Storage))
        return self._storage

    @property
    def layout(self) -> Layout:
        """Where the elements lie, counted from the start of `storage`."""
        layout, skipped = self._layout, (self.storage.offset - self._start) * 8 // BITS[self._dtype]
        if 0 in layout.shape:
            skipped = layout.offset
        return make_layout(layout.shape, layout.strides, layout.offset - skipped) if skipped else layout

    @property
    def buffer_view(self) -> Any:
        """The `iree.runtime.HalBufferView` of a contiguous array, once it is written. It has no barriers."""
        if not self.is_contiguous:
            raise ArgumentError(f"Only a contiguous array has a buffer view, not {self.layout}. Use .contiguous().")
        return buffer_view(self.wait().storage.subspan(0, self.nbytes), self.shape, self._dtype)

    def _region(self) -> copying.Region:
        storage = self.storage
        if storage.nbytes > self.nbytes and self._layout.is_contiguous:  # larger storage than it needs
            storage = storage.subspan(0, byte_count(extent(self.layout)[1], self._dtype))
        return copying.Region(storage, self.layout, self._dtype)

    def _with(self, layout: Layout) -> "DeviceArray":
        if self._dtype in _PACKED and splits_byte(layout, self._layout):
            raise ValueError(
                f"This view of {describe(self._dtype, self.shape)} would split a byte, which holds two elements.\n"
                "Start and stop the last axis at even positions, or index .numpy() instead."
            )
        view = _new(DeviceArray)
        view._allocation = self._allocation
        view._start = self._start
        view._layout = layout
        view._dtype = self._dtype
        view._storage = view._type = None
        return view

    def _blank(self, shape: IntsLike, dtype: DType) -> "DeviceArray":
        return fresh(self._allocation.device, shape, dtype, "astype()")

    def __getitem__(self, key: Any) -> "DeviceArray":
        try:
            view = self._with(self._layout[key])
        except IndexError:
            if (picking := advanced_key(key)) is None:
                raise
        else:
            # One element is a copy, as in NumPy, or else `x[0], x[1] = x[1], x[0]` would lose one.
            return view if view._layout._shape or _has_ellipsis(key) else view.copy()
        with self.map() as host:
            picked = host[picking]
        return uploaded(self._allocation.device, picked, "an index")

    def view(self, offsets: IntsLike, sizes: IntsLike | None = None) -> "DeviceArray":
        """The window of `sizes` at `offsets` on the leading axes. It keeps the rank and must be one run of memory.

        >>> zeros((4, 4), np.float32).view([1], [2]).shape
        (2, 4)
        """
        if sizes is None:
            raise ArgumentError("view() takes offsets and sizes. To change the dtype, use .bitcast(dtype).")
        starts, lengths, shape = as_ints(offsets, "offsets"), as_ints(sizes, "sizes"), self.shape
        if len(starts) != len(lengths) or len(starts) > len(shape):
            raise ValueError(
                f"view() needs as many offsets as sizes, at most {len(shape)}, but got {starts} and {lengths}."
            )
        window = self._layout.slice(starts + (0,) * (len(shape) - len(starts)), lengths + shape[len(starts) :])
        if not window.is_contiguous:
            axis = max(a for a in range(len(shape)) if not window[(0,) * a].is_contiguous)
            cut = next((a for a in range(axis + 1, len(shape)) if window.shape[a] != shape[a]), None)
            why = f"axis {axis} is strided" if cut is None else f"it takes part of axis {cut} from several rows"
            raise ValueError(
                f"view({list(starts)}, {list(lengths)}) of shape {shape} is not one run of memory: {why}.\n"
                "Index with slices for a strided view."
            )
        return self._with(window)

    def expand_dims(self, axis: IntsLike) -> "DeviceArray":
        """A view with new axes of length 1."""
        return self._with(self._layout.expand_dims(axis))

    def squeeze(self, axis: IntsLike | None = None) -> "DeviceArray":
        """A view without these axes of length 1, or without all such."""
        return self._with(self._layout.squeeze(axis))

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> "DeviceArray":
        """A view with another shape. Raises where NumPy would copy, unless `copy` is True."""
        wanted = shape[0] if len(shape) == 1 else shape
        if order == "F" or (order == "A" and self.T.is_contiguous and not self.is_contiguous):
            return self.T.reshape(as_ints(wanted, "shape")[::-1], copy=copy).T
        source = self.copy() if copy else self
        return source._with(source._layout.reshape(wanted))

    def transpose(self, *axes: Any) -> "DeviceArray":
        """A view with the axes in this order, or reversed."""
        return self._with(self._layout.transpose(*axes))

    @property
    def T(self) -> "DeviceArray":
        """A view with the axes reversed."""
        return self._with(self._layout.transpose())

    def broadcast_to(self, shape: IntsLike) -> "DeviceArray":
        """A view that repeats elements, and so cannot be written."""
        return self._with(self._layout.broadcast_to(shape))

    def bitcast(self, dtype: DTypeLike) -> "DeviceArray":
        """The same bytes as another dtype, as with `ndarray.view(dtype)`: another width rescales the last axis."""
        target, layout = as_dtype(dtype), self._layout
        skipped, odd = divmod(layout.offset * BITS[self._dtype], 8) if self.size else (0, 0)
        rebased = make_layout(layout.shape, layout.strides, odd // 4)
        layout = bitcast_layout(rebased, BITS[self._dtype], BITS[target])
        return wrap(self._allocation, self._start + skipped, layout, target)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator["DeviceArray"]:
        return map(self.__getitem__, range(len(self)))

    def numpy(self) -> Array:
        """Wait for the values, and return a copy that is independent of the device."""
        allocation, layout = self._allocation, self._layout
        values = allocation.values
        # A result that nothing else can reach is as good as a copy. Only `self` and this frame refer to its memory.
        is_alone = getrefcount(self) == OF_A_TEMPORARY and getrefcount(allocation) == OF_A_TEMPORARY + 1
        if values is not None and not (recorders or allocation.device.locks.held):  # noqa: SIM102 (two questions)
            if layout is allocation.layout and self._dtype is values.dtype:
                return values if is_alone else values.copy()
        dtype, device = self._dtype, allocation.device
        if device.is_cpu and dtype not in _PACKED and allocation.origin:
            if allocation.writer is not None or recorders:
                self.wait()
            if self._type and self._ref is allocation.view:  # all of a result
                at, nbytes = 0, allocation.nbytes
            else:
                at = self._start + layout._offset * dtype.itemsize
                nbytes = prod(layout._shape) * dtype.itemsize if layout.is_contiguous else 0
            if 0 < nbytes <= _ATOMIC_BYTES:
                memory = _ndarray(layout._shape, dtype, allocation.host_view(), at)
                # No other thread can run between this test and the end of the copy, so it needs no lock.
                if not device.locks.held and allocation.writer is None:
                    return memory.copy()
            elif nbytes:
                if is_alone and allocation.is_own and nbytes == allocation.nbytes and not allocation.shared:
                    return _ndarray(layout._shape, dtype, allocation.host_view())
                return _ndarray(layout._shape, dtype, copies.read_mapped(allocation, at, nbytes))
        recording.refuse_reading()
        if 0 in layout._shape:
            self.wait()
        return copying.read(self._region())

    def item(self, *index: Any) -> Any:
        """The only element, or the one at a flat or a full index, as a Python scalar."""
        if index:
            return self.numpy().item(*index)
        if self.size != 1:
            raise ValueError(f"can only convert an array of size 1 to a Python scalar, but the shape is {self.shape}")
        return self.numpy().item()

    def map(self, mode: Literal["r", "rw", "w"] = "r") -> AbstractContextManager[Array]:
        """`with x.map("rw") as a:` gives an ndarray: the memory itself where mappable, else a staged copy.

        With "w" the ndarray starts undefined, so write all of it. It must not be used after the block.
        """
        return mapped(self._region(), mode)

    def fill(self, value: Any) -> None:
        """Set every element to `value`, which must fit the dtype."""
        if not hasattr(value, "_stands_in") and np.ndim(value):
            raise ArgumentError(f"fill() takes one value, but got shape {np.shape(value)}. Use copy_from().")
        self.copy_from(value)

    def copy_from(self, src: Any) -> None:
        """Write `src` into this array: a DeviceArray, host data or a scalar, broadcast as in NumPy.

        Host values of another dtype are taken if each fits this one exactly.
        """
        if not recorders and type(src) is DeviceArray and copy_if_idle(self, src):
            return
        _require_dtype(self, src)
        if recorders and (recorder := recording.current()):
            recorder.write(self, src)
            return
        if isinstance(src, DeviceArray):
            src = src._fitted(self.shape)
        else:
            src = convert(src, self._dtype, "The value to write")
            if src.ndim and src.shape != self.shape:
                _broadcast(Layout(src.shape), self.shape)  # for its error
                src = src.reshape(src.shape[max(0, src.ndim - self.ndim) :])
            if write_if_idle(self, src):
                return
        if isinstance(src, DeviceArray) and src.device is not self.device:
            src = src.numpy()
        target = self._region()
        if self._allocation.writer and self.is_contiguous and getattr(src, "_allocation", None) is not self._allocation:
            copies.forgive(target.storage)
        if isinstance(src, DeviceArray):
            copying.copy(target, src._region())
        else:
            copying.write(target, src)

    def _fitted(self, shape: tuple[int, ...]) -> "DeviceArray":
        if shape == self._layout.shape:
            return self
        return wrap(self._allocation, self._start, _broadcast(self._layout, shape), self._dtype)

    def __setitem__(self, key: Any, src: Any) -> None:
        try:
            target = self._with(self._layout[key])
        except IndexError:
            if (picking := advanced_key(key)) is None:
                raise
        else:
            target.copy_from(src)
            return
        _require_dtype(self, src)
        values = convert(src, self._dtype, "The value to write")
        with self.map("rw") as host:
            host[picking] = values

    def copy(self, order: str = "C") -> "DeviceArray":
        """A contiguous copy on the same device. With the order "F", it is its transpose that is contiguous."""
        if order == "F":
            return self.T.copy().T
        copy = fresh(self._allocation.device, self.shape, self._dtype, "copy()")
        copy.copy_from(self)
        return copy

    def contiguous(self) -> "DeviceArray":
        """This array if it is contiguous, else a contiguous copy."""
        return self if self.is_contiguous else self.copy()

    def to(self, device: Device | str) -> "DeviceArray":
        """This array if it is on `device`, else a contiguous copy there, made through the host."""
        target = backend_of(device)
        if target is self._allocation.device:
            return self
        copy = fresh(target, self.shape, self._dtype, "to()")
        copy.copy_from(self)
        return copy

    def to_device(self, device: Device | str, /) -> "DeviceArray":
        """`to`, by NumPy's name. "cpu" is any device that works on host memory."""
        return self.to((self.device if self._allocation.device.is_cpu else "local-task") if device == "cpu" else device)

    def wait(self, timeout: float | None = None) -> "DeviceArray":
        """Wait until the values are written. Raises `TimeoutError` after `timeout` seconds."""
        if recorders:
            recording.refuse_reading()
        if (writer := self._allocation.writer) is not None:
            self._allocation.device.locks.check_usable()
            writer.wait(deadline_for(timeout))
            writer.check()
        return self

    def __await__(self) -> Generator[Any, None, "DeviceArray"]:
        while (writer := self._allocation.writer) is not None and not writer.done:
            self._allocation.device.locks.check_usable()
            yield from completion([writer])
        return self.wait()

    def summary(self) -> "Summary":
        """The minimum, maximum, mean and standard deviation, and the counts of NaNs, infinities and zeros."""
        from shortrt.arrays.summary import summarize

        return summarize(self)

    def __repr__(self) -> str:
        if not self._allocation.origin:
            return f"DeviceArray({describe(self._dtype, self.shape)}, a stand-in from record())"
        from shortrt.arrays.printing import describe as print_array

        return print_array(self)

    def _repr_html_(self) -> str:
        from shortrt.arrays.notebook import to_html

        return to_html(self)

    def __copy__(self) -> "DeviceArray":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "DeviceArray":
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return from_host, (self.device, self.numpy(), "unpickling")


def _require_dtype(target: DeviceArray, src: Any) -> None:
    if isinstance(src, DeviceArray) and src._dtype != target._dtype:
        raise ArgumentError(
            f"Cannot copy {describe(src._dtype, src.shape)} into {describe(target._dtype, target.shape)}.\n"
            "Convert it with .astype(dtype)."
        )


def _has_ellipsis(key: Any) -> bool:
    return any(item is ... for item in (key if isinstance(key, tuple) else (key,)))


def _broadcast(layout: Layout, shape: Sequence[int]) -> Layout:
    """As in NumPy's assignment, the source may have extra leading axes of size 1."""
    extra = len(layout.shape) - len(shape)
    if extra > 0 and set(layout.shape[:extra]) == {1}:
        layout = layout[(0,) * extra]
    return layout if layout.shape == shape else layout.broadcast_to(shape)


def dense_layout(shape: IntsLike) -> Layout:
    layout = Layout(shape)
    if len(layout.shape) > MAX_RANK:
        raise ArgumentError(f"An array has at most {MAX_RANK} axes, but this one would have {len(layout.shape)}.")
    if max(layout.shape, default=0) >> 63:
        raise ArgumentError(f"An axis has fewer than 2**63 elements, but the shape is {layout.shape}.")
    return layout


@lru_cache(maxsize=1024)
def dense(shape: tuple[int, ...], dtype: DType) -> tuple[Layout, int]:
    return dense_layout(shape), byte_count(prod(shape), dtype)


def wrap(allocation: Allocation, start: int, layout: Layout, dtype: DType) -> DeviceArray:
    array = _new(DeviceArray)
    array._allocation, array._start, array._layout, array._dtype = allocation, start, layout, dtype
    array._storage = array._type = None
    return array


def fresh(device: Backend, shape: IntsLike, dtype: DType, origin: str, host: bool = False) -> DeviceArray:
    """A new, uninitialised array, or a stand-in for one while recording."""
    layout, nbytes = dense(as_ints(shape, "shape"), dtype)
    if recorders and (recorder := recording.current()):
        stand_in: DeviceArray = recorder.allocate(device, layout.shape, dtype)
        return stand_in
    return wrap(allocate(device, nbytes, origin, host), 0, layout, dtype)


def from_host(device: Device, data: Array, origin: str) -> DeviceArray:
    """What a pickle calls."""
    return uploaded(backend_of(device), data, origin)


def uploaded(device: Backend, data: Array, origin: str) -> DeviceArray:
    """A copy of `data` on `device`."""
    dtype = as_dtype(data.dtype)
    array = fresh(device, data.shape, dtype, origin)
    if device.is_cpu and not recorders and dtype not in _PACKED:  # nobody else knows of it yet, so it needs no lock
        np.ndarray(data.shape, dtype, array._allocation.host_bytes())[...] = data
    else:
        array.copy_from(data.astype(dtype, copy=False))
    return array
