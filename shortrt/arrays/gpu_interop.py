"""DLPack for the memory of CUDA and HIP.

NumPy makes and takes the capsules, since its deleters are native code that is safe on any thread. It is told that the
memory is the host's. The ndarrays here therefore only describe memory: to read one would crash.
"""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from shortrt.arrays.copying import Region
from shortrt.arrays.interop import Import, capsule_of, is_numpy, refusal_to_take
from shortrt.dtypes import BITS, Array
from shortrt.hal import capsules, copies, gpu_sharing, recording
from shortrt.hal.allocation import Allocation
from shortrt.hal.backend import Backend
from shortrt.layout import is_broadcast


def place_of(allocation: Allocation) -> tuple[int, int]:
    """The device that an export lies on, unless the host is asked for."""
    return (not allocation.mappable and gpu_sharing.dlpack_device(allocation.device)) or capsules.CPU


def stays_on_gpu(x: Region, request: Mapping[str, Any]) -> bool:
    place = place_of(x.storage._allocation)
    if place == capsules.CPU or BITS[x.dtype] < 8:
        return False
    wanted = request.get("dl_device")
    if wanted is None:
        return "stream" in request or not is_numpy(request)
    if tuple(wanted) not in (place, capsules.CPU):
        device = x.storage._allocation.device
        raise BufferError(f"An array on {device} cannot be exported to DLPack's device {wanted}. Move it with .to().")
    return tuple(wanted) != capsules.CPU


def gpu_capsule(x: Region, request: Mapping[str, Any], make_copy: Callable[[], Region]) -> Any:
    """Its values are complete when this returns, so they are ready for whichever stream is named."""
    recording.refuse_reading()
    device, stream, copy = x.storage._allocation.device, request.get("stream"), request.get("copy")
    if stream is not None and (not isinstance(stream, int) or stream < -1 or stream in device.needs.invalid_streams):
        raise ValueError(f"DLPack has no stream {stream!r} on {device}. Give a stream's handle, or None.")
    is_reversed = min(x.layout.strides, default=0) < 0  # which aborts PyTorch
    if is_reversed and copy is not None and not copy:
        raise BufferError("A reversed view cannot be shared with this library. Allow a copy.")
    if is_copied := bool(copy or is_reversed):
        x = make_copy()
    allocation = x.storage._allocation
    with copies.host_access(*(([x.storage], []) if allocation.read_only else ([], [x.storage]))):
        gpu_sharing.export(allocation)
    capsule = capsule_of(_described(x), {"max_version": request.get("max_version")})
    capsules.tensor_in(capsule).device = place_of(allocation)
    if is_copied:
        capsules.mark_as_copied(capsule)
    return capsule


def _described(x: Region) -> Array:
    """An ndarray that keeps the memory alive."""
    allocation, layout, width = x.storage._allocation, x.layout, x.dtype.itemsize
    first = allocation.address() + x.storage.offset + layout.offset * width
    interface = {
        "version": 3,
        "data": (first, allocation.read_only or is_broadcast(layout)),
        "shape": layout.shape,
        "strides": tuple(stride * width for stride in layout.strides),
        "typestr": f"V{width}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, allocation=allocation)).view(x.dtype)


class _GpuImport(Import):
    def __init__(self, source: Any, stream: int) -> None:
        super().__init__(source)
        self._stream = stream

    def __dlpack__(self, **request: Any) -> Any:
        capsule = super().__dlpack__(**request, stream=self._stream)
        self.tensor = capsules.tensor_in(capsule)
        self.tensor.device = capsules.CPU
        return capsule


class GpuTensor:
    """Another library's tensor on a GPU, which this keeps alive. The work that was queued to write it has ended."""

    def __init__(self, tensor: Any, device: Backend) -> None:
        # Its library has the default stream follow the one that computes it.
        source: Any = _GpuImport(tensor, device.needs.default_stream)
        try:
            self._described = data = np.from_dlpack(source)
        except (BufferError, RuntimeError, TypeError) as error:
            raise refusal_to_take(tensor, error) from None
        source.tensor.device = gpu_sharing.dlpack_device(device)  # as its deleter expects
        device.wait_for_streams(only_default=True)
        self.dtype = data.dtype if source.dtype is None else source.dtype
        self.shape, self.strides = data.shape, [stride // data.itemsize for stride in data.strides]
        self.address: int = data.__array_interface__["data"][0]
        self.is_read_only = not data.flags.writeable
