"""NumPy's indexing by lists, arrays and masks. It runs on the host, and on a CPU touches only what it names."""

from typing import Any

import numpy as np

from shortrt.arrays.values import as_ndarray


def advanced_key(key: Any) -> tuple[Any, ...] | None:
    """The key with its arrays on the host, or None if it has nothing but basic indices."""
    items = key if isinstance(key, tuple) else (key,)
    if not any(map(_is_advanced, items)):
        return None
    return tuple(as_ndarray(item) if hasattr(item, "shape") else item for item in items)


def _is_advanced(item: Any) -> bool:
    is_mask = isinstance(item, bool) or str(getattr(item, "dtype", "")).endswith("bool")
    return is_mask or isinstance(item, list | tuple | range) or (hasattr(item, "shape") and np.ndim(item) > 0)
