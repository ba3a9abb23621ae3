"""The packer: from the rows of a matrix to panels, on the host."""

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.weights.types import GROUP, WeightType

_LOW_HALVES = 0x0F0F0F0F


def into_panels(weights: Array, width: int) -> Array:
    """Cut [..., depth, columns] into panels of `width` columns: [..., panels, depth, width]."""
    lacking = -weights.shape[-1] % width
    padded = np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, lacking)]) if lacking else weights
    return padded.reshape(*weights.shape[:-1], -1, width).swapaxes(-2, -3)


def pack(kind: WeightType, rows: Array, lanes: int) -> Array:
    """The bytes of the panels for rows of a float type's numbers, or of a quantised type's bytes."""
    rows = np.pad(rows, [(0, -len(rows) % lanes), (0, -rows.shape[1] % kind.block if kind.element else 0)])
    panels = len(rows) // lanes

    def across(field: Array, unit: type, parts: int = 1) -> Array:
        """Bytes [panel, part, byte] for a field of all the rows, with each unit stored for a panel's rows in turn."""
        units: Array = np.ascontiguousarray(field).view(unit).reshape(panels, lanes, -1)
        return np.ascontiguousarray(units.swapaxes(1, 2)).view(np.uint8).reshape(panels, parts, -1)

    if kind.split is None:
        return across(rows, np.uint16 if kind.element == "f16" else np.uint32).reshape(-1)
    head, levels, factors = kind.split(rows.reshape(-1, kind.stored))
    blocks = rows.shape[1] // kind.stored  # in a row
    groups = across(_words(levels, kind.bits), np.uint32, blocks * kind.groups)
    if factors is not None:
        groups = np.concatenate([across(factors, np.uint8, blocks * kind.groups), groups], 2)
    return np.concatenate([across(head, np.uint16, blocks), groups.reshape(panels, blocks, -1)], 2).reshape(-1)


def _words(levels: Array, bits: int) -> Array:
    """[group, word]. Below 8 bits, four words hold the low four bits of the levels, and the next ones the rest."""
    words: Array = np.ascontiguousarray(levels).view(np.uint32).reshape(-1, GROUP // 4)
    if bits == 8:
        return words
    if bits == 4:
        return np.asarray(words[:, :4] | words[:, 4:] << 4)
    low, extra = words[:, :4] & _LOW_HALVES | (words[:, 4:] & _LOW_HALVES) << 4, bits - 4
    high = (words >> 4 & _LOW_HALVES).reshape(len(words), extra, -1) << np.arange(0, 8, extra, dtype=np.uint32)
    return np.concatenate([low, high.sum(2, np.uint32)], 1)
