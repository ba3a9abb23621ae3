"""Products and convolutions: a workgroup takes a tile of the sums, and then computes what follows each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shortrt.kernels.gpu.axes import Axis, is_always_computed, is_fixed, power_of_two, rounds, spread
from shortrt.kernels.gpu.staging import Staged, accumulate, lies_along_depth
from shortrt.kernels.gpu.tiles import PAD, Layout, Method, Panel
from shortrt.kernels.language.values import Value, ceil_div, unravel
from shortrt.kernels.primitives.expressions import TARGET, Expr, Nest, make, parts
from shortrt.kernels.primitives.scopes import Scope
from shortrt.kernels.targets.machine import Workgroups

SHORTEST = 8  # rows, columns and terms for which tiles pay
TYPES = ("float32", "float64", "int32")
ENOUGH_TILES = 96  # for the processors of a large GPU
_LIKELY_ROWS = 512  # of a side with dynamic axes
_SHEET = 64 * (64 + PAD)  # words through which the sums leave


class Product(NamedTuple):
    total: Expr
    factors: tuple[Expr, Expr]  # of which the first moves with the rows, and the second with the columns
    method: Method

    def layouts(self, sides: Sequence[Sequence[Expr]], shape: Sequence[int]) -> list[Layout]:
        return [
            self.method.layout(count, self.method.depth, lies_along_depth(factor, side, self.total.detail[1]))
            for factor, side, count in zip(self.factors, sides, shape, strict=True)
        ]


def as_product(groups: Workgroups, total: Expr) -> Product | None:
    term = total.args[0]
    if total.detail[0] != "Add" or term.op != "apply" or term.detail[0] != "Mul" or total.dtype.name not in TYPES:
        return None
    return Product(total, (term.args[0], term.args[1]), Method.for_factors(groups, *term.args))


def moving(loops: Sequence[Expr], total: Expr, *still: Expr) -> list[Expr]:
    """The loops that leave some expressions as they are, and the bounds of a reduction too."""
    return [loop for loop in loops if all(loop not in expr.loops for expr in (*still, *total.args[1:]))]


class Plan(NamedTuple):
    products: list[Product]  # such as the two of a gated layer
    sides: tuple[list[Expr], list[Expr]]
    batch: list[Expr]
    shape: tuple[int, int]


def plan(groups: Workgroups, nest: Nest) -> Plan | None:
    totals = [expr for expr in parts(nest.value, enters=is_always_computed) if expr.op == "reduce"]
    products = [product for total in totals if (product := as_product(groups, total))]
    if not products or len(products) < len(totals) or any(total.loops != {*nest.loops} for total in totals):
        return None
    found = [[moving(nest.loops, each.total, other) for other in each.factors[::-1]] for each in products]
    rows, columns = found[0]
    if any(sides != found[0] for sides in found) or len({each.method for each in products}) > 1:
        return None
    if min(map(rounds, (rows, columns, *(total.detail[1] for total in totals)))) < SHORTEST:
        return None
    stored = [make("load", nest.value.dtype, [nest.address], TARGET)]
    if spread(stored, rows) < spread(stored, columns):  # Neighbouring threads store neighbouring columns.
        rows, columns = columns, rows
        products = [each._replace(factors=each.factors[::-1]) for each in products]
    batch = [loop for loop in nest.loops if loop not in rows + columns]
    return Plan(products, (rows, columns), batch, _tile_shape(groups, products, (rows, columns), batch))


def _tile_shape(
    groups: Workgroups, products: list[Product], sides: Sequence[list[Expr]], batch: list[Expr]
) -> tuple[int, int]:
    """As large as leaves a tile for each processor. With dynamic axes, a moderate one serves both few rows and many."""
    is_plain = is_fixed(sides[0] + sides[1]) and len(products) == 1 and products[0].method.element == "i32"
    lengths = [rounds(side) if is_fixed(side) else min(rounds(side), _LIKELY_ROWS) for side in sides]
    shape = [power_of_two(length, 16, groups.side if is_plain else min(groups.side, 64)) for length in lengths]
    for at, length in enumerate(lengths):
        if shape[at] > 32 and -length % shape[at] > length / 4:
            shape[at] //= 2

    def tiles() -> int:
        return rounds(batch) * math.prod(math.ceil(length / size) for length, size in zip(lengths, shape, strict=True))

    def fits() -> bool:
        words = max(sum(layout.size for layout in each.layouts(sides, shape)) for each in products)
        return words * max(products[0].method.dtype.itemsize, 4) <= groups.shared_bytes

    while (max(shape) > 32 and tiles() < ENOUGH_TILES) or not fits():
        shape[shape.index(max(shape))] //= 2
    return shape[0], shape[1]


def schedule(scope: Scope, nest: Nest, chosen: Plan) -> None:
    k, method, groups = scope.k, chosen.products[0].method, scope.k.machine.workgroups
    assert groups
    batch, sides = Axis(scope, chosen.batch), [Axis(scope, side) for side in chosen.sides]
    counts = [batch.length, *(ceil_div(side.length, size) for side, size in zip(sides, chosen.shape, strict=True))]
    item = k.distribute_to_workgroups(counts[0] * counts[1] * counts[2], method.threads(groups, *chosen.shape))
    number, down, across = unravel(item, counts)
    scope, corner = batch.at(scope, number), (down * chosen.shape[0], across * chosen.shape[1])

    layouts = [each.layouts(chosen.sides, chosen.shape) for each in chosen.products]
    sheet = min(_SHEET, len(chosen.products) * chosen.shape[0] * (chosen.shape[1] + PAD))
    sheet = min(sheet, groups.shared_bytes // max(method.dtype.itemsize, 4))
    room = max(sheet, *(first.size + second.size for first, second in layouts))
    memory, tile, sums = k.shared(room, method.element), method.tile(k, *chosen.shape), list[list[Value]]()
    for product, (first, second) in zip(chosen.products, layouts, strict=True):
        depth, panels = Axis.of(scope, product.total), (Panel(memory, first), Panel(memory + first.size, second))
        parts_of_tile = zip(product.factors, sides, corner, chosen.shape, panels, strict=True)
        staged = [Staged(scope, method, x, side, at, size, depth, panel) for x, side, at, size, panel in parts_of_tile]
        sums.append(tile.zeros())
        accumulate(tile, sums[-1], staged, 0, depth.length)

    for column, rows in tile.hand_out(sums, memory, room):
        for _ in k.only_if(k.compare("slt", corner[1] + column, sides[1].length)):
            of_column = sides[1].at(scope, corner[1] + column)
            of_column.prepare(nest.value)
            for row, totals in rows:
                for _ in k.only_if(k.compare("slt", corner[0] + row, sides[0].length)):
                    inner = sides[0].at(of_column, corner[0] + row)
                    inner.known |= {each.total: x for each, x in zip(chosen.products, totals, strict=True)}
                    inner.store(nest.address, inner.value(nest.value))
