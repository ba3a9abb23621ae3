"""The frequencies of a rotary embedding, with each way to scale them."""

import math

import numpy as np

from shortrt.dtypes import Array
from shortrt.errors import LoadError
from shortrt.llm.architecture import Rotary
from shortrt.llm.settings import Settings

_ORIGINAL = "original_max_position_embeddings"


def rotary(rope: Settings, features: int, context: int, theta: float = 10000) -> Rotary:
    """`rope` has the embedding's own settings, and the model's where it lacks them."""
    kind, theta = rope.get("rope_type", rope.get("type", "default")), rope.number("rope_theta", theta)
    exponents = np.arange(0, features, 2, dtype=np.float32) / features
    # Rounded to float32 at each step, as in training: the error grows with the position.
    plain: Array = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)

    def needed(key: str) -> float:
        if key not in rope:
            raise LoadError(f"{rope.origin} has rope type {kind!r} without its {key!r}.")
        return rope.number(key)

    def divided(key: str) -> Array:
        if not isinstance(factors := rope.get(key), list) or len(factors) != len(plain):
            raise rope.refusal(key, f"a list of {len(plain)} numbers", factors)
        return plain / np.array([Settings({key: each}, rope.origin).number(key) for each in factors], np.float32)

    gain, long_from = 1.0, None
    match kind:
        case "default" | "dynamic":  # the same up to max_position_embeddings, where the context ends
            sets = [divided("divisors") if "divisors" in rope else plain]  # as which GGUF stores llama3's
        case "linear":
            sets = [plain / np.float32(needed("factor"))]
        case "llama3":  # slow rotations are slowed by the factor, fast ones are kept, and the rest are blended
            turns = plain * (needed(_ORIGINAL) / math.tau)
            kept = np.interp(turns, [needed("low_freq_factor"), needed("high_freq_factor")], [0, 1])
            sets = [plain * (kept + (1 - kept) / needed("factor"))]
        case "yarn":  # likewise, but blended by the feature's number
            original = rope.number(_ORIGINAL, context)
            factor, bounds = (
                rope.number("factor", context / original),
                (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1),
            )
            low, high = (features / 2 * math.log(original / (math.tau * turns), theta) for turns in bounds)
            low, high = (math.floor(low), math.ceil(high)) if rope.flag("truncate", True) else (low, high)
            low, high = max(low, 0), min(high, features - 1)
            slowed = np.clip((np.arange(len(plain)) - low) / (high - low or 1e-3), 0, 1)
            sets, growth = [plain * (1 - slowed + slowed / factor)], 0.1 * math.log(max(factor, 1))
            weights = rope.get("mscale"), rope.get("mscale_all_dim")
            gain = (
                (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
                if all(weights)
                else 1 + growth
            )
            gain = rope.number("attention_factor", gain)
        case "longrope" | "su":
            sets, long_from = [divided("short_factor"), divided("long_factor")], int(needed(_ORIGINAL))
            factor = max(rope.number("factor", context / long_from), 1)
            gain = rope.number("attention_factor", math.sqrt(1 + math.log(factor, max(long_from, 2))))
        case _:
            raise LoadError(
                f"{rope.origin} has rope type {kind!r}, which is not supported.\n"
                "The supported types are default, linear, dynamic, llama3, yarn and longrope."
            )
    return Rotary(tuple(tuple(each.tolist()) for each in sets), gain, long_from)
