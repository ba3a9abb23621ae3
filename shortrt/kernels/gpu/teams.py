"""Reductions that a team of threads shares, and the rows that they are broadcast back over, as in a norm."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple

from shortrt import dtypes
from shortrt.kernels.gpu.axes import (
    Axis,
    is_always_computed,
    is_fixed,
    loads_of,
    power_of_two,
    read_run,
    rounds,
    spread,
)
from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Elements
from shortrt.kernels.language.subgroups import exchange, from_words, to_words
from shortrt.kernels.language.values import Value, ceil_div
from shortrt.kernels.primitives.expressions import Expr, Nest, parts
from shortrt.kernels.primitives.reductions import BLOCK, combine, identity
from shortrt.kernels.primitives.scopes import Scope
from shortrt.kernels.targets.machine import Workgroups

_ENOUGH_THREADS = 1 << 15  # for a GPU to hide the time of its loads
_MOST_STEPS = 1024  # of one thread
_SHORT = 32  # terms
_SMALL_TEAM = 32
_FEWEST_ROWS = 8  # that lie side by side and fill a piece of memory
_BITS_AT_ONCE = 3  # Through shared memory, a thread hears from 8 in each step.


class Team:
    """Threads of a workgroup, whose numbers follow one another or else are as far apart as they can be."""

    def __init__(self, k: Kernel, size: int, is_adjacent: bool) -> None:
        self._k, self.size, count = k, size, k.threads // size
        self._spacing = 1 if is_adjacent else count
        self.member, self.number = k.thread // self._spacing % size, k.thread // (size if is_adjacent else 1) % count

    @cached_property
    def _board(self) -> Elements:
        return self._k.shared(self._k.threads)

    def combine(self, x: Value, pair: Callable[[Value, Value], Value]) -> Value:
        """For each member, the numbers of all. Every thread of the workgroup has to come here."""
        k, groups = self._k, self._k.machine.workgroups
        assert groups
        distances = [self._spacing << bit for bit in range(self.size.bit_length() - 1)]
        while distances and distances[0] < groups.subgroup:
            x = pair(x, exchange(x, distances.pop(0), groups.subgroup))
        for at in range(0, len(distances), _BITS_AT_ONCE):
            step, count = distances[at], 1 << len(distances[at : at + _BITS_AT_ONCE])
            first, heard = k.thread & ~(step * (count - 1)), []
            for word in to_words(x):
                (self._board + k.thread).put(word)
                k.barrier()
                heard.append([(self._board + first + step * other).get() for other in range(count)])
                k.barrier()
            x = reduce(pair, (from_words(words, x.element) for words in zip(*heard, strict=True)))
        return x


class Plan(NamedTuple):
    totals: list[Expr]  # each after those that it needs
    rows: list[Expr]  # the loops of the nest that those depend on
    size: int
    is_adjacent: bool


def plan(groups: Workgroups, nest: Nest) -> Plan | None:
    """None if a thread for each result is as good."""
    found = [x for x in parts(nest.value, enters=is_always_computed) if x.op == "reduce" and x.loops <= {*nest.loops}]
    if not found:
        return None
    totals = sorted(found, key=lambda total: sum(part.op == "reduce" for part in parts(total)))
    rows = [loop for loop in nest.loops if any(loop in total.loops for total in totals)]
    longest = max(totals, key=lambda total: rounds(total.detail[1]))
    summed = longest.detail[1]
    loads = [load for load in loads_of(longest.args[0]) if load.loops.intersection(summed)]
    terms, count = rounds(summed), max(rounds(rows), 1)
    is_adjacent = count < _FEWEST_ROWS or spread(loads, summed) <= spread(loads, rows)
    if terms < _SHORT and is_fixed(summed):
        size = 1
    elif is_adjacent:
        is_many = count * _SMALL_TEAM >= 4 * _ENOUGH_THREADS
        size = power_of_two(terms / 8, 1 if is_fixed(summed) else _SMALL_TEAM, groups.threads)
        size = min(size, _SMALL_TEAM) if is_many else size
    else:
        size = power_of_two(min(_ENOUGH_THREADS / count, terms / 16), 1, groups.threads // _FEWEST_ROWS)
    size = power_of_two(terms / _MOST_STEPS, size, groups.threads)
    return Plan(totals, rows, size, is_adjacent) if size > 1 or len(rows) < len(nest.loops) else None


def schedule(scope: Scope, nest: Nest, chosen: Plan) -> None:
    k, rows = scope.k, Axis(scope, chosen.rows)
    assert k.machine.workgroups
    threads = k.machine.workgroups.threads
    if is_fixed(chosen.rows):
        threads = power_of_two(rounds(chosen.rows) * chosen.size, 64, threads)
    teams = threads // chosen.size
    item = k.distribute_to_workgroups(ceil_div(rows.length, teams), threads)
    team = Team(k, chosen.size, chosen.is_adjacent)
    row = item * teams + team.number
    # A team beyond the last row repeats that one, since all threads must reach each barrier.
    scope = rows.at(scope, k.at_most(row, rows.length - 1))
    for total in chosen.totals:
        part = _members_part(scope, total, team, chosen.is_adjacent)
        scope.known[total] = team.combine(part, partial(combine, total.detail[0], total.dtype))
    scope.prepare(nest.value)
    results = Axis(scope, [loop for loop in nest.loops if loop not in chosen.rows])
    for _ in k.only_if(k.compare("slt", row, rows.length)):
        for number in k.range(team.member, results.length, team.size):
            inner = results.at(scope, number)
            inner.store(nest.address, inner.value(nest.value))


def _members_part(scope: Scope, total: Expr, team: Team, takes_runs: bool) -> Value:
    k, (operator, summed), term = scope.k, total.detail, total.args[0]
    terms, likely = Axis.of(scope, total), rounds(summed)
    run = min(terms.longest_run, power_of_two(likely // team.size, 1, 8)) if takes_runs else 1
    pair, step = partial(combine, operator, total.dtype), team.size * run
    scope.prepare(term)

    def add(start: Value, stop: "Value | int", sums: list[Value]) -> None:
        for number in k.range(start, stop, step, carry=sums):
            sums[0] = pair(sums[0], _in_pairs(read_run(scope, term, terms.places(number), terms, run), pair))

    nothing = identity(k, operator, total.dtype, 1)
    whole = [nothing]
    is_short = is_fixed(summed) and likely <= 2 * BLOCK * step
    if is_short or operator != "Add" or dtypes.kind(total.dtype) != "f":
        add(team.member * run, terms.length, whole)
        return whole[0]
    for start in k.range(team.member * run, terms.length, BLOCK * step, carry=whole):
        add(start, k.at_most(start + BLOCK * step, terms.length), block := [nothing])
        whole[0] = pair(whole[0], block[0])
    return whole[0]


def _in_pairs(values: Sequence[Value], pair: Callable[[Value, Value], Value]) -> Value:
    half = len(values) // 2
    return pair(_in_pairs(values[:half], pair), _in_pairs(values[half:], pair)) if half else values[0]
