"""Going through an array a piece at a time, so that memory stays flat."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shortrt.dtypes import Array

CHUNK = 1 << 18  # elements; a multiple of every block size that a file format uses


def flat_chunks(x: Any, limit: int = CHUNK) -> Iterator[Array]:
    """The elements of a DeviceArray or an ndarray in C order, as flat ndarrays of at most `limit` elements."""
    if x.size <= limit:
        if x.size:
            yield np.asarray(x).reshape(-1)
    elif x.ndim > 1 and getattr(x, "is_contiguous", False):  # a row of 4-bit elements may end inside a byte
        yield from flat_chunks(x.reshape(-1), limit)
    elif (rows := limit // (x.size // x.shape[0])) > 0:
        for start in range(0, x.shape[0], rows):
            yield np.asarray(x[start : start + rows]).reshape(-1)
    else:
        for row in range(x.shape[0]):
            yield from flat_chunks(x[row], limit)
