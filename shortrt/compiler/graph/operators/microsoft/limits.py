"""The attributes, inputs and results of ONNX Runtime's own operators that are not implemented."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx import NodeProto, helper


class _Support(NamedTuple):
    attributes: str  # that are implemented, or that change nothing in ONNX Runtime either
    inputs: str  # in order, with "!" before each that is not implemented
    results: str  # likewise


_SCORES = "num_heads scale mask_filter_value unidirectional"
_SUPPORT = {
    "Attention": _Support(
        f"{_SCORES} qkv_hidden_sizes rotary_embedding_dim",
        "input weights bias mask_index past attention_bias !past_sequence_length",
        "output present",
    ),
    "GroupQueryAttention": _Support(
        "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved "
        "qk_norm_epsilon q_norm_epsilon k_norm_epsilon",
        "query key value past_key past_value seqlens_k total_sequence_length cos_cache sin_cache position_ids "
        "attention_bias !head_sink !k_scale !v_scale !q_norm_weight !k_norm_weight !query_seqlens",
        "output present_key present_value !output_qk",
    ),
    "MatMulNBits": _Support("K N bits block_size accuracy_level", "A B scales zero_points !g_idx bias", "Y"),
    "MultiHeadAttention": _Support(
        _SCORES,
        "query key value bias key_padding_mask attention_bias past_key past_value !past_sequence_length "
        "!cache_indirection",
        "output present_key present_value !qk",
    ),
    "QAttention": _Support(
        _SCORES,
        "input weight bias input_scale weight_scale mask_index input_zero_point weight_zero_point past",
        "output present",
    ),
    "RotaryEmbedding": _Support(
        "num_heads rotary_embedding_dim interleaved scale", "input position_ids cos_cache sin_cache", "output"
    ),
}
# The values with which other attributes have no effect. One that a later release adds is refused with any value.
_NEUTRAL: dict[str, tuple[int | str, ...]] = {
    "causal": (1,),
    "do_rotary": (0,),
    "is_packed_batching": (0,),
    "k_quant_type": ("NONE",),
    "kv_cache_bit_width": (0,),
    "past_present_share_buffer": (0,),
    "qk_output": (0,),
    "sliding_window_cache": (0,),
    "smooth_softmax": (0, -1),
    "v_quant_type": ("NONE",),
    "weight_prepacked": (0,),
}


def unsupported_parts(node: NodeProto) -> Iterator[str]:
    """What a node of the domain com.microsoft uses and is not implemented, such as "causal=0"."""
    if (support := _SUPPORT.get(node.op_type)) is None:
        return
    for attribute in node.attribute:
        value = attribute.s.decode(errors="replace") if attribute.s else helper.get_attribute_value(attribute)
        if attribute.name not in support.attributes.split() and value not in _NEUTRAL.get(attribute.name, ()):
            yield f"{attribute.name}={value}"
    yield from _unsupported_values("input", node.input, support.inputs.split())
    yield from _unsupported_values("result", node.output, support.results.split())


def _unsupported_values(role: str, given: Sequence[str], names: Sequence[str]) -> Iterator[str]:
    for at, value in enumerate(given):
        if value and at >= len(names):
            yield f"an unknown {role} at position {at}"
        elif value and names[at].startswith("!"):
            yield f"the {role} {names[at][1:]}"
