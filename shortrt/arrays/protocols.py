"""How NumPy and Python see a DeviceArray: they compute on the host, on a copy."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from shortrt.arrays.copying import Region
from shortrt.arrays.gpu_interop import gpu_capsule, place_of, stays_on_gpu
from shortrt.arrays.interop import exposed, footprints, to_dlpack
from shortrt.dtypes import Array
from shortrt.hal.allocation import Allocation

_WRITE_FIRST_ARGUMENT = (np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal)
_READ_NO_VALUES = (np.shape, np.ndim, np.size, np.shares_memory, np.may_share_memory)


class HostProtocols(NDArrayOperatorsMixin):
    """The base of DeviceArray that gives it operators, NumPy's functions and DLPack."""

    __slots__ = ()

    # DeviceArray has these.
    _allocation: Allocation
    copy: Callable[[], Any]
    numpy: Callable[[], Array]
    item: Callable[..., Any]
    copy_from: Callable[[Any], None]
    _region: Callable[[], Region]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            return np.asarray(exposed(self._region(), ValueError), dtype, copy=False)
        return self.numpy() if dtype is None else np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return on_host(getattr(ufunc, method), inputs, options, writes_first=method == "at")

    def __array_function__(self, function: Any, types: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if function in _READ_NO_VALUES:
            return function(*_footprints(inputs), **dict(zip(options, _footprints(options.values()), strict=True)))
        return on_host(function, inputs, options, writes_first=function in _WRITE_FIRST_ARGUMENT)

    def __dlpack__(self, **request: Any) -> Any:
        """Export the memory itself, or from Vulkan a copy on the host. The keywords are the protocol's."""
        region = self._region()
        if not region.storage.mappable and stays_on_gpu(region, request):
            return gpu_capsule(region, request, lambda: self.copy()._region())
        return to_dlpack(region, request)

    def __dlpack_device__(self) -> tuple[int, int]:
        return place_of(self._allocation)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec else str(self)

    def __contains__(self, value: Any) -> bool:
        return value in self.numpy()


def _footprints(values: Iterable[Any]) -> list[Any]:
    return footprints([value._region() if isinstance(value, HostProtocols) else value for value in values])


def on_host(function: Any, inputs: tuple[Any, ...], options: dict[str, Any], writes_first: bool) -> Any:
    """Call a NumPy function on copies, and write back those that it is meant to change."""
    copies: list[tuple[HostProtocols, Array, bool]] = []

    def to_host(value: Any, written: bool) -> Any:
        if type(value) in (list, tuple):
            return type(value)(to_host(item, written) for item in value)
        if not isinstance(value, HostProtocols):
            return value
        copy = value.numpy()
        copy.flags.writeable = written  # any other write would be lost, so it has to raise
        copies.append((value, copy, written))
        return copy

    def to_user(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return getattr(type(value), "_make", type(value))(map(to_user, value))
        return next((array for array, copy, written in copies if written and value is copy), value)

    result = function(
        *(to_host(value, writes_first and at == 0) for at, value in enumerate(inputs)),
        **{name: to_host(value, name == "out") for name, value in options.items()},
    )
    for array, copy, written in copies:
        if written:
            array.copy_from(copy)
    return to_user(result)
