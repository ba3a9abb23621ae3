"""From a stored value to the nest of loops that computes it, through all the nodes that are fused into it."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import Node, Value

from shortrt import dtypes
from shortrt.compiler.backend import elements, nodes, positions
from shortrt.compiler.backend.fusion import Fused
from shortrt.compiler.backend.merging import merge_loops
from shortrt.compiler.backend.places import Place
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import attributes, constant, dims, dtype, kind, label, refusal
from shortrt.compiler.graph.operators.shaping import permutation
from shortrt.compiler.graph.sizes import Dims, Size
from shortrt.kernels.primitives.expressions import TARGET, Expr, Nest, Span, make

_INT64 = np.dtype(np.int64)


class Traced(NamedTuple):
    nest: Nest
    buffers: dict[str, Value]  # by their names in the nest
    parameters: dict[str, Size]  # likewise
    faults: dict[str, str]  # likewise, their messages
    nodes: list[Node]  # all that it computes


def trace(root: Node, fused: Fused, only_if_sound: bool = False) -> Traced:
    """With `only_if_sound`, the target keeps its elements once the call has a fault."""
    factors: dict[Hashable, list[Size]] = {}
    while True:
        tracer = _Tracer(fused.stored, fused.parked.get(root), factors)
        try:
            nest = tracer.nest(root, only_if_sound)
        except positions.Split as split:
            key, at = tracer.owners[split.loop]
            factors[key][at : at + 1] = sizes.exactly(factors[key][at], split.inner), split.inner
            continue
        buffers = {name: value for value, name in tracer.names.items()}
        return Traced(merge_loops(nest), buffers, tracer.parameters, tracer.faults, list(tracer.nodes))


class _Tracer:
    def __init__(self, stored: set[Value], parked: Value | None, factors: dict[Hashable, list[Size]]) -> None:
        self._parked, self._own_place = parked, positions.fixed(0)
        self._stored, self._factors = stored, factors  # the extents of the loops that run along each axis
        self._known: dict[tuple[Value, Expr], Expr] = {}
        self.owners: dict[Expr, tuple[Hashable, int]] = {}  # of each loop, its axis and its place among those
        self.names: dict[Value, str] = {}
        self.parameters: dict[str, Size] = {}
        self.faults: dict[str, str] = {}
        self.nodes: dict[Node, None] = {}

    def nest(self, root: Node, only_if_sound: bool) -> Nest:
        result, name, details = root.outputs[0], root.op_type, root.meta.get("details", {})
        if dtypes.BITS[dtype(result)] == 4:
            return self._nibbles(root)
        source = nodes.data(root)[kind(root) in nodes.IN_PLACE] if name in ("Insert", "Scatter", "Scan") else result
        walks = [self._walk(axis, size) for axis, size in enumerate(dims(source))]
        loops = tuple(loop for _, own in walks for loop in own)
        place = Place(dims(source), [position for position, _ in walks])
        self._own_place = place.flat
        if source is result:
            return Nest(loops, place.flat, self._computed(root, place))
        self.nodes[root] = None
        value = self.element(source, place)
        if name == "Scan":
            serial = tuple(walks[details["axis"]][1])
            if len(serial) != 1:  # a scan walks one loop, so its operand must not ask for a split
                return self._unsplit_scan(root, walks)
            return Nest(loops, place.flat, value, serial, details["operator"])
        address, holds, serial = self._destination(root, place, walks)
        if only_if_sound:
            holds.append(elements.is_sound())
        # Tied to every loop, as the target changes while they run.
        before = make("load", dtype(result), [address, place.flat], TARGET)
        value = elements.apply(details["operator"], before, value) if details.get("operator") else value
        for condition in holds:
            value = make("select", value.dtype, [condition, value, before])
        return Nest(loops, address, value, serial)

    def _destination(
        self, root: Node, place: Place, walks: Sequence[tuple[Expr, list[Expr]]]
    ) -> tuple[Expr, list[Expr], tuple[Expr, ...]]:
        """Where an update goes, what must hold for it to, and the loops along which two may go to one place."""
        shape, details = dims(root.outputs[0]), root.meta["details"]
        if root.op_type == "Insert":
            inside = [positions.fixed(0)] * (len(shape) - len(place.shape)) + place.axes
            address = Place(shape, list(map(positions.shifted, inside, root.meta["formulas"]))).flat
            return self._with_parameter(address), [], ()
        target, holds = self._looked_up(root, place, nodes.data(root)[2:], shape)
        free = [] if details["is_unique"] else [axis for axis in range(len(walks)) if axis not in details["axes"]]
        return target.flat, holds, tuple(loop for axis in free for loop in walks[axis][1])

    def _unsplit_scan(self, root: Node, walks: Sequence[tuple[Expr, list[Expr]]]) -> Nest:
        (source,), axis = nodes.data(root), root.meta["details"]["axis"]
        loop = self._loop(dims(source)[axis], is_whole=False)
        walks = [*walks[:axis], (positions.alone(loop), [loop]), *walks[axis + 1 :]]
        place = Place(dims(source), [position for position, _ in walks])
        loops = tuple(each for _, own in walks for each in own)
        return Nest(loops, place.flat, self.element(source, place), (loop,), root.meta["details"]["operator"])

    def _nibbles(self, root: Node) -> Nest:
        """Two elements share a byte, so one round computes both."""
        shape = dims(root.outputs[0])
        count = sizes.product(shape)
        byte, loops = self._walk(0, sizes.steps(count, 2))
        first, second = (positions.weighted([(byte, 2)], half) for half in (0, 1))
        low, high = (self._computed(root, Place(shape, at)) for at in (first, second))
        exists = positions.less(second, positions.fixed(count))
        high = make("choose", high.dtype, [exists, high, elements.constant(0, high.dtype)])
        return Nest(tuple(loops), byte, elements.pack_nibbles(low, high))

    def _loop(self, extent: Size, is_whole: bool = True, owner: tuple[Hashable, int] = (None, 0)) -> Expr:
        loop = make("loop", None, (), Span(len(self.owners), positions.wrap(extent), sizes.likely(extent), is_whole))
        self.owners[loop] = owner
        return loop

    def _walk(self, key: Hashable, size: Size) -> tuple[Expr, list[Expr]]:
        """A position that takes each value below a size, and its new loops."""
        factors = self._factors.setdefault(key, [] if size == 1 else [size])
        loops = [self._loop(extent, owner=(key, at)) for at, extent in enumerate(factors)]
        return positions.total((loop, sizes.product(factors[at + 1 :])) for at, loop in enumerate(loops)), loops

    def _with_parameter(self, address: Expr) -> Expr:
        """The slices of a tensor then share one kernel."""
        if (start := positions.offset(address)) == 0 or not isinstance(start, int):
            return address
        names = {size: name for name, size in self.parameters.items()}
        self.parameters[name := names.get(start, f"offset {len(names)}")] = start
        return positions.total([*positions.terms(address), (make("parameter", None, (), name), 1)])

    def element(self, value: Value, place: Place) -> Expr:
        if (array := constant(value)) is not None and array.size == 1:
            return elements.constant(array, array.dtype)
        if dims(value) != place.shape:  # the same sizes in another spelling
            place = Place(dims(value), place.flat)
        if (key := (value, place.flat)) not in self._known:
            node = value.producer()
            is_stored = node is None or (value in self._stored and kind(node) not in nodes.SOURCES)
            if is_stored:
                found = self._load(value, place.flat)
            elif value is not self._parked:
                found = self._computed(node, place)
            elif place.flat is self._own_place:
                found = make("load", dtype(value), [place.flat], TARGET)
            else:
                found = make("park", dtype(value), [self._computed(node, place), place.flat])
            self._known[key] = found
        return self._known[key]

    def _load(self, value: Value, address: Expr) -> Expr:
        # A view has another type than its home, and a binding has only one.
        owner = home if dtype(home := nodes.home(value)) == dtype(value) else value
        name = self.names.setdefault(owner, f"input {len(self.names)}")
        if dtypes.BITS[dtype(value)] != 4:
            return make("load", dtype(value), [self._with_parameter(address)], name)
        byte, half = positions.divide(address, 2)
        return elements.nibble(make("load", np.dtype(np.uint8), [byte], name), half, dtype(value))

    def _computed(self, node: Node, place: Place) -> Expr:
        if dtypes.kind(dtype(node.outputs[0])) == "c":
            raise refusal(node, "of complex numbers", "Export the model with their parts along a last axis.")
        self.nodes[node] = None
        rule: Callable[..., Expr] = (
            self._elementwise if kind(node) in nodes.ELEMENTWISE else _RULES[node.op_type].__get__(self)
        )
        return rule(node, place, *nodes.data(node))

    def _checked(self, node: Node, holds: Expr, value: Expr, fault: str) -> Expr:
        message = f"{fault} in {label(node)}"
        names = {text: name for name, text in self.faults.items()}
        self.faults[name := names.get(message, f"fault {len(names)}")] = message
        return make("check", value.dtype, [holds, value], name)

    def _elementwise(self, node: Node, place: Place, *given: Value) -> Expr:
        name, result = node.op_type, dtype(node.outputs[0])
        found = [self.element(x, place.in_operand(dims(x))) for x in given]
        if name in ("Bitcast", "Cast", "Convert", "Narrow"):
            return make("bitcast" if name == "Bitcast" else "convert", result, found)
        if nodes.can_fault(node):
            is_zero = elements.apply("Equal", found[1], elements.constant(0, result))
            found[1] = self._checked(node, elements.apply("Not", is_zero), found[1], "an integer is divided by zero")
        return make("apply", result, found, (name, tuple(sorted(attributes(node).items()))))

    def _reshape(self, node: Node, place: Place, x: Value) -> Expr:
        return self.element(x, Place(dims(x), place.flat))

    def _expand(self, node: Node, place: Place, x: Value) -> Expr:
        return self.element(x, place.in_operand(dims(x)))

    def _transpose(self, node: Node, place: Place, x: Value) -> Expr:
        order = permutation(node)
        return self.element(x, Place(dims(x), [place.axes[order.index(axis)] for axis in range(len(order))]))

    def _slice(self, node: Node, place: Place, x: Value) -> Expr:
        starts = node.meta["formulas"][len(place.shape) :]
        return self.element(x, Place(dims(x), list(map(positions.shifted, place.axes, starts))))

    def _remap(self, node: Node, place: Place, x: Value) -> Expr:
        known = dict(zip(node.meta["details"]["indices"], place.axes, strict=True))
        formulas = node.meta["formulas"][len(known) :]
        return self.element(x, Place(dims(x), [positions.of_formula(each, known) for each in formulas]))

    def _pad(self, node: Node, place: Place, x: Value, filler: Value) -> Expr:
        count, widths = len(place.shape), node.meta["formulas"]
        inside = [positions.shifted(at, -before) for at, before in zip(place.axes, widths, strict=False)]
        # Not as a `Place` of the operand alone, which takes any position on an axis of one element for 0.
        value, outside = self.element(x, Place(dims(x), inside)), self.element(filler, Place((), []))
        for axis in reversed(range(count)):
            tests = [positions.less(positions.fixed(-1), inside[axis])] * (widths[axis] != 0)
            tests += [positions.less(inside[axis], positions.fixed(dims(x)[axis]))] * (widths[count + axis] != 0)
            if tests:
                is_inside = functools.reduce(functools.partial(elements.apply, "And"), tests)
                value = make("choose", value.dtype, [is_inside, value, outside])
        return value

    def _concat(self, node: Node, place: Place, *given: Value) -> Expr:
        axis, start, found = attributes(node)["axis"] % len(place.shape), 0, []
        for x in given:
            own = [positions.shifted(at, -start) if n == axis else at for n, at in enumerate(place.axes)]
            start = sizes.plus(start, dims(x)[axis])
            found.append(
                (positions.less(place.axes[axis], positions.fixed(start)), self.element(x, Place(dims(x), own)))
            )
        value = found.pop()[1]
        for is_within, part in reversed(found):
            value = make("choose", value.dtype, [is_within, part, value])
        return value

    def _take(self, node: Node, place: Place, x: Value, *indices: Value) -> Expr:
        return self.element(x, self._looked_up(node, place, indices, dims(x))[0])

    def _looked_up(self, node: Node, place: Place, indices: Sequence[Value], shape: Dims) -> tuple[Place, list[Expr]]:
        """Where a Take reads or a Scatter writes, and whether each index was in range. One that is not is 0."""
        details, given, axes, holds = node.meta["details"], iter(indices), [], []
        for size, axis in zip(shape, details["axes"], strict=True):
            if axis is not None:
                axes.append(place.axes[axis])
                continue
            table = next(given)
            index = elements.converted(self.element(table, place.in_operand(dims(table))), _INT64)
            if details["is_checked"]:
                index, is_valid = elements.within(index, self._scalar(size))
                index = self._checked(node, is_valid, index, "an index is out of range")
                holds.append(is_valid)
            axes.append(positions.alone(make("position", None, [index], positions.wrap(size))))
        found = Place(shape, axes)
        found.axes = axes  # The check of an index into an axis of one element must not be dropped.
        return found, holds

    def _scalar(self, size: Size) -> Expr:
        return elements.constant(size, _INT64) if isinstance(size, int) else make("scalar", _INT64, (), size)

    def _iota(self, node: Node, place: Place) -> Expr:
        return make("number", _INT64, [place.flat])

    def _sizes(self, node: Node, place: Place) -> Expr:
        value, *others = map(self._scalar, node.meta["formulas"])
        for at, other in enumerate(others, 1):
            value = make(
                "select", _INT64, [make("equal", positions.BOOL, [place.flat, positions.fixed(at)]), other, value]
            )
        return elements.converted(value, dtype(node.outputs[0]))

    def _reduce(self, node: Node, place: Place, x: Value) -> Expr:
        axes, loops = list(place.axes), []
        for axis in node.meta["details"]["axes"]:
            axes[axis], own = self._walk((node, axis), dims(x)[axis])
            loops += own
        bounds = [positions.fixed(each) for loop in loops for each in (0, positions.extent(loop))]
        return self._reduction(node, self.element(x, Place(dims(x), axes)), loops, bounds)

    def _window(self, node: Node, place: Place, x: Value) -> Expr:
        details = node.meta["details"]
        known = dict(zip(details["indices"], place.axes, strict=True))
        loops, bounds = [], []
        for tap, extent, start, stop in details["taps"]:
            loops.append(self._loop(extent, is_whole=(start, stop) == (0, extent)))
            bounds += [positions.of_formula(each, known) for each in (start, stop)]
            known[tap] = positions.alone(loops[-1])
        term = self.element(x, Place(dims(x), [positions.of_formula(each, known) for each in details["places"]]))
        return self._reduction(node, term, loops, bounds)

    def _reduction(self, node: Node, term: Expr, loops: Sequence[Expr], bounds: Sequence[Expr]) -> Expr:
        detail = node.meta["details"]["operator"], tuple(loops)
        return make("reduce", term.dtype, [term, *bounds], detail) if loops else term


_RULES: dict[str, Any] = {
    "Concat": _Tracer._concat,
    "Expand": _Tracer._expand,
    "Iota": _Tracer._iota,
    "Pad": _Tracer._pad,
    "Reduce": _Tracer._reduce,
    "Remap": _Tracer._remap,
    "Reshape": _Tracer._reshape,
    "Sizes": _Tracer._sizes,
    "Slice": _Tracer._slice,
    "Take": _Tracer._take,
    "Transpose": _Tracer._transpose,
    "Window": _Tracer._window,
}
