"""The fused attentions and rotary embeddings, spelled out as the attention kernel recognises them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands, rank, refusal
from shortrt.compiler.graph.operators.factors import wide_product, widened
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.operators.quantization import scaled_sums
from shortrt.compiler.graph.operators.reductions import narrow, reduce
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


def _lowest(x: Value) -> float:
    """The most negative finite number of a tensor's type."""
    return float(ml_dtypes.finfo(dtype(x)).min)


def _allowed(graph: Graph, mask: Value, batch: Size, keys: Size) -> Value:
    """A mask in any of its forms as booleans that broadcast against the scores."""
    if rank(mask) > 1:
        return graph.add(
            "Greater", graph.add("Unsqueeze", mask, [1, 2][: 4 - rank(mask)]) if rank(mask) < 4 else mask, 0
        )
    # The end of each sequence, perhaps followed by the starts, or by offsets that only a GPU's kernels read.
    count, places = dims(mask)[0], arange(graph, keys, dtype(mask))
    graph.require(sizes.either([sizes.equal(count, each) for each in (batch, 2 * batch, 3 * batch + 2)]))
    both = pad(graph, mask, [0], [batch], graph.constant(0, dtype(mask)))
    ends, starts = (reshape(graph, take_runs(graph, both, {0: (at, batch, 1)}), [batch, 1, 1, 1]) for at in (0, batch))
    starts = starts * graph.integers(sizes.equal(count, 2 * batch), dtype(mask))
    return graph.add("And", graph.add("Less", places, ends), graph.add("GreaterOrEqual", places, starts))


def _earlier(graph: Graph, queries: Size, keys: Size, past: Size) -> Value:
    """[query, key]: what a unidirectional query sees. In ONNX Runtime the last one sees every key, however many."""
    query = arange(graph, queries, ones=1)
    is_last = graph.add("Equal", query, graph.integers(queries - 1))
    limit = graph.add("Where", is_last, graph.integers(keys), query + graph.integers(past))
    return graph.add("LessOrEqual", arange(graph, keys), limit)


def _attend(
    graph: Graph, qkv: Sequence[Value], past: Size, options: dict[str, Any], mask: Value | None, bias: Value | None
) -> Value:
    """The first `past` keys come from a cache. Masks are added, which decides the rows in which every key is masked."""
    add, (q, k, v) = graph.add, qkv
    (batch, _, queries, depth), keys = dims(q), dims(k)[2]
    scores = wide_product(graph, q, move_axis(graph, k, 2, 3)) * (options.get("scale") or depth**-0.5)
    zero, lowest = graph.constant(0, dtype(scores)), _lowest(q)
    penalty = zero
    if mask is not None:
        filler = options.get("mask_filter_value", -10000.0)
        filler = max(filler, lowest) if math.isfinite(filler) else filler
        penalty = add("Where", _allowed(graph, mask, batch, keys), zero, filler)
    if options.get("unidirectional") == 1:
        penalty = add("Where", _earlier(graph, queries, keys, past), penalty, lowest)
    scores = scores if penalty is zero else scores + penalty
    scores = scores + widened(graph, bias) if bias else scores
    return _merged(graph, narrow(graph, wide_product(graph, add("Softmax", scores, axis=-1), v), dtype(v)))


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
    return [_attend(graph, (q, k, v), dims(k)[2] - dims(q)[2], options, mask, extra), *present]


def _multi_head(graph: Graph, node: Node) -> Result:
    (q, k, v, bias, mask, extra, *past), options = operands(node, 8)[:8], attributes(node)
    if rank(q) != 3 or k is None or v is None:
        raise refusal(node, "with packed operands", "Optimise the model for the CPU.")
    count, given = options["num_heads"], [q, k, v]
    widths = [dims(x)[2] if rank(x) == 3 else dims(x)[1] * dims(x)[3] for x in given]
    for at, x in enumerate(given):
        if rank(x) == 3:
            given[at] = _heads(graph, x + split(graph, bias, 0, widths)[at] if bias else x, count)
    cached = 0 if past[0] is None else dims(past[0])[2]
    if past[0] is not None:
        given[1:] = (graph.add("Concat", *pair, axis=2) for pair in zip(past, given[1:], strict=True))
    return [_attend(graph, given, cached, options, mask, extra), *given[1:]][: len(node.outputs)]


