"""Where the tensors of a graph from `torch.compile` lie in memory, which the Python code around that graph can see.

A program takes and gives values in row-major order. Dynamo's fake tensors tell what eager code would have made instead.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from shortrt.compiler.frontends.frameworks.pytorch.aliasing import is_idle_dropout, storage_of

# These read or change where a tensor lies.
_ON_LAYOUTS = frozenset(
    """as_strided as_strided_ as_strided_copy as_strided_scatter is_contiguous resize_ resize_as_ set_ squeeze_
    storage_offset stride swapaxes_ swapdims_ t_ transpose_ unsqueeze_""".split()  # noqa: SIM905
)


def _formula(number: Any) -> Any:
    """Comparing PyTorch's own symbolic numbers would add guards to the graph."""
    return number.node.expr if isinstance(number, torch.SymInt) else sympy.Integer(number)


def fake_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


class _Layout(NamedTuple):
    shape: list[Any]
    strides: list[Any]
    offset: Any

    @staticmethod
    def of(fake: Any) -> "_Layout":
        return _Layout([*map(_formula, fake.shape)], [*map(_formula, fake.stride())], _formula(fake.storage_offset()))

    @property
    def is_row_major(self) -> bool:
        # The stride of an axis counts an empty axis after it as 1.
        found = (each.replace(lambda part: type(part).__name__ == "Max", _without_one) for each in self.strides)
        return all(sympy.expand(each - math.prod(self.shape[at + 1 :])) == 0 for at, each in enumerate(found))

    @property
    def symbols(self) -> set[Any]:
        return {symbol for each in (*self.shape, *self.strides, self.offset) for symbol in each.free_symbols}

    def at(self, sizes: Mapping[Any, int]) -> "_Layout":
        def numbers(formulas: Sequence[Any]) -> list[int]:
            return [int(each.xreplace(sizes)) for each in formulas]

        return _Layout(numbers(self.shape), numbers(self.strides), *numbers([self.offset]))


def _without_one(maximum: Any) -> Any:
    return maximum.func(*(each for each in maximum.args if each != 1))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first to the last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def overlap(a: Any, b: Any) -> bool:
    """Whether two tensors may share memory. By address, since two storages may lie on one NumPy array."""
    ends = [x.data_ptr() + span(x.shape, x.stride()) * x.element_size() for x in (a, b)]
    return bool(a.device == b.device and max(a.data_ptr(), b.data_ptr()) < min(ends))


def memory_order(tensor: Any) -> list[int]:
    """The axes from the outermost to the innermost."""
    axes = list(range(tensor.ndim))
    is_plain = tensor.is_contiguous() or 0 in tensor.stride()
    return axes if is_plain else sorted(axes, key=tensor.stride, reverse=True)


class Layouts:
    def __init__(self, graph: Any) -> None:
        self._arguments = arguments = list(map(fake_of, graph.find_nodes(op="placeholder")))
        self.results = results = list(map(fake_of, graph.output_node().args[0]))
        owners = collections.defaultdict[int | None, list[int]](list)
        for at, fake in enumerate(arguments):
            if (storage := storage_of(fake)) is not None:
                owners[storage].append(at)
        storages = [storage_of(fake) for fake in results]
        # By result: the argument of which it is a view.
        self._views = {at: owners[storage][0] for at, storage in enumerate(storages) if storage in owners}
        self.computed = [at for at in range(len(results)) if at not in self._views]
        layouts = {at: _Layout.of(fake) for at, fake in enumerate(results) if storages[at] is not None}
        for at, source in self._views.items():
            layouts[at] = layouts[at]._replace(offset=layouts[at].offset - _Layout.of(arguments[source]).offset)
        self._layouts = {
            at: layout
            for at, layout in layouts.items()
            if at in self._views or storages.count(storages[at]) > 1 or not layout.is_row_major
        }
        self._storages = storages
        self._symbols = _where_symbols_are([*arguments, *(results[at] for at in self.computed)])
        is_known = all(layout.symbols <= self._symbols.keys() for layout in self._layouts.values())
        is_plain = all(
            len(owners[storages[at]]) == 1 and results[at].dtype == arguments[source].dtype
            for at, source in self._views.items()
        )
        self.can_be_kept = is_known and is_plain and not _depends_on_memory(graph, set(owners), set(storages))

    def arranged(self, args: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """All results, from the values of those that are `computed`."""
        if not self._layouts:
            return list(values)
        results = dict(zip(self.computed, values, strict=True))
        given = [*args, *values]
        sizes = {symbol: _number(given[at], place) for symbol, (at, place) in self._symbols.items()}
        memories: dict[int | None, Any] = {}
        for at, layout in self._layouts.items():
            shape, strides, offset = layout.at(sizes)
            if at in self._views:
                source, is_same = args[self._views[at]], self.results[at] is self._arguments[self._views[at]]
                results[at] = source if is_same else source.as_strided(shape, strides, source.storage_offset() + offset)
                continue
            value = results[at]
            memory = memories.setdefault(self._storages[at], value.new_empty(0).untyped_storage())
            results[at] = value.new_empty(0).set_(memory, offset, shape, strides)  # which grows it as far as needed
            once = tuple(slice(None if stride else 1) for stride in strides)
            results[at][once].copy_(value[once])
        return [results[at] for at in range(len(self.results))]


def _where_symbols_are(fakes: Sequence[Any]) -> dict[Any, tuple[int, int | None]]:
    """For each symbol, the value that it is or has as a size, and then the axis."""
    found: dict[Any, tuple[int, int | None]] = {}
    for at, fake in enumerate(fakes):
        if isinstance(fake, torch.SymInt):
            found.setdefault(_formula(fake), (at, None))
        elif storage_of(fake) is not None:
            for place, size in enumerate(fake.shape):
                found.setdefault(_formula(size), (at, place))
    return {formula: where for formula, where in found.items() if formula.is_Symbol}


def _number(value: Any, axis: int | None) -> Any:
    return sympy.Integer(value if axis is None else value.shape[axis])


def changes_layouts(graph: Any) -> bool:
    """Whether it gives a tensor another shape or strides in place. Its fake then shows only the last."""
    return any(operator_name(node).endswith("_") and operator_name(node) in _ON_LAYOUTS for node in graph.nodes)


def operator_name(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _depends_on_memory(graph: Any, arguments: set[int | None], results: set[int | None]) -> bool:
    """Whether it uses the layout of an argument, or has results that share memory which their fakes do not show."""
    roots: dict[int | None, int | None] = {}
    for node in graph.nodes:
        storage = storage_of(fake_of(node.args[0])) if node.args else None
        if storage is None or node.op == "output":
            continue
        root = roots.get(storage, storage)
        if root in arguments and operator_name(node) in _ON_LAYOUTS:
            return True
        if is_idle_dropout(node.target, node.args, node.kwargs):
            roots[storage_of(fake_of(node))] = root
    visible = (arguments | results) - {None}
    return len({roots.get(storage, storage) for storage in visible}) < len(visible)
