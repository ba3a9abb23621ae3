"""The loops of a reduction."""

from collections.abc import Callable, Iterator
from functools import partial

import ml_dtypes
import numpy as np

from shortrt import dtypes
from shortrt.dtypes import DType
from shortrt.kernels import arithmetic
from shortrt.kernels.language.values import Code, Index, Value
from shortrt.kernels.primitives import costs
from shortrt.kernels.primitives.expressions import Expr
from shortrt.kernels.primitives.scopes import Scope

BLOCK = 32  # terms that a lane adds up before they join the total
_TOGETHER = 4  # vectors, so that a step need not wait for the last


def neutral(operator: str, dtype: DType) -> float:
    """The result of combining no elements."""
    if operator in ("Add", "Mul"):
        return int(operator == "Mul")
    if dtypes.kind(dtype) == "b":
        return operator == "Min"
    if dtypes.kind(dtype) == "f":
        return np.inf if operator == "Min" else -np.inf
    return int(ml_dtypes.iinfo(dtype).max if operator == "Min" else ml_dtypes.iinfo(dtype).min)


def identity(k: Code, operator: str, dtype: DType, lanes: int) -> Value:
    x = arithmetic.constant(k, neutral(operator, dtype), dtype)
    return k.lift(x, x.element, lanes)


def combine(operator: str, dtype: DType, a: Value, b: Value) -> Value:
    return arithmetic.compute(a.code, operator, [a, b], [dtype, dtype])


def total_type(k: Code, operator: str, dtype: DType) -> DType:
    """In float32, a total of 2^24 no longer grows by 1. Not every GPU has float64."""
    is_sum = operator in ("Add", "LogAddExp")
    return np.dtype(np.float64) if is_sum and dtype == np.float32 and not k.machine.gpu else dtype


def fold_lanes(x: Value, pair: Callable[[Value, Value], Value]) -> Value:
    k = x.code
    while x.lanes > 2:
        x = pair(k.shuffle(x, x, range(x.lanes // 2)), k.shuffle(x, x, range(x.lanes // 2, x.lanes)))
    return x if x.lanes == 1 else pair(x[0], x[1])


def reduce(scope: Scope, expr: Expr) -> Value:
    """Where a vector's lanes have different results, each does its own sum. Else the lanes share one."""
    return _Reduction(scope, expr).result


class _Reduction:
    def __init__(self, scope: Scope, expr: Expr) -> None:
        k, (self._operator, loops), (self._term, *bounds) = scope.k, expr.detail, expr.args
        self._k, self._dtype = k, expr.dtype
        self._bounds = dict(zip(loops, zip(bounds[::2], bounds[1::2], strict=True), strict=True))
        self._along, self._lanes = None, scope.lanes
        if scope.along not in expr.loops:
            scope = scope.inner(along=None, lanes=1, mask=None, count=None, down=None)
            self._along = None if k.machine.gpu else costs.reduction_loop(k.machine, expr)[0]
            self._lanes = costs.lanes_for(k.machine, self._along, [self._term], _TOGETHER)
        else:
            scope = scope.inner(down=loops[-1])
        self._outer_mask = scope.mask
        self._in_blocks = self._operator == "Add" and dtypes.kind(expr.dtype) == "f" and not self._is_short(loops)
        self._wide = total_type(k, self._operator, expr.dtype) if self._in_blocks else expr.dtype

        total = [identity(k, self._operator, self._wide, self._lanes)]
        self._walk(scope, sorted(loops, key=lambda loop: loop is self._along), total)
        # The lanes are few, so they can be added in the narrow type.
        self.result = arithmetic.convert(k, total[0], self._wide, expr.dtype)
        if self._along is not None:
            self.result = fold_lanes(self.result, partial(combine, self._operator, expr.dtype))

    def _is_short(self, loops: tuple[Expr, ...]) -> bool:
        steps = 1.0
        for loop in loops:
            if not isinstance(loop.detail.extent, int):
                return False
            steps *= max(loop.detail.extent / (self._lanes if loop is self._along else 1), 1)
        return steps <= 2 * BLOCK

    def _walk(self, scope: Scope, loops: list[Expr], total: list[Value]) -> None:
        k, (loop, *rest) = self._k, loops
        scope.prepare(self._term)
        start, stop = self._range(scope, loop)
        if rest:
            for inner in self._rounds(scope, loop, start, stop, total):
                self._walk(inner, rest, total)
        elif not self._in_blocks:
            self._add(scope, loop, start, stop, total)
        else:
            length = BLOCK * (self._lanes if loop is self._along else 1)
            for block in k.range(start, stop, length, carry=total):
                part = [identity(k, "Add", self._dtype, self._lanes)]
                self._add(scope, loop, block, k.at_most(block + length, stop), part)
                total[0] += arithmetic.convert(k, part[0], self._dtype, self._wide)

    def _range(self, scope: Scope, loop: Expr) -> tuple[Index, Index]:
        """All the rounds that some lane has."""
        k, (start, stop) = self._k, map(scope.value, self._bounds[loop])
        if scope.mask is not None and start.lanes > 1:
            start = k.select(scope.mask, start, scope.extent(loop))
        if scope.mask is not None and stop.lanes > 1:
            stop = k.select(scope.mask, stop, 0)
        start, stop = fold_lanes(start, k.at_most), fold_lanes(stop, k.at_least)
        return start, stop if loop.detail.is_whole else k.at_least(stop, start)

    def _rounds(self, scope: Scope, loop: Expr, start: Index, stop: Index, carry: list[Value]) -> Iterator[Scope]:
        k, (low, high) = self._k, map(scope.value, self._bounds[loop])
        for inner in scope.rounds(loop, start, stop, self._lanes if loop is self._along else 1, carry):
            if max(low.lanes, high.lanes) == 1:
                yield inner
            else:
                yield inner.masked(k.compare("sle", low, inner.value(loop)) & k.compare("slt", inner.value(loop), high))

    def _add(self, scope: Scope, loop: Expr, start: Index, stop: Index, total: list[Value]) -> None:
        k = self._k
        for inner in self._rounds(scope, loop, start, stop, total):
            term = inner.vector(self._term)
            if inner.mask is not None and inner.mask is not self._outer_mask:
                term = k.select(inner.mask, term, identity(k, self._operator, self._dtype, self._lanes))
            total[0] = combine(self._operator, self._dtype, total[0], term)
