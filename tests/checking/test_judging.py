"""The verdict on stand-ins for a build: ONNX Runtime itself, with its results or its inputs changed."""

import signal

import ml_dtypes
import numpy as np
import pytest

import shortrt as srt
from shortrt.checking.graphs.evaluator import Evaluator
from shortrt.checking.judging import Judge
from shortrt.checking.references import GraphReference
from shortrt.compiler.driver import endings
from shortrt.execution.isolation import Crashed

from onnx_support import floats, parse, reference


@pytest.fixture
def judge(tmp_path):
    """The verdict on `build`, a function of the inputs that gets the right results first."""

    def verdict(model, build=lambda right, *feed: right, samples=None, rounds=False, peer=None):
        evaluator = Evaluator(model.SerializeToString(), {}, rounds, tmp_path)
        session = reference((peer or model).SerializeToString())

        def run(feed):
            right = session.run(None, {value.name: x for value, x in zip(model.graph.input, feed, strict=True)})
            with np.errstate(all="ignore"):
                return list(map(np.asarray, build(right, *feed)))

        return Judge(GraphReference(lambda name, *args: getattr(evaluator, name)(*args)), samples).verdict(run)

    return verdict


DECODER = parse(
    """(int64[b, s] ids, int64[b, total] mask, float[b, past] cache) => (float[b, s, 3] y, float[b, ?] z) {
        y = Gather(table, ids)
        new = Cast<to = 1>(ids)
        all = Concat<axis = 1>(cache, new)
        kept = Cast<to = 1>(mask)
        z = Mul(all, kept)
    }""",
    table=floats(50, 3),
)
SITUATIONS = {
    "sizes that all differ": lambda ids, mask, cache: len({1, *ids.shape, cache.shape[1]}) == 4,
    "a batch of one": lambda ids, mask, cache: len(ids) == 1 and ids.size > 1,
    "one token": lambda ids, mask, cache: ids.shape[1] == 1 and len(ids) > 1,
    "no past": lambda ids, mask, cache: not cache.size,
    "a long ragged sequence": lambda ids, mask, cache: ids.shape[1] > 256 and ids.shape[1] % 2,
    "a large batch": lambda ids, mask, cache: len(ids) > 256,
    "whole tiles": lambda ids, mask, cache: ids.shape[1] % 64 == 0,
    "the last row of the table": lambda ids, mask, cache: (ids == 49).any(),
    "repeated indices": lambda ids, mask, cache: ids.size > 8 and len(np.unique(ids)) <= 2,
    "negative indices": lambda ids, mask, cache: (ids < 0).any(),
    "left padding": lambda ids, mask, cache: mask[:, -1].all() and not mask[:, 0].all(),
    "right padding": lambda ids, mask, cache: mask[:, 0].all() and not mask[:, -1].all(),
    "an empty row": lambda ids, mask, cache: not mask.any(1).all(),
    "large floats": lambda ids, mask, cache: np.abs(cache).max(initial=0) > 30,
    "small floats": lambda ids, mask, cache: 0 < np.abs(cache).max(initial=0) < 0.01,
    "exact halves": lambda ids, mask, cache: (np.abs(cache) % 1 == 0.5).any(),
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_fault_is_found_that_shows_only_for(judge, situation):
    found = judge(DECODER, lambda right, *feed: [right[0] + bool(SITUATIONS[situation](*feed)), right[1]])
    assert found.state == "differs" and [output.match for output in found.outputs] == [False, True]


@pytest.mark.parametrize(
    ("axes", "check"),
    [
        (["n", "2*n + 1"], lambda x, y: len(y) == 2 * len(x) + 1),
        (["batch-size", "batch size"], lambda x, y: min(len(x), len(y)) > 0),
    ],
)
def test_the_name_of_an_axis_may_be_a_formula(judge, axes, check):
    model = parse("(float[a] x, float[b] y) => (float[?] z) { z = Concat<axis = 0>(x, y) }")
    for value, name in zip(model.graph.input, axes, strict=True):
        value.type.tensor_type.shape.dim[0].dim_param = name
    assert judge(model, lambda right, *feed: [right[0] * check(*feed)]).state == "match"


def test_a_random_or_open_output_excuses_no_other(judge):
    model = parse(
        """(float[9] x) => (float[9] noise, uint8[9] bytes, float[9] y) <float big = {1e4}> {
            noise = RandomUniformLike(x)
            wide = Add(x, big)
            bytes = Cast<to = 2>(wide)
            y = Neg(x)
        }"""
    )
    found = judge(model, lambda right, x: [right[0], right[1] + 99, right[2]])
    assert found.state == "unchecked" and [output.match for output in found.outputs] == [False, False, True]
    assert "'noise' is made of random numbers" in found.reason and "cannot hold" in found.reason
    found = judge(model, lambda right, x: [right[0], right[1] + 99, x])
    assert found.state == "differs" and "'y'" in found.reason


@pytest.mark.parametrize(
    ("graph", "samples", "reason"),
    [
        ("(float[n] x) => (float[77] y) <int64[1] s = {77}> { y = Reshape(x, s) }", None, "no inputs could be"),
        ("(float[3] x, int64 at) => (float y) { y = Gather(x, at) }", [[1, 2, 3], 7], "rejects the inputs"),
    ],
)
def test_no_verdict(judge, graph, samples, reason):
    found = judge(parse(graph), samples=samples)
    assert found.state == "unchecked" and reason in found.reason


@pytest.mark.parametrize(
    "opset", [11, 18, pytest.param(23, marks=pytest.mark.slow)]
)  # the oldest ONNX Runtime lacks 23
@pytest.mark.parametrize(
    ("graph", "samples", "other"),
    [
        ("(float[2] x) => (int64 y) { e = Exp(x) y = ArgMax<keepdims = 0>(e) }", [[0.5, 0.500001]], np.int64(0)),
        (
            "(float[2] x) => (uint8[2] y) <float s = {0.1}, uint8 z = {0}> { t = Tanh(x) y = QuantizeLinear(t, s, z) }",
            [[np.arctanh(0.250001), 2]],
            np.uint8([2, 10]),
        ),
        ("(float[2] x) => (float[2] y) { y = Relu(x) }", [[np.nan, 1]], np.float32([0, 1])),
        (
            "(float[2] x, int64[2] at) => (float[2] y) { y = ScatterElements(x, at, x) }",
            [[5, 6], [0, 0]],
            np.float32([5, 6]),
        ),
    ],
)
def test_another_right_result_is_a_match_and_a_wrong_one_is_not(judge, graph, samples, other, opset):
    def build(right, *feed):
        is_sample = np.array_equal(feed[0], np.float32(samples[0]), equal_nan=True)
        assert not is_sample or not np.array_equal(other, right[0], equal_nan=True)
        return [other] if is_sample else right

    assert judge(parse(graph, opset), build, samples).state == "match"
    assert judge(parse(graph, opset), lambda right, *_: [right[0] + right[0].dtype.type(1)]).state == "differs"


def test_a_loop_of_no_steps_may_give_any_empty_shape(judge):
    model = parse(
        """(float[3] x, int64 steps) => (float[?, ?] y) <bool go = {1}> {
            y = Loop(steps, go) <body = step (int64 i, bool on) => (bool more, float[?] row) {
                more = Identity(on)
                row = Neg(x)
            }>
        }"""
    )
    found = judge(model, lambda right, x, steps: [right[0] if steps else np.empty((0, 9), x.dtype)], [floats(3), 0])
    assert found.state == "match"


def test_a_difference_stands_if_the_test_for_rounding_fails(judge, monkeypatch):
    def fail(*_):
        raise Crashed("crashed")

    for name in ("run_with_noise", "open_outputs", "second_opinion"):
        monkeypatch.setattr(Evaluator, name, fail)
    assert judge(DECODER, lambda right, *_: [right[0] * np.float32(1.01), right[1]]).state == "differs"


@pytest.mark.parametrize(
    "change",
    [lambda y: y * np.float32(1.02), lambda y: y[..., ::-1], lambda y: y[:1], lambda y: np.where(y > 0.3, np.nan, y)],
)
def test_noise_does_not_disturb_a_mask(judge, change):
    """If it did, anything would pass."""
    model = parse(
        """(float[b, s] x, int64[b, s] mask) => (float[b, s] y)
        <float one = {1}, float low = {-3e38}, float[2] same = {1, 1}> {
            given = Cast<to = 1>(mask)
            resized = Resize(given, , same)
            kept = Div(resized, one)
            dropped = Sub(one, kept)
            bias = Mul(dropped, low)
            scores = Add(x, bias)
            y = Softmax(scores)
        }"""
    )
    assert judge(model, lambda right, *_: [change(right[0])]).state == "differs"


@pytest.mark.parametrize(("shift", "state"), [(0, "match"), (0.1, "differs")])
def test_probabilities_that_are_all_but_zero_are_still_compared(judge, shift, state):
    model = parse("(float[64] x) => (float[64] y) <float low = {-40}> { t = Tanh(x) l = Add(t, low) y = Sigmoid(l) }")
    assert judge(model, lambda _, x: [1 / (1 + np.exp(40 + shift - np.tanh(x)))]).state == state


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize(
    ("rounds", "factor", "state"), [(True, 1, "match"), (True, 1.03, "differs"), (False, 1, "differs")]
)
def test_a_bf16_build_may_be_as_far_from_float32_as_rounding_takes_it(judge, rounds, factor, state):
    w = floats(64, 64)
    model = parse("(float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w) y = MatMul(h, w) }", w=w)
    found = judge(model, lambda _, x: [rounded(rounded(x) @ rounded(w)) @ rounded(w) * factor], rounds=rounds)
    assert found.state == state


@pytest.mark.parametrize(("factor", "state"), [(1, "match"), (1.1, "differs")])
def test_a_model_in_bfloat16_is_checked_though_onnx_runtime_lacks_its_operators(judge, factor, state):
    w = floats(32, 32).astype(ml_dtypes.bfloat16)
    text = "(float[n, 32] x) => (float[n, 32] y) { h = Cast<to = 16>(x) p = MatMul(h, w) y = Cast<to = 1>(p) }"
    plain = parse("(float[n, 32] x) => (float[n, 32] y) { y = Identity(x) }")
    found = judge(parse(text, w=w), lambda _, x: [rounded(rounded(x) @ w.astype(np.float32) * factor)], peer=plain)
    assert found.state == state


@pytest.mark.parametrize(("rounding", "state"), [(lambda x: np.rint(x * 1.00001), "match"), (np.floor, "differs")])
def test_a_quantised_build_may_tip_a_few_steps(judge, rounding, state):
    w = floats(64, 64) / 8
    model = parse(
        """(float[n, 64] x) => (float[n, 64] y) <float s = {0.031}, int8 z = {0}> {
            h = MatMul(x, w)
            q = QuantizeLinear(h, s, z)
            d = DequantizeLinear(q, s, z)
            y = MatMul(d, w)
        }""",
        w=w,
    )
    assert judge(model, lambda _, x: [rounding(x @ w / 0.031).clip(-128, 127) * 0.031 @ w]).state == state


@pytest.mark.parametrize(
    ("error", "state"),
    [(Crashed("crashed", faulted=True), "differs"), (Crashed("slow"), "unchecked"), (srt.Error("no"), "unchecked")],
)
def test_a_program_that_crashes_differs_and_one_that_refuses_does_not(judge, error, state):
    def build(*_):
        raise error

    assert judge(DECODER, build).state == state


@pytest.mark.parametrize(
    ("status", "is_fault", "was_killed"),
    [
        (-signal.SIGSEGV, True, False),
        (-signal.SIGTERM, False, True),
        (1, False, False),
        (0xC0000005, True, False),  # an access violation on Windows
        (0xC0000409, True, False),  # its abort()
        (0xC000013A, False, True),  # its Ctrl-C
    ],
)
def test_what_counts_as_a_crash(status, is_fault, was_killed):
    assert (endings.is_fault(status), endings.was_killed(status, "")) == (is_fault, was_killed)
