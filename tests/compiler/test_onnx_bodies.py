"""Faults and refusals inside If, Loop and Scan, and the loops themselves."""

import numpy as np
import pytest

import shortrt as srt

from onnx_support import assert_agrees, floats, parse

pytestmark = pytest.mark.needs_compiler


def test_a_fault_in_a_branch_counts_only_if_that_runs():
    model = parse(
        """(bool flag, float[b, s, 4] x, uint8[3] u, int64[2] at) => (float[?, 4] y, uint8[3] q) {
            y, q = If(flag) <
                then_branch = a () => (float[?, 4] picked, uint8[3] quotient) {
                    rows = Reshape(x, merge)
                    picked = Gather(rows, at)
                    quotient = Div(u, three)
                },
                else_branch = b () => (float[?, 4] flat, uint8[3] same) {
                    flat = Reshape(x, merge)
                    same = Abs(u)
                }>
        }""",
        merge=[-1, 4],
        three=np.uint8(3),
    )
    x, u = floats(3, 5, 4), np.uint8([7, 128, 255])
    program = assert_agrees(model, [True, x, u, [14, -15]], [False, x, u, [0, 1 << 40]])
    with pytest.raises(srt.ArgumentError, match="out of range in Gather picked"):
        program(True, x, u, [2, 1 << 40])[0].numpy()


def test_a_refusal_in_a_body_names_its_node():
    model = parse(
        """(int64 n, float[k, k] x) => (float total) <float zero = {0}> {
            total = Loop(n, "", zero) <body = b (int64 i, bool go, float sum) => (bool go, float next) {
                volume = Det(x)
                next = Add(sum, volume)
            }>
        }"""
    )
    with pytest.raises(srt.CompileError, match="in the node 'Det volume'"):
        srt.loads(model.SerializeToString())


def test_loops(device):
    model = parse(
        """(int64 n, bool start, float[k] x) => (float[k] doubled, float[?, k] each, float[k] grown, float[?] longer) {
            doubled, each = Loop(n, start, x) <body = a (int64 i, bool go, float[k] v)
                    => (bool on, float[k] w, float[k] row) {
                on = Identity(go)
                w = Add(v, v)
                step = Cast<to = 1>(i)
                row = Mul(v, step)
            }>
            grown = Loop("", start, x) <body = b (int64 i, bool go, float[k] v) => (bool on, float[k] w) {
                w = Mul(v, three)
                size = ReduceL1<keepdims = 0>(w)
                on = Less(size, hundred)
            }>
            longer = Loop(n, "", x) <body = c (int64 i, bool go, float[?] v) => (bool on, float[?] w) {
                on = Identity(go)
                w = Concat<axis = 0>(v, x)
            }>
        }""",
        three=np.float32(3),
        hundred=np.float32(100),
    )
    program = assert_agrees(model, [3, True, floats(4)], [1, True, floats(7)], device=device)
    if device.uri.startswith("local"):  # ONNX Runtime gives the rows of a loop that never runs a width of 0
        doubled, each, grown, _ = program(3, False, x := floats(4))
        assert srt.compare(doubled, x) and srt.compare(grown, x) and each.shape == (0, 4)


def test_a_scan_along_any_axis_in_any_direction():
    model = parse(
        """(float[n] start, float[n, t] x, float[t, n] y) => (float[n] total, float[n, t] sums) {
            total, sums = Scan(start, x, y) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
                scan_input_directions = [1, 0], scan_output_axes = [1], scan_output_directions = [1],
                body = b (float[n] sum, float[n] column, float[n] row) => (float[n] next, float[n] out) {
                    product = Mul(column, row)
                    next = Add(sum, product)
                    out = Sub(next, row)
                }>
        }"""
    )
    assert_agrees(model, [floats(3), floats(3, 5), floats(5, 3)], [floats(4), floats(4, 4), floats(4, 4) + 1])


def test_a_loop_starts_from_a_tensor_that_lies_behind_one_with_two_dynamic_axes():
    model = parse(
        """(float[a, 3, b] other, float[n, 7] x, int64 rounds) => (float[b, 3, a] turned, float[n, 7] y) {
            turned = Transpose(other)
            start = Neg(x)
            y = Loop(rounds, always, start) <body = step (int64 i, bool go, float[] old) => (bool on, float[] new) {
                on = Identity(go)
                new = Add(old, x)
            }>
        }""",
        always=True,
    )
    assert_agrees(model, *([floats(2, 3, 5), floats(4, 7), rounds] for rounds in (0, 1, 3)))


def test_scan_outputs_and_sequences_of_a_loop_that_stops_by_itself():
    model = parse(
        """(float[n] x) => (float[r, n] rows, float[n, r] columns, float[m] prefixes, float[n] second, int64 count) {
            none = SequenceEmpty()
            last, seen, parts, rows = Loop("", always, x, none, none) <
                body = step (int64 i, bool go, float[] old, seq(float[]) a, seq(float[]) b)
                    => (bool on, float[] new, seq(float[]) longer, seq(float[]) more, float[] row) {
                    new = Add(old, old)
                    longer = SequenceInsert(a, new)
                    stop = Add(i, one)
                    part = Slice(new, zero, stop)
                    more = SequenceInsert(b, part)
                    row = Neg(new)
                    size = ReduceL1<keepdims = 0>(new)
                    on = Less(size, limit)
                }>
            columns = ConcatFromSequence<axis = 1, new_axis = 1>(seen)
            prefixes = ConcatFromSequence<axis = 0>(parts)
            second = SequenceAt(seen, place)
            count = SequenceLength(seen)
        }""",
        always=True,
        limit=np.float32(100),
        zero=[0],
        one=[1],
        place=1,
    )
    assert_agrees(model, [floats(3)], [floats(6)])


def test_a_sequence_leaves_an_if_and_is_mapped():
    model = parse(
        """(float[n] x, bool twice) => (float[m] y, float[k] z) {
            items = If(twice) <
                then_branch = a () => (seq(float[]) two) { two = SequenceConstruct(x, x) },
                else_branch = b () => (seq(float[]) single) { single = SequenceConstruct(x) }>
            y = ConcatFromSequence<axis = 0>(items)
            pair = SequenceConstruct(x, y)
            mapped = SequenceMap(pair) <body = f (float[] item) => (float[] negated) { negated = Neg(item) }>
            z = ConcatFromSequence<axis = 0>(mapped)
        }"""
    )
    assert_agrees(model, [floats(3), True], [floats(4), False])


def test_branches_with_different_numbers_of_axes():
    model = parse(
        """(float[n, m] x) => (float[n] y) {
            width = Shape<start = 1>(x)
            narrow = Equal(width, one)
            y = If(narrow) <
                then_branch = a () => (float[] squeezed) { squeezed = Squeeze(x, one) },
                else_branch = b () => (float[] same) { same = Identity(x) }>
        }""",
        one=[1],
    )
    with pytest.raises(srt.ArgumentError, match="another number of axes in If"):
        assert_agrees(model, [floats(3, 1)])(floats(3, 2))
