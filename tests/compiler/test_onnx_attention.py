"""ONNX Runtime's own attention operators against it, with what is padded, cached or masked altogether."""

import re

import numpy as np
import pytest

import shortrt as srt

from onnx_support import MS, Net, agree, parse

pytestmark = pytest.mark.needs_compiler
LOWEST = float(np.finfo(np.float32).min)


def test_grouped_attention():
    net = Net()
    q, k, past = net.input("b", "n", 64), net.input("b", "n", 32), net.input("b", 2, "p", 16)
    last, total = net.input("b", dtype=np.int32), net.input(dtype=np.int32)
    positions, bias = net.input("b", "n", dtype=np.int64), net.input("b", 1, "n", "t")
    cached, turns = (past, past, last, total), [net.weights(20, 8) * 3 for _ in range(2)]
    heads = {"num_heads": 4, "kv_num_heads": 2, "domain": MS, "results": 3}
    packed = net.Concat(q, k, net.Neg(k), axis=2)
    window = {"local_window_size": 2, "softcap": 5.0, "do_rotary": 1, "rotary_interleaved": 1}
    outputs = [
        net.GroupQueryAttention(packed, "", "", *cached, *turns, positions, bias, do_rotary=1, **heads),
        net.GroupQueryAttention(q, k, k, *cached, *turns, **window, **heads)[0],
        net.RotaryEmbedding(q, np.int64([3]), *turns, interleaved=1, domain=MS),
    ]

    def penalties(b, n, t, **_):
        values = net.random.standard_normal((b, 1, n, t))
        values[0, 0, 1:2], values[0, 0, 2:3, 0], values[0, 0, 3:4] = LOWEST, -np.inf, -np.inf
        return values

    given = {
        last: lambda ends, **_: ends,
        total: lambda t, **_: t,
        positions: lambda b, n, **_: net.random.integers(1, 12, (b, n)),
        bias: penalties,
    }
    calls = [
        {"b": 2, "n": 6, "p": 0, "t": 6, "ends": [5, 1]},  # a first prompt, with padding
        {"b": 2, "n": 1, "p": 6, "t": 7, "ends": [6, 2]},  # the step after it
        {"b": 1, "n": 3, "p": 4, "t": 7, "ends": [6]},  # a later prompt
        {"b": 2, "n": 4, "p": 9, "t": 4, "ends": [3, 2]},  # in a cache of a fixed length
        {"b": 2, "n": 1, "p": 9, "t": 5, "ends": [4, 3]},
    ]
    agree(net, outputs, *calls, **given)


def test_unidirectional_attention_with_other_keys_than_queries():
    net = Net()
    q, k, past = net.input(2, "n", 16), net.input(2, "m", 16), net.input(2, 2, "p", 8)
    mask, bias = net.input(2, "t", dtype=np.int32), net.input(1, 2, "n", "t")
    options = {"num_heads": 2, "unidirectional": 1, "domain": MS}
    outputs = [
        net.MultiHeadAttention(q, k, net.Neg(k), **options),
        net.MultiHeadAttention(q, k, k, "", mask, bias, past, past, mask_filter_value=-2.0, results=3, **options),
    ]

    def penalties(n, t, **_):
        values = net.random.standard_normal((1, 2, n, t))
        values[0, 0, :, :3] = LOWEST  # so that a first query is left only the keys after it
        return values

    given = {mask: lambda t, **_: np.arange(t) >= [[0], [2]], bias: penalties}
    calls = [{"n": n, "m": m, "p": p, "t": m + p} for n, m, p in [(3, 6, 2), (1, 4, 1), (5, 2, 2), (4, 4, 0)]]
    agree(net, outputs, *calls, **given)


def test_what_is_not_implemented_is_refused_by_name():
    calls = {
        "GroupQueryAttention<causal = 0>(x)": "causal=0",
        "GroupQueryAttention<smooth_softmax = 1>(x)": "smooth_softmax=1",
        'GroupQueryAttention<k_quant_type = "PER_TENSOR">(x)': "k_quant_type=PER_TENSOR",
        "GroupQueryAttention<of_a_later_release = 0>(x)": "of_a_later_release=0",
        "GroupQueryAttention(x, x, x, x, x, x, x, x, x, x, x, x)": "the input head_sink",
        "MultiHeadAttention(x, x, x, x, x, x, x, x, x)": "the input past_sequence_length",
        "RotaryEmbedding(x, x, x, x, x)": "an unknown input at position 4",
    }
    nodes = " ".join(f"y{at} = com.microsoft.{call}" for at, call in enumerate(calls))
    with pytest.raises(srt.CompileError) as refusal:
        srt.loads(parse(f"(float[1, 2, 4] x) => (float[] y0) {{ {nodes} }}").SerializeToString())
    assert re.findall("with (.*) is not supported", str(refusal.value)) == list(calls.values())