def _rotated(
    graph: Graph, x: Value, positions: Value, cosines: Value, sines: Value, interleaved: bool, count: Size = 0
) -> Value:
    """x[batch, head, token, feature] at positions[batch or 1, token]. Only the first `count` features turn."""
    half, (*rows, depth) = dims(cosines)[1] if count == 0 else count // 2, dims(x)
    graph.require(sizes.less(half, dims(cosines)[1] + 1), "the table of cosines is too narrow")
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
    if rank(positions) < 2:  # one number, from which they count on
        positions = new_axis(graph, arange(graph, dims(y)[2]) + reshape(graph, positions, [1]), 0)
    count = options.get("rotary_embedding_dim") or dims(y)[3]
    y = _rotated(graph, y, positions, tables[0], tables[1], options.get("interleaved") == 1, count)
    return y if rank(x) == 4 else _merged(graph, y)


def _extended(graph: Graph, cache: Value, kept: Value, new: Value, places: Value, total: Size) -> Value:
    """The first kept[batch, 1] tokens of a cache, `new` at places[batch, token], and zeros up to at least `total`."""
    add, length = graph.add, dims(cache)[2]
    is_kept = add("Less", arange(graph, length, ones=1), add("Unsqueeze", kept, [2, 3]))
    room = [0, 0, sizes.greatest(total - length, 0), 0]
    longer = pad(graph, add("Where", is_kept, cache, 0), [0] * 4, room, graph.constant(0, dtype(cache)))
    if dims(new)[2] == 0:  # a layer that shares the cache of an earlier one
        return longer
    return add("ScatterElements", longer, expand(graph, add("Unsqueeze", places, [1, 3]), dims(new)), new, axis=2)


def _goes_by_blocks(q: Value, options: dict[str, Any]) -> bool:
    """Which of its two methods ONNX Runtime takes. They differ on padding, and on a query whose keys are all masked."""
    return dtype(q) == np.float32 and options.get("softcap", 0) <= 0


def _visible(graph: Graph, q: Value, places: Value, last: Value, keys: Size, options: dict[str, Any]) -> Value:
    """[batch, 1, 1, query, key]: the keys up to a query's own, without those of the padding after last[batch, 1]."""
    add, key, newest = graph.add, arange(graph, keys), graph.add("Min", places, last)
    seen = add("LessOrEqual", key, add("Unsqueeze", newest, [1, 2, 4]))
    if (window := options.get("local_window_size", -1)) < 0:
        return seen
    too_old = (places if _goes_by_blocks(q, options) else newest) - window
    return add("And", seen, add("Greater", key, add("Unsqueeze", too_old, [1, 2, 4])))


