"""Walking down decision trees."""

import functools
import operator

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.values import Value, ceil_div, static, unravel
from shortrt.kernels.targets.machine import Machine

_TOGETHER = 16  # trees, whose waits for memory then overlap
_BLOCK = 256  # samples, which meet those trees while they are in the cache
_ROW = 4  # words of a node
_CASES = 0b1111
# The comparison that holds in some of the cases, by their bits: less than the threshold, equal, greater, and NaN.
_PREDICATES = ("false", "olt", "oeq", "ole", "ogt", "one", "oge", "ord")
_PREDICATES_WITH_NAN = ("uno", "ult", "ueq", "ule", "ugt", "une", "uge", "true")


def leaves(machine: Machine, x: Tensor, nodes: Array, roots: Array, depths: Array) -> Kernel:
    """The node at which each sample of x[sample, feature] ends in each tree.

    A row of `nodes` has a test, the bits of a float32 threshold, and the nodes to go to if the test fails and if it
    holds, which for a leaf are itself. A test is 16 times a feature, plus a bit for each case in which it holds: less
    than the threshold, equal, greater, and NaN.
    """
    k, trees = Kernel("trees", machine), len(roots)
    groups = static(ceil_div(trees, _TOGETHER))
    together = static(ceil_div(trees, groups))
    members = np.minimum(np.arange(groups * together), trees - 1).reshape(groups, together)
    tests = nodes[:, 0]
    is_inner = (nodes[:, 2:] != np.arange(len(nodes))[:, None]).any(1)
    kinds = np.unique(tests[is_inner] & _CASES)
    # Most forests have one kind of test. It then takes one comparison, and a node needs only its feature.
    predicate = (_PREDICATES + _PREDICATES_WITH_NAN)[kinds[0]] if len(kinds) == 1 else None
    rows = np.column_stack([tests >> 4 if predicate else tests, nodes[:, 1], nodes[:, 2:] * _ROW])

    (samples, (count, width)), table = k.input(x), k.constant(rows.astype(np.int32), "i32")
    starts = k.constant(np.column_stack([roots[members] * _ROW, depths[members].max(1)]).astype(np.int32), "i32")
    result, grid = k.output([count, trees], "i32"), [groups, ceil_div(count, _BLOCK)]
    work = k.at_most(count, _BLOCK) * (together * 8 * max(int(depths.mean()), 1))
    group, block = unravel(k.distribute(groups * grid[1], work), grid)
    start = starts + group * (together + 1)

    def index(word: Value) -> Value:
        return word.cast("index_castui", "index")

    def descend(row: Value, at: Value) -> Value:
        node = table + index(at)
        test, threshold = node.read(), (node + 1).view("f32").read()
        value = (samples + row * width + index(test if predicate else test >> 4)).read()
        if predicate:
            holds = k.compare(predicate, value, threshold).cast("extui", "i32")
        else:
            cases = [k.compare(name, value, threshold).cast("extui", "i32") for name in ("uge", "ugt", "uno")]
            holds = test >> cases[0] + cases[1] + cases[2] & 1
        return (node + 2 + index(holds)).read()

    for row in k.range(block * _BLOCK, k.at_most((block + 1) * _BLOCK, count)):
        depth = (start + together).read()
        carry = [k.compare("sgt", depth, 0), depth, *((start + i).read() for i in range(together))]
        for _ in k.repeat(carry):
            _, left, *before = carry
            after = [descend(row, at) for at in before]
            moved = functools.reduce(operator.or_, map(operator.xor, before, after))
            carry[:] = [k.compare("sgt", left, 1) & k.compare("ne", moved, 0), left - 1, *after]
        for i, leaf in enumerate(carry[2:]):
            (result + (row * trees + k.at_most(group * together + i, trees - 1))).store(leaf // _ROW)
    return k
