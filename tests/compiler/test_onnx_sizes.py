"""Dynamic sizes: the formulas for them, the operators that depend on them, and the checks that guard those."""

import math
import random

import pytest

import shortrt as srt
from shortrt.compiler.graph import sizes

from onnx_support import assert_agrees, floats, parse

pytestmark = pytest.mark.needs_compiler

OPERATIONS = [
    (lambda a, b: sizes.normal(a + b), lambda a, b: a + b),
    (lambda a, b: sizes.normal(a - b), lambda a, b: a - b),
    (lambda a, b: sizes.normal(a * b), lambda a, b: a * b),
    (sizes.quotient, lambda a, b: int(a / (b or 1))),
    (sizes.remainder, lambda a, b: int(math.fmod(a, b or 1))),
    (sizes.least, min),
    (sizes.greatest, max),
    (sizes.less, lambda a, b: int(a < b)),
    (sizes.equal, lambda a, b: int(a == b)),
    (lambda a, b: sizes.select(sizes.less(a, 2), a, b), lambda a, b: a if a < 2 else b),
    (lambda a, b: sizes.modulo(a, 3), lambda a, b: a % 3),
    (lambda a, b: sizes.steps(a, -2), lambda a, b: len(range(0, a, -2))),
]


def test_a_simplified_formula_has_the_value_of_the_arithmetic():
    """A divisor of 0 is left out: the operator that has one fails, so a formula may simplify it to anything."""
    draw, symbols = random.Random(0), [sizes.symbol(), sizes.symbol(), sizes.symbol(signed=True)]
    for _ in range(150):
        values = [draw.randrange(7), draw.randrange(7), draw.randrange(-6, 7)]
        known = [*zip(symbols, values, strict=True), *((n, n) for n in (-2, 0, 1, 4))]
        for _ in range(5):
            (ours, plain), (a, x), (b, y) = draw.choice(OPERATIONS), draw.choice(known), draw.choice(known)
            if y or ours not in (sizes.quotient, sizes.remainder):
                known.append((ours(a, b), plain(x, y)))
        assignment = {symbol: value + 0 * symbol for symbol, value in zip(symbols, values, strict=True)}
        assert [sizes.substitute(formula, assignment) for formula, _ in known] == [value for _, value in known]


def test_reshapes_over_dynamic_axes(device):
    model = parse(
        """(float[b, s, 4, 16] x)
                => (float[?, 64] merged, float[?, 64] longer, float[?, ?, 8] heads, float[?, ?, 64] z) {
            merged = Reshape(x, rows)
            twice = Concat<axis = 1>(x, x)
            longer = Reshape(twice, rows)
            flat = Reshape(x, keep)
            split = Reshape(flat, eighths)
            heads = Softmax(split)
            b = Shape<end = 1>(x)
            s = Shape<start = 1, end = 2>(x)
            swapped = Concat<axis = 0>(s, b, rest)
            z = Reshape(x, swapped)
        }""",
        rows=[-1, 64],
        keep=[0, 0, -1],
        eighths=[0, -1, 8],
        rest=[-1],
    )
    assert_agrees(model, [floats(3, 7, 4, 16)], [floats(2, 1, 4, 16)], [floats(5, 5, 4, 16)], device=device)


def test_a_shape_that_is_an_input_is_checked():
    model = parse("(float[n, 6] x, int64[3] shape) => (float[?, ?, ?] y) { y = Reshape(x, shape) }")
    x = floats(4, 6)
    program = assert_agrees(model, *([x, shape] for shape in ([2, 3, 4], [0, -1, 2], [-1, 0, 1])))
    for shape in ([2, 3, 5], [-1, -1, 2], [-2, -3, 4], [5, -1, 1], [1 << 32, 1 << 32, -1]):
        with pytest.raises(srt.ArgumentError, match="Reshape y"):
            program(x, shape)
    assert program(x, [1, 1, -1]).shape == (1, 1, 24)


