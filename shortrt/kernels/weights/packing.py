"""The packer: from the rows of a matrix to panels, on the host."""

from functools import reduce
from operator import or_

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language.pointers import WIDTHS
from shortrt.kernels.weights.blocks import Fields
from shortrt.kernels.weights.types import GROUP, PANEL, WeightType

EACH_BYTE = 0x01010101


def into_panels(weights: Array, width: int) -> Array:
    """Cut [..., depth, columns] into panels of `width` columns: [..., panels, depth, width]."""
    lacking = -weights.shape[-1] % width
    padded = np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, lacking)]) if lacking else weights
    return padded.reshape(*weights.shape[:-1], -1, width).swapaxes(-2, -3)


def pack(kind: WeightType, rows: Array) -> Array:
    """The bytes of the panels for rows of a float type's numbers, or of a quantised type's bytes."""
    rows = np.pad(rows, [(0, -len(rows) % PANEL), (0, -rows.shape[1] % kind.block if kind.element else 0)])
    if kind.split is None:
        return _across(rows, 2 if kind.element == "f16" else 4, len(rows) // PANEL).reshape(-1)
    return pack_fields(kind, kind.split(rows.reshape(-1, kind.stored)), len(rows) // PANEL)


def pack_fields(kind: WeightType, fields: Fields, panels: int) -> Array:
    """The same for the blocks of some panels' rows, once they have been taken apart."""
    blocks = fields.levels.size // (panels * PANEL * kind.block)  # in a row

    def joined(parts: int, *given: tuple[Array | None, int]) -> Array:
        """[panel, block, byte], with the fields in turn in each of a row's `parts`. Each has its unit's bytes."""
        each = [_across(x, unit, panels).reshape(panels, parts, -1) for x, unit in given if x is not None]
        return np.concatenate(each, 2).reshape(panels, blocks, -1)

    head = joined(blocks, (fields.head, WIDTHS[kind.scale_type]), (fields.zeros, WIDTHS.get(kind.zero_type, 0)))
    groups = joined(blocks * kind.groups, (fields.factors, 1), (_words(fields.levels, kind), 4))
    return np.concatenate([head, groups], 2).reshape(-1)


def _across(field: Array, unit: int, panels: int) -> Array:
    """The bytes of a field of all the rows, with each `unit` of them stored for a panel's rows in turn."""
    units: Array = np.ascontiguousarray(field).view(f"u{unit}").reshape(panels, PANEL, -1)
    return np.ascontiguousarray(units.swapaxes(1, 2)).view(np.uint8)


def _words(levels: Array, kind: WeightType) -> Array:
    """[group, word]: the low bits of the levels, and then any others."""
    words: Array = np.ascontiguousarray(levels).view(np.uint32).reshape(-1, GROUP // 4)
    low = _narrowed(words, kind.low_bits)
    if kind.bits == kind.low_bits:
        return low
    return np.concatenate([low, _narrowed(words >> kind.low_bits, kind.bits - kind.low_bits)], 1)


def _narrowed(words: Array, bits: int) -> Array:
    """The lowest bits of eight words' bytes, in `bits` words. Each further run of that many words takes the next."""
    if bits == 8:
        return words
    kept = words & (2**bits - 1) * EACH_BYTE
    return np.asarray(reduce(or_, (kept[:, first : first + bits] << first for first in range(0, 8, bits))))
