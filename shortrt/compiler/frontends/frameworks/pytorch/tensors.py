"""Tensors as ndarrays and back, for every element type."""

from typing import Any

import numpy as np
import torch

from shortrt.dtypes import BY_NAME, Array


def to_numpy(tensor: Any) -> Array:
    """On the tensor's own memory where that is contiguous."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    dtype = BY_NAME[str(tensor.dtype).removeprefix("torch.")]
    if not flat.numel():
        return np.empty(tuple(tensor.shape), dtype)
    array: Array = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    return array.view(dtype).reshape(tuple(tensor.shape))


def to_tensor(array: Array) -> Any:
    """A copy."""
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    to_numpy(tensor)[...] = array
    return tensor
