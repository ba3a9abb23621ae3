"""The packer: from the rows of a matrix to panels, on the host."""

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language.pointers import WIDTHS
from shortrt.kernels.weights.blocks import Fields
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
    if kind.split is None:
        return _across(rows, 2 if kind.element == "f16" else 4, len(rows) // lanes, lanes).reshape(-1)
    return pack_fields(kind, kind.split(rows.reshape(-1, kind.stored)), len(rows) // lanes, lanes)


def pack_fields(kind: WeightType, fields: Fields, panels: int, lanes: int) -> Array:
    """The same for the blocks of `panels * lanes` rows, once they have been taken apart."""
    blocks = fields.levels.size // (panels * lanes * kind.block)  # in a row

    def joined(parts: int, *given: tuple[Array | None, int]) -> Array:
        """[panel, block, byte], with the fields in turn in each of a row's `parts`. Each has its unit's bytes."""
        each = [_across(x, unit, panels, lanes).reshape(panels, parts, -1) for x, unit in given if x is not None]
        return np.concatenate(each, 2).reshape(panels, blocks, -1)

    head = joined(blocks, (fields.head, WIDTHS[kind.scale_type]), (fields.zeros, WIDTHS.get(kind.zero_type, 0)))
    groups = joined(blocks * kind.groups, (fields.factors, 1), (_words(fields.levels, kind.bits), 4))
    return np.concatenate([head, groups], 2).reshape(-1)


def _across(field: Array, unit: int, panels: int, lanes: int) -> Array:
    """The bytes of a field of all the rows, with each `unit` of them stored for a panel's rows in turn."""
    units: Array = np.ascontiguousarray(field).view(f"u{unit}").reshape(panels, lanes, -1)
    return np.ascontiguousarray(units.swapaxes(1, 2)).view(np.uint8)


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
