"""Triangular systems and Cholesky factors, a row or a column at a time. `solve`, `inv` and `det` come down to these."""

from collections.abc import Callable
from typing import Any

from shortrt.compiler.frontends.frameworks.jax.operations import word
from shortrt.compiler.frontends.frameworks.jax.writer import Tensor, Term, Writer


def _turned(w: Writer, x: Any, rank: int, wanted: bool = True) -> Term:
    return w.transpose(x, [*range(rank - 2), rank - 1, rank - 2]) if wanted else w.lift(x)


def _triangular_solve(w: Writer, op: Any, a: Tensor, b: Tensor) -> Term:
    left, lower, unit = (op.attributes[name].value for name in ("left_side", "lower", "unit_diagonal"))
    turns = (word(op, "transpose_a") != "NO_TRANSPOSE") == left  # x a = b is the transpose of a' x' = b'
    lower, count, zero = lower != turns, a.size(a.rank - 1), a.dtype.type(0)
    matrix, sides = _turned(w, a, a.rank, turns), _turned(w, b, b.rank, not left)

    def step(number: Term, x: Term) -> Term:
        i = number if lower else count - 1 - number
        row, side = (w.add("Gather", each, [i], axis=-2) for each in (matrix, sides))
        known = w.add("Where", w.add("Less" if lower else "Greater", w.iota(count), i), row, zero)
        rest = side - w.add("MatMul", known, x)
        found = rest if unit else w.add("Div", rest, w.add("Gather", row, [i], axis=-1))
        return w.add("Where", w.add("Equal", w.iota(count, 1), i), found, x)

    shape = b.shape if left else (*b.shape[:-2], b.shape[-1], b.shape[-2])
    start = Tensor(w.add("Expand", zero, w.add("Shape", sides)), shape, b.dtype)
    return _turned(w, w.repeat(count, start, step), b.rank, not left)


def _cholesky(w: Writer, op: Any, a: Tensor) -> Term:
    upper = "lower" not in op.attributes or not op.attributes["lower"].value
    matrix, count, zero = _turned(w, a, a.rank, upper), a.size(a.rank - 1), a.dtype.type(0)

    def step(j: Term, factor: Term) -> Term:
        row = _turned(w, w.add("Gather", factor, [j], axis=-2), a.rank)
        rest = w.add("Gather", matrix, [j], axis=-1) - w.add("MatMul", factor, row)
        column = w.add("Div", rest, w.add("Sqrt", w.add("Gather", rest, [j], axis=-2)))
        here = w.add("And", w.add("Equal", w.iota(count), j), w.add("GreaterOrEqual", w.iota(count, 1), j))
        return w.add("Where", here, column, factor)

    factor = w.repeat(count, a.like(w.add("Expand", zero, a.sizes())), step)
    # JAX makes the whole factor NaN for a matrix that is not positive definite.
    return _turned(w, factor + w.add("ReduceSum", factor * zero, [-2, -1]), a.rank, upper)


ALGEBRA: dict[str, Callable[..., Any]] = {"cholesky": _cholesky, "triangular_solve": _triangular_solve}