def test_a_shape_that_the_model_states_is_checked():
    model = parse(
        """(float[3, 2, 2] x, int64[1] axes, int64[2] shape) => (float[3, 2] sum, float[6, 2] y) {
            sum = ReduceSum<keepdims = 0>(x, axes)
            y = Reshape(x, shape)
        }"""
    )
    x = floats(3, 2, 2)
    program = assert_agrees(model, [x, [1], [6, 2]], [x, [-1], [-1, 2]])
    for axes, shape in (([0], [6, 2]), ([1], [4, 3])):
        with pytest.raises(srt.ArgumentError, match="the shape that the model states"):
            program(x, axes, shape)


def test_the_sizes_of_an_exporters_example_are_ignored():
    model = parse(
        "(float[n, 3] x) => (float[2, 3] y, int64[2] shape) <float[2, 3] t> { t = Relu(x) y = Neg(t) shape = Shape(t) }"
    )
    assert_agrees(model, [floats(5, 3)])


def test_axes_of_one_name_may_differ():
    model = parse(
        "(float[n] a, float[n] b) => (float[?] y, int64[1] size) { y = Concat<axis = 0>(a, b) size = Shape(y) }"
    )
    assert_agrees(model, [floats(2), floats(5)])


def test_arithmetic_on_sizes_that_goes_below_zero():
    model = parse(
        """(float[n] x) => (int64[1] distance, int64[1] third, int64[1] rest, float[?] tail, int64[?] down) {
            n = Shape(x)
            short = Add(n, minus)
            distance = Abs(short)
            third = Div(short, three)
            rest = Mod(short, three)
            tail = Slice(x, short, n)
            count = Squeeze(short)
            down = Range(top, count, step)
        }""",
        minus=[-5],
        three=[3],
        top=9,
        step=-2,
    )
    assert_agrees(model, *([floats(n)] for n in (1, 3, 5, 12)))


def test_slices_pads_and_repeats_of_dynamic_axes(device):
    model = parse(
        """(float[b, s] x, float[c, 1] column) => (float[?, ?] back, float[?, ?] centered, float[?, ?] mirrored,
                float[?, ?] wrapped, float[?, ?] tiled, float[?, ?] spread) {
            back = Slice(x, last, before, second, minus_two)
            end = Slice(x, last, after, second)
            centered = Sub(x, end)
            mirrored = Pad<mode = "reflect">(x, widths)
            wrapped = Pad<mode = "wrap">(x, widths)
            shape = Shape(x)
            tiled = Tile(column, shape)
            spread = Expand(column, shape)
        }""",
        opset=19,
        last=[-1],
        before=[-(2**63)],
        after=[2**63 - 1],
        second=[1],
        minus_two=[-2],
        widths=[1, 2, 0, 1],
    )
    assert_agrees(model, [floats(3, 7), floats(3, 1)], [floats(2, 4), floats(1, 1)], device=device)


def test_a_dynamic_axis_broadcasts_or_is_refused_also_where_only_its_size_is_used():
    model = parse("(float[n] a, float[m] b) => (int64[1] size) { sum = Add(a, b) size = Shape(sum) }")
    program = assert_agrees(model, [floats(3), floats(3)], [floats(3), floats(1)], [floats(1), floats(3)])
    with pytest.raises(srt.ArgumentError, match="sizes do not agree"):
        program(floats(2), floats(3))


def test_sequences_become_tensors():
    model = parse(
        """(float[4, 5] x, float[n, 2] rows, int64 at)
                => (float[?, 5] first, float[?, 5] chosen, float[?, 2] last, float[2] row,
                    int64 count, float[?, 5] all) {
            parts = SplitToSequence(x, lengths)
            first = SequenceAt(parts, zero)
            chosen = SequenceAt(parts, at)
            pairs = SplitToSequence(rows, two)
            last = SequenceAt(pairs, minus_one)
            single = SplitToSequence<keepdims = 0>(rows)
            row = SequenceAt(single, at)
            count = SequenceLength(pairs)
            more = SequenceInsert(parts, x, minus_one)
            fewer = SequenceErase(more, zero)
            all = ConcatFromSequence<axis = 0>(fewer)
        }""",
        lengths=[1, 3],
        zero=0,
        two=2,
        minus_one=-1,
    )
    program = assert_agrees(model, [floats(4, 5), floats(5, 2), 1], [floats(4, 5), floats(2, 2), -2])
    with pytest.raises(srt.ArgumentError, match="out of range"):
        program(floats(4, 5), floats(5, 2), 2)
