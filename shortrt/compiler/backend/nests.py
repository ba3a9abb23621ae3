"""The nest of loops that computes a stored value, with all the nodes that are fused into it."""

from typing import NamedTuple

from onnx_ir import Node, Value

from shortrt import dtypes
from shortrt.compiler.backend import elements, nodes, positions
from shortrt.compiler.backend.fusion import Fused
from shortrt.compiler.backend.loops import Loops, Walk
from shortrt.compiler.backend.merging import merge_loops
from shortrt.compiler.backend.places import Place
from shortrt.compiler.backend.tracing import Tracer
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import dims, dtype, kind
from shortrt.compiler.graph.sizes import Dims, Size
from shortrt.kernels.primitives.expressions import TARGET, Expr, Nest, make


class Traced(NamedTuple):
    nest: Nest
    buffers: dict[str, Value]  # by their names in the nest
    parameters: dict[str, Size]  # likewise
    faults: dict[str, str]  # likewise, their messages
    nodes: list[Node]  # all that it computes


def trace(root: Node, fused: Fused, only_if_sound: bool = False) -> Traced:
    """With `only_if_sound`, the target keeps its elements once the call has a fault."""
    loops = Loops()
    while True:
        tracer = Tracer(fused.stored, fused.parked.get(root), loops, fused.shows_alignment)
        try:
            nest = _nest(tracer, root, only_if_sound)
        except positions.Split as split:
            loops = loops.with_split(split.loop, split.inner)
            continue
        buffers = {name: value for value, name in tracer.names.items()}
        return Traced(merge_loops(nest), buffers, tracer.parameters, tracer.faults, list(tracer.nodes))


def _nest(tracer: Tracer, root: Node, only_if_sound: bool) -> Nest:
    if kind(root) in nodes.IN_PLACE:
        return _update(tracer, root, only_if_sound)
    if kind(root) == nodes.SCAN:
        return _scan(tracer, root)
    if kind(root) == nodes.ATTEND and root.meta["details"]["operator"].is_split:
        return _parts(tracer, root)
    if dtypes.BITS[dtype(root.outputs[0])] == 4:
        return _nibbles(tracer, root)
    place, walks = _walk_all(tracer.loops, dims(root.outputs[0]))
    tracer.own_address = place.flat
    return Nest(_loops(walks), place.flat, tracer.computed(root, place))


def _walk_all(loops: Loops, shape: Dims, unsplit: int | None = None) -> tuple[Place, list[Walk]]:
    walks = [loops.walk(axis, size, may_split=axis != unsplit) for axis, size in enumerate(shape)]
    return Place(shape, [walk.position for walk in walks]), walks


def _loops(walks: list[Walk]) -> tuple[Expr, ...]:
    return tuple(loop for walk in walks for loop in walk.loops)


def _scan(tracer: Tracer, root: Node) -> Nest:
    (source,), details = nodes.data(root), root.meta["details"]
    place, walks = _walk_all(tracer.loops, dims(source), unsplit=details["axis"])
    tracer.nodes[root] = None
    serial = _loops([walks[details["axis"]]])
    return Nest(_loops(walks), place.flat, tracer.element(source, place), serial, details["operator"])


def _parts(tracer: Tracer, root: Node) -> Nest:
    """One round stores all the parts of a result, which lie along the last axis."""
    shape = dims(root.outputs[0])
    results, walks = _walk_all(tracer.loops, shape[:-1])
    place = Place(shape, [*results.axes, positions.fixed(0)])
    return Nest(_loops(walks), place.flat, tracer.computed(root, place))


def _update(tracer: Tracer, root: Node, only_if_sound: bool) -> Nest:
    """An Insert or a Scatter walks its updates. Two of those may meet along an axis that only its indices have."""
    (_, updates, *indices), (result,), details = nodes.data(root), root.outputs, root.meta["details"]
    place, walks = _walk_all(tracer.loops, dims(updates))
    tracer.nodes[root] = None
    value = tracer.element(updates, place)
    if root.op_type == "Insert":
        inside = [positions.fixed(0)] * (len(dims(result)) - len(place.shape)) + place.axes
        target = Place(dims(result), list(map(positions.shifted, inside, root.meta["formulas"])))
        address, conditions, serial = tracer.with_parameter(target.flat), list[Expr](), list[Walk]()
    else:
        target, conditions = tracer.looked_up(root, place, indices, dims(result))
        address = target.flat
        serial = [walk for axis, walk in enumerate(walks) if axis not in details["axes"] and not details["is_unique"]]

    before = make("load", dtype(result), [address, place.flat], TARGET)  # tied to every loop, since it changes in them
    if details.get("operator"):
        value = elements.apply(details["operator"], before, value)
    for condition in conditions + [elements.is_sound()] * only_if_sound:
        value = make("select", value.dtype, [condition, value, before])
    return Nest(_loops(walks), address, value, _loops(serial))


def _nibbles(tracer: Tracer, root: Node) -> Nest:
    """Two elements share a byte, so one round computes both."""
    shape = dims(root.outputs[0])
    count = sizes.product(shape)
    byte, loops = tracer.loops.walk(0, sizes.steps(count, 2))
    first, second = (positions.weighted([(byte, 2)], half) for half in (0, 1))
    low, high = (tracer.computed(root, Place(shape, at)) for at in (first, second))
    exists = positions.less(second, positions.fixed(count))
    high = make("choose", high.dtype, [exists, high, elements.constant(0, high.dtype)])
    return Nest(tuple(loops), byte, elements.pack_nibbles(low, high))
