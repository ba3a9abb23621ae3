"""Making one loop of neighbours that only ever step through memory together, so that vectors cross the rows."""

from collections.abc import Sequence
from functools import cache

from shortrt.compiler.backend import positions
from shortrt.compiler.graph import sizes
from shortrt.kernels.primitives.expressions import Expr, Nest, Span, make, parts


@cache
def merge_loops(nest: Nest) -> Nest:
    everything = list(parts(nest.address, nest.value))
    sums = [dict(positions.terms(expr)) for expr in everything if expr.op == "sum"]
    becomes: dict[Expr, Expr | None] = {}

    def go_together(outer: Expr, inner: Expr) -> bool:
        is_plain = outer.detail.is_whole and inner.detail.is_whole
        if not is_plain or (outer in nest.serial) != (inner in nest.serial):
            return False
        return all(each.get(outer, 0) == sizes.times(each.get(inner, 0), positions.extent(inner)) for each in sums)

    def merge(loops: Sequence[Expr]) -> None:
        run: list[Expr] = []
        for loop, following in zip(loops, [*loops[1:], None], strict=False):
            run.append(loop)
            if following is None or not go_together(loop, following):
                extent = sizes.product(map(positions.extent, run))
                span = Span(loop.detail.number, positions.wrap(extent), sizes.likely(extent))
                becomes.update(dict.fromkeys(run[:-1]))
                becomes[loop] = make("loop", None, (), span) if len(run) > 1 else loop
                run = []

    merge(nest.loops)
    for expr in everything:
        if expr.op == "reduce":
            merge(expr.detail[1])

    def remaining(loops: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(new for loop in loops if (new := becomes[loop]) is not None)

    @cache
    def rewritten(expr: Expr) -> Expr:
        if expr.op == "sum":
            kept = [(becomes[t] if t.op == "loop" else rewritten(t), n) for t, n in positions.terms(expr)]
            return positions.total([(term, n) for term, n in kept if term is not None], positions.offset(expr))
        if expr.op != "reduce":
            return make(expr.op, expr.dtype, map(rewritten, expr.args), expr.detail)
        (operator, loops), (term, *bounds), args = expr.detail, expr.args, []
        for loop, start, stop in zip(loops, bounds[::2], bounds[1::2], strict=True):
            if (new := becomes[loop]) is not None:
                args += [rewritten(start), rewritten(stop) if new is loop else positions.fixed(positions.extent(new))]
        return make("reduce", expr.dtype, [rewritten(term), *args], (operator, remaining(loops)))

    address, value = rewritten(nest.address), rewritten(nest.value)
    return Nest(remaining(nest.loops), address, value, remaining(nest.serial), nest.running)
