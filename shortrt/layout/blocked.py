"""Blocked memory formats, spelled as oneDNN's format tags."""

import re
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple, NoReturn

from shortrt.layout.strided import Ints, IntsLike, as_ints, as_shape, row_major

_LETTERS = "abcdefghijkl"
# The named forms, each in the order of the logical axes: activations, weights, and recurrent networks' tensors.
_NAMES = (
    *("nc", "ncw", "nchw", "ncdhw"),
    *("oi", "oiw", "oihw", "oidhw", "goi", "goiw", "goihw", "goidhw"),
    *("tn", "tnc", "ldnc", "ldio", "ldgo", "ldigo"),
)


class Digit(NamedTuple):
    """One physical axis: it holds `coordinate // weight % size` of the logical axis `axis`."""

    axis: int
    weight: int
    size: int


class BlockedLayout:
    """Where the elements of an array of `shape` lie in the format `tag`.

    The tag's letters give the axes from the outermost in, `a` being axis 0. A capital marks an axis that is cut into
    blocks, whose sizes follow: `aBcd16b`, or by its name `nChw16c`. `x` stands for the axes after those named.

    >>> BlockedLayout((2, 20, 5, 5), "nChw16c").physical_shape
    (2, 2, 5, 5, 16)
    """

    __slots__ = ("_digits", "_shape", "_tag")

    def __init__(self, shape: IntsLike, tag: str) -> None:
        if not isinstance(tag, str):
            raise TypeError(f"A format tag must be a string such as 'nChw16c', but got {tag!r}.")
        self._shape, self._tag = as_shape(shape), tag
        order, blocks = _parse(tag, len(self._shape))
        weights = [1] * len(self._shape)
        inner = []
        for axis, size in reversed(blocks):
            inner.append(Digit(axis, weights[axis], size))
            weights[axis] *= size
        outer = [Digit(axis, weights[axis], -(-self._shape[axis] // weights[axis])) for axis in order]
        self._digits = (*outer, *reversed(inner))

    @property
    def shape(self) -> Ints:
        """The shape of the plain array."""
        return self._shape

    @property
    def tag(self) -> str:
        """The format, such as `nChw16c`."""
        return self._tag

    @property
    def padded_shape(self) -> Ints:
        """`shape`, with each blocked axis rounded up to whole blocks."""
        return tuple(prod(d.size for d in self._digits if d.axis == axis) for axis in range(len(self._shape)))

    @property
    def physical_shape(self) -> Ints:
        """The shape of the dense array that holds the data: the outer axes in the tag's order, then the blocks."""
        return tuple(digit.size for digit in self._digits)

    def offset(self, coord: IntsLike) -> int:
        """The position in memory, in elements, of the element at `coord`, which may lie in the padding."""
        where, padded = as_ints(coord, "coord"), self.padded_shape
        if len(where) != len(padded) or not all(0 <= i < size for i, size in zip(where, padded, strict=True)):
            raise IndexError(f"coordinate {where} is out of bounds for the padded shape {padded}")
        strides = row_major(self.physical_shape)
        return sum(where[d.axis] // d.weight % d.size * s for d, s in zip(self._digits, strides, strict=True))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, BlockedLayout):
            return NotImplemented
        return (self._shape, self._digits) == (other.shape, other._digits)

    def __hash__(self) -> int:
        return hash((self._shape, self._digits))

    def __repr__(self) -> str:
        return f"BlockedLayout({self._shape}, {self._tag!r})"


def logical_order(layout: BlockedLayout) -> list[int]:
    """The physical axes, sorted so that each logical axis's digits stand together, the most significant first."""
    digits = layout._digits
    return sorted(range(len(digits)), key=lambda position: digits[position].axis)


def boxes(layout: BlockedLayout) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Cover the elements, and none of the padding, with boxes that are strided views on both sides.

    Each is a pair of indices: into the logical array, and into the physical array transposed by `logical_order`.
    """
    per_axis = []
    for axis, length in enumerate(layout.shape):
        digits = [digit for digit in layout._digits if digit.axis == axis]
        pieces, start = [], 0
        fixed: list[slice] = []
        for position, digit in enumerate(digits):
            count = (length - start) // digit.weight
            if count:
                free = [slice(None)] * (len(digits) - position - 1)
                pieces.append((slice(start, start + count * digit.weight), (*fixed, slice(count), *free)))
            start += count * digit.weight
            fixed.append(slice(count, count + 1))
        per_axis.append(pieces)
    for box in product(*per_axis):
        yield tuple(logical for logical, _ in box), tuple(part for _, physical in box for part in physical)


def padded_blocks(layout: BlockedLayout) -> Iterator[tuple[slice, ...]]:
    """Indices into the physical array that cover all the padding: the last block of each ragged axis."""
    for position, digit in enumerate(layout._digits[: len(layout.shape)]):
        if layout.shape[digit.axis] % digit.weight:
            yield (*[slice(None)] * position, slice(-1, None))


def _parse(tag: str, rank: int) -> tuple[list[int], list[tuple[int, int]]]:
    """The outer axes in memory order, and the inner blocks as (axis, size)."""

    def fail(position: int, problem: str) -> NoReturn:
        raise ValueError(
            f"Bad format tag for {rank} axes, at character {position}: {problem}.\n  {tag}\n  {'^':>{position + 1}}"
        )

    outer = re.split("[^a-zA-Z]", tag, maxsplit=1)[0]
    if not outer and (tag or rank):
        fail(0, "expected the letters of the axes, as in 'abcd' or 'nChw16c'")
    named = set(outer.lower()) - {"x"}
    alphabet = _LETTERS
    if not named & {"a", "b"}:  # no named form has either
        alphabet = max(_NAMES, key=lambda name: (len(named & set(name)), -len(name)))

    axes: dict[str, int] = {}
    for position, letter in enumerate(outer.lower()):
        if letter in outer[:position].lower():
            fail(position, f"{letter!r} appears twice")
        if outer[position] == "X":
            fail(position, "the wildcard 'x' cannot be blocked")
        if letter != "x":
            if letter not in alphabet:
                fail(position, f"{letter!r} is no axis of {alphabet!r}")
            axes[letter] = alphabet.index(letter)
            if axes[letter] >= rank:
                fail(position, f"{letter!r} is axis {axes[letter]} of {alphabet!r}, but the shape has only {rank}")
    rest = range(max(axes.values(), default=-1) + 1, rank)
    order = [axis for letter in outer.lower() for axis in (rest if letter == "x" else [axes[letter]])]
    if missing := sorted(set(range(rank)) - set(order)):
        fail(len(outer), f"axis {missing[0]} is missing")

    blocks = []
    position = len(outer)
    while position < len(tag):
        digits = re.split("[^0-9]", tag[position:], maxsplit=1)[0]
        if not digits or digits.startswith("0"):
            fail(position, "expected a block size of at least 1, as in '16b'")
        position += len(digits)
        letter = tag[position : position + 1]
        if letter not in axes:
            fail(position, "expected the small letter of one of the axes after the block size")
        if letter.upper() not in outer:
            fail(position, f"{letter!r} has a block, so it must be a capital among the axes")
        blocks.append((axes[letter], int(digits)))
        position += 1
    for position, letter in enumerate(outer):
        if letter.isupper() and letter.lower() not in tag[len(outer) :]:
            fail(position, f"the capital {letter!r} needs a block after the axes, such as '16{letter.lower()}'")
    return order, blocks
