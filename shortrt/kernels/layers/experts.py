"""Mixtures of experts. Each choice of a token is a row, and the rows are sorted so that an expert's lie together."""

from collections.abc import Mapping

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.values import Value, unravel
from shortrt.kernels.layers.epilogue import Epilogue
from shortrt.kernels.layers.panels import Factor, Place
from shortrt.kernels.layers.product import Locate, Tiles
from shortrt.kernels.targets.machine import Machine

ROUTE = 4  # numbers for each row: its expert, its token, its expert's first row, and the row after the last


def route(machine: Machine, chosen: Tensor) -> Kernel:
    """From int32 experts [tokens, choices] to the routes of the rows, and to the row of each choice."""
    k = Kernel("route", machine)
    experts, (tokens, choices) = k.input(chosen)
    count = tokens * choices
    routes, rows = k.output([count, ROUTE], "i32"), k.output([tokens, choices], "i32")
    item = k.distribute(count, work=count // 2)
    own = (experts + item).read()
    counts = [k.lift(0, "i32", k.lanes)] * 3  # of lower experts, of this one, and of this one in earlier choices
    for start in k.range(0, count, k.lanes, carry=counts):
        others, exists = (experts + start).load(count - start), k.first_lanes(count - start)
        is_same = k.compare("eq", others, own) & exists
        tests = k.compare("slt", others, own) & exists, is_same, is_same & k.first_lanes(item - start)
        counts[:] = [k.select(test, total + 1, total) for test, total in zip(tests, counts, strict=True)]
    first, same, earlier = (k.fold([total]) for total in counts)
    (rows + item).store(row := first + earlier)
    for at, number in enumerate((own, k.integer(item // choices), first, first + same)):
        (routes + (row.cast("index_cast", "index") * ROUTE + at)).store(number)
    return k


class Routes:
    def __init__(self, k: Kernel, routes: Tensor) -> None:
        self._pointer, (self.count, _) = k.input(routes)

    def _read(self, row: Value, at: int) -> Value:
        return (self._pointer + (row * ROUTE + at)).read().cast("index_cast", "index")

    def expert(self, row: Value) -> Value:
        return self._read(row, 0)

    def span(self, row: Value) -> tuple[Value, Value]:
        return self._read(row, 2), self._read(row, 3)


class Routed(Tiles):
    """Each row has an item for each panel, which is idle unless one of the expert's tiles begins there."""

    def __init__(self, k: Kernel, routes: Routes, factors: Mapping[str, Factor], epilogue: Epilogue) -> None:
        super().__init__(k, [routes.count], factors, epilogue)
        self._routes, self.items = routes, routes.count * self._per_group

    def compute(self, item: Value, locate: Locate) -> None:
        k, tile, zero = self._k, self._first.rows, self._k.lift(0, "index")
        top, panel = unravel(item, [self._routes.count, self._per_group])
        first, stop = self._routes.span(top)
        for _ in k.when(k.compare("eq", (top - first) % tile, 0)):
            rows = locate([k.at_most(top + r, stop - 1) for r in range(tile)])
            self._tile(Place(rows, zero, panel, panel, zero, 0, top, stop, self._routes.expert(top)))
