"""Walking down decision trees."""

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.values import ceil_div, unravel
from shortrt.kernels.targets.machine import Machine

_TOGETHER = 8  # samples, whose waits for memory then overlap
_BLOCK = 32  # times as many, which meet one tree while it is in the cache


def leaves(machine: Machine, x: Tensor, nodes: Array, roots: Array, depths: Array) -> Kernel:
    """The node at which each sample of x[sample, feature] ends in each tree.

    A row of `nodes` has a test, the bits of a float32 threshold, and the nodes to go to if the test fails and if it
    holds, which for a leaf are itself. A test is 16 times a feature, plus a bit for each case in which it holds: less
    than the threshold, equal, greater, and NaN.
    """
    k, trees = Kernel("trees", machine), len(roots)
    (samples, (count, width)), table = k.input(x), k.constant(nodes.astype(np.int32), "i32")
    starts = k.constant(np.stack([roots, depths], 1).astype(np.int32), "i32")
    result, grid = k.output([count, trees], "i32"), [ceil_div(count, _TOGETHER * _BLOCK), trees]
    block, tree = unravel(k.distribute(grid[0] * trees, work=k.at_most(count, _TOGETHER * _BLOCK) * 64), grid)
    first = block * (_TOGETHER * _BLOCK)
    for top in k.range(first, k.at_most(first + _TOGETHER * _BLOCK, count), _TOGETHER):
        rows, at = [k.at_most(top + i, count - 1) for i in range(_TOGETHER)], [(starts + tree * 2).read()] * _TOGETHER
        for _ in k.range(0, (starts + (tree * 2 + 1)).read().cast("index_cast", "index"), carry=at):
            for i, row in enumerate(rows):
                node = table + at[i].cast("index_cast", "index") * 4
                test, threshold = node.read(), (node + 1).view("f32").read()
                value = (samples + (row * width + (test >> 4).cast("index_cast", "index"))).read()
                cases = [k.compare(name, value, threshold).cast("extui", "i32") for name in ("uge", "ugt", "uno")]
                holds = test >> cases[0] + cases[1] + cases[2] & 1
                at[i] = (node + (holds.cast("index_cast", "index") + 2)).read()
        for row, leaf in zip(rows, at, strict=True):
            (result + (row * trees + tree)).store(leaf)
    return k
