"""OffsetCalculator, and the copy plans made with it."""

import random

import numpy as np
import pytest

from shortrt.layout import Layout, OffsetCalculator
from shortrt.layout.plan import list_runs, plan_copy, reach, split


def dot(shape, strides):
    return np.array([sum(i * s for i, s in zip(coord, strides, strict=True)) for coord in np.ndindex(*shape)], int)


def scrambled(rng, shape):
    """A layout of this shape inside a larger parent, with its axes stepped, flipped and permuted."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else list(range(len(shape)))
    steps = [rng.choice([1, 1, 1, -1, 2]) for _ in shape]
    parent = Layout([shape[axis] * abs(steps[axis]) for axis in order]).transpose(np.argsort(order))
    return parent[tuple(slice(None, None, step) for step in steps)]


def test_offsets_are_dot_products():
    rng = random.Random(0)
    for _ in range(200):
        shape = [rng.randint(1, 4) for _ in range(rng.randint(0, 4))]
        widths = [rng.choice([1, 2, 16]) for _ in range(rng.randint(1, 3))]
        strides = [scrambled(rng, shape).strides for _ in widths]
        in_bytes = [[s * width for s in steps] for steps, width in zip(strides, widths, strict=True)]
        calculator = OffsetCalculator(shape, *in_bytes, itemsizes=widths)
        indices, i = np.arange(calculator.size), rng.randrange(calculator.size)
        assert np.array_equal(calculator.get(indices), [dot(shape, steps) for steps in strides])
        assert calculator.get(i) == tuple(dot(shape, steps)[i] for steps in strides)
        assert np.array_equal(OffsetCalculator(shape, *in_bytes).get(indices), [dot(shape, s) for s in in_bytes])


def test_operands_coalesce_only_together():
    assert OffsetCalculator((2, 3, 4), (48, 16, 4)).shape == (24,)
    joint = OffsetCalculator((2, 3, 4), (48, 16, 4), (-100, 4, 1))
    assert (joint.shape, joint.strides) == ((2, 12), ((48, 4), (-100, 1)))


def test_offsets_past_32_bits_from_narrow_indices():
    calculator = OffsetCalculator((300, 300), (1 << 33, -8))
    (offsets,) = calculator.get(np.array([[255], [0]], np.uint8))
    assert offsets.tolist() == [[-2040], [0]]
    assert calculator.get(np.int32(89999)) == ((299 << 33) - 299 * 8,)


def test_errors():
    with pytest.raises(ValueError, match="operand 1 are not multiples of its 4 bytes"):
        OffsetCalculator((2,), (4,), (6,), itemsizes=(4, 4))
    with pytest.raises(ValueError, match="needs 2 strides"):
        OffsetCalculator((2, 3), (4,))
    with pytest.raises(ValueError, match="itemsizes"):
        OffsetCalculator((2,), (4,), itemsizes=(0,))
    for index in 6, -1, [0, 6], np.array([1.0]), np.array([True]):
        with pytest.raises(IndexError):
            OffsetCalculator((2, 3), (3, 1)).get(index)
    with pytest.raises(IndexError):
        OffsetCalculator((0, 3), (3, 1)).get(0)
    assert OffsetCalculator((0, 3), (3, 1)).get([])[0].shape == (0,)


def test_plans_and_their_pieces_move_each_byte_once():
    rng = random.Random(1)
    for _ in range(200):
        shape, width = tuple(rng.randint(1, 4) for _ in range(rng.randint(0, 4))), rng.choice([1, 2, 8])
        target, source = scrambled(rng, shape), scrambled(rng, shape)
        pairs = zip(dot(shape, target.strides) * width, dot(shape, source.strides) * width, strict=True)
        expected = sorted((to + byte, start + byte) for to, start in pairs for byte in range(width))
        whole = plan_copy(shape, target.strides, source.strides, width)
        limit, moved = whole[0].run + rng.randint(0, 100), []
        for piece, to, start in split(*whole, limit):
            assert all(high - low <= limit for low, high in (reach(piece, piece.target), reach(piece, piece.source)))
            moved += [(t + i, s + i) for runs in list_runs(piece, to, start, 5) for t, s, n in runs for i in range(n)]
        assert sorted(moved) == expected


def test_a_copy_between_views_turned_alike_is_one_run():
    turned = Layout((3, 4, 5)).transpose(2, 0, 1)[::-1]
    plan, to, start = plan_copy(turned.shape, turned.strides, turned.strides, 4)
    assert (plan.runs, plan.run, to, start) == (1, 240, -16, -16)
