"""Differences from eager PyTorch that are not counted as wrong, each with its reason."""

import re

_INFINITE = "a row of -inf|infinities|all that is special"
_NOT_FINITE = f"NaN|{_INFINITE}"

# A reason, a pattern for the operators, and one for how the description of the difference begins.
_KNOWN = [
    ("its memory is not initialised", r"(new_)?empty.*", ""),
    ("PyTorch does not say which of equal elements is taken", r"topk|sort", r".*: result 1"),
    ("PyTorch does not say which of equal elements is taken", r"argsort", "(?!the sample)"),
    ("PyTorch does not say where NaN goes", r"unique", "NaN"),
    ("PyTorch gives the place of the last NaN in a window", r".*max_pool.*", r"NaN: result (1|0.* is [01]\.0 )"),
    ("an index is out of range", r"_unsafe_masked_index.*", "negative integers"),
    (
        "one formula gives NaN where the other gives an infinity or a limit",
        r"(var|std)_mean.*|.*(batch|group|instance|layer)_norm.*|_softmax_backward_data|.*_attention",
        _INFINITE,
    ),
    (
        "only one of the two multiplies a NaN or an infinity by a weight of zero",
        r".*_aa|interpolate to one row|fft\..*|stft",
        _NOT_FINITE,
    ),
    ("PyTorch's product overflows on the way", r"prod", "large: .* instead of nan"),
    ("terms of 10^9 cancel, after sums in another order", r".*conv_transpose[23]d", r"large: .* in [12] of"),
    ("PyTorch does not say which pixel lies at NaN", r".*grid_sample.*", f"({_NOT_FINITE}): .* instead of (?!nan)"),
]


def reason_for(operator: str, difference: str) -> str | None:
    fitting = (why for why, names, start in _KNOWN if re.fullmatch(names, operator) and re.match(start, difference))
    return next(fitting, None)
