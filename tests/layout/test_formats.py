"""BlockedLayout against the offset functions that oneDNN's guide to memory formats gives."""

import numpy as np
import pytest

from shortrt.layout import BlockedLayout

N, C, H, W = SHAPE = (2, 17, 3, 5)
FORMULAS = {
    "nchw": lambda n, c, h, w: n * C * H * W + c * H * W + h * W + w,
    "nhwc": lambda n, c, h, w: n * H * W * C + h * W * C + w * C + c,
    "chwn": lambda n, c, h, w: c * H * W * N + h * W * N + w * N + n,
    # 17 channels are padded to 24.
    "nChw8c": lambda n, c, h, w: n * 24 * H * W + c // 8 * H * W * 8 + h * W * 8 + w * 8 + c % 8,
    # By the same rule, blocked on two axes, and twice on one.
    "OIhw16i16o": lambda o, i, h, w: ((i // 16 * H + h) * W + w) * 256 + i % 16 * 16 + o,
    "ABcd8b16a2b": lambda a, b, c, d: ((b // 16 * H + c) * W + d) * 256 + b % 16 // 2 * 32 + a * 2 + b % 2,
}


@pytest.mark.parametrize("tag", FORMULAS)
def test_offsets(tag):
    layout = BlockedLayout(SHAPE, tag)
    assert [layout.offset(coord) for coord in np.ndindex(SHAPE)] == [FORMULAS[tag](*c) for c in np.ndindex(SHAPE)]


def test_shapes():
    layout = BlockedLayout(SHAPE, "ABcd8b16a2b")
    assert (layout.padded_shape, layout.physical_shape) == ((16, 32, 3, 5), (1, 2, 3, 5, 8, 16, 2))
    assert BlockedLayout(SHAPE, "acdb").physical_shape == (2, 3, 5, 17)
    assert BlockedLayout((0, 5), "aB4b").physical_shape == (0, 2, 4)
    assert BlockedLayout((), "x").offset(()) == 0


def test_the_padded_coordinates_fill_the_memory():
    layout = BlockedLayout((3, 7), "BA2b2a3b")
    assert sorted(map(layout.offset, np.ndindex(layout.padded_shape))) == list(range(4 * 12))
    for coord in (4, 0), (0, -1), (0,):
        with pytest.raises(IndexError):
            layout.offset(coord)


@pytest.mark.parametrize(
    "pair",
    [
        *("nc=ab", "cn=ba", "nwc=acb", "ndhwc=acdeb", "nCdhw16c=aBcde16b", "NChw16n16c=ABcd16a16b"),
        *("io=ba", "hwio=cdba", "ihwo=bcda", "hwigo=decab", "gOIhw4i16o4i=aBCde4c16b4c", "Goiw8g=Abcd8a"),
        *("nt=ba", "ntc=bac", "ldgoi=abdec", "ldoi=abdc", "ldgOi32o=abdEc32e"),
        *("x=a", "abx=ab", "axb=acdb", "axb=acb", "xba=cdeba", "aBx8b=aBcd8b", "nxc=acdb"),
    ],
)
def test_names_and_wildcards(pair):
    name, letters = pair.split("=")
    shape = (3, 5, 7, 9, 11)[: len(set(letters.lower()) & set("abcde"))]
    assert len({BlockedLayout(shape, name), BlockedLayout(shape, letters)}) == 1
    assert BlockedLayout(shape, name) != BlockedLayout(shape, "Ax64a")


@pytest.mark.parametrize(
    "marked",
    [
        *("^", "^16b", "ab^bd", "abc^", "abcd^e", "abc^z", "nch^q", "ncdh^w", "ax^x", "a^X", "acx^", "nChw^-8c"),
        *("a^Bcd", "abcd8^b", "aBcd8^", "aBcd8^B", "aBcd^0b", "aBcd8b^b", "aBcd8^e", "aBcd8b^ ", "aBcd^٨b"),
    ],
)
def test_a_bad_tag_is_shown_with_a_caret_under_the_character(marked):
    tag = marked.replace("^", "")
    with pytest.raises(ValueError, match="Bad format tag for 4 axes") as error:
        BlockedLayout(SHAPE, tag)
    assert str(error.value).split("\n")[1:] == [f"  {tag}", "  " + " " * marked.index("^") + "^"]
