"""Finding the dynamic sizes that must not be 1 or 0.

PyTorch traces as if each were at least 2, and records no guard for that. Most graphs hold for less all the same, but
not one from code that squeezes an axis or tests for a single row.
"""

import collections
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
_ALL_UNIONS_UP_TO = 4  # parts. More are tried singly, and all at once.

Group = frozenset[Any]  # of symbols that are small together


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

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if "embedding_bag" in str(target) and args[1].numel() and not args[2].numel():
            raise ValueError("indices without a bag")  # for which PyTorch would crash
        return super().call_function(target, args, kwargs)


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

    def is_sound(small: Mapping[Any, int]) -> bool | None:
        """None if the guards refuse these sizes anyway."""
        # The guards may allow these sizes only beside others than the example's.
        others = [usual, *(dict.fromkeys(usual, size) for size in _OTHER_SIZES)]
        sizes = next(itertools.filterfalse(is_refused, (each | dict(small) for each in others)), None)
        if sizes is None:
            return None
        for tensors in _inputs(interface.tensors, examples, sizes):
            try:
                with NoisyLayers():
                    found = runner.traced(_AsTraced(runner.program, sizes), tensors, seed=0)
                    with WholeLayers():
                        return module is None or agree(runner.eager(module, tensors, seed=0), found)
            except Exception:  # the user's code, on sizes or values that it may not take
                continue
        return False

    singles, classes = [frozenset([symbol]) for symbol in usual], _alike(symbols, usual)
    ones = [*singles, *_unions(singles if len(singles) <= _ALL_UNIONS_UP_TO else classes)]
    for size, groups in ((1, ones), (0, [*singles, *classes])):
        found = {group: is_sound(dict.fromkeys(group, size)) for group in dict.fromkeys(groups)}
        yield from _conditions(found, size, symbols.spelled)


def _alike(symbols: Symbols, usual: Mapping[Any, int]) -> list[Group]:
    """Symbols that may well stand for one size, as the batch of some tokens and that of their mask do."""
    classes = collections.defaultdict(set)
    for symbol, size in usual.items():
        classes[size, symbols.spelled[symbol].partition(".size()")[2]].add(symbol)
    return list(map(frozenset, classes.values()))


def _unions(parts: Sequence[Group]) -> Iterator[Group]:
    counts = range(1, len(parts) + 1) if len(parts) <= _ALL_UNIONS_UP_TO else (1, len(parts))
    return (frozenset().union(*chosen) for count in counts for chosen in itertools.combinations(parts, count))


def _conditions(found: Mapping[Group, bool | None], size: int, spelled: Mapping[Any, str]) -> Iterator[str]:
    """Refuse each unsound group at that size, except as part of a larger one that is sound."""
    sound, unsound = ([group for group, verdict in found.items() if verdict is each] for each in (True, False))

    def texts(group: Group) -> list[str]:
        return sorted(spelled[symbol] for symbol in group)

    for group in unsound:
        if any(part < group and not any(part < other < group for other in sound) for part in unsound):
            continue  # the condition for that part refuses it
        larger = [other for other in sound if group < other]
        least = [other for other in larger if not any(each < other for each in larger)]
        exceptions = [" and ".join(f"{text} == {size}" for text in texts(other - group)) for other in least]
        yield " or ".join([*(f"{text} >= {size + 1}" for text in texts(group)), *exceptions])
