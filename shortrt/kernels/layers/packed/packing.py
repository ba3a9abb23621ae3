"""From the rows of a GGUF or safetensors tensor to panels, on the host."""

from typing import NamedTuple

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.layers.packed.layout import GROUP, PACKINGS


class _Fields(NamedTuple):
    """Each as bytes [block, ...]."""

    head: Array
    levels: Array
    factors: Array | None = None  # [block, group, factor]


def _split(data: Array, width: int, run: int) -> Array:
    """GGUF's way to store narrow numbers: `run` bytes hold their lowest bits for that many, then the next bits."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return np.asarray(data.reshape(len(data), -1, 1, run) >> shifts & 2**width - 1).reshape(len(data), -1)


def _fields(name: str, blocks: Array) -> _Fields:
    if name == "q8_0":
        return _Fields(blocks[:, :2], blocks[:, 2:] ^ 128)
    if name == "q6_k":
        levels = _split(blocks[:, :128], 4, 64) | _split(blocks[:, 128:192], 2, 32) << 4
        return _Fields(blocks[:, 208:], levels, blocks[:, 192:208].reshape(-1, 8, 2))
    kind = PACKINGS[name]
    head = blocks[:, : kind.head]
    if kind.groups == 1:
        levels = _split(blocks[:, -16:], 4, 16)
        levels |= np.unpackbits(blocks[:, -20:-16], 1, bitorder="little") << 4 if kind.bits == 5 else 0
        return _Fields(head ^ np.array([0, 0, 0, 128], np.uint8)[: kind.head], levels)  # the minimum is subtracted
    levels = _split(blocks[:, -128:], 4, 32) | (_split(blocks[:, 16:48], 1, 32) << 4 if kind.bits == 5 else 0)
    # Six bits each: the first four groups' in the low bits of two words, and the others' in what is left.
    first, rest = blocks[:, 4:12].reshape(-1, 2, 4), _split(blocks[:, 12:16], 4, 4).reshape(-1, 2, 4)
    return _Fields(head, levels, np.concatenate([first & 63, rest | first >> 6 << 4], 2).swapaxes(1, 2))


def pack(name: str, rows: Array, lanes: int) -> Array:
    """The bytes of the panels for rows of a float type's numbers, or of a quantised type's bytes."""
    kind, panels = PACKINGS[name], -(-len(rows) // lanes)
    rows = np.pad(rows, [(0, -len(rows) % lanes), (0, -rows.shape[1] % kind.block if kind.element else 0)])
    if kind.element:
        words = np.ascontiguousarray(rows).view(np.uint16 if name == "f16" else np.uint32)
        return np.ascontiguousarray(words.reshape(panels, lanes, -1).swapaxes(1, 2)).reshape(-1).view(np.uint8)
    size = {"q4_k": 144, "q5_k": 176}.get(name, kind.stride)
    head, levels, factors = _fields(name, rows.reshape(-1, size))
    count = rows.shape[1] // size

    def across(field: Array, unit: type, parts: int) -> Array:
        """[panel, block, part, bytes], with each unit stored for all the columns in turn."""
        units: Array = np.ascontiguousarray(field).view(unit).reshape(panels, lanes, count, parts, -1)
        return np.ascontiguousarray(np.moveaxis(units, 1, -1)).view(np.uint8).reshape(panels, count, parts, -1)

    words = np.ascontiguousarray(levels).view(np.uint32).reshape(-1, GROUP // 4)
    if extra := kind.bits % 4:
        high = (words >> 4 & 0x0F0F0F0F).reshape(len(words), extra, -1) << np.arange(0, 8, extra, dtype=np.uint32)
        words = np.concatenate(
            [words[:, :4] & 0x0F0F0F0F | (words[:, 4:] & 0x0F0F0F0F) << 4, high.sum(2, np.uint32)], 1
        )
    elif kind.bits == 4:
        words = words[:, :4] | words[:, 4:] << 4
    groups = across(words, np.uint32, kind.groups)
    groups = groups if factors is None else np.concatenate([across(factors, np.uint8, kind.groups), groups], 3)
    return np.concatenate([across(head, np.uint16, 1)[:, :, 0], groups.reshape(panels, count, -1)], 2).reshape(-1)
