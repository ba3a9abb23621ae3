"""The conditions that an export left to be tested as it runs, such as those of `torch._check` on a mask's count.

The graph after one was traced on trust, and the ONNX exporter would drop it. So each passes as a further result.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export.graph_signature import OutputKind, OutputSpec, SymBoolArgument

from shortrt.compiler.contracts import DOMAIN
from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import aten


def _conditions(graph: Any) -> Iterator[Any]:
    for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        if isinstance(condition := node.args[0], torch.fx.Node) and not _is_trivial(condition):
            yield condition


def _is_trivial(condition: Any) -> bool:
    """Each size that depends on values comes with a test that it is not negative."""
    match condition.args:
        case (torch.fx.Node() as size, 0):
            return bool(condition.target is operator.ge and size.target == aten.sym_size.int)
    return False


def return_conditions(program: Any) -> list[str]:
    """Make them a program's last results. Gives their text."""
    for body in list(program.graph_module.modules())[1:]:
        for condition in _conditions(body.graph):
            raise NotImplementedError(f"it asserts {condition.meta['val']} within a branch or a loop")
    conditions, end = list(dict.fromkeys(_conditions(program.graph))), program.graph.output_node()
    end.args = ((*end.args[0], *conditions),)
    for condition in conditions:
        spec = OutputSpec(OutputKind.USER_OUTPUT, SymBoolArgument(condition.name), None)
        program.graph_signature.output_specs.append(spec)
    return [str(condition.meta["val"]) for condition in conditions]


def assert_conditions(model: ir.Model, texts: Sequence[str]) -> None:
    """Have a call fail unless those results hold."""
    for text in reversed(texts):
        truth, message = model.graph.outputs.pop(), f"the export's condition {text} does not hold"
        result = ir.Value(name=f"\1asserted {truth.name}")
        truth.producer().append(ir.node("Assert", [truth], {"message": message}, domain=DOMAIN, outputs=[result]))  # type: ignore[union-attr]
        model.opset_imports[DOMAIN] = 1
