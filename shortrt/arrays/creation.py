"""Making arrays."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shortrt.arrays.array import DeviceArray, fresh, uploaded, wrap
from shortrt.arrays.gpu_interop import GpuTensor
from shortrt.arrays.interop import host_tensor
from shortrt.arrays.values import as_numbers, convert
from shortrt.dtypes import BITS, Array, DType, as_dtype
from shortrt.errors import ArgumentError
from shortrt.hal import gpu_sharing
from shortrt.hal.allocation import share
from shortrt.hal.backend import Backend
from shortrt.hal.device import Device, backend_of
from shortrt.layout import Layout, extent
from shortrt.layout.strided import IntsLike


def empty(
    shape: IntsLike, dtype: DTypeLike = np.float64, *, device: Device | str | None = None, host: bool = False
) -> DeviceArray:
    """An uninitialised array. With `host`, it lies in mappable host memory that the device can reach.

    >>> empty((2, 3), np.int8).nbytes
    6
    """
    return fresh(backend_of(device), shape, as_dtype(dtype), "empty()", host)


def zeros(shape: IntsLike, dtype: DTypeLike = np.float64, *, device: Device | str | None = None) -> DeviceArray:
    """An array of zeros.

    >>> zeros((2, 3), np.float32, device="local-sync").shape
    (2, 3)
    """
    array = fresh(backend_of(device), shape, as_dtype(dtype), "zeros()")
    array.copy_from(np.zeros((), array.dtype)[()])
    return array


def full(
    shape: IntsLike, fill_value: Any, dtype: DTypeLike | None = None, *, device: Device | str | None = None
) -> DeviceArray:
    """An array of `fill_value`, which must fit `dtype`. Without one, it has the dtype that NumPy would give it.

    >>> full(2, 7).tolist()
    [7, 7]
    """
    if dtype is None:
        dtype = fill_value.dtype if hasattr(fill_value, "_stands_in") else as_numbers(fill_value, "fill_value").dtype
    array = fresh(backend_of(device), shape, as_dtype(dtype), "full()")
    array.copy_from(fill_value)
    return array


def asarray(
    obj: Any, dtype: DTypeLike | None = None, *, device: Device | str | None = None, copy: bool | None = None
) -> DeviceArray:
    """`obj` as an array on `device`. A DeviceArray that already fits is returned as it is, unless `copy` is True.

    Host data is copied. So is another library's tensor on a GPU. With `copy=False` the device that has the memory
    shares it instead, and any other raises.
    `dtype` converts an array as `astype` does, while Python numbers must fit it.

    >>> asarray([1, 2, 3], np.int32).numpy()
    array([1, 2, 3], dtype=int32)
    """
    wanted = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, DeviceArray):
        target = obj._allocation.device if device is None else backend_of(device)
        if wanted is None or wanted == obj.dtype:
            if target.public is obj.device:
                return obj.copy() if copy else obj
            if copy is not False:
                return obj.to(target.public)
        if copy is False:
            raise ArgumentError("asarray(): another dtype or device needs a copy, but copy=False. Leave copy out.")
    else:
        target = backend_of(device)
        if not target.is_cpu and gpu_sharing.lies_on(obj, target):
            return _from_gpu(obj, wanted, target, copy)
    if hasattr(obj, "_stands_in"):
        return full(np.shape(obj.example), obj, wanted, device=target.public)
    literal = isinstance(obj, int | float | complex | list | tuple | range)
    if copy is False:
        if literal:
            raise ArgumentError(f"asarray(): a {type(obj).__name__} has no memory to share. Leave copy out.")
        return shared(as_numbers(obj, "asarray(): the data"), wanted, target)
    if literal and wanted is not None:
        return uploaded(target, convert(obj, wanted, "asarray(): the data"), "asarray()")
    data = as_numbers(obj, "asarray(): the data")
    return uploaded(target, data if wanted is None else data.astype(wanted, copy=False), "asarray()")


def from_dlpack(x: Any, /, *, device: Device | str | None = None, copy: bool | None = None) -> DeviceArray:
    """An array from any object that has `__dlpack__`. The device that has its memory shares it, unless `copy` is True.

    By default, a tensor on a GPU of CUDA's or HIP's stays there.

    >>> from_dlpack(np.arange(6)[::2]).numpy()
    array([0, 2, 4])
    """
    if isinstance(x, DeviceArray):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise ArgumentError(f"from_dlpack(): a {type(x).__name__} has no __dlpack__. Use asarray().")
    target = (device is None and gpu_sharing.gpu_of(x)) or backend_of(device)
    if gpu_sharing.lies_on(x, target):
        array = shared_on_gpu(x, target)
        return array.copy() if copy else array
    data = host_tensor(x, copy)
    if copy or (copy is None and _why_not_shared(data, None, target)):
        return uploaded(target, data, "from_dlpack()")
    return shared(data, None, target)


def _from_gpu(tensor: Any, dtype: DType | None, device: Backend, copy: bool | None) -> DeviceArray:
    array = shared_on_gpu(tensor, device) if copy is False else borrowed(tensor, device)
    if dtype is None or dtype == array.dtype:
        return array if copy is False else array.copy()
    if copy is False:
        raise ArgumentError("asarray(): another dtype needs a copy, but copy=False. Leave copy out.")
    converted: DeviceArray = array.astype(dtype)
    return converted


def shared_on_gpu(tensor: Any, device: Backend) -> DeviceArray:
    """An array on the memory of another library's tensor on this GPU, which it keeps alive."""
    given = GpuTensor(tensor, device)
    dtype = as_dtype(given.dtype)
    if 0 in given.shape:
        return fresh(device, given.shape, dtype, "from_dlpack()")
    low, high = extent(Layout(given.shape, given.strides))
    address, nbytes = given.address + low * dtype.itemsize, (high - low) * dtype.itemsize
    allocation, start = gpu_sharing.imported(device, given, address, nbytes)
    allocation.read_only = given.is_read_only
    return wrap(allocation, start, Layout(given.shape, given.strides, -low), dtype)


def borrowed(tensor: Any, device: Backend) -> DeviceArray:
    """The same, to be read once and at once. That waits for the work that computes the tensor, and for no other."""
    array = shared_on_gpu(tensor.detach() if getattr(tensor, "requires_grad", False) else tensor, device)
    array._allocation.has_other_streams = False
    return array


def _why_not_shared(data: Array, dtype: DType | None, device: Backend) -> str | None:
    native = as_dtype(data.dtype)
    if not device.is_cpu:
        return f"{device} does not work on host memory"
    if data.dtype != (native if dtype is None else dtype):
        return f"its dtype is {data.dtype}, not {native if dtype is None else dtype}"
    if BITS[native] < 8:
        return "a device packs 4-bit elements, and NumPy does not"
    if any(stride % data.itemsize for stride, size in zip(data.strides, data.shape, strict=True) if size > 1):
        return "its strides are not whole elements"
    return None


def shared(data: Array, dtype: DType | None, device: Backend) -> DeviceArray:
    """An array on the memory of `data`, which it keeps alive."""
    if problem := _why_not_shared(data, dtype, device):
        raise ArgumentError(f"This array cannot be shared, since {problem}.\nLeave copy=False out.")
    if not data.size:
        return uploaded(device, data, "asarray()")
    strides = [stride // data.itemsize for stride in data.strides]
    low, high = extent(Layout(data.shape, strides))
    address = data.__array_interface__["data"][0] + low * data.itemsize
    allocation, start = share(device, data, address, (high - low) * data.itemsize)
    return wrap(allocation, start, Layout(data.shape, strides, -low), as_dtype(data.dtype))
