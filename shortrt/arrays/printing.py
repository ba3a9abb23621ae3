"""The repr of a DeviceArray, which reads only the elements that it prints."""

import math
import textwrap
from typing import Any

import numpy as np

from shortrt import dtypes
from shortrt.dtypes import BITS, Array
from shortrt.errors import Error
from shortrt.hal.copies import copy_runs, download
from shortrt.hal.storage import Storage

_MOST_ELEMENTS = 1 << 14  # NumPy never shortens a short axis, so an array with many of them would print in full


def describe(x: Any) -> str:
    """The array's facts on one line, then its values as NumPy would print them."""
    head = ", ".join(f"{name}={value}" for name, value in facts(x).items())
    try:
        values = _values(x)
    except Error as error:
        values = f"<failed: {error}>"
    return f"DeviceArray({head},\n{textwrap.indent(values, '  ')})"


def facts(x: Any) -> dict[str, str]:
    """What is known of an array without reading it."""
    storage = x.storage
    return {
        "shape": str(x.shape),
        "dtype": x.dtype.name,
        "device": x.device.uri,
        **({} if x.is_contiguous else {"strides": str(x.layout.strides)}),
        "memory_type": storage.memory_type,
        "usage": storage.usage,
        "access": storage.access,
    }


def _values(x: Any) -> str:
    x.wait()
    options = np.get_printoptions()
    shorten, edge = x.size > options["threshold"], options["edgeitems"]
    # One element stands in for those that NumPy replaces with "...".
    picks = [np.r_[:edge, 0, n - edge : n] if shorten and n > 2 * edge else n for n in x.shape]
    if not x.size:
        return "[]"
    if shorten and math.prod(np.size(pick) if np.ndim(pick) else int(pick) for pick in picks) > _MOST_ELEMENTS:
        return "[...]"
    indices: tuple[Array, ...] = np.ix_(*(pick if np.ndim(pick) else np.arange(pick) for pick in picks))
    storage, layout, _ = x._region()
    offsets = sum((i * stride for i, stride in zip(indices, layout.strides, strict=True)), np.array(layout.offset))
    shown = _gather(storage, np.asarray(offsets), x.dtype)
    if shown.dtype.isbuiltin == 2:  # NumPy aligns and rounds only its own types
        shown = shown.astype(np.float32 if dtypes.kind(x.dtype) == "f" else np.int8)
    return np.array2string(shown, separator=", ", threshold=0 if shorten else shown.size)


def _gather(storage: Storage, offsets: Array, dtype: dtypes.DType) -> Array:
    """The elements at `offsets`, fetched by plain copies: a kernel would have to be compiled first."""
    packed, width = BITS[dtype] == 4, dtype.itemsize
    wanted, places = np.unique(offsets.reshape(-1) // 2 if packed else offsets.reshape(-1), return_inverse=True)
    starts = np.flatnonzero(np.diff(wanted, prepend=-2) != 1)
    runs = np.stack([starts, wanted[starts], np.diff(starts, append=wanted.size)], axis=1) * width
    if len(runs) == 1:
        data = download(storage.subspan(int(runs[0, 1]), int(runs[0, 2])))
    else:
        gathered = Storage.allocate(wanted.size * width, device=storage.device, host=True)
        copy_runs(gathered, storage, [(to, at, nbytes) for to, at, nbytes in runs.tolist()])
        data = download(gathered)
    if packed:
        data, places = dtypes.unpack_nibbles(data, 2 * data.size, dtype), 2 * places + offsets.reshape(-1) % 2
    return data.view(dtype)[places].reshape(offsets.shape)