def _attend_in_groups(
    graph: Graph, qkv: Sequence[Value], seen: Value, bias: Value | None, options: dict[str, Any]
) -> Value:
    add, (q, k, v) = graph.add, qkv
    (batch, heads, queries, depth), (_, shared, keys, _) = dims(q), dims(k)
    q = reshape(graph, q, [batch, shared, heads // shared, queries, depth])
    scores = wide_product(graph, q, move_axis(graph, new_axis(graph, k, 2), 3, 4)) * (
        options.get("scale") or depth**-0.5
    )
    if (cap := options.get("softcap", 0)) > 0:
        scores = add("Tanh", scores / cap) * cap
    if bias is not None:  # which ends with the sequence, though the cache may be longer
        first, count, rows, columns = dims(bias)
        bias = pad(graph, bias, [0] * 4, [0, 0, 0, keys - columns], graph.constant(0, dtype(bias)))
        bias = reshape(graph, bias, [first, *((1, 1) if count == 1 else dims(q)[1:3]), rows, keys])
        scores = scores + widened(graph, bias)
    weights = add("Softmax", add("Where", seen, scores, -np.inf), axis=-1)
    y = narrow(graph, wide_product(graph, weights, new_axis(graph, v, 2)), dtype(v))
    masking = bias if _goes_by_blocks(q, options) else None
    if masking is not None or options.get("local_window_size", -1) >= 0:  # a query that is left no key gives zeros
        penalties = add("Where", seen, masking or graph.constant(0, dtype(q)), -np.inf)
        is_blind = add("LessOrEqual", reduce(graph, "ReduceMax", penalties, (4,)), _lowest(q))
        y = add("Where", is_blind, 0, y)
    return _merged(graph, reshape(graph, y, [batch, heads, queries, depth]))


def _grouped(graph: Graph, node: Node) -> Result:
    add, options = graph.add, attributes(node)
    q, k, v, past_k, past_v, last, total, cosines, sines, positions, bias = operands(node, 11)[:11]
    heads, shared = options["num_heads"], options["kv_num_heads"]
    if k is None:
        q, k, v = split(graph, _heads(graph, q, heads + 2 * shared), 1, [heads, shared, shared])
    else:
        q, k, v = _heads(graph, q, heads), _heads(graph, k, shared), _heads(graph, v, shared)
    (batch, _, queries, _), (total,) = dims(q), graph.elements(total)
    cached, added = 0 if past_k is None else dims(past_k)[2], dims(k)[2]
    is_first = sizes.equal(total, queries)
    graph.require(
        sizes.either([is_first, sizes.less(total, cached + added + 1)]),
        "total_sequence_length exceeds the cached and the new tokens",
    )
    if added != 0:
        graph.require_equal([added], [queries])

    # A first prompt starts at 0, whatever padding follows it. Later tokens end at their sequence's last position.
    first_prompt = graph.integers(is_first, bool)
    last = reshape(graph, graph.cast(last, np.int64), [batch, 1])
    start = add("Where", first_prompt, 0, last - graph.integers(queries - 1))
    places = start + arange(graph, queries)
    if options.get("do_rotary") == 1:
        turns = places if positions is None else _positions(graph, positions, first_prompt, batch, queries)
        q, k = (
            _rotated(graph, x, turns, cosines, sines, options.get("rotary_interleaved") == 1) if dims(x)[2] != 0 else x
            for x in (q, k)
        )
    if past_k is not None:
        kept = last + 1 if added == 0 else start
        k, v = (_extended(graph, old, kept, new, places, total) for old, new in ((past_k, k), (past_v, v)))
    seen = _visible(graph, q, places, last, dims(k)[2], options)
    return [_attend_in_groups(graph, (q, k, v), seen, bias, options), k, v][: len(node.outputs)]


def _positions(graph: Graph, given: Value, first_prompt: Value, batch: Size, queries: Size) -> Value:
    """Every row of a first prompt counts on from the very first position. Later tokens have their own."""
    flat = reshape(graph, given, [sizes.product(dims(given))])
    graph.require(sizes.less(batch * queries - 1, dims(flat)[0]), "there are fewer position_ids than tokens")
    own = reshape(graph, take_runs(graph, flat, {0: (0, batch * queries, 1)}), [batch, queries])
    return graph.add("Where", first_prompt, pick(graph, flat, 0, 0) + arange(graph, queries), own)


ATTENTION: dict[str, Callable[[Graph, Node], Result]] = {
    "Attention": _attention,
    "GroupQueryAttention": _grouped,
    "MultiHeadAttention": _multi_head,
    "QAttention": _attention,
    "RotaryEmbedding": _rotary,
}
