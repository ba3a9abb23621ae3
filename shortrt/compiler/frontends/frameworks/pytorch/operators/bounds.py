"""Indices that may not count from the end. ONNX's always may, so a negative one would pick another element."""

from typing import Any

import torch

from shortrt.compiler.contracts import DOMAIN
from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table, aten, extension

# By operator, its argument that eager PyTorch refuses if it is negative.
_FROM_START = {
    **dict.fromkeys((aten.gather, aten.index_add, aten.index_copy, aten.index_select), "index"),
    **dict.fromkeys((aten.scatter, aten.scatter_add, aten.scatter_reduce), "index"),
    **dict.fromkeys((aten.embedding, aten.embedding_bag, aten.max_unpool2d, aten.max_unpool3d), "indices"),
    **dict.fromkeys((aten.cross_entropy_loss, aten.multi_margin_loss), "target"),
    **dict.fromkeys((aten.nll_loss, aten.nll_loss2d, aten.nll_loss_nd), "target"),
    **dict.fromkeys((aten.nll_loss_forward, aten.nll_loss2d_forward), "target"),
    aten.one_hot: "self",
}

# An operator of its own passes through PyTorch's decompositions as it is.
_from_start = torch.library.custom_op(
    "shortrt::from_start", torch.clone, mutates_args=(), schema="(Tensor indices) -> Tensor"
)
_from_start.register_fake(torch.empty_like)


def mark_bounds(graph: Any) -> None:
    """This comes before any decomposition, as PyTorch defines such operators by laxer ones."""
    for node in list(graph.nodes):
        if name := _FROM_START.get(getattr(node.target, "overloadpacket", None)):
            _mark(node, name)


def _mark(node: Any, name: str) -> None:
    schema = node.target._schema.arguments
    names = [argument.name for argument in schema]
    given = {each.name: each.default_value for each in schema} | dict(zip(names, node.args, strict=False)) | node.kwargs
    indices = given[name]
    if indices.meta["val"].dtype not in (torch.int32, torch.int64):  # the target of a loss may be probabilities
        return

    def call(operator: Any, *args: Any) -> Any:
        step = node.graph.call_function(operator, args)
        step.meta["val"] = operator(*(x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in args))
        return step

    with node.graph.inserting_before(node):
        marked = call(torch.ops.shortrt.from_start.default, indices)
        if "ignore_index" in given:
            marked = call(aten.where.self, call(aten.eq.Scalar, indices, given["ignore_index"]), indices, marked)
    if name in node.kwargs:
        node.update_kwarg(name, marked)
    else:
        node.update_arg(names.index(name), marked)


def _one_hot(labels: Any, classes: Any = -1) -> Any:
    """Each label is looked up, so that one beyond the classes raises."""
    if isinstance(classes, int) and classes < 0:
        return NotImplemented
    numbers = torch.arange(classes, device=labels.device)
    found = numbers.index_select(0, labels.reshape(-1)).reshape(labels.shape)
    return (found[..., None] == numbers).long()


def _translate(indices: Any) -> Any:
    return extension("FromStart", indices, DOMAIN)


BOUNDS: Table = {torch.ops.shortrt.from_start.default: _translate}
ONE_HOT: Table = {aten.one_hot.default: _one_hot}
