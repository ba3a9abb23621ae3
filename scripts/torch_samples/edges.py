"""Other values for a call's tensors. They cost no compilation, so each call gets all of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_samples.calls import Call

_WHOLE = (0, 1, -1, 2, -2, 3, 7, -7, 100, -100, 2**24 + 1, -(2**31), 2**31 - 1, 1_700_000_123_456, -(2**53) - 1, 2**62)
_LARGE = (20.5, -20.5, 87.0, -87.0, 100.0, -100.0, 1000.0, -1000.0, 3e4, -3e4)
_HUGE = (3e8, -1e9, 1e18, -1e18, 1e30, -1e30, 1.0, -1.0)
_TINY = (1e-4, -1e-4, 1e-8, -1e-8, 1e-20, -1e-20)


def _drawn(x: Any, values: Sequence[Any] | Any, share: float = 1) -> Any:
    """With these values in a share of the places, and in one at least."""
    values = torch.as_tensor(values, dtype=torch.float64 if x.is_floating_point() else torch.int64).flatten()
    chances = torch.rand(x.shape)
    chosen = (chances < share) | (chances == chances.min())
    return torch.where(chosen, values[torch.randint(len(values), x.shape)].to(x.dtype), x)


def _with_row(x: Any, value: Any) -> Any:
    rows = x.reshape(-1, x.shape[-1] if x.ndim else 1).clone()
    rows[0] = value
    return rows.reshape(x.shape)


_FLOATS: dict[str, Callable[[Any], Any]] = {
    "ties": lambda x: _drawn(x, (-2.5, -2, -1, -0.5, 0.5, 1, 1.5, 2, 3)),
    "zeros": lambda x: _drawn(x, (0.0, -0.0), 0.5),
    "a row of zeros": lambda x: _with_row(x, 0),
    "a row of -inf": lambda x: _with_row(x, -math.inf),
    "NaN": lambda x: _drawn(x, [math.nan], 0.1),
    "infinities": lambda x: _drawn(x, (math.inf, -math.inf), 0.1),
    "large": lambda x: _drawn(x, _LARGE, 0.5),
}
_ELEMENTWISE_FLOATS: dict[str, Callable[[Any], Any]] = {
    "huge": lambda x: _drawn(x, _HUGE, 0.7),
    "tiny": lambda x: _drawn(x, _TINY, 0.7),
    "all that is special": lambda x: _drawn(x, (math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1)),
}
_INDICES: dict[str, Callable[[Any], Any]] = {
    "repeated integers": lambda x: _drawn(x, x.flatten()[:2]),
    "negative integers": lambda x: _drawn(x, [-1], 0.3),
}
_INTEGERS: dict[str, Callable[[Any], Any]] = {
    "large integers": lambda x: _drawn(x, _WHOLE),
    "large integers but 0": lambda x: _drawn(x, _WHOLE[1:]),
}
_MASKS: dict[str, Callable[[Any], Any]] = {
    "a false row": lambda x: _with_row(x, False),
    "all false": torch.zeros_like,
    "all true": torch.ones_like,
}


def _changes(call: Call, at: int, x: Any) -> dict[str, Callable[[Any], Any]]:
    if not x.numel():
        return {}
    if x.is_floating_point():
        return _FLOATS | (_ELEMENTWISE_FLOATS if call.is_elementwise else {})
    if x.dtype == torch.bool:
        return _MASKS
    # Other integers may be counts, for which eager PyTorch would allocate without end.
    return _INDICES | (_INTEGERS if call.is_elementwise or (at == 0 and call.name != "bincount") else {})


def variants(call: Call) -> Iterator[tuple[str, list[Any]]]:
    """The sample itself, and each kind of edge value in all tensors, in the first alone, and in all but the first."""
    torch.manual_seed(0)
    tensors = call.tensors
    yield "the sample", tensors
    changes = [_changes(call, at, x) for at, x in enumerate(tensors)]
    for kind in dict.fromkeys(kind for each in changes for kind in each):
        places = [at for at, each in enumerate(changes) if kind in each]
        for chosen in [places, places[:1], places[1:]] if len(places) > 1 else [places]:
            yield kind, [changes[at][kind](x) if at in chosen else x for at, x in enumerate(tensors)]
