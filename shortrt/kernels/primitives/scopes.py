"""Writing the code of an expression at one place among a kernel's loops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from shortrt.kernels import arithmetic
from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Address
from shortrt.kernels.language.values import Index, Value
from shortrt.kernels.primitives.accesses import WIDEST_STRIDE, all_lanes, fetch_ahead, read_scattered, read_spaced
from shortrt.kernels.primitives.expressions import STATUS, TARGET, Expr, Size, is_read_from_memory, parts, stride
from shortrt.kernels.primitives.operands import Operands

_ON_POSITIONS = {"times": "muli", "least": "minsi", "greatest": "maxsi"}
_COMPARISONS = {"less": "slt", "equal": "eq"}


@dataclass
class Scope:
    """What depends on the loop `along` is a vector of `lanes` rounds of it, of which only those in `mask` count."""

    operands: Operands
    reducer: Callable[["Scope", Expr], Value]
    starts: dict[Expr, Value] = field(default_factory=dict)  # of each open loop, its variable in the first lane
    known: dict[Expr, Value] = field(default_factory=dict)
    along: Expr | None = None
    lanes: int = 1
    mask: Value | None = None
    count: "Index | None" = None  # If the mask has only the first lanes, how many.
    down: Expr | None = None  # a loop that steps from one row of memory to the next, while the vectors lie in one
    multiples: frozenset[Size] = frozenset()  # sizes that `MOST_ALIGNED` is known to divide here

    @property
    def k(self) -> Kernel:
        return self.operands.k

    def inner(self, **changes: Any) -> "Scope":
        """A scope for a nested block, whose values are gone after it."""
        return replace(self, starts=dict(self.starts), known=dict(self.known), **changes)

    def at(self, loop: Expr, start: Index, lanes: int = 1, count: "Index | None" = None) -> "Scope":
        """Within a round of a loop, or with several lanes within that many, of which the first `count` exist."""
        mask = None if count is None or lanes == 1 else self.k.first_lanes(count, lanes)
        scope = self.inner(along=loop, lanes=lanes, mask=mask, count=count) if lanes > 1 else self.inner()
        scope.starts[loop] = self.k.lift(start, "index")
        return scope

    def masked(self, condition: Value) -> "Scope":
        return self.inner(mask=condition if self.mask is None else condition & self.mask, count=None)

    def extent(self, loop: Expr) -> Index:
        return self.operands.size(loop.detail.extent)

    def rounds(
        self, loop: Expr, start: Index, stop: Index, lanes: int = 1, carry: list[Value] | None = None
    ) -> Iterator["Scope"]:
        """Open a loop. With several lanes, its body may be written twice: for whole vectors, and for the rest."""
        k, extent = self.k, loop.detail.extent
        if lanes == 1 or (isinstance(extent, int) and extent % lanes == 0 and loop.detail.is_whole):
            for first in k.range(start, stop, lanes, carry):
                yield self.at(loop, first, lanes)
            return
        rest = start
        if not (isinstance(extent, int) and extent < lanes * (2 if k.machine.masks else 1)):
            rest = stop - (stop - start) % lanes
            for first in k.range(start, rest, lanes, carry):
                yield self.at(loop, first, lanes)
        for first in k.range(rest, stop, lanes, carry):
            yield self.at(loop, first, lanes, stop - first)

    def prepare(self, *roots: Expr) -> None:
        """Compute now whatever needs no loop that is still to be opened."""

        def is_ready(expr: Expr) -> bool:
            return expr.op not in ("sum", "loop") and expr.loops <= self.starts.keys()

        for expr in parts(*roots, enters=lambda expr: expr.op != "choose" and not is_ready(expr)):
            if is_ready(expr):
                self.value(expr)

    def value(self, expr: Expr) -> Value:
        if expr not in self.known:
            self.known[expr] = self._compute(expr)
        return self.known[expr]

    def vector(self, expr: Expr) -> Value:
        """In all lanes, even if they are alike."""
        x = self.value(expr)
        return self.k.lift(x, x.element, self.lanes)

    def _compute(self, expr: Expr) -> Value:
        k, op = self.k, expr.op
        if op == "loop":
            return self.starts[expr] + k.iota(self.lanes, "index") if expr is self.along else self.starts[expr]
        if op == "sum":
            return self._sum(expr, self.value)
        if op in ("parameter", "scalar"):
            element = "index" if op == "parameter" else "i64"
            return k.lift(self.operands.size(expr.detail, element), element)
        if op == "constant":
            return arithmetic.constant(k, np.frombuffer(expr.detail, expr.dtype)[0], expr.dtype)
        if op == "load":
            stored = self.read(expr)
            return k.compare("ne", stored, 0) if expr.dtype == np.bool_ else stored
        if op == "choose":
            return self._choose(expr)
        if op == "park":
            self.store(expr.args[1], parked := self.value(expr.args[0]))
            return parked
        if op == "reduce":
            return self.reducer(self, expr)
        return self._apply(expr, *map(self.value, expr.args))

    def _apply(self, expr: Expr, *given: Value) -> Value:
        k, op = self.k, expr.op
        if op == "apply":
            operator, attributes = expr.detail
            return arithmetic.compute(k, operator, given, [arg.dtype for arg in expr.args], **dict(attributes))
        if op == "convert":
            return arithmetic.convert(k, given[0], expr.args[0].dtype, expr.dtype)
        if op == "bitcast":
            element = arithmetic.register_type(expr.dtype)
            return given[0] if given[0].element == element else given[0].cast("bitcast", element)
        if op in ("position", "number"):
            return given[0].cast("index_cast", "index" if op == "position" else "i64")
        if op == "select":
            return k.select(*given)
        if op == "check":
            self._report(given[0], expr.detail)
            return given[1]
        if op in _COMPARISONS:
            return k.compare(_COMPARISONS[op], *given)
        if op in _ON_POSITIONS:
            return k.apply(f"arith.{_ON_POSITIONS[op]}", *given)
        return k.apply(f"arith.{'div' if op == 'divide' else 'rem'}{'si' if expr.detail else 'ui'}", *given)

    def _sum(self, expr: Expr, term: Callable[[Expr], Value]) -> Value:
        (factors, offset), size = expr.detail, self.operands.size
        terms = [term(arg) if n == 1 else term(arg) * size(n) for arg, n in zip(expr.args, factors, strict=True)]
        if offset != 0 or not terms:
            terms.insert(0, self.k.lift(size(offset), "index"))
        return reduce(Value.__add__, sorted(terms, key=lambda each: each.lanes))

    def first(self, address: Expr) -> Value:
        """A position in the first lane, if it moves evenly."""
        return self._sum(address, lambda term: self.starts[term] if term is self.along else self.value(term))

    def read(self, load: Expr) -> Value:
        """Elements as they are stored."""
        buffer, address = self.operands.buffers[load.detail], load.args[0]
        if self.along is None or self.along not in address.loops:
            return (buffer + self.value(address)).get(1)
        assert isinstance(buffer, Address)
        step = stride(address, self.along)
        if isinstance(step, int) and -1 <= step <= WIDEST_STRIDE:
            first = buffer + self.first(address)
            if step == 1 and self.down is not None and (pitch := stride(address, self.down)):
                fetch_ahead(first, self.operands.size(pitch), self.lanes)
            return read_spaced(first, step, self.lanes, self.mask, self.count)
        may_follow = not isinstance(step, int) and not is_read_from_memory(address, self.along)
        return read_scattered(buffer, self.value(address), self.mask, may_follow)

    def as_stored(self, x: Value) -> Value:
        x = x.cast("extui", "i8") if x.element == "i1" else x
        return self.k.lift(x, x.element, self.lanes)

    def store(self, address: Expr, x: Value) -> None:
        buffer, x = self.operands.buffers[TARGET], self.as_stored(x)
        if self.along is None or stride(address, self.along) == 1:
            (buffer + self.first(address)).put(x, self.mask)
            return
        assert isinstance(buffer, Address)
        offsets = self.vector(address).cast("index_cast", "i64")
        buffer.put_each(offsets, x, self.mask or all_lanes(self.k, self.lanes))

    def _choose(self, expr: Expr) -> Value:
        k, (test, *arms) = self.k, expr.args
        condition, element = self.value(test), "index" if expr.dtype is None else arithmetic.register_type(expr.dtype)
        lanes = self.lanes if self.along in expr.loops else 1

        def computed(scope: Scope, arm: Expr) -> Callable[[], list[Value]]:
            return lambda: [k.lift(scope.value(arm), element, lanes)]

        def where(holds: Value, arm: Expr) -> Value:
            if arm.op == "constant":
                return self.value(arm)
            scope = self.masked(holds)
            assert scope.mask is not None
            return k.branch(
                k.any(scope.mask), computed(scope, arm), lambda: [k.lift(k.lift(0, element, 1), element, lanes)]
            )[0]

        if k.machine.gpu and arms[1].op != "constant":
            # For Vulkan, IREE would make one block of two arms that look alike, and then always take the first.
            chosen = k.branch(condition, computed(self.inner(), arms[0]), lambda: [k.lift(0, element, 1)])
            for _ in k.when(~condition, carry=chosen):
                chosen[0] = self.inner().value(arms[1])
            return chosen[0]
        if condition.lanes == 1:
            return k.branch(condition, computed(self.inner(), arms[0]), computed(self.inner(), arms[1]))[0]
        return k.select(condition, where(condition, arms[0]), where(condition ^ k.lift(1, "i1"), arms[1]))

    def _report(self, holds: Value, fault: str) -> None:
        """An earlier fault stays, since this one is likely to follow from it."""
        k, status = self.k, self.operands.buffers[STATUS]
        fails = holds ^ k.lift(1, "i1")
        if self.mask is not None:
            fails &= self.mask
        for _ in k.when(k.any(fails)):
            earlier = status.get(1)
            status.put(k.select(k.compare("eq", earlier, 0), k.integer(self.operands.size(fault)), earlier))
