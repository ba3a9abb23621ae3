"""Rows of a table, by number."""

import math

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.values import product, static
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.types import Weight


def lookup(machine: Machine, ids: Tensor, table: Weight) -> Kernel:
    """The table's row for each int32, or NaN where it has none."""
    k, width, (rows, stride) = Kernel("lookup", machine), table.length, map(static, table.home.shape)
    (numbers, shape), first = k.input(ids), table.bind(k)
    result, item = k.output([*shape, width]), k.distribute(product(shape), work=width)
    known = k.compare("ult", number := (numbers + item).read(), rows)
    row = first + k.select(known, number, 0).cast("index_cast", "index") * stride
    for column in k.range(0, width, k.lanes):
        count = width - column if width % k.lanes else None
        (result + (item * width + column)).store(k.select(known, table.vector(row, column, count), math.nan), count)
    return k
