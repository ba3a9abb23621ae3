"""Finding the dynamic sizes that must not be 1 or 0.

PyTorch traces as if each were at least 2, and records no guard for that. Most graphs hold for less all the same, but
not one from code that squeezes an axis or tests for a single row.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from shortrt.compiler.frontends.frameworks.pytorch.conditions import holds
from shortrt.compiler.frontends.frameworks.pytorch.guards import Symbols
from shortrt.compiler.frontends.frameworks.pytorch.interface import Interface
from shortrt.compiler.frontends.frameworks.pytorch.recurrent import NoisyLayers, WholeLayers
from shortrt.compiler.frontends.frameworks.pytorch.running import Runner, agree

_OTHER_SIZES = (2, 3, 4, 8, 16, 32, 64)
_ALL_GROUPS_UP_TO = 4  # symbols. More are tried singly, and all at once.


def _shape(fake: Any, sizes: Mapping[Any, int]) -> list[int | None]:
    """With None where a size depends on values."""
    formulas = [size if isinstance(size, int) else size.node.expr.xreplace(sizes) for size in fake.shape]
    return [int(each) if getattr(each, "is_number", True) else None for each in formulas]


class _AsTraced(torch.fx.Interpreter):  # type: ignore[misc]
    """Fails unless each tensor has the shape that was traced, on which the conversion relies."""

    def __init__(self, program: Any, sizes: Mapping[Any, int]) -> None:
        super().__init__(program.graph_module)
        self._sizes = sizes

    def run_node(self, node: Any) -> Any:
        result, fake = super().run_node(node), node.meta.get("val")
        if isinstance(fake, torch.Tensor):
            pairs = zip(_shape(fake, self._sizes), result.shape, strict=True)
            if any(traced not in (None, found) for traced, found in pairs):
                raise ValueError(node.name)
        return result


def _inputs(fakes: Sequence[Any], examples: Sequence[Any], sizes: Mapping[Any, int]) -> Iterator[list[Any]]:
    """Normal floats with the start of the example's integers, and then values that hardly any module rejects."""
    generator = torch.Generator().manual_seed(0)

    def made_up(fake: Any, example: Any, draw: Any) -> Any:
        shape = _shape(fake, sizes)
        if fake.is_floating_point():
            return draw(shape, generator=generator).to(fake.dtype)
        start = None if example is None else example[tuple(map(slice, shape))]
        return start if start is not None and list(start.shape) == shape else torch.zeros(shape, dtype=fake.dtype)

    yield [made_up(fake, example, torch.randn) for fake, example in itertools.zip_longest(fakes, examples)]
    yield [made_up(fake, None, torch.rand) for fake in fakes]


def least_sizes(runner: Runner, module: Any, interface: Interface, examples: Sequence[Any]) -> Iterator[str]:
    """Conditions against the small sizes for which the graph does not give what the module does, if there is one."""
    symbols = Symbols(interface.tensors)
    usual = {each: int(symbols.environment.backed_var_to_val.get(each, 2)) for each in symbols.spelled}

    def is_refused(sizes: Mapping[Any, int]) -> bool:
        try:
            shapes: list[Any] = [_shape(fake, sizes) for fake in interface.tensors]
            return not all(holds(condition, shapes) for condition in interface.conditions)
        except (ZeroDivisionError, ValueError):  # as in the module, so the trial will fail
            return False

    def is_sound(small: Mapping[Any, int]) -> bool:
        # The guards may allow these sizes only beside others than the example's.
        others = [usual, *(dict.fromkeys(usual, size) for size in _OTHER_SIZES)]
        sizes = next(itertools.filterfalse(is_refused, (each | dict(small) for each in others)), None)
        if sizes is None:
            return True
        for tensors in _inputs(interface.tensors, examples, sizes):
            try:
                with NoisyLayers():
                    found = runner.traced(_AsTraced(runner.program, sizes), tensors, seed=0)
                    with WholeLayers():
                        return module is None or agree(runner.eager(module, tensors, seed=0), found)
            except Exception:  # the user's code, on sizes or values that it may not take
                continue
        return False

    counts = range(1, len(usual) + 1) if len(usual) <= _ALL_GROUPS_UP_TO else (1, len(usual))
    unsound: list[set[Any]] = []
    for group in (group for count in counts for group in itertools.combinations(usual, count)):
        if not any(known <= set(group) for known in unsound) and not is_sound(dict.fromkeys(group, 1)):
            unsound.append(set(group))
            yield " or ".join(f"{symbols.spelled[symbol]} >= 2" for symbol in group)
    for symbol in usual:
        if {symbol} not in unsound and not is_sound({symbol: 0}):
            yield f"{symbols.spelled[symbol]} >= 1"
