"""Running a build beside the reference, and finding the first node at which they part."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from shortrt.compiler import contracts
from shortrt.compiler.frontends.onnx.reading import all_nodes, fix_shapes, read_model, subgraphs
from shortrt.compiler.frontends.onnx.reference.comparing import difference
from shortrt.compiler.frontends.onnx.reference.inputs import Trial, bind, describe_feed, made_up
from shortrt.compiler.frontends.onnx.reference.session import Feed, NoVerdict, Session, copy_of
from shortrt.compiler.graph.kinds import RANDOM
from shortrt.compiler.verdicts import Outcome, OutputCheck, Verdict

Shapes = Mapping[str, Sequence[int]]


def load(source: Path | bytes, shapes: Shapes) -> ModelProto:
    model = read_model(source)
    fix_shapes(model, shapes)
    # ONNX Runtime trusts the sizes that exporters leave of their example inputs, and refuses a version that is new.
    model.graph.ClearField("value_info")
    for at in reversed([at for at, node in enumerate(model.graph.node) if node.domain == contracts.DOMAIN]):
        del model.graph.node[at]
    model.ir_version = min(model.ir_version, 10)
    return model


def judge(
    model: ModelProto, samples: Sequence[Any] | Mapping[str, Any] | None, run: Callable[[list[Feed]], list[Outcome]]
) -> Verdict:
    """Compare what `run` gives with the reference, on the samples or else on made-up inputs."""
    feed = None if samples is None else bind(model, samples)
    operators = {node.op_type for node in all_nodes(model)}
    try:
        if random := sorted(operators.intersection(RANDOM)):
            raise NoVerdict(f"the model draws random numbers, in {random[0]}")
        session = Session(model)
        trials = made_up(model, session, operators) if feed is None else [Trial(feed, session.run(feed))]
        if "Dropout" in operators and any(
            difference(*pair, 0).count for t in trials for pair in zip(session.run(t.feed), t.expected, strict=True)
        ):
            raise NoVerdict("the model draws random numbers, in Dropout")
    except (NoVerdict, TimeoutError) as error:
        return Verdict("unchecked", str(error))
    del session
    verdicts = [_compare(model, *pair) for pair in zip(trials, run([trial.feed for trial in trials]), strict=True)]
    worst = min(verdicts, key=lambda verdict: ("differs", "unchecked", "match").index(verdict.state))
    each_output = zip(*(verdict.outputs for verdict in verdicts if verdict.outputs), strict=True)
    return worst._replace(outputs=tuple(max(each, key=lambda one: (not one.match, one.error)) for each in each_output))


def _tolerance(model: ModelProto) -> float:
    """It follows the narrowest float in the model."""
    types = {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}
    types |= {tensor.data_type for tensor in model.graph.initializer}
    types |= {each.i for node in all_nodes(model) for each in node.attribute if each.name == "to"}
    return 5e-2 if TensorProto.BFLOAT16 in types else 1e-2 if TensorProto.FLOAT16 in types else 1e-3


def _compare(model: ModelProto, trial: Trial, outcome: Outcome) -> Verdict:
    inputs = f"for {', '.join(describe_feed(trial.feed)) or 'no inputs'}"
    if outcome.crashed:
        return Verdict("differs", f"the program {outcome.problem}, {inputs}", feed=trial.feed)
    if outcome.problem:
        return Verdict("unchecked", f"the program refuses inputs that ONNX Runtime takes: {outcome.problem}")
    tolerance, outputs, faults = _tolerance(model), [], []
    for value, got, expected in zip(model.graph.output, outcome.results, trial.expected, strict=True):
        if (got.dtype, got.ndim) != (expected.dtype, expected.ndim) and got.dtype.kind == "V":
            return Verdict("unchecked", f"ONNX Runtime cannot return {got.dtype.name}")
        found = difference(got, expected, tolerance)
        outputs.append(OutputCheck(value.name, found.error, not found.count))
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            wrong, right = (f"{array.dtype.name}{list(array.shape)}" for array in (got, expected))
            faults.append(f"{value.name!r} is {wrong} instead of {right}")
        elif found.count:
            faults.append(
                f"{found.count:,} of the {got.size:,} elements of {value.name!r} differ, by up to {found.error:.3g}"
            )
    if not faults:
        return Verdict("match", outputs=tuple(outputs))
    from shortrt.compiler.frontends.onnx.reference.doubts import doubt

    if reason := doubt(model, trial, list(outcome.results), tolerance):
        return Verdict("unchecked", reason, tuple(outputs))
    return Verdict("differs", f"{faults[0]}, {inputs}", tuple(outputs), trial.feed)


def first_difference(model: ModelProto, feed: Feed, run: Callable[[ModelProto, Feed], Outcome]) -> str:
    """Bisect over the model's beginnings, each compiled anew. Inside a fused kernel, that finds the last node needed.

    Showing every value of one build would be quicker, but would undo the fusions, which may be what is at fault.
    """
    nodes = [node for node in model.graph.node if node.op_type != "Constant"]

    def differs_after(node: NodeProto) -> bool:
        try:
            part = _beginning(model, node)
            expected = Session(part).run(feed)
        except (NoVerdict, TimeoutError):
            return False
        found = [pair for pair in zip(part.graph.output, expected, strict=True) if isinstance(pair[1], np.ndarray)]
        typed = [(value.name, helper.np_dtype_to_tensor_dtype(array.dtype), array.ndim) for value, array in found]
        part.graph.ClearField("output")
        part.graph.output.extend(helper.make_tensor_value_info(name, kind, [None] * rank) for name, kind, rank in typed)
        return _compare(part, Trial(feed, [array for _, array in found]), run(part, feed)).state == "differs"

    node = nodes[bisect.bisect_left(nodes, True, hi=len(nodes) - 1, key=differs_after)]
    return f"{node.op_type} {node.name or node.output[0]}"


def _reads(node: NodeProto) -> Iterator[str]:
    """Every name that a node uses, also from inside its bodies."""
    yield from node.input
    for graph in subgraphs(node):
        yield from (value.name for value in graph.output)
        yield from (name for inner in graph.node for name in _reads(inner))


def _beginning(model: ModelProto, last: NodeProto) -> ModelProto:
    """The model up to a node. Its outputs are the values that the rest would need."""
    count = 1 + next(at for at, node in enumerate(model.graph.node) if node.output == last.output)
    needed = {name for node in model.graph.node[count:] for name in _reads(node)}
    needed |= {value.name for value in model.graph.output}
    part = copy_of(model)
    del part.graph.node[count:], part.graph.output[:]
    made = [name for node in part.graph.node if node.op_type != "Constant" for name in node.output]
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made if name and name in needed)
    return part
