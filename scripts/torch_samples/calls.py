"""Choosing a few unlike calls of each operator among PyTorch's OpInfo samples."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

from torch_samples import extras

_MOST_SAMPLES = 300  # that are looked at
_MOST_ELEMENTS = 20_000
_ELEMENTWISE_LENGTH = 67  # whole vectors and a remainder, with room for many pairs of edge values

OPERATORS = {info.full_name: info for info in op_db}
EXTRAS = extras.ELEMENTWISE | extras.OTHERS


class Call(torch.nn.Module):  # type: ignore[misc]
    """An operator with its other arguments bound, from real tensors to real tensors."""

    def __init__(self, name: str, function: Any, args: Sequence[Any], named: dict[str, Any]) -> None:
        super().__init__()
        self.name, self.function = name, function
        self.is_elementwise = name in extras.ELEMENTWISE or isinstance(function, UnaryUfuncInfo | BinaryUfuncInfo)
        self.leaves, self.tree = pytree.tree_flatten((args, named), is_leaf=lambda x: isinstance(x, torch.Size))
        self.eval()

    @property
    def tensors(self) -> list[Any]:
        return [each.detach().contiguous() for each in self.leaves if torch.is_tensor(each)]

    def forward(self, *tensors: Any) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(each) else each for each in self.leaves]
        args, named = pytree.tree_unflatten(leaves, self.tree)
        results = filter(torch.is_tensor, pytree.tree_leaves(self.function(*args, **named)))
        return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]

    def traits(self) -> set[tuple[int, str]]:
        """What may take the call down another path of a translation."""

        def trait(x: Any) -> str:
            if torch.is_tensor(x):
                return f"{x.dtype} {min(x.ndim, 2)} {x.numel() == 0}"
            return f"{type(x)} {max(-1, min(x, 3))}" if type(x) is int else str(x)

        return {(-1, str(self.tree)), *enumerate(map(trait, self.leaves))}

    def __str__(self) -> str:
        shown = [f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else x for x in self.leaves]
        args, named = pytree.tree_unflatten(shown, self.tree)
        listed = ", ".join([*map(str, args), *(f"{key}={value}" for key, value in named.items())])
        return f"{self.name}({listed})".replace("torch.", "")


def _lengthened(x: Any) -> Any:
    if not torch.is_tensor(x) or x.numel() < 2:
        return x
    return x.flatten()[torch.arange(_ELEMENTWISE_LENGTH) % x.numel()]


def _all_calls(info: Any, dtype: Any) -> Iterator[Call]:
    for sample in itertools.islice(info.sample_inputs("cpu", dtype), _MOST_SAMPLES):
        args = sample.input, *sample.args
        if isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo):
            if not all(x.numel() > 1 for x in args if torch.is_tensor(x)):
                continue
            args = tuple(map(_lengthened, args))
        yield Call(info.full_name, info, args, sample.kwargs)
        if isinstance(info, BinaryUfuncInfo) and info.supports_rhs_python_scalar and dtype != torch.bool:
            yield Call(info.full_name, info, (args[0], 0.1 if dtype.is_floating_point else 7), sample.kwargs)


def _is_usable(call: Call) -> bool:
    tensors = [each for each in call.leaves if torch.is_tensor(each)]
    return all(x.layout == torch.strided and not x.is_complex() and x.numel() <= _MOST_ELEMENTS for x in tensors)


def _choose(name: str, dtype: Any, count: int) -> list[Call]:
    """Each call has the most traits that those before it lack. The first has elements to compute, if any has."""
    info = OPERATORS[name]
    if not info.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(0)
    traits = {call: call.traits() for call in filter(_is_usable, _all_calls(info, dtype))}
    chosen, seen = list[Call](), set[tuple[int, str]]()

    def worth(call: Call) -> tuple[bool, int, bool]:
        is_full = all(x.numel() > 3 for x in call.tensors[:1])
        return is_full and not chosen, len(traits[call] - seen), is_full

    while len(chosen) < count and any(each - seen for each in traits.values()):
        chosen.append(max(traits, key=worth))
        seen |= traits[chosen[-1]]
    return chosen


def calls_of(name: str, counts: dict[Any, int]) -> Iterator[Call]:
    """At most so many for each element type. An extra is one call."""
    if name in EXTRAS:
        yield Call(name, EXTRAS[name][0], EXTRAS[name][1:], {})
        return
    for dtype, count in counts.items():
        yield from _choose(name, dtype, count)
