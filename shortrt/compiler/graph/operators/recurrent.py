"""LSTM, GRU and RNN: one product for the inputs of all steps, then a kernel or a Loop over the steps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, operands, refusal
from shortrt.compiler.graph.operators.bodies import loop
from shortrt.compiler.graph.operators.reductions import is_narrow
from shortrt.compiler.graph.operators.shaping import reshape, split, take_runs
from shortrt.compiler.graph.operators.tensors import arange, full, move_axis, new_axis, number, pick, run_kernel, take
from shortrt.kernels.layers.recurrent import recurrent as recurrent_kernel

Activation = Callable[[Value], Value]

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULTS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
# The operators that may be activations, with the options that each takes from the node's lists, and their defaults.
_ACTIVATIONS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
}


def _activations(graph: Graph, node: Node, names: Sequence[str]) -> list[Activation]:
    given = {option: iter(attributes(node).get(f"activation_{option}", ())) for option in ("alpha", "beta")}

    def one(name: str) -> Activation:
        operator = next((each for each in _ACTIVATIONS if each.lower() == name), None)
        if operator is None:
            raise refusal(node, f"with the activation {name!r}")
        options = {option: next(given[option], default) for option, default in _ACTIVATIONS[operator].items()}
        if operator == "Affine":
            return lambda x: x * options["alpha"] + options["beta"]
        if operator == "ScaledTanh":
            return lambda x: graph.add("Tanh", x * options["beta"]) * options["alpha"]
        return lambda x: graph.add(operator, x, **options)

    return list(map(one, names))


def recurrent(graph: Graph, node: Node) -> Result:
    add, options, name, real = graph.add, attributes(node), node.op_type, dtype(operands(node)[0])
    x, w, r, b, lengths, *initial, peepholes = (
        graph.cast(v, np.float32) if is_narrow(v) else v for v in operands(node, 8)
    )
    (directions, total, width), gates, batch_first = dims(r), _GATES[name], options.get("layout", 0)
    x, *initial = (move_axis(graph, v, 1, 0) if batch_first and v is not None else v for v in (x, *initial))
    (steps, batch, depth), backward = dims(x), [options.get("direction") == "reverse", True][:directions]
    initial = [
        full(graph, [directions, batch, width], 0, dtype(x)) if v is None else v for v in initial[: 1 + (gates == 4)]
    ]
    if lengths:  # Looking each up among the valid ones makes a fault of any other.
        places = add("Where", add("Less", lengths, 0), number(graph, steps + 1, np.int32), lengths)
        lengths = graph.cast(add("Gather", arange(graph, steps + 1), places), np.int32)
    lengths = lengths or add("Expand", number(graph, steps, np.int32), [batch])
    graph.require_equal([directions, batch, width], *map(dims, initial))
    graph.require_equal([batch], dims(lengths))
    first, second = split(graph, b or full(graph, [directions, 2 * total], 0, dtype(x)), 1, [total, total])
    given = add("MatMul", x, add("Transpose", reshape(graph, w, [directions * total, depth])))
    given = given + reshape(graph, first, [directions * total])

    names = [each.lower() for each in options.get("activations", _DEFAULTS[name] * directions)]
    special = (
        "clip" in options or options.get("input_forget") or (gates == 3 and not options.get("linear_before_reset"))
    )
    special = special or (peepholes is not None and ((array := constant(peepholes)) is None or array.any()))
    weights, bias = constant(r), constant(second)
    plain = not special and names[: len(_DEFAULTS[name]) * directions] == _DEFAULTS[name] * directions
    if graph.machine and plain and dtype(x) == np.float32 and weights is not None and bias is not None:
        state = add("Concat", *(new_axis(graph, v, 0) for v in initial), axis=0)
        tables = weights.reshape(directions, gates, width, width), bias.reshape(directions, gates, width)
        shape = [steps + 2 * len(initial), batch, directions, width]
        whole = run_kernel(graph, recurrent_kernel, shape, given, state, lengths, *tables, backward)
        y, final = (
            take_runs(graph, whole, {0: (0, steps, 1)}),
            [pick(graph, whole, 0, steps + at) for at in range(len(initial))],
        )
    else:
        functions, count, found = _activations(graph, node, names), len(_DEFAULTS[name]), []
        for at in range(directions):
            own = [v and pick(graph, v, 0, at) for v in (r, second, peepholes, *initial)]
            cell = _cell(graph, options, gates, functions[at * count :][:count], *own[:3])
            found.append(
                _steps(
                    graph, take_runs(graph, given, {2: (at * total, total, 1)}), own[3:], lengths, backward[at], cell
                )
            )
        y, *final = (
            add("Concat", *(new_axis(graph, v, -2) for v in each), axis=-2) for each in zip(*found, strict=True)
        )
    # As in ONNX Runtime, a sequence with no steps ends in zeros.
    final = [add("Where", reshape(graph, add("Greater", lengths, 0), [batch, 1, 1]), v, 0) for v in final]
    results = [move_axis(graph, y, 1, 0), *final] if batch_first else [move_axis(graph, v, -3, -2) for v in (y, *final)]
    return [graph.cast(v, real) for v in results[: len(node.outputs)]]


def _cell(
    graph: Graph,
    options: dict[str, Any],
    gates: int,
    functions: list[Activation],
    r: Value,
    bias: Value,
    peepholes: Value | None,
) -> Callable[..., list[Value]]:
    add, width, r = graph.add, dims(r)[-1], graph.add("Transpose", r)

    def activate(which: int, x: Value) -> Value:
        return functions[which](add("Clip", x, -options["clip"], options["clip"]) if "clip" in options else x)

    def step(x: Value, hidden: Value, memory: Value | None = None) -> list[Value]:
        given, sums = (split(graph, v, 1, [width] * gates) for v in (x, add("MatMul", hidden, r) + bias))
        levels = [a + b for a, b in zip(given, sums, strict=True)]
        if gates == 1:
            return [activate(0, levels[0])]
        if memory is None:
            update, reset = (activate(0, level) for level in levels[:2])
            last = [take_runs(graph, v, {-1: (2 * width, width, 1)}) for v in (r, bias)]
            past = (
                reset * sums[2]
                if options.get("linear_before_reset")
                else add("MatMul", reset * hidden, last[0]) + last[1]
            )
            return [(1 - update) * activate(1, given[2] + past) + update * hidden]

        def gate(at: int, seen: Value) -> Value:
            return activate(
                0, levels[at] + seen * split(graph, peepholes, 0, [width] * 3)[at] if peepholes else levels[at]
            )

        enters = gate(0, memory)
        memory = (1 - enters if options.get("input_forget") else gate(2, memory)) * memory + enters * activate(
            1, levels[3]
        )
        return [gate(1, memory) * functions[2](memory), memory]

    return step


def _steps(
    graph: Graph, given: Value, initial: list[Value], lengths: Value, backward: bool, cell: Callable[..., list[Value]]
) -> list[Value]:
    """The outputs of one direction, then its final state."""
    steps, (batch, width) = dims(given)[0], dims(initial[0])

    def step(counter: Value, outputs: Value, *state: Value) -> list[Value]:
        (done,) = graph.elements(counter)
        time = steps - 1 - done if backward else done
        active = graph.add("Less", number(graph, time, np.int32), reshape(graph, lengths, [batch, 1]))
        after = cell(take(graph, given, graph.integers(time)), *state)
        outputs = graph.own(
            "Insert", [outputs, graph.add("Where", active, after[0], 0)], [time, 0, 0], dtype(outputs), dims(outputs)
        )
        return [outputs, *(graph.add("Where", active, *pair) for pair in zip(after, state, strict=True))]

    return loop(graph, steps, [full(graph, [steps, batch, width], 0, dtype(given)), *initial], step)


RECURRENT = dict.fromkeys(_GATES, recurrent)
