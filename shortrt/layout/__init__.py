"""Index arithmetic, with no device in sight: strided layouts, joint offsets, blocked formats and tile grids."""

from shortrt.layout.blocked import BlockedLayout
from shortrt.layout.offsets import OffsetCalculator
from shortrt.layout.strided import Layout, bitcast_layout, extent, make_layout, row_major, splits_byte

__all__ = [
    "BlockedLayout",
    "Layout",
    "OffsetCalculator",
    "bitcast_layout",
    "extent",
    "make_layout",
    "row_major",
    "splits_byte",
]
