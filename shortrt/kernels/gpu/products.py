"""Products and convolutions: a workgroup takes a tile of the sums, and then computes what follows each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shortrt.kernels.gpu.axes import Axis, is_always_computed, is_fixed, power_of_two, rounds, spread, unaligned_sizes
from shortrt.kernels.gpu.staging import Staged, accumulate, lies_along_depth
from shortrt.kernels.gpu.tiles import PAD, Layout, Method, Panel
from shortrt.kernels.language.pointers import Elements
from shortrt.kernels.language.values import Index, Value, ceil_div, product, unravel
from shortrt.kernels.primitives.expressions import MOST_ALIGNED, TARGET, Expr, Nest, Size, make, parts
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
    ample: tuple[int, int]  # the shape for a call whose dynamic sizes turn out to be large


def plan(groups: Workgroups, nest: Nest) -> Plan | None:
    totals = [expr for expr in parts(nest.value, enters=is_always_computed) if expr.op == "reduce"]
    products = [each for total in totals if (each := as_product(groups, total))]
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
    shape = _tile_shape(groups, products, (rows, columns), rounds(batch))
    may_grow = groups.widest and not is_fixed(nest.loops) and not (groups.is_cramped and products[0].method.matrix)
    ample = _tile_shape(groups, products, (rows, columns), ENOUGH_TILES) if may_grow else shape
    return Plan(products, (rows, columns), batch, shape, ample)


def _tile_shape(
    groups: Workgroups, products: list[Product], sides: Sequence[list[Expr]], batch: int
) -> tuple[int, int]:
    """As large as leaves a tile for each processor. With dynamic axes, a moderate one serves both few rows and many."""
    is_plain = is_fixed(sides[0] + sides[1]) and len(products) == 1 and products[0].method.element == "i32"
    lengths = [rounds(side) if is_fixed(side) else min(rounds(side), _LIKELY_ROWS) for side in sides]
    shape = [power_of_two(length, 16, groups.side if is_plain else min(groups.side, 64)) for length in lengths]
    for at, length in enumerate(lengths):
        if shape[at] > 32 and -length % shape[at] > length / 4:
            shape[at] //= 2

    def tiles() -> int:
        return batch * math.prod(math.ceil(length / size) for length, size in zip(lengths, shape, strict=True))

    def fits() -> bool:
        words = max(sum(layout.size for layout in each.layouts(sides, shape)) for each in products)
        return words * max(products[0].method.dtype.itemsize, 4) <= groups.shared_bytes

    while (max(shape) > 32 and tiles() < ENOUGH_TILES) or not fits():
        shape[shape.index(max(shape))] //= 2
    return shape[0], shape[1]


def _wanted_multiples(chosen: Plan) -> list[Size]:
    sizes: list[Size] = []
    for each in chosen.products:
        for factor, side in zip(each.factors, chosen.sides, strict=True):
            depth = each.total.detail[1]
            sizes += unaligned_sizes(factor, (depth if lies_along_depth(factor, side, depth) else side)[-1])
    return list(dict.fromkeys(sizes))


def _tiles(scope: Scope, chosen: Plan, shape: tuple[int, int]) -> list[Index]:
    """How many there are along the batch, the rows and the columns."""
    sides = (ceil_div(Axis(scope, side).length, size) for side, size in zip(chosen.sides, shape, strict=True))
    return [Axis(scope, chosen.batch).length, *sides]


def _room(groups: Workgroups, chosen: Plan, shape: tuple[int, int]) -> int:
    """The words of shared memory that the factors and then the sums take."""
    sheet = min(_SHEET, len(chosen.products) * shape[0] * (shape[1] + PAD))
    sheet = min(sheet, groups.shared_bytes // max(chosen.products[0].method.dtype.itemsize, 4))
    return max(sheet, *(sum(layout.size for layout in each.layouts(chosen.sides, shape)) for each in chosen.products))


def schedule(scope: Scope, nest: Nest, chosen: Plan) -> None:
    """With dynamic sizes, a call that has enough ample tiles takes those, and one that has not takes smaller ones."""
    k, method, groups = scope.k, chosen.products[0].method, scope.k.machine.workgroups
    assert groups
    count = product(_tiles(scope, chosen, chosen.shape))
    threads = method.threads(groups, *chosen.shape)
    memory = k.shared(max(_room(groups, chosen, shape) for shape in (chosen.shape, chosen.ample)), method.element)
    multiples = _wanted_multiples(chosen) if groups.widest else []
    if chosen.ample == chosen.shape and not multiples:
        _compute_tile(scope, nest, chosen, k.distribute_to_workgroups(count, threads), memory)
        return
    fewer = product(_tiles(scope, chosen, chosen.ample))
    is_ample = k.compare("sge", fewer, ENOUGH_TILES)
    for size in multiples:
        is_ample &= k.compare("eq", scope.operands.size(size) % MOST_ALIGNED, 0)
    item = k.distribute_to_workgroups(k.select(is_ample, k.lift(fewer, "index"), count), threads)
    for _ in k.only_if(is_ample):
        aligned = scope.inner(multiples=frozenset(multiples))
        _compute_tile(aligned, nest, chosen._replace(shape=chosen.ample), item, memory)
    for _ in k.only_if(~is_ample):
        _compute_tile(scope.inner(), nest, chosen, item, memory)


def _compute_tile(scope: Scope, nest: Nest, chosen: Plan, item: Value, memory: Elements) -> None:
    k, method, groups = scope.k, chosen.products[0].method, scope.k.machine.workgroups
    assert groups
    sides = [Axis(scope, side) for side in chosen.sides]
    number, down, across = unravel(item, _tiles(scope, chosen, chosen.shape))
    scope, corner = Axis(scope, chosen.batch).at(scope, number), (down * chosen.shape[0], across * chosen.shape[1])

    layouts = [each.layouts(chosen.sides, chosen.shape) for each in chosen.products]
    tile, sums = method.tile(k, *chosen.shape), list[list[Value]]()
    for each, (first, second) in zip(chosen.products, layouts, strict=True):
        depth, panels = Axis.of(scope, each.total), (Panel(memory, first), Panel(memory + first.size, second))
        parts_of_tile = zip(each.factors, sides, corner, chosen.shape, panels, strict=True)
        staged = [Staged(scope, method, x, side, at, size, depth, panel) for x, side, at, size, panel in parts_of_tile]
        sums.append(tile.zeros())
        accumulate(tile, sums[-1], staged, 0, depth.length)

    for column, rows in tile.hand_out(sums, memory, _room(groups, chosen, chosen.shape)):
        for _ in k.only_if(k.compare("slt", corner[1] + column, sides[1].length)):
            of_column = sides[1].at(scope, corner[1] + column)
            of_column.prepare(nest.value)
            for row, totals in rows:
                for _ in k.only_if(k.compare("slt", corner[0] + row, sides[0].length)):
                    inner = sides[0].at(of_column, corner[0] + row)
                    inner.known |= {each.total: x for each, x in zip(chosen.products, totals, strict=True)}
                    inner.store(nest.address, inner.value(nest.value))
