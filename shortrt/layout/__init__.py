"""Index arithmetic, with no device in sight: strided layouts, joint offsets, blocked formats and tile grids."""

from shortrt.layout.blocked import BlockedLayout
from shortrt.layout.offsets import OffsetCalculator
from shortrt.layout.strided import Layout, extent, is_broadcast, make_layout, row_major
from shortrt.layout.widths import bitcast_layout, splits_byte

__all__ = [
    "BlockedLayout",
    "Layout",
    "OffsetCalculator",
    "bitcast_layout",
    "extent",
    "is_broadcast",
    "make_layout",
    "row_major",
    "splits_byte",
]
