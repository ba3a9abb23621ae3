"""Writing an ONNX graph for StableHLO's values."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import helper, numpy_helper

from shortrt.compiler import contracts
from shortrt.dtypes import Array, DType


class Untranslatable(Exception):
    """An operation has no translation. Its argument is the operation's name."""


class NeedsFixedShapes(Untranslatable):
    """It has one only for fixed sizes."""


class ForeignCall(Untranslatable):
    """It calls a library. The argument is the routine's name."""


class Function(Protocol):
    """A region that is written for single elements, applied to all the elements of tensors of one shape."""

    def __call__(self, *operands: "Term", wanted: Sequence[Any] = ()) -> list["Term"]:
        """Its results, or else those of its own values that are `wanted`."""


@dataclass(frozen=True, eq=False)
class Term:
    """A value of the graph. Python's integers beside it are int64."""

    writer: "Writer"
    name: str

    def __add__(self, other: Any) -> "Term":
        return self if isinstance(other, int) and other == 0 else self.writer.add("Add", self, other)

    def __mul__(self, other: Any) -> "Term":
        return self if isinstance(other, int) and other == 1 else self.writer.add("Mul", self, other)

    def __sub__(self, other: Any) -> "Term":
        return self.writer.add("Sub", self, other)

    def __rsub__(self, other: Any) -> "Term":
        return self.writer.add("Sub", other, self)

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of StableHLO. A broadcast is put off, since ONNX's operators make their own and kernels fuse those."""

    term: Term
    shape: tuple[int | None, ...]
    dtype: DType
    pending: Any = None  # the sizes that `term` has yet to be expanded to
    omitted: int = 0  # the leading axes that `term` then lacks
    number: float | None = None  # that all its elements are known to be
    made: tuple[Any, ...] = ()  # the operation and its operands, for patterns

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def whole(self) -> Term:
        return self.term if self.pending is None else self.term.writer.add("Expand", self.term, self.pending)

    def size(self, axis: int) -> Any:
        add, known = self.term.writer.add, self.shape[axis]
        return add("Gather", add("Shape", self.whole), axis) if known is None else known

    def sizes(self) -> list[Any]:
        return [self.size(axis) for axis in range(self.rank)]

    def like(self, term: Term) -> "Tensor":
        return Tensor(term, self.shape, self.dtype)

    def noted(self, *made: Any) -> "Tensor":
        return replace(self, made=made)


def working_type(dtype: DType) -> DType:
    """8-bit floats and 4-bit integers are only ways to store numbers."""
    if dtype.name.startswith("float8"):
        return np.dtype(np.float32)
    return np.dtype(np.int32) if dtype.name.endswith("int4") else dtype


def described(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)


class Writer:
    def __init__(self, function: Callable[[Any], Function]) -> None:
        self.function = function  # the first region of an operation
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.source = ""  # what the next nodes are named after
        self._numbers = itertools.count()

    def fresh(self) -> Term:
        return Term(self, f"\1{next(self._numbers)}")

    def lift(self, x: Any) -> Term:
        """A constant, or a vector of sizes for a list."""
        if isinstance(x, Term | Tensor):
            return x if isinstance(x, Term) else x.whole
        if isinstance(x, list) and any(isinstance(item, Term) for item in x):
            return self.add("Concat", *(self.add("Reshape", item, [1]) for item in x), axis=0)
        array: Array = np.asarray(x, np.int64 if isinstance(x, int | list) else None)
        self.weights.append(numpy_helper.from_array(array, (term := self.fresh()).name))
        return term

    def add(self, operator: str, /, *inputs: Any, **attributes: Any) -> Term:
        return self.add_many(1, operator, *inputs, **attributes)[0]

    def add_many(self, count: int, operator: str, /, *inputs: Any, **attributes: Any) -> list[Term]:
        names, results = ["" if x is None else self.lift(x).name for x in inputs], [self.fresh() for _ in range(count)]
        name = f"{self.source}#{results[0].name[1:]}"
        self.nodes.append(helper.make_node(operator, names, [each.name for each in results], name, **attributes))
        return results

    def cast(self, x: Any, dtype: Any = np.int64) -> Term:
        """An 8-bit float or a 4-bit integer must come as a tensor, which knows its type."""
        if isinstance(x, Tensor) and working_type(x.dtype) != x.dtype:
            x = self._rewidth(x, working_type(x.dtype))
        working = working_type(dtype := np.dtype(dtype))
        term = self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(working))
        return term if working == dtype else self._rewidth(term, dtype)

    def _rewidth(self, x: Any, dtype: DType) -> Term:
        return self.add("Rewidth", x, domain=contracts.DOMAIN, to=helper.np_dtype_to_tensor_dtype(dtype))

    def transpose(self, x: Any, order: Sequence[int]) -> Term:
        return self.lift(x) if list(order) == sorted(order) else self.add("Transpose", x, perm=list(map(int, order)))

    def flip(self, x: Any, axes: list[int]) -> Term:
        back = [-1] * len(axes)
        return self.add("Slice", x, back, [-(2**62)] * len(axes), axes, back) if axes else self.lift(x)

    def iota(self, count: Any, after: int = 0) -> Term:
        """The numbers below `count`, with axes of 1 after theirs."""
        numbers = self.add("Range", 0, count, 1)
        return self.add("Unsqueeze", numbers, list(range(1, after + 1))) if after else numbers

    def clamp(self, x: Any, low: Any, high: Any) -> Term:
        return self.add("Min", self.add("Max", x, low), high)

    def scalar(self, dtype: Any) -> Tensor:
        return Tensor(self.fresh(), (), np.dtype(dtype))

    def body(self, like: Sequence[Tensor], compute: Callable[..., Sequence[Tensor]]) -> onnx.GraphProto:
        outer, self.nodes = self.nodes, []
        inputs = [each.like(self.fresh()) for each in like]
        outputs = [each.like(self.add("Identity", each)) for each in compute(*inputs)]
        inner, self.nodes = self.nodes, outer
        taken, given = ([described(each.term.name, each) for each in side] for side in (inputs, outputs))
        return helper.make_graph(inner, self.fresh().name, taken, given)

    def repeat(self, count: Any, start: Tensor, step: Callable[[Term, Term], Term]) -> Term:
        """`step(i, state)` for each i below `count`."""
        return self.repeat_many(count, [start], lambda i, x: [step(i, x)])[0]

    def repeat_many(self, count: Any, starts: Sequence[Tensor], step: Callable[..., Sequence[Term]]) -> list[Term]:
        def compute(i: Tensor, holds: Tensor, *state: Tensor) -> list[Tensor]:
            return [holds, *map(Tensor.like, state, step(i.term, *(x.term for x in state)))]

        body = self.body([self.scalar(np.int64), self.scalar(bool), *starts], compute)
        return self.add_many(len(starts), "Loop", count, np.array(True), *starts, body=body)

    def choose(
        self, condition: Term, then: Callable[[], Sequence[Tensor]], otherwise: Callable[[], Sequence[Tensor]]
    ) -> list[Term]:
        first, second = self.body([], then), self.body([], otherwise)
        return self.add_many(len(first.output), "If", condition, then_branch=first, else_branch=second)
