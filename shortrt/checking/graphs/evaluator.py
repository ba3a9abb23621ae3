"""A model in ONNX Runtime, and all that the check asks of it."""

import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from shortrt.checking.description import Description, NoReference
from shortrt.checking.graphs import flow, noise, open_cases
from shortrt.checking.graphs.describing import describe, dtype_of
from shortrt.checking.graphs.exact import make_exact
from shortrt.checking.graphs.running import define_running
from shortrt.checking.graphs.session import Endless, Session, copy_of, save, weight_count, with_weights
from shortrt.compiler import contracts
from shortrt.compiler.frontends.onnx.reading import all_graphs, all_nodes, fix_shapes, read_model
from shortrt.compiler.frontends.onnx.upgrading import inline_functions, name_standard_domain, upgrade
from shortrt.dtypes import Array

_SECONDS = 120  # for one run
_LOOP_SECONDS = 10  # for a model with a Loop, which may never end on made-up inputs
_MOST_ENDLESS = 2  # runs, before no more are tried
_SECOND_OPINION_SECONDS = 3
_MOST_FOR_A_SECOND_OPINION = 1 << 20  # weights


class Evaluator:
    def __init__(
        self, source: Path | bytes, shapes: Mapping[str, Sequence[int]], rounds_products: bool, folder: Path
    ) -> None:
        """With `rounds_products`, a build may round the operands of products to bfloat16. `folder` is for scratch."""
        self._model, self._names = _read(source, shapes)
        self._types = flow.element_types(self._model)
        self._rounds_products, self._folder = rounds_products, folder
        self._endless = 0

    def describe(self) -> Description:
        found = describe(self._model, self._types)
        outputs = [output._replace(name=name) for output, name in zip(found.outputs, self._names, strict=True)]
        return found._replace(outputs=outputs)

    def run(self, feed: Sequence[Array]) -> list[Array]:
        return self._typed(self._run(self._plain, feed))

    def ends(self, feed: Sequence[Array]) -> bool:
        if self._endless >= _MOST_ENDLESS:
            return False
        try:
            self.run(feed)
        except Endless:
            return False
        return True

    def run_without_noise(self, feed: Sequence[Array]) -> list[Array]:
        """What `run_with_noise` is to be compared with. A fault in raising the opset must not pass for rounding."""
        return self._typed(self._run(self._raised, feed))

    def run_with_noise(self, feed: Sequence[Array], seed: int) -> list[Array]:
        return self._typed(self._run(self._noisy, [*feed, noise.draw(seed)]))

    def open_outputs(self, feed: Sequence[Array], groups: Sequence[str]) -> dict[int, str]:
        """The outputs that come of a node with more than one right result, and why."""
        graph = self._model.graph
        suspects = [(node, case) for node in graph.node for case in open_cases.cases_of(node, groups)]
        values = self._values(feed, (name for node, _ in suspects for name in (*node.input, *node.output)))
        found: dict[int, str] = {}
        for node, case in suspects:
            if names := open_cases.affected(node, case, values):
                reached = flow.downstream(graph, names)
                reason = f"it is open what {_label(node)} gives for {case.words}"
                found = {at: reason for at, value in enumerate(graph.output) if value.name in reached} | found
        return found

    def second_opinion(self, feed: Sequence[Array]) -> list[Array]:
        """ONNX's own implementation is slow, but settles where ONNX Runtime departs from the standard operators."""
        from onnx.reference import ReferenceEvaluator

        if weight_count(self._model) > _MOST_FOR_A_SECOND_OPINION or any(n.domain for n in all_nodes(self._model)):
            return []
        results: list[Array] = []

        def evaluate() -> None:
            given = dict(zip((value.name for value in self._model.graph.input), feed, strict=True))
            with suppress(Exception), np.errstate(all="ignore"):  # it lacks operators, and then has no opinion
                results.extend(self._typed(list(ReferenceEvaluator(with_weights(self._model)).run(None, given))))

        thread = threading.Thread(target=evaluate, daemon=True)
        thread.start()
        thread.join(_SECOND_OPINION_SECONDS)
        return list(results)

    def nodes(self) -> list[str]:
        return list(map(_label, self._computing))

    def save_part(self, cuts: Sequence[int], feed: Sequence[Array], path: Path) -> list[int]:
        """Write the model up to the last cut. Its outputs are the values that are needed after one of the cuts.

        A cut lies after the node of that number. Returns the number of the node that makes each output.
        """
        nodes = self._computing
        last_read = {name: at for at, node in enumerate(nodes) for name in flow.reads(node)}
        last_read |= {value.name: len(nodes) for value in self._model.graph.output}
        makers = {
            name: at
            for at, node in enumerate(nodes)
            for name in node.output
            if any(at <= cut < last_read.get(name, 0) for cut in cuts)
        }
        values = {name: x for name, x in self._values(feed, makers).items() if isinstance(x, np.ndarray)}
        part = copy_of(self._model)
        count = 1 + next(at for at, node in enumerate(part.graph.node) if node.output == nodes[cuts[-1]].output)
        del part.graph.node[count:], part.graph.output[:], part.metadata_props[:]
        for name, x in values.items():
            element = self._types.get(name) or helper.np_dtype_to_tensor_dtype(x.dtype)
            part.graph.output.append(helper.make_tensor_value_info(name, element, [None] * x.ndim))
        save(part, path)
        return [makers[name] for name in values]

    @property
    def _computing(self) -> list[NodeProto]:
        return [node for node in self._model.graph.node if node.op_type != "Constant"]

    def _exact(self) -> ModelProto:
        make_exact(model := copy_of(self._model), self._types)
        return model

    def _exact_and_recent(self) -> ModelProto:
        model = self._exact()
        if self._is_too_old:
            upgrade(model)
        return model

    @property
    def _is_too_old(self) -> bool:
        opset = next(each.version for each in self._model.opset_import if not each.domain)
        return bool(opset < noise.oldest_opset(self._rounds_products))

    @cached_property
    def _plain(self) -> Session | NoReference:
        return self._session(self._exact())

    @cached_property
    def _raised(self) -> Session | NoReference:
        return self._session(self._exact_and_recent()) if self._is_too_old else self._plain

    @cached_property
    def _noisy(self) -> Session | NoReference:
        noise.add_noise(
            model := self._exact_and_recent(), self._types, self._rounds_products, noise.in_bytes(self._model)
        )
        return self._session(model)

    def _session(self, model: ModelProto) -> Session | NoReference:
        """A failure is kept too, since loading takes long."""
        try:
            return Session(model, self._folder)
        except NoReference as error:
            return error

    def _values(self, feed: Sequence[Array], names: Iterable[str]) -> dict[str, Any]:
        """Values from within the graph."""
        if not (wanted := list(dict.fromkeys(filter(None, names)))):
            return {}
        model = self._exact()
        model.graph.ClearField("output")
        model.graph.output.extend(ValueInfoProto(name=name) for name in wanted)
        return dict(zip(wanted, self._run(self._session(model), feed), strict=True))

    def _run(self, session: Session | NoReference, feed: Sequence[Array]) -> list[Any]:
        if isinstance(session, NoReference):
            raise session
        if self._endless >= _MOST_ENDLESS:
            raise NoReference("ONNX Runtime does not finish on made-up inputs")
        has_loop = any(node.op_type == "Loop" for node in all_nodes(self._model))
        try:
            return session.run(feed, _LOOP_SECONDS if has_loop else _SECONDS)
        except Endless:
            self._endless += 1
            raise

    def _typed(self, results: Sequence[Any]) -> list[Array]:
        with np.errstate(all="ignore"):
            pairs = zip(results, self._model.graph.output, strict=True)
            return [np.asarray(x).astype(dtype_of(value), copy=False) for x, value in pairs]


