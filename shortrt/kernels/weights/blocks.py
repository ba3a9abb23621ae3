"""How GGUF stores a block of each quantised type. Each function takes the bytes [block, byte] apart."""

from typing import NamedTuple

import numpy as np

from shortrt.dtypes import Array

_NEGATED_SECOND = np.array([0, 0, 0, 128], np.uint8)  # of two float16: the offset that GGUF adds is our minimum


class Fields(NamedTuple):
    """Each as bytes [block, ...]."""

    head: Array  # a scale, and perhaps a minimum or a second scale
    levels: Array  # one for each number
    factors: Array | None = None  # [block, group, factor]: int8 that multiply the scale, and then the minimum
    zeros: Array | None = None  # one for each scale


def narrow_numbers(data: Array, bits: int, run: int) -> Array:
    """A byte for each. `run` bytes hold that many numbers in their lowest bits, then as many in the next bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray(data.reshape(len(data), -1, 1, run) >> shifts & 2**bits - 1).reshape(len(data), -1)


def q8_0(blocks: Array) -> Fields:
    return Fields(blocks[:, :2], blocks[:, 2:] ^ 128)


def q4_0(blocks: Array) -> Fields:
    return Fields(blocks[:, :2], narrow_numbers(blocks[:, 2:], 4, 16))


def q4_1(blocks: Array) -> Fields:
    return Fields(blocks[:, :4] ^ _NEGATED_SECOND, narrow_numbers(blocks[:, 4:], 4, 16))


def q5_0(blocks: Array) -> Fields:
    return Fields(blocks[:, :2], _five_bits(blocks[:, 2:]))


def q5_1(blocks: Array) -> Fields:
    return Fields(blocks[:, :4] ^ _NEGATED_SECOND, _five_bits(blocks[:, 4:]))


def q2_k(blocks: Array) -> Fields:
    return Fields(blocks[:, 80:], narrow_numbers(blocks[:, 16:80], 2, 32), blocks[:, :16].reshape(-1, 8, 2))


def q3_k(blocks: Array) -> Fields:
    levels = narrow_numbers(blocks[:, 32:96], 2, 32) | narrow_numbers(blocks[:, :32], 1, 32) << 2
    factors = narrow_numbers(blocks[:, 96:104], 4, 8) | narrow_numbers(blocks[:, 104:108], 2, 4) << 4
    return Fields(blocks[:, 108:], levels, (factors - 32).reshape(-1, 8, 2))


def q4_k(blocks: Array) -> Fields:
    return Fields(blocks[:, :4], narrow_numbers(blocks[:, 16:], 4, 32), _six_bit_factors(blocks[:, 4:16]))


def q5_k(blocks: Array) -> Fields:
    levels = narrow_numbers(blocks[:, 48:], 4, 32) | narrow_numbers(blocks[:, 16:48], 1, 32) << 4
    return Fields(blocks[:, :4], levels, _six_bit_factors(blocks[:, 4:16]))


def q6_k(blocks: Array) -> Fields:
    levels = narrow_numbers(blocks[:, :128], 4, 64) | narrow_numbers(blocks[:, 128:192], 2, 32) << 4
    return Fields(blocks[:, 208:], levels, blocks[:, 192:208].reshape(-1, 8, 2))


def iq4_xs(blocks: Array) -> Fields:
    factors = narrow_numbers(blocks[:, 4:8], 4, 1) | narrow_numbers(blocks[:, 2:4], 2, 1) << 4
    return Fields(blocks[:, :2], narrow_numbers(blocks[:, 8:], 4, 16), (factors - 32).reshape(-1, 8, 1))


def mxfp4(blocks: Array) -> Fields:
    return Fields(blocks[:, :1], narrow_numbers(blocks[:, 1:], 4, 16))


def _five_bits(data: Array) -> Array:
    top = np.unpackbits(data[:, :4], 1, bitorder="little")
    return np.asarray(narrow_numbers(data[:, 4:], 4, 16) | top << 4)


def _six_bit_factors(data: Array) -> Array:
    """The first four groups' are in the low bits of two words, and the others' in what is left of three."""
    first = data[:, :8].reshape(-1, 2, 4)
    rest = narrow_numbers(data[:, 8:], 4, 4).reshape(-1, 2, 4)
    return np.concatenate([first & 63, rest | first >> 6 << 4], 2).swapaxes(1, 2)
