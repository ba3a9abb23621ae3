"""What a model's program tells the runtime about itself. docs/compiling.md has the formats."""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from onnx_ir import Value

from shortrt.compiler import contracts
from shortrt.compiler.backend import nodes
from shortrt.compiler.backend.entry import Entry
from shortrt.compiler.backend.formulas import Formulas, in_kernel
from shortrt.compiler.backend.vm import Function
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, dims, dtype, kind, operands
from shortrt.compiler.graph.operators.bodies import ending
from shortrt.compiler.graph.sizes import Size
from shortrt.dtypes import TO_MLIR
from shortrt.dtypes import kind as kind_of_type

SIGNATURE_VERSION = ORIGINS_VERSION = 1
_BOUNDS = [2**n for n in range(21)]
_READ_SIZE = 1024  # a guess at a size that depends on the values of the inputs
# In the units of a kernel's work, about twice what other threads cost: to wake them and hear back, and for a dispatch.
_HANDING_OVER, _DISPATCH = 1_100_000, 20_000


def reflection(graph: Graph, interface: contracts.Interface, entry: Entry, is_gpu: bool) -> dict[str, object]:
    inputs = list(graph.model.graph.inputs)[: len(interface.input_names)]
    outputs = operands(ending(graph.model.graph))
    is_static = all(sizes.is_fixed(dims(value)) for value in inputs)
    stateful = bool(interface.state) or interface.is_random
    may_be_small = not stateful and not is_gpu and not interface.parameters
    bounds = takewhile(lambda bound: may_be_small and _is_small_up_to(entry, inputs, bound), _BOUNDS)
    signature = {
        "version": SIGNATURE_VERSION,
        "inputs": [
            {"name": name, "type": _type(value), "effect": "write" if at in interface.written else "read"}
            for at, (name, value) in enumerate(zip(interface.input_names, inputs, strict=True))
        ],
        "outputs": [
            {"name": name, "type": _type(value), "aliases": interface.aliases.get(at)}
            for at, (name, value) in enumerate(zip(interface.output_names, outputs, strict=False))
        ],
        **_axes(graph, inputs),
        "stateful": stateful,
        "small": is_static and may_be_small and _is_small(entry, {}),
        "small_up_to": 0 if is_static else max(bounds, default=0),
        "parameters": [
            {"scope": "", "key": key, "type": None, "nbytes": nbytes}
            for key, nbytes in entry.contents.parameters.items()
        ],
        "unaligned": not is_gpu,
        "faults": entry.contents.faults,
    }
    layers = [
        {"node": node, **graph.choices[node]._asdict()} for node in graph.costs | graph.choices if node in graph.choices
    ]
    origins = {
        "version": ORIGINS_VERSION,
        "layers": layers,
        "costs": graph.costs,
        "dispatches": entry.contents.dispatches,
    }
    facts: dict[str, object] = {"shortrt.signature": signature, "shortrt.origins": origins}
    if interface.structure:
        facts[contracts.STRUCTURE] = interface.structure
    if is_gpu:
        facts["shortrt.skips_empty_launches"] = "1"
    return facts


def _type(value: Value) -> str:
    shape = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in dims(value))
    return f"tensor<{shape}{'s' * (kind_of_type(dtype(value)) == 'i')}{TO_MLIR[dtype(value)]}>"


def _axes(graph: Graph, inputs: Sequence[Value]) -> dict[str, Any]:
    """The plainest of the checks, which the runtime can make by itself and word better."""
    places = {
        size: (at, axis)
        for at, x in enumerate(inputs)
        for axis, size in enumerate(dims(x))
        if not isinstance(size, int)
    }
    groups, fixed = {size: [size] for size in places}, {}
    for node in graph.model.graph:
        if kind(node) == nodes.REQUIRE and isinstance(condition := node.meta["formulas"][0], sizes.Equal):
            a, b = sorted(map(sizes.normal, condition.args), key=lambda size: isinstance(size, int))
            if a in places and isinstance(b, int):
                fixed[a] = b
            elif a in places and b in places and groups[a] is not groups[b]:
                groups |= dict.fromkeys(joined := groups[a] + groups[b], joined)
    distinct = {id(group): sorted(places[size] for size in group) for group in groups.values() if len(group) > 1}
    return {"equal_axes": list(distinct.values()), "fixed_axes": [(*places[size], n) for size, n in fixed.items()]}


def _is_small(entry: Entry, axes: Mapping[Size, int]) -> bool:
    """Whether one thread is done as soon as several, with these sizes for the dynamic axes."""
    f, left = Function(), _HANDING_OVER * (1 + entry.waits) + _DISPATCH * len(entry.launches)
    size = Formulas(f, lambda symbol: axes.get(symbol, _READ_SIZE))
    for kernel, numbers in entry.launches:
        given = {name: size(formula) for name, formula in numbers.items()}
        left -= abs(int(in_kernel(f, given | {kernel.workers.name: 1})(kernel.work)))
        if left < 0:
            return False
    return True


def _is_small_up_to(entry: Entry, inputs: Sequence[Value], bound: int) -> bool:
    """The dynamic axes of each input multiply to `bound`. The most work is likely where one of them is all of it."""
    dynamic = [[size for size in dims(value) if not isinstance(size, int)] for value in inputs]
    for longest in range(max(map(len, dynamic))):
        axes = {
            size: bound if at == min(longest, len(own) - 1) else 1 for own in dynamic for at, size in enumerate(own)
        }
        if not _is_small(entry, axes):
            return False
    return _is_small(entry, {size: math.ceil(bound ** (1 / len(own))) for own in dynamic for size in own})
