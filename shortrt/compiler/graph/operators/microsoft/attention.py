"""The fused attentions and rotary embeddings, spelled out as the attention kernel recognises them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands, rank, refusal
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.operators.quantization import scaled_sums
from shortrt.compiler.graph.operators.shaping import expand, reshape, split, take_runs
from shortrt.compiler.graph.operators.tensors import arange, move_axis, new_axis, pick
from shortrt.compiler.graph.sizes import Size


def _heads(graph: Graph, x: Value, count: int) -> Value:
    """As [batch, head, token, feature]."""
    batch, tokens, width = dims(x)
    return move_axis(graph, reshape(graph, x, [batch, tokens, count, sizes.quotient(width, count)]), 2, 1)


def _merged(graph: Graph, x: Value) -> Value:
    batch, heads, tokens, width = dims(x)
    return reshape(graph, move_axis(graph, x, 1, 2), [batch, tokens, heads * width])


def _allowed(graph: Graph, mask: Value, batch: Size, keys: Size) -> Value:
    """A mask in any of its forms as booleans that broadcast against the scores."""
    if rank(mask) > 1:
        return graph.add(
            "Greater", graph.add("Unsqueeze", mask, [1, 2][: 4 - rank(mask)]) if rank(mask) < 4 else mask, 0
        )
    # The end of each sequence, perhaps followed by the starts.
    count, places = dims(mask)[0], arange(graph, keys, dtype(mask))
    graph.require(sizes.either([sizes.equal(count, batch), sizes.equal(count, 2 * batch)]))
    both = pad(graph, mask, [0], [batch], graph.constant(0, dtype(mask)))
    ends, starts = (reshape(graph, take_runs(graph, both, {0: (at, batch, 1)}), [batch, 1, 1, 1]) for at in (0, batch))
    return graph.add("And", graph.add("Less", places, ends), graph.add("GreaterOrEqual", places, starts))


def _attend(
    graph: Graph, q: Value, k: Value, v: Value, options: dict[str, Any], mask: Value | None, bias: Value | None
) -> Value:
    add, (batch, _, queries, depth), keys = graph.add, dims(q), dims(k)[2]
    scores = add("MatMul", q, move_axis(graph, k, 2, 3)) * (options.get("scale") or depth**-0.5)
    scores = scores + bias if bias else scores
    if mask is not None:
        filler = graph.constant(
            max(options.get("mask_filter_value", -10000.0), float(np.finfo(dtype(q)).min)), dtype(q)
        )
        scores = scores + add("Where", _allowed(graph, mask, batch, keys), graph.constant(0, dtype(q)), filler)
    if options.get("unidirectional"):
        seen = add("LessOrEqual", arange(graph, keys), arange(graph, queries, ones=1) + graph.integers(keys - queries))
        scores = add("Where", seen, scores, float(np.finfo(dtype(q)).min))
    return _merged(graph, add("MatMul", add("Softmax", scores, axis=-1), v))


def _attention(graph: Graph, node: Node) -> Result:
    add, options = graph.add, attributes(node)
    if node.op_type == "QAttention":
        (x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past), extra = operands(node, 9), None
        joint = scaled_sums(graph, add("MatMulInteger", x, w, x_zero, w_zero), x_scale, w_scale)
        parts = split(graph, graph.cast(joint, dtype(bias)) + bias, 2, [dims(w)[1] // 3] * 3)
    else:
        x, w, bias, mask, past, extra = operands(node, 6)[:6]
        widths = options.get("qkv_hidden_sizes") or [dims(w)[1] // 3] * 3
        parts = [add("MatMul", x, each) for each in split(graph, w, 1, widths)]
        parts = [a + b for a, b in zip(parts, split(graph, bias, 0, widths), strict=True)] if bias else parts
    q, k, v = (_heads(graph, each, options["num_heads"]) for each in parts)
    if past is not None:
        k, v = (add("Concat", pick(graph, past, 0, at), each, axis=2) for at, each in enumerate((k, v)))
    present = [add("Concat", new_axis(graph, k, 0), new_axis(graph, v, 0), axis=0) for _ in node.outputs[1:]]
    return [_attend(graph, q, k, v, options, mask, extra), *present]


def _multi_head(graph: Graph, node: Node) -> Result:
    (q, k, v, bias, mask, extra, *past), options = operands(node, 8)[:8], attributes(node)
    if rank(q) != 3 or k is None or v is None:
        raise refusal(node, "with packed operands", "Optimise the model for the CPU.")
    count, given = options["num_heads"], [q, k, v]
    widths = [dims(x)[2] if rank(x) == 3 else dims(x)[1] * dims(x)[3] for x in given]
    for at, x in enumerate(given):
        if rank(x) == 3:
            given[at] = _heads(graph, x + split(graph, bias, 0, widths)[at] if bias else x, count)
    if past[0] is not None:
        given[1:] = (graph.add("Concat", *pair, axis=2) for pair in zip(past, given[1:], strict=True))
    return [_attend(graph, *given, options, mask, extra), *given[1:]][: len(node.outputs)]  # type: ignore[call-arg]


def _rotated(
    graph: Graph, x: Value, positions: Value, cosines: Value, sines: Value, interleaved: bool, count: int = 0
) -> Value:
    """x[batch, head, token, feature] at positions[batch or 1, token]. Only the first `count` features turn."""
    half, (*rows, depth) = count // 2 or dims(cosines)[1], dims(x)
    cosine, sine = (
        new_axis(graph, graph.add("Gather", take_runs(graph, each, {1: (0, half, 1)}), positions), 1)
        for each in (cosines, sines)
    )
    turning, rest = split(graph, x, 3, [2 * half, depth - 2 * half])
    axis = 4 if interleaved else 3
    pairs = reshape(graph, turning, [*rows, half, 2] if interleaved else [*rows, 2, half])
    a, b = (pick(graph, pairs, axis, at) for at in (0, 1))
    pairs = graph.add(
        "Concat", *(new_axis(graph, y, axis) for y in (a * cosine - b * sine, b * cosine + a * sine)), axis=axis
    )
    return graph.add("Concat", reshape(graph, pairs, [*rows, 2 * half]), rest, axis=3)


def _rotary(graph: Graph, node: Node) -> Result:
    (x, positions, *tables), options = operands(node), attributes(node)
    y = x if rank(x) == 4 else _heads(graph, x, options.get("num_heads") or dims(x)[2] // (2 * dims(tables[0])[1]))
    if rank(positions) < 2:
        positions = new_axis(graph, arange(graph, dims(y)[2]) + positions, 0)
    y = _rotated(
        graph,
        y,
        positions,
        tables[0],
        tables[1],
        bool(options.get("interleaved")),
        options.get("rotary_embedding_dim", 0),
    )
    return y if rank(x) == 4 else _merged(graph, y)


def _grouped(graph: Graph, node: Node) -> Result:
    add, options = graph.add, attributes(node)
    q, k, v, past_k, past_v, last, total, cosines, sines, positions, bias = operands(node, 11)[:11]
    heads, shared = options["num_heads"], options["kv_num_heads"]
    if k is None:
        q, k, v = split(graph, _heads(graph, q, heads + 2 * shared), 1, [heads, shared, shared])
    else:
        q, k, v = _heads(graph, q, heads), _heads(graph, k, shared), _heads(graph, v, shared)
    (batch, _, queries, depth), (total,) = dims(q), graph.elements(total)
    # A first prompt starts at 0, whatever padding follows it. Later tokens end at their sequence's last position.
    last = reshape(graph, graph.cast(last, np.int64), [batch, 1])
    places = add(
        "Where", graph.integers(sizes.equal(total, queries), bool), 0, last - graph.integers(queries - 1)
    ) + arange(graph, queries)
    if options.get("do_rotary"):
        q, k = (
            _rotated(graph, x, positions or places, cosines, sines, bool(options.get("rotary_interleaved")))
            for x in (q, k)
        )
    if past_k is not None:
        room, targets = (
            sizes.greatest(total - dims(past_k)[2], 0),
            expand(graph, add("Unsqueeze", places, [1, 3]), dims(k)),
        )
        longer = (pad(graph, old, [0] * 4, [0, 0, room, 0], graph.constant(0, dtype(q))) for old in (past_k, past_v))
        k, v = (add("ScatterElements", old, targets, new, axis=2) for old, new in zip(longer, (k, v), strict=True))
    own, keys = add("Unsqueeze", places, [1, 2, 4]), arange(graph, dims(k)[2])
    seen = add("LessOrEqual", keys, own)
    if (window := options.get("local_window_size", -1)) > 0:
        seen = add("And", seen, add("Greater", keys, own - window))
    q = reshape(graph, q, [batch, shared, heads // shared, queries, depth])
    scores = add("MatMul", q, move_axis(graph, new_axis(graph, k, 2), 3, 4)) * (options.get("scale") or depth**-0.5)
    if cap := options.get("softcap"):
        scores = add("Tanh", scores / cap) * cap
    if bias is not None:
        first, count, *rest = dims(bias)
        scores = scores + reshape(graph, bias, [first, *((1, 1) if count == 1 else dims(q)[1:3]), *rest])
    y = add("MatMul", add("Softmax", add("Where", seen, scores, -np.inf), axis=-1), new_axis(graph, v, 2))
    return [_merged(graph, reshape(graph, y, [batch, heads, queries, depth])), k, v][: len(node.outputs)]


ATTENTION: dict[str, Callable[[Graph, Node], Result]] = {
    "Attention": _attention,
    "GroupQueryAttention": _grouped,
    "MultiHeadAttention": _multi_head,
    "QAttention": _attention,
    "RotaryEmbedding": _rotary,
}
