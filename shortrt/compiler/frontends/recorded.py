"""From the JSON in which a language model's code has recorded its operators, to a graph."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from shortrt.compiler.contracts import Interface
from shortrt.compiler.graph.core import Graph, Options
from shortrt.compiler.graph.operators.decoders import LAYERS, RECORDED
from shortrt.compiler.graph.passes import prepare
from shortrt.kernels.layers.packed import integers

_OPSET = 20


def import_recorded(source: Path | bytes, options: Options) -> tuple[Graph, Interface]:
    recorded, machine = json.loads(source.read_bytes() if isinstance(source, Path) else source), options.device
    # Beside products whose rows are rounded, a state of 16 bits loses nothing.
    narrow = "float16" if machine.float16 and integers.is_possible(machine) else "float32"
    values: dict[str, ir.Value] = {}
    for name, (element, shape) in (recorded["inputs"] | recorded["parameters"]).items():
        kind = ir.DataType.from_numpy(np.dtype(narrow if element == "narrow" else element))
        values[name] = ir.val(name, kind, [size if size >= 0 else None for size in shape])
    inputs, nodes, constants = list(values.values()), [], list[ir.Value]()

    def operand(given: Any) -> ir.Value | None:
        if not isinstance(given, list):
            return None if given is None else values[given]
        constants.append(ir.val(f"constant {len(constants)}", const_value=ir.tensor(np.array(*given))))
        return constants[-1]

    for operator, given, results, attributes in recorded["nodes"]:
        domain = RECORDED if operator in LAYERS else ""
        nodes.append(ir.node(operator, list(map(operand, given)), attributes, domain=domain, num_outputs=len(results)))
        for name, value in zip(results, nodes[-1].outputs, strict=True):
            value.name, values[name] = name, value
    results, changes, names = recorded["results"], recorded["changes"], list(recorded["inputs"])
    outputs = [values[name] for name in (*results.values(), *changes.values())]
    body = ir.Graph(inputs, outputs, nodes=nodes, initializers=constants, opset_imports={"": _OPSET, RECORDED: 1})
    graph = prepare(ir.Model(body, ir_version=10), options._replace(simplifies=False), trusts_stated=False)
    homes = {new: names.index(old) for old, new in changes.items()}
    return graph, Interface(
        names,
        list(results),
        list(homes.values()),
        parameters=list(recorded["parameters"]),
        aliases={at: homes[name] for at, name in enumerate(results.values()) if name in homes},
        names=recorded["functions"],
    )
