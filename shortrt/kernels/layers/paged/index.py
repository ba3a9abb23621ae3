"""An index to a long past: a small key for each group of positions, by which a token picks those that it sees."""

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.values import static, unravel
from shortrt.kernels.layers.paged.pages import PAGE, Pages, State
from shortrt.kernels.targets.machine import Machine

_HEADS = 8  # whose sums are in registers together


def enter(machine: Machine, keys: Tensor, state: State) -> Kernel:
    """Keep keys[token, feature] of the tokens that end a group, in pages of [feature, group]."""
    k = Kernel("enter", machine)
    (given, (tokens, depth)), pages = k.input(keys), Pages(k, state, writes=True)
    groups = static(state.pool.shape[-1])
    number, feature = unravel(item := k.distribute(tokens * depth, work=2), [tokens, depth])
    token = pages.token(number)
    for _ in k.when(k.compare("eq", (token.position + 1) % (PAGE // groups), 0)):
        place = feature * groups + token.position % PAGE // (PAGE // groups)
        (pages.page(token, token.position // PAGE) + place).store((given + item).read())
    return k


def relevance(machine: Machine, queries: Tensor, state: State) -> Kernel:
    """For queries[token, head, feature], the sum of the positive products with each group's key: [token, group].

    It is infinite for the group that is still open, and negative for the later ones. There is one page more than the
    table has, for a group that opens there.
    """
    k = Kernel("relevance", machine)
    (given, (tokens, heads, depth)), pages = k.input(queries), Pages(k, state)
    groups = static(state.pool.shape[-1])
    result, grid = k.output([tokens, (pages.most + 1) * groups]), [tokens, pages.most + 1, -(-groups // k.lanes)]
    number, page, part = unravel(k.distribute(tokens * grid[1] * grid[2], work=heads * depth), grid)
    token, first = pages.token(number), part * k.lanes
    left = groups - first if groups % k.lanes else None
    for _ in k.when(k.compare("sle", page, token.position // PAGE), carry=(total := [k.lift(0)])):
        keys = pages.page(token, page) + first
        for start in range(0, static(heads), _HEADS):
            rows = [given + (number * heads + head) * depth for head in range(static(heads))[start : start + _HEADS]]
            for feature in k.range(0, depth, carry=(sums := [k.lift(0)] * len(rows))):
                key = (keys + feature * groups).load(left)
                sums[:] = [k.fma((row + feature).read(), key, x) for row, x in zip(rows, sums, strict=True)]
            total[0] = sum((k.at_least(x, 0) for x in sums), total[0])
    group, open_group = k.iota() + k.integer(page * groups + first), k.integer((token.position + 1) // (PAGE // groups))
    beyond = k.select(k.compare("eq", group, open_group), k.lift(float("inf")), -1)
    place = (number * grid[1] + page) * groups + first
    (result + place).store(k.select(k.compare("slt", group, open_group), total[0], beyond), left)
    return k
