"""A graph under construction, whose every tensor has known contents."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from onnx import NodeProto, helper
from trials.comparing import Array, magnitudes

from graph_generator.values import (
    BOOL,
    F32,
    FLOATS,
    I64,
    TOLERANCE,
    Dim,
    DType,
    Rejected,
    Value,
    evaluate,
    noise,
    require,
    rounded_badly,
)

T = TypeVar("T")
# A list is an int64 constant, a number is a scalar of the first operand's type, and None is an input left out.
Operand = Value | list[int] | float | None
Step = Callable[["Builder"], object]

MOST_NODES = 15
_MOST_ELEMENTS = 30_000
_SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8)
_LONG_SIZES = (9, 12, 16, 17, 24, 32, 33)  # around the widths of vectors

_EXACT = {
    *("Abs", "Cast", "Clip", "Concat", "ConstantOfShape", "Dropout", "Expand", "Flatten", "Gather", "GlobalMaxPool"),
    *("Identity", "Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "ScatterND"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where", "DepthToSpace"),
}
_JUMPING = {"ArgMax", "ArgMin", "Ceil", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round", "Sign"}


class Builder:
    def __init__(self, seed: str, prefix: str, opset: int) -> None:
        self.random = random.Random(seed)
        self.arrays = np.random.default_rng(self.random.getrandbits(64))
        self.prefix, self.opset = prefix, opset
        self.sets = self.one_of(1, 1, 2, 3, 3)
        self.nodes: list[NodeProto] = []
        self.inputs: list[Value] = []
        self.constants: list[Value] = []
        self.computed: list[Value] = []  # in the scope being built, which may be a body
        self.hidden: list[Value] = []  # computed in bodies that are finished
        self.symbols: list[tuple[int, ...]] = []
        self.focus: Value | None = None  # inside a body, what every step must start from
        self._moods = [self.one_of("any", "any", "ones", "equal") for _ in range(self.sets - 1)]
        self._numbers = itertools.count()

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def one_of(self, *options: T) -> T:
        return self.random.choice(options)

    def between(self, low: int, high: int) -> int:
        require(low <= high)
        return self.random.randint(low, high)

    def mostly(self, hit: T, *misses: T) -> T:
        """What a pattern wants at one point, or now and then something that only looks like it."""
        return self.one_of(*misses) if self.chance(0.16) else hit

    def spelled(self, axis: int, rank: int) -> int:
        """An axis counted from either end."""
        return axis % rank - self.one_of(0, rank)

    def axis(self, x: Value) -> int:
        return self.between(-x.rank, x.rank - 1)

    def some_axes(self, rank: int) -> list[int]:
        return [self.spelled(axis, rank) for axis in self.random.sample(range(rank), self.between(1, min(rank, 3)))]

    def permutation(self, rank: int) -> list[int]:
        return self.random.sample(range(rank), rank)

    def name(self, kind: str) -> str:
        return f"{self.prefix}{kind.lower()}{next(self._numbers)}"

    def size(self) -> int:
        return self.random.choice(_LONG_SIZES if self.chance(0.15) else _SIZES)

    def dim(self, smallest: int = 1) -> Dim:
        """An axis that may be dynamic. In the first set, symbols differ from each other and from 1."""
        if self.sets == 1 or self.chance(0.45):
            return max(self.size(), smallest)
        known = [symbol for symbol in self.symbols if min(symbol) >= smallest]
        if known and self.chance(0.3 * len(known)):
            return self.random.choice(known)
        taken = [symbol[0] for symbol in self.symbols]
        sizes = [self.random.choice([size for size in range(max(2, smallest), 40) if size not in taken][:7])]
        for mood in self._moods:
            size = 4 if mood == "equal" else 1 if mood == "ones" and self.chance(0.6) else self.size() + 1
            sizes.append(max(size, smallest))
        if len(set(sizes)) == 1:
            sizes[0] += 1
        self.symbols.append(tuple(sizes))
        return tuple(sizes)

    def _draw(self, shape: Sequence[int], dtype: DType) -> Array:
        require(math.prod(shape) <= _MOST_ELEMENTS)
        if dtype == BOOL:
            return np.asarray(self.arrays.random(shape) < 0.65)
        return np.asarray(
            self.arrays.normal(size=shape) if dtype in FLOATS else self.arrays.integers(-9, 10, shape), dtype
        )

    def input(self, dims: Sequence[Dim], dtype: DType = F32, adjust: Callable[[Array], Any] = np.asarray) -> Value:
        shapes = [[dim if isinstance(dim, int) else dim[index] for dim in dims] for index in range(self.sets)]
        examples = [np.asarray(adjust(self._draw(shape, dtype)), dtype) for shape in shapes]
        self.inputs.append(Value(self.name("in"), examples, examples))
        return self.inputs[-1]

    def constant(self, contents: Any, dtype: DType = F32) -> Value:
        examples = [np.array(contents, dtype)] * self.sets
        self.constants.append(Value(self.name("const"), examples, examples, constant=True))
        return self.constants[-1]

    def weights(self, dims: Sequence[Dim], dtype: DType = F32, scale: float = 1, positive: bool = False) -> Value:
        """A random constant, which has size 1 where `dims` is dynamic."""
        drawn = self._draw([dim if isinstance(dim, int) else 1 for dim in dims], dtype)
        if dtype != BOOL:
            drawn = (np.abs(drawn) + (0.5 if dtype in FLOATS else 1) if positive else drawn) * scale
        return self.constant(drawn, dtype)

    def weights_or_input(self, dims: Sequence[Dim], constant: float, dtype: DType = F32) -> Value:
        """A constant with the probability `constant`, and otherwise an input."""
        return self.weights(dims, dtype) if self.chance(constant) else self.input(dims, dtype)

    def pick(self, dtypes: Sequence[DType] = (F32,), ranks: Sequence[int] = range(1, 5)) -> Value:
        """A tensor to go on from: the newest if it fits, so that graphs are deep, or else another or a new input."""
        if self.focus is not None:
            latest = self.computed[-1] if self.computed else self.focus
            require(latest.dtype in dtypes and latest.rank in ranks and latest.is_tame)
            return latest
        known = [x for x in (*self.inputs, *self.computed) if x.dtype in dtypes and x.rank in ranks and x.is_tame]
        if known and self.chance(0.95):
            return known[-1] if self.chance(0.8) else self.random.choice(known)
        dtype = dtypes[0] if self.chance(0.75) else self.random.choice(dtypes)
        rank = self.random.choice([*ranks, *(rank for rank in ranks if 2 <= rank <= 4)])
        return self.input([self.dim() for _ in range(rank)], dtype)

    def pick_shaped(self, dims: Sequence[Dim], fits: Callable[[Value], bool]) -> Value:
        """The newest tensor if it is float32 and `fits`, or else a new input of `dims`."""
        latest = self.computed[-1] if self.computed else self.focus
        if latest is not None and latest.dtype == F32 and latest.is_tame and fits(latest):
            return latest
        require(self.focus is None)
        return self.input(dims)

    def partner(self, x: Value, dtype: DType | None = None) -> Value:
        """A second operand that broadcasts against `x`, in any of the ways that this can happen."""
        dtype = x.dtype if dtype is None else dtype
        others = [y for y in (*self.inputs, *self.computed) if y is not x and y.dtype == dtype and y.is_tame]
        others = [
            y for y in others if all(a == b or 1 in (a, b) for a, b in zip(x.dims[::-1], y.dims[::-1], strict=False))
        ]
        if others and self.chance(0.5):
            return self.random.choice(others)
        dims = list(x.dims)
        if dims and self.chance(0.4):
            along = self.between(0, x.rank - 1)
            dims = [dim if axis == along else 1 for axis, dim in enumerate(dims)][self.one_of(0, along) :]
        elif self.chance(0.6):
            dims = [(self.dim() if dim == 1 else 1) if self.chance(0.4) else dim for dim in dims]
            dims = [self.dim(), *dims] if x.rank < 4 and self.chance(0.15) else dims[self.between(0, x.rank) :]
        if self.chance(0.5):
            return self.weights(dims, dtype)
        if self.chance(0.06):  # an axis that is dynamic, and broadcasts only in the last set
            dims = [dim if isinstance(dim, int) or dim[0] == 1 else (*dim[:-1], 1) for dim in dims]
        return self.input(dims, dtype)

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> Value:
        return self.ops(kind, operands, 1, **attributes)[0]

    def either_way(self, kind: str, x: Value, other: Operand) -> Value:
        return self.op(kind, other, x) if self.chance(0.3) else self.op(kind, x, other)

    def with_axes(self, kind: str, x: Value, axes: list[int] | None, **attributes: Any) -> Value:
        """An operator whose axes were an attribute at first, and became an input in a later opset."""
        if axes is None or self.opset < (13 if kind in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.op(kind, x, axes=axes, **attributes)
        return self.op(kind, x, axes, **attributes)

    def ops(
        self, kind: str, operands: Sequence[Operand], count: int, captured: Sequence[Value] = (), **attributes: Any
    ) -> list[Value]:
        """Add a node with `count` results. `captured` is what its bodies read from outside."""
        require(len(self.nodes) < MOST_NODES)
        values = self._as_values(operands)
        # With names by position, equal nodes can share a session.
        slots = ["" if value is None else f"x{index}" for index, value in enumerate(values)]
        node = helper.make_node(kind, slots, [f"y{index}" for index in range(count)], **attributes)
        feeds = {slot: x for slot, x in zip(slots, values, strict=True) if x} | {x.name: x for x in captured}
        examples = self._evaluate(node, {slot: x.examples for slot, x in feeds.items()})
        require(all(0 < y.size <= _MOST_ELEMENTS and y.ndim == ys[0].ndim <= 5 for ys in examples for y in ys))
        shadows, tolerance = self._shadows(node, feeds, examples)
        results = [Value(self.name(kind), *pair, tolerance) for pair in zip(examples, shadows, strict=True)]
        names = [value.name if value else "" for value in values]
        self.nodes.append(
            helper.make_node(kind, names, [y.name for y in results], f"{results[0].name}_node", **attributes)
        )
        self.computed += results
        return results

    def _as_values(self, operands: Sequence[Operand]) -> list[Value | None]:
        dtype = next((x.dtype for x in operands if isinstance(x, Value) and x.dtype != BOOL), I64)
        values = [
            x if x is None or isinstance(x, Value) else self.constant(x, I64 if isinstance(x, list) else dtype)
            for x in operands
        ]
        while values and values[-1] is None:
            values.pop()
        return values

    def _evaluate(self, node: NodeProto, feeds: dict[str, Sequence[Array]]) -> list[Sequence[Array]]:
        """Each result's contents in each set."""
        sets = [evaluate(node, {slot: x[index] for slot, x in feeds.items()}, self.opset) for index in range(self.sets)]
        return list(zip(*sets, strict=True))

    def _shadows(
        self, node: NodeProto, feeds: dict[str, Value], examples: list[Sequence[Array]]
    ) -> tuple[list[Sequence[Array]], float]:
        kind, dtype = node.op_type, examples[0][0].dtype
        inherited = max(x.tolerance for x in feeds.values())
        if kind == "Equal" or (kind == "Cast" and dtype == BOOL):
            require(not inherited)
        if inherited and (kind in _JUMPING or (kind == "Cast" and dtype not in FLOATS)):
            self._require_margin(node, feeds, examples[0])
        rounds = kind not in _EXACT or (kind == "Cast" and inherited > 0)
        if dtype not in FLOATS or kind in _JUMPING or not (rounds or inherited):
            return examples, 0
        shaken = {slot: x.shadows for slot, x in feeds.items()}
        with np.errstate(all="ignore"):
            for slot, x in feeds.items():
                # Shaking the operands stands for the roundings inside an operator, such as those of a long sum.
                if rounds and x.dtype in FLOATS and not x.constant:
                    shaken[slot] = [rounded_badly(self.arrays, a, np.where(np.isfinite(a), a, 0)) for a in x.shadows]
            shadows = self._evaluate(node, shaken)
            if rounds:
                shadows = [[rounded_badly(self.arrays, y) for y in ys] for ys in shadows]
        return shadows, max(inherited, TOLERANCE[dtype])

    def _require_margin(self, node: NodeProto, feeds: dict[str, Value], results: Sequence[Array]) -> None:
        """Reject a discontinuous operator if its operands, moved within their tolerance, can make it jump."""
        require(self.focus is None and all(x.is_tame for x in feeds.values()))
        for _ in range(2):
            moves = {
                slot: [x.tolerance * magnitudes(a) * noise(self.arrays, a) for a in x.examples]
                for slot, x in feeds.items()
            }
            for sign in (1, -1):
                moved: dict[str, Sequence[Array]] = {
                    slot: [
                        np.asarray(a + sign * move, x.dtype) for a, move in zip(x.examples, moves[slot], strict=True)
                    ]
                    for slot, x in feeds.items()
                }
                require(all(map(np.array_equal, self._evaluate(node, moved)[0], results)))

    def leaves(self) -> list[Value]:
        used = {name for node in self.nodes for name in reads(node)}
        return [x for x in self.computed if x.name not in used]

    def attempt(self, step: Step) -> bool:
        """Run a step, and take back all that it added if it is rejected."""
        lists: list[list[Any]] = [self.nodes, self.inputs, self.constants, self.computed, self.hidden, self.symbols]
        lengths = [len(items) for items in lists]
        try:
            step(self)
            require(len(self.nodes) + len(self.hidden) <= MOST_NODES and all(x.is_tame for x in self.leaves()))
        except Rejected:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            return False
        return True


def reads(node: NodeProto) -> list[str]:
    """The names that a node or its bodies read."""
    inner = [name for attribute in node.attribute for each in attribute.g.node for name in reads(each)]
    return [*node.input, *inner]
