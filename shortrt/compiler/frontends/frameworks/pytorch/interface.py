"""How an exported program's arguments and results nest, and what it assumes of their sizes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shortrt.compiler.contracts import Tree, leaf_names
from shortrt.compiler.frontends.frameworks.pytorch.guards import Symbols, saved_guards
from shortrt.errors import CompileError


class Interface:
    def __init__(self, program: Any, guards: Sequence[str] = ()) -> None:
        """`guards` are those that were taken from the program when its file was read."""
        signature, call = program.graph_signature, program.module_call_graph[0].signature
        self._nodes = {node.name: node for node in program.graph.nodes}
        self.given = [spec.arg for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
        self.returned = [spec.arg for spec in signature.output_specs if spec.kind.name == "USER_OUTPUT"]
        if odd := [
            each.name for each in self.given if not (is_constant(each) or isinstance(self.value(each), torch.Tensor))
        ]:
            raise CompileError(f"The argument {odd[0]!r} is neither a tensor nor a constant.\nPass it as a tensor.")
        if any(getattr(self.value(each), "is_complex", bool)() for each in self.given + self.returned):
            raise CompileError("The module takes or returns complex numbers.\nUse torch.view_as_real for those.")
        ordered, named = call.in_spec.children()
        leaves, specs = iter(self.given), [*ordered.children(), *named.children()]
        names = list(call.forward_arg_names or ())[: ordered.num_children]
        self.names = [*names, *(f"input{at}" for at in range(len(names), ordered.num_children)), *named.context]
        self.arguments, self.result = [_tree(spec, leaves) for spec in specs], _tree(call.out_spec, iter(self.returned))
        self.inputs = [path for pair in zip(self.arguments, self.names, strict=True) for path in leaf_names(*pair)]
        self.tensors = [self.value(each) for each in self.given if not is_constant(each)]
        symbols = Symbols(self.tensors)
        conditions = [*symbols.relations(), *symbols.ranges(program.range_constraints), *symbols.guards()]
        if symbols.environment and not symbols.environment.var_to_sources:  # it was read from a file
            places = iter(range(len(self.tensors)))
            numbered = [None if is_constant(each) else next(places) for each in self.given]
            args, kwargs = pytree.tree_unflatten(numbered, call.in_spec)
            arguments = {"flat_args": numbered} | dict(zip(self.names, [*args, *kwargs.values()], strict=True))
            conditions += saved_guards([*guards, *program._guards_code], arguments)
        self.conditions = list(dict.fromkeys(conditions))

    def value(self, argument: Any) -> Any:
        """The fake tensor or the symbolic number of an argument or a result."""
        return argument.value if is_constant(argument) else self._nodes[argument.name].meta["val"]


def is_constant(argument: Any) -> bool:
    return type(argument).__name__ == "ConstantArgument"


def _tree(spec: Any, leaves: Iterator[Any]) -> Tree:
    if spec.is_leaf():
        return ["constant", leaf.value] if is_constant(leaf := next(leaves)) else ["leaf"]
    parts, keys = [_tree(child, leaves) for child in spec.children()], spec.context
    if hasattr(keys, "_fields"):
        return ["namedtuple", list(keys._fields), parts]
    if hasattr(spec.type, "n_sequence_fields"):  # one of torch.return_types
        return ["namedtuple", list(spec.type.__match_args__), parts]
    if issubclass(spec.type if isinstance(spec.type, type) else object, tuple | list):
        return ["list" if issubclass(spec.type, list) else "tuple", parts]
    # A dataclass has its fields first, and a defaultdict its keys second.
    for names in [keys, *keys] if isinstance(keys, list) else ():
        if isinstance(names, list) and len(names) == len(parts) and all(isinstance(n, str | int) for n in names):
            return ["dict", names, parts]
    return ["opaque", len(leaf_names(["tuple", parts], ""))]
