"""From a seed to a finished graph, and from several graphs to one model."""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper
from trials.comparing import Expected, Run, difference
from trials.reference import reference_session

from graph_generator import control, elementwise, layers, patterns, shapes
from graph_generator.builder import Builder, reads
from graph_generator.values import F32, TOLERANCE, Rejected, Value, element_type, opset_model, require

_STEPS = elementwise.STEPS | shapes.STEPS | layers.STEPS | patterns.STEPS | control.STEPS
_OPSETS = (11, 12, 13, 14, 15, 16, 17, 17, 17, 18, 18, 18, 19, 20, 20, 21, 21)
_SEEDS_PER_OPSET = 24  # neighbours share an opset, so that they can share a model
_FEWEST_NODES = 3


class Case(NamedTuple):
    seed: int
    graph: GraphProto
    runs: list[Run]


def opset_of(seed: int) -> int:
    return random.Random(f"opset {seed // _SEEDS_PER_OPSET}").choice(_OPSETS)


def prefix_of(seed: int) -> str:
    """What every name in a graph starts with, so that graphs can be packed and an error tells which it is about."""
    return f"g{seed}_"


def generate(seed: int) -> Case:
    for attempt in range(100):
        try:
            return _finish(seed, _grow(Builder(f"graph {seed} {attempt}", prefix_of(seed), opset_of(seed))))
        except Rejected as error:
            last = error
    raise RuntimeError(f"The seed {seed} gave no valid graph. The last one was rejected with: {last}")


def _grow(b: Builder) -> Builder:
    wanted = b.between(_FEWEST_NODES, 11)
    for step in b.random.choices(list(_STEPS), list(_STEPS.values()), k=30):
        # A step gets a second try, or those that are often rejected would be rare.
        if (b.attempt(step) or b.attempt(step)) and len(b.nodes) + len(b.hidden) >= wanted:
            return b
    raise Rejected


def _finish(seed: int, b: Builder) -> Case:
    used, leaves = {name for node in b.nodes for name in reads(node)}, b.leaves()
    inputs = [x for x in b.inputs if x.name in used]
    require(inputs)
    # An intermediate that is also an output must survive the fusion of the nodes around it.
    extra = b.one_of(0, 0, 0.2)
    outputs = [x for x in b.computed if x in leaves or (x.is_tame and b.chance(extra))]
    constants = [numpy_helper.from_array(x.examples[0], x.name) for x in b.constants if x.name in used]
    nodes = b.nodes
    if b.chance(0.2):
        nodes, constants = [*(helper.make_node("Constant", [], [c.name], value=c) for c in constants), *nodes], []
    graph = helper.make_graph(nodes, f"{b.prefix}graph", *_declare(b, inputs, outputs), constants)

    model, runs = opset_model(graph, b.opset), []
    try:
        onnx.checker.check_model(model, full_check=True)
        session = reference_session(model.SerializeToString())
        for index in range(b.sets):
            feeds = {x.name: x.examples[index] for x in inputs}
            results = zip(outputs, session.run(None, feeds), strict=True)
            runs.append(Run(feeds, [Expected(x.name, y, x.tolerance or TOLERANCE[F32]) for x, y in results]))
    except Exception as error:  # such as a shape on which the standard's inference and ONNX Runtime disagree
        raise Rejected(str(error)) from None
    # ONNX Runtime skips some roundings to float16 in a whole graph. Where that matters, there is no one right answer.
    require(not any(difference([x.examples[index] for x in outputs], run.outputs) for index, run in enumerate(runs)))
    return Case(seed, graph, runs)


def _declare(
    b: Builder, inputs: Sequence[Value], outputs: Sequence[Value]
) -> tuple[list[ValueInfoProto], list[ValueInfoProto]]:
    """The graph's inputs and outputs. Some dynamic axes have no name, and some outputs state only their rank."""
    unnamed, stated = b.one_of(0, 0, 0, 0.3, 1), b.chance(0.6)
    symbols: dict[tuple[int, ...], str] = {}
    declared_inputs, declared_outputs = [], []
    for x in inputs:
        dims = [
            dim if isinstance(dim, int) else None if b.chance(unnamed) else symbols.setdefault(dim, b.name("n"))
            for dim in x.dims
        ]
        declared_inputs.append(helper.make_tensor_value_info(x.name, element_type(x.dtype), dims))
    for x in outputs:
        dims = [None if not stated else dim if isinstance(dim, int) else symbols.get(dim) for dim in x.dims]
        declared_outputs.append(helper.make_tensor_value_info(x.name, element_type(x.dtype), dims))
    return declared_inputs, declared_outputs


def pack(cases: Sequence[Case]) -> ModelProto:
    """One model with the graphs as disjoint parts, which spreads the compiler's start-up over all of them."""
    (opset,) = {opset_of(case.seed) for case in cases}
    graph = GraphProto()
    for case in cases:
        graph.MergeFrom(case.graph)
    graph.name = "main"
    model: ModelProto = opset_model(graph, opset)
    return model


def group(seeds: range, size: int) -> list[list[int]]:
    """Runs of up to `size` consecutive seeds with one opset."""
    runs = [list(run) for _, run in itertools.groupby(seeds, opset_of)]
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]
