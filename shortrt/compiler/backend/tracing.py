"""The expression for one element of a value, through the nodes that compute it, back to those that are stored."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Node, Value

from shortrt import dtypes
from shortrt.compiler.backend import elements, nodes, positions
from shortrt.compiler.backend.loops import Loops
from shortrt.compiler.backend.places import Place
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import attributes, constant, dims, dtype, kind, label, refusal
from shortrt.compiler.graph.operators.shaping import permutation
from shortrt.compiler.graph.sizes import Dims, Size
from shortrt.kernels.primitives.expressions import MOST_ALIGNED, TARGET, Expr, make, parts

_INT64 = np.dtype(np.int64)


class Tracer:
    """It gathers the buffers, the parameters and the faults that its expressions name, and the nodes that they hold."""

    def __init__(self, stored: set[Value], parked: Value | None, loops: Loops, shows_alignment: bool) -> None:
        self._stored, self._parked, self.loops, self._shows_alignment = stored, parked, loops, shows_alignment
        self._known: dict[tuple[Value, Expr], Expr] = {}
        self.own_address: Expr | None = None  # of the element that the kernel stores
        self.names: dict[Value, str] = {}
        self.parameters: dict[str, Size] = {}
        self.faults: dict[str, str] = {}
        self.nodes: dict[Node, None] = {}

    def with_parameter(self, address: Expr) -> Expr:
        """The slices of a tensor then share one kernel."""
        if (start := positions.offset(address)) == 0 or not isinstance(start, int):
            return address
        unit = math.gcd(start, MOST_ALIGNED) if self._shows_alignment else 1
        names = {size: name for name, size in self.parameters.items()}
        self.parameters[name := names.get(start // unit, f"offset {len(names)}")] = start // unit
        return positions.total([*positions.terms(address), (make("parameter", None, (), name), unit)])

    def element(self, value: Value, place: Place) -> Expr:
        if (array := constant(value)) is not None and array.size == 1:
            return elements.constant(array, array.dtype)
        if dims(value) != place.shape:  # the same sizes in another spelling
            place = Place(dims(value), place.flat)
        if (key := (value, place.flat)) not in self._known:
            node = value.producer()
            if node is None or (value in self._stored and kind(node) not in nodes.SOURCES):
                found = self._load(value, place.flat)
            elif value is not self._parked:
                found = self.computed(node, place)
            elif place.flat is self.own_address:
                found = make("load", dtype(value), [place.flat], TARGET)
            else:
                found = make("park", dtype(value), [self.computed(node, place), place.flat])
            self._known[key] = found
        return self._known[key]

    def _load(self, value: Value, address: Expr) -> Expr:
        # A view has another type than its home, and a binding has only one.
        owner = home if dtype(home := nodes.home(value)) == dtype(value) else value
        name = self.names.setdefault(owner, f"input {len(self.names)}")
        if dtypes.BITS[dtype(value)] != 4:
            return make("load", dtype(value), [self.with_parameter(address)], name)
        byte, half = positions.divide(address, 2)
        return elements.nibble(make("load", np.dtype(np.uint8), [byte], name), half, dtype(value))

    def computed(self, node: Node, place: Place) -> Expr:
        if dtypes.kind(dtype(node.outputs[0])) == "c":
            raise refusal(node, "of complex numbers", "Export the model with their parts along a last axis.")
        self.nodes[node] = None
        name = "elementwise" if kind(node) in nodes.ELEMENTWISE else node.op_type.lower()
        rule: Callable[..., Expr] = getattr(self, f"_{name}")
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
        source, conditions = self.looked_up(node, place, indices, dims(x))
        value = self.element(x, source)
        for condition in conditions:
            if condition not in parts(value):  # The element is the same for every index.
                value = make("select", value.dtype, [condition, value, elements.constant(0, value.dtype)])
        return value

    def looked_up(self, node: Node, place: Place, indices: Sequence[Value], shape: Dims) -> tuple[Place, list[Expr]]:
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
                holds.append(is_valid := self._checked(node, is_valid, is_valid, "an index is out of range"))
                index = elements.apply("Where", is_valid, index, elements.constant(0, _INT64))
            axes.append(positions.alone(make("position", None, [index], positions.wrap(size))))
        return Place(shape, axes), holds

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
            axes[axis], own = self.loops.walk((node, axis), dims(x)[axis])
            loops += own
        bounds = [positions.fixed(each) for loop in loops for each in (0, positions.extent(loop))]
        return self._reduction(node, self.element(x, Place(dims(x), axes)), loops, bounds)

    def _window(self, node: Node, place: Place, x: Value) -> Expr:
        details = node.meta["details"]
        known = dict(zip(details["indices"], place.axes, strict=True))
        loops, bounds = [], []
        for tap, extent, start, stop in details["taps"]:
            loops.append(self.loops.single(extent, is_whole=(start, stop) == (0, extent)))
            bounds += [positions.of_formula(each, known) for each in (start, stop)]
            known[tap] = positions.alone(loops[-1])
        term = self.element(x, Place(dims(x), [positions.of_formula(each, known) for each in details["places"]]))
        return self._reduction(node, term, loops, bounds)

    def _attend(self, node: Node, place: Place, scores: Value, values: Value) -> Expr:
        """If the keys are split into runs, the first axis counts those, and the last one the parts of a result."""
        is_split, keys = node.meta["details"]["operator"].is_split, dims(scores)[-1]
        *batch, query, feature = place.axes[1:-1] if is_split else place.axes
        *outer, queries, _ = place.shape[1:-1] if is_split else place.shape
        loop, bounds = self.loops.single(keys, is_whole=not is_split), [positions.fixed(0), positions.fixed(keys)]
        if is_split:
            (run,) = node.meta["formulas"]
            start = positions.weighted([(place.axes[0], run)])
            bounds = [start, positions.alone(make("least", None, [positions.shifted(start, run), bounds[1]]))]
        key = positions.alone(loop)
        score = self.element(scores, Place((*outer, queries, keys), [*batch, query, key]).in_operand(dims(scores)))
        at = Place((*outer, *dims(values)[-2:]), [*batch, key, feature]).in_operand(dims(values))
        return self._reduction(node, make("weigh", score.dtype, [score, self.element(values, at)]), [loop], bounds)

    def _reduction(self, node: Node, term: Expr, loops: Sequence[Expr], bounds: Sequence[Expr]) -> Expr:
        detail = node.meta["details"]["operator"], tuple(loops)
        return make("reduce", term.dtype, [term, *bounds], detail) if loops else term
