"""Whether float16 can hold a model's keys and values, for every prompt. That follows from its weights."""

import math
from collections.abc import Mapping

import numpy as np

from shortrt.dtypes import Array
from shortrt.llm.architecture import ATTENTION, Architecture
from shortrt.llm.tensors import Stored

_LARGEST = 60000  # below float16's 65,504 by more than the sums' rounding
_SMALLEST = 2**-9  # where a whole layer stays below this, its usual numbers are float16's subnormal ones
_ROUNDING = 0.025  # the most that rounding groups of 32 to 8 bits moves a row, as a share of its length


def fits_float16(model: Architecture, stored: Mapping[str, Stored]) -> bool:
    for at, layer in enumerate(model.layers):
        prefix = f"model.layers.{at}."
        own = {key.removeprefix(prefix): stored[key] for key in model.layer_weights(at)}
        if model.head_norms:
            keys = math.sqrt(model.head_dim) * np.abs(own["self_attn.k_norm.weight"].floats() + model.gain_offset).max()
        else:
            keys = _bound(model, own, ATTENTION[1])
        if layer.rotary:  # which can gather the length of a pair in one of its features
            keys *= math.sqrt(2) * layer.rotary.gain
        if not all(_SMALLEST < each < _LARGEST for each in (keys, _bound(model, own, ATTENTION[2]))):
            return False
    return True


def _bound(model: Architecture, weights: Mapping[str, Stored], name: str) -> float:
    """No result of this product is larger, by Cauchy and Schwarz: a normalised row is at most √width long."""

    def vector(key: str) -> Array:
        return weights[key].floats() if key in weights else np.zeros(1, np.float32)

    matrix, longest = weights[f"{name}.weight"].floats(), math.sqrt(model.width)
    gain = vector("input_layernorm.weight") + model.gain_offset
    with np.errstate(all="ignore"):  # a bound that is not finite does not fit
        shift = np.linalg.norm(vector("input_layernorm.bias"))
        rounding = _ROUNDING * (longest * np.abs(gain).max() + shift)
        scaled = longest * np.linalg.norm(matrix * gain, axis=1)
        shifted = (shift + rounding) * np.linalg.norm(matrix, axis=1)
        return float((scaled + shifted + np.abs(vector(f"{name}.bias"))).max())
