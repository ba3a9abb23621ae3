"""The frequencies of a rotary embedding, with each way to scale them."""

import math
from typing import NamedTuple

import numpy as np

from shortrt.dtypes import Array
from shortrt.errors import LoadError
from shortrt.llm.settings import Settings

ORIGINAL = "original_max_position_embeddings"


class Rotary(NamedTuple):
    frequencies: tuple[tuple[float, ...], ...]  # in radians a position. A second set is for long sequences.
    gain: float = 1.0
    long_from: int | None = None  # the length above which a sequence takes the second set


def rope_settings(s: Settings) -> Settings:
    """transformers 5 gathers in rope_parameters what earlier versions keep at the top and in rope_scaling."""
    own = s.part("rope_scaling") or s.part("rope_parameters")
    return Settings(
        s.only("rope_theta", "partial_rotary_factor", "rope_interleaved") | own | s.only(ORIGINAL), s.origin
    )


def rotary(rope: Settings, head_dim: int, context: int, partly: bool = False) -> Rotary:
    """Only with `partly` can the family turn less than a whole head."""
    share = 1 if rope.get("rope_type") == "proportional" else rope.number("partial_rotary_factor", 1)
    turned = int(head_dim * share)
    if (share != 1 and not partly) or rope.get("rope_interleaved") or turned % 2 or not 0 < turned <= head_dim:
        raise LoadError(f"{rope.origin} asks for a partial or interleaved rotary embedding, which is not supported.")
    return _scaled(rope, turned, context)


def _scaled(rope: Settings, features: int, context: int) -> Rotary:
    """`rope` is as transformers' rope_parameters. A .gguf file may add `divisors` and a `gain` to any type."""
    if nested := [key for key, value in rope.items() if isinstance(value, dict)]:
        raise rope.unsupported(nested[0], "This family takes one set of rotary settings for all its layers.")
    kind, theta = rope.get("rope_type", rope.get("type", "default")), rope.number("rope_theta", 10000)
    exponents = np.arange(0, features, 2, dtype=np.float32) / features
    # Rounded to float32 at each step, as in training: the error grows with the position.
    plain: Array = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    original = rope.number(ORIGINAL, context)

    def needed(key: str) -> float:
        if key not in rope:
            raise LoadError(f"{rope.origin} has rope type {kind!r} without its {key!r}.")
        return rope.number(key)

    def divided(frequencies: Array, key: str) -> Array:
        return frequencies / np.array(rope.numbers(key, len(plain)), np.float32)

    gain, long_from = 1.0, None
    match kind:
        case "default" | "dynamic":  # the same up to max_position_embeddings, where the context ends
            sets = [plain]
        case "linear":
            sets = [plain / np.float32(needed("factor"))]
        case "proportional":  # only the first pairs turn
            turning = np.arange(len(plain)) < int(rope.number("partial_rotary_factor", 1) * features // 2)
            sets = [plain * turning / np.float32(rope.number("factor", 1))]
        case "llama3":  # slow rotations are slowed by the factor, fast ones are kept, and the rest are blended
            low, high = needed("low_freq_factor"), needed("high_freq_factor")
            kept = np.interp(plain * (original / math.tau), [low, max(high, low)], [0, 1])
            sets = [plain * (kept + (1 - kept) / needed("factor"))]
        case "yarn":  # likewise, but blended by the feature's number
            factor = rope.number("factor", context / original)
            slowed = _yarn_shares(rope, features, original, theta)
            sets, gain = [plain * (1 - slowed + slowed / factor)], _yarn_gain(rope, factor)
        case "longrope" | "su":
            sets, long_from = [divided(plain, "short_factor"), divided(plain, "long_factor")], int(original)
            factor = max(rope.number("factor", context / original), 1)
            gain = rope.number("attention_factor", math.sqrt(1 + math.log(factor, max(original, 2))))
        case _:
            raise LoadError(
                f"{rope.origin} has rope type {kind!r}, which is not supported.\n"
                "The supported types are default, linear, dynamic, llama3, yarn, longrope and proportional."
            )
    sets = [divided(each, "divisors") for each in sets] if "divisors" in rope else sets
    return Rotary(tuple(tuple(each.tolist()) for each in sets), gain * rope.number("gain", 1), long_from)


def _yarn_shares(rope: Settings, features: int, original: float, theta: float) -> Array:
    """How far each frequency is slowed, from 0 to 1."""
    if theta <= 1:
        raise rope.refusal("rope_theta", "above 1", theta)

    def pair_that_makes(key: str, usual: float) -> float:
        turns = rope.number(key) if rope.get(key) else usual
        return features / 2 * math.log(original / (math.tau * turns), theta)

    low, high = pair_that_makes("beta_fast", 32), pair_that_makes("beta_slow", 1)
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, features - 1)
    return np.asarray(np.clip((np.arange(features // 2) - low) / (high - low or 1e-3), 0, 1))


def _yarn_gain(rope: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return rope.number("attention_factor", gain)
