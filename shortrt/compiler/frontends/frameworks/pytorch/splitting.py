"""Cutting a graph from `torch.compile` around the nodes that have to run eagerly."""

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shortrt.compiler.frontends.frameworks.pytorch.layouts import fake_of
from shortrt.compiler.frontends.frameworks.pytorch.programs import from_module
from shortrt.errors import CompileError

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PASSABLE = (torch.Tensor, int, float, *_SYMBOLIC)  # what a compiled piece can take and give


def _tensors(value: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(torch.fx.node.map_arg(value, fake_of)) if torch.is_tensor(x)]


def _calls(graph: Any) -> list[Any]:
    return [node for node in graph.nodes if node.op in ("call_function", "call_method")]


def settings(graph: Any) -> list[Any]:
    """The nodes that change a setting of PyTorch's, as `torch.autocast` does. They neither take nor give a value."""
    return [node for node in _calls(graph) if all(fake_of(each) is None for each in (node, *node.all_input_nodes))]


def refused(graph: Any) -> list[Any]:
    """The nodes that cannot be translated. One stands for all that differ from it only in their numbers."""
    kinds: dict[object, list[Any]] = {}
    for node in _calls(graph):
        only_writes = fake_of(node) is None and _tensors(node.args)
        if (only_writes or _tensors(node)) and all(fake_of(each) is not None for each in node.all_input_nodes):
            words = [each for each in pytree.tree_leaves((node.args, node.kwargs)) if isinstance(each, str | bool)]
            types = [(x.dtype, x.ndim) for x in _tensors((node, node.args, node.kwargs))]
            kinds.setdefault((node.target, *words, *types), []).append(node)

    def among(groups: list[list[Any]]) -> list[Any]:
        if not groups or _translates([group[0] for group in groups]):
            return []
        half = len(groups) // 2
        return among(groups[:half]) + among(groups[half:]) if half else groups[0]

    return among(list(kinds.values()))


def _translates(nodes: Sequence[Any]) -> bool:
    """Each of these on operands of its own, at the sizes of the first call."""

    def number(value: Any) -> Any:
        return value.node.hint if isinstance(value, _SYMBOLIC) else value

    def made_up(fake: Any) -> Any:
        if not torch.is_tensor(fake):
            return number(fake)
        return torch.zeros([number(size) or 0 for size in fake.shape], dtype=fake.dtype)

    class Probe(torch.nn.Module):  # type: ignore[misc]
        def forward(self, operands: list[list[Any]]) -> list[Any]:
            return [pytree.tree_leaves(run(node, given)) for node, given in zip(nodes, operands, strict=True)]

    def run(node: Any, given: list[Any]) -> Any:
        values = dict(zip(node.all_input_nodes, given, strict=True))
        args, named = torch.fx.node.map_arg((node.args, node.kwargs), values.get)
        return (
            getattr(args[0], node.target)(*args[1:], **named)
            if node.op == "call_method"
            else node.target(*args, **named)
        )

    operands = [pytree.tree_map(made_up, list(map(fake_of, node.all_input_nodes))) for node in nodes]
    try:
        from_module(Probe().eval(), (operands,), {}, None).convert({})
    except CompileError:
        return False
    return True


def split(module: Any, eager: Collection[Any], compiled: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    """A function that runs the nodes in their order: those that are `eager` itself, and the rest through `compiled`."""

    def stays(node: Any) -> bool:
        if node.target is operator.getitem and node.args[0] in eager:  # it takes a tuple of results apart
            return not torch.is_tensor(fake_of(node.args[0]))
        return node in eager or node.op in ("placeholder", "output")

    outer, copies = torch.fx.Graph(), dict[Any, Any]()
    for is_eager, group in itertools.groupby(list(module.graph.nodes), stays):  # its own iterator starts again
        nodes = dict.fromkeys(group)
        taken = list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in nodes))
        given = [node for node in nodes if not nodes.keys() >= node.users.keys()]
        if is_eager or not all(isinstance(fake_of(each), _PASSABLE) for each in taken + given):
            for node in nodes:
                copies[node] = outer.node_copy(node, copies.get)
            continue
        piece = compiled(_piece(module, taken, nodes, given))
        results = outer.call_function(piece, tuple(copies[each] for each in taken))
        copies |= {node: outer.call_function(operator.getitem, (results, at)) for at, node in enumerate(given)}
    forward: Callable[..., Any] = torch.fx.GraphModule(module, outer).forward
    return forward


def _piece(module: Any, taken: Sequence[Any], nodes: Collection[Any], given: Sequence[Any]) -> Any:
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in taken}
    for node, copy in copies.items():
        copy.meta = node.meta
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.get)
    graph.output(tuple(copies[node] for node in given))
    return torch.fx.GraphModule(module, graph)