def _label(node: NodeProto) -> str:
    return f"{node.op_type} {node.name or node.output[0]}"


def _read(source: Path | bytes, shapes: Mapping[str, Sequence[int]]) -> tuple[ModelProto, list[str]]:
    """The model, and the names of its outputs. A framework's program has its state fixed at the first values."""
    model = read_model(source)
    graph = model.graph
    name_standard_domain(model)
    fix_shapes(model, shapes)
    define_running(model)
    inline_functions(model)
    # ONNX Runtime trusts the sizes that exporters leave of their example inputs, and refuses a version that is new.
    graph.ClearField("value_info")
    for dim in (dim for value in graph.output for dim in value.type.tensor_type.shape.dim):
        dim.Clear()
    model.ir_version = min(model.ir_version, 10)
    for each in all_graphs(model):
        for at in reversed(range(len(each.node))):
            if (each.node[at].domain, each.node[at].op_type) == (contracts.DOMAIN, "Assert"):
                del each.node[at]
    if not (stated := [each.value for each in model.metadata_props if each.key == contracts.KEY]):
        return model, [value.name for value in graph.output]
    contract = contracts.Contract(*json.loads(stated[0]))
    for first in reversed(contract.state):
        graph.node.insert(0, helper.make_node("Identity", [first], [graph.input.pop().name]))
        graph.output.pop()
    return model, [*contract.outputs, *(graph.input[at].name for at in contract.written)]
