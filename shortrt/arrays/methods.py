"""ndarray's other methods and attributes. Those that read compute on the host, and the rest say what to write."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from shortrt.arrays.protocols import HostProtocols, on_host


def _reading(name: str) -> Callable[..., Any]:
    def method(self: HostProtocols, *args: Any, **options: Any) -> Any:
        result = on_host(getattr(np.ndarray, name), (self, *args), options, writes_first=False)
        return result.copy() if isinstance(result, np.ndarray) and not result.flags.writeable else result

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"As `numpy.ndarray.{name}`. It waits for the values, and its result is on the host."
    return method


_INSTEAD = {
    "base": "x.storage is its memory, and np.shares_memory(x, y) tells whether two arrays overlap",
    "ctypes": "Use `with x.map() as a:` and a.ctypes",
    "data": "Use `with x.map() as a:` and a.data, or x.tobytes()",
    "flags": "Use x.is_contiguous, or x.numpy().flags",
    "partition": "Write x[...] = np.partition(x, kth)",
    "put": "Write np.put(x, indices, values)",
    "resize": "Write x = shortrt.asarray(np.resize(x, shape), device=x.device)",
    "setfield": 'Use `with x.map("rw") as a:` and a.setfield',
    "setflags": "A DeviceArray has no flags to set. Use x.numpy().setflags",
    "sort": "Write x[...] = np.sort(x)",
}


class HostMethods(HostProtocols):
    """The base of DeviceArray that gives it these."""

    __slots__ = ()

    all, any, argmax, argmin, argpartition, argsort = map(
        _reading, ("all", "any", "argmax", "argmin", "argpartition", "argsort")
    )
    byteswap, choose, clip, compress, conj = map(_reading, ("byteswap", "choose", "clip", "compress", "conj"))
    conjugate, cumprod, cumsum, dot, dump, dumps = map(
        _reading, ("conjugate", "cumprod", "cumsum", "dot", "dump", "dumps")
    )
    flatten, getfield, max, mean, min, nonzero = map(_reading, ("flatten", "getfield", "max", "mean", "min", "nonzero"))
    prod, repeat, round, searchsorted, std, sum = map(
        _reading, ("prod", "repeat", "round", "searchsorted", "std", "sum")
    )
    take, tobytes, tofile, tolist, trace, var = map(_reading, ("take", "tobytes", "tofile", "tolist", "trace", "var"))

    @property
    def flat(self) -> Any:
        """An iterator over a copy of the elements, which cannot be written."""
        (copy := self.numpy()).flags.writeable = False
        return copy.flat

    def __index__(self) -> int:
        return self.numpy().__index__()


def _refused(name: str) -> property:
    def refuse(self: object) -> NoReturn:
        raise AttributeError(f"A DeviceArray has no {name!r}.\n{_INSTEAD[name]}.")

    return property(refuse, doc="@private")


for _name in _INSTEAD:
    setattr(HostMethods, _name, _refused(_name))
