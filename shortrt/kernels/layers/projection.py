"""Products with packed weights, which may normalise their rows first, and the rows of a packed table."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shortrt.kernels.language.host import Host
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, product, static
from shortrt.kernels.layers.epilogue import Epilogue, Step
from shortrt.kernels.layers.normalization import normalization, statistics
from shortrt.kernels.layers.packed import integers
from shortrt.kernels.layers.packed.widened import Widened
from shortrt.kernels.layers.product import Part, Tiles, dense, in_rows, multiply
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.packed import Packed, numbers
from shortrt.kernels.weights.types import GROUP, Weight

_STACK_WORDS = 7168  # IREE allows a kernel 32 KiB


class Norm(NamedTuple):
    gain: Weight
    bias: Weight | None
    epsilon: float
    centered: bool

    def kernel(self, machine: Machine, x: Tensor, residual: Tensor | None = None) -> Kernel:
        epilogue = Epilogue("x", [Step("Mul", ("x", "gain"), "scaled")], channels={"gain": self.gain})
        epilogue.channels |= {"bias": self.bias} if self.bias else {}
        epilogue.tensors |= {"residual": residual} if residual else {}
        for name in [*epilogue.channels, *epilogue.tensors][1:]:
            epilogue.steps.append(Step("Add", (epilogue.result, name), f"with {name}"))
        return normalization(machine, x, self.epsilon, self.centered, epilogue)


def project(host: Host, x: Tensor, parts: Sequence[Part], norm: Norm | None = None) -> list[Tensor]:
    """x[rows, length] times the transpose of each part's weight. The weights are all packed, or none is."""
    machine = host.machine
    weights = [each for part in parts for each in (part.weight, *part.others.values())]
    packed = [each for each in weights if isinstance(each, Packed)]
    rounds = bool(packed) and integers.is_possible(machine) and not any(each.type.element for each in packed)
    inline = bool(packed) and prepares_itself(machine, x, rounds)
    if rounds and not inline:
        (x,) = host.call(rounding(machine, x, norm))
    elif norm and not inline:
        (x,) = host.call(norm.kernel(machine, x))
    return host.call(projection(machine, x, parts, rounds, inline, norm) if packed else dense(machine, x, *parts))


def _words(length: int, rounds: bool) -> int:
    """The size of a row as the product reads it."""
    return length // GROUP * integers.LINE if rounds else length


def prepares_itself(machine: Machine, x: Tensor, rounds: bool) -> bool:
    """A dispatch costs more than it does to round or normalise one row, so then each thread does that for itself."""
    length, is_one_row = static(x.shape[-1]), all(size == 1 for size in x.shape[:-1])
    return is_one_row and not machine.gpu and _words(length, rounds) <= _STACK_WORDS and length % GROUP == 0


def projection(
    machine: Machine, x: Tensor, parts: Sequence[Part], rounds: bool, inline: bool, norm: Norm | None = None
) -> Kernel:
    """If it `rounds`, x[..., :] comes from `rounding`. An `inline` kernel does that itself, and applies the `norm`."""
    k, length = Kernel("projection", machine), parts[0].weight.length
    given, (*positions, _) = k.input(x)
    count, words = product(positions), _words(length, rounds)
    source, reader = k.stack(words) if inline else given, _reader(k, norm if inline else None, length)

    def prepare() -> None:
        load = reader(given)
        if rounds:
            return integers.round_row(k, load, length, source, integers.LINE)
        for column in k.range(0, words, k.lanes):
            (source + column).store(load(column))

    results = []
    for weight, epilogue, others in parts:
        own = {name: each for name, each in {epilogue.source: weight, **others}.items() if isinstance(each, Packed)}
        factors = {
            n: integers.Integers(k, w, count, source) if rounds else Widened(k, w, count) for n, w in own.items()
        }
        results.append(Tiles(k, positions, factors, epilogue))
    return multiply(k, results, in_rows(source, words), prepare if inline else None)


def _reader(k: Kernel, norm: Norm | None, length: int) -> Callable[[Pointer], Callable[[Index], Value]]:
    """`reader(row)(column)` gives a vector of the normalised row."""
    if norm is None:
        return lambda row: lambda column: (row + column).load()
    gain, bias = norm.gain.bind(k), norm.bias.bind(k) if norm.bias else None

    def read(row: Pointer) -> Callable[[Index], Value]:
        center, factor = statistics(k, row, length, norm.epsilon, norm.centered)

        def load(column: Index) -> Value:
            x = ((row + column).load() - center) * factor * (gain + column).load()
            return x + (bias + column).load() if bias else x

        return load

    return read


def rounding(machine: Machine, x: Tensor, norm: Norm | None = None) -> Kernel:
    """The rows of x[..., length] in 8 bits, as `integers` lays them out."""
    k, length = Kernel("rounding", machine), static(x.shape[-1])
    pointer, (*positions, _) = k.input(x)
    reader, rows, words = _reader(k, norm, length), product(positions), _words(length, rounds=True)
    lines, row = k.output([*positions, words]), k.distribute(rows, work=length)
    top = row - row % integers.TILE
    own, step = (
        lines + (top * words + (row - top) * integers.LINE),
        k.at_most(rows - top, integers.TILE) * integers.LINE,
    )
    integers.round_row(k, reader(pointer + row * length), length, own, step)
    return k


def embed(machine: Machine, ids: Tensor, table: Packed, scale: float = 1, added: Tensor | None = None) -> Kernel:
    """The table's row for each int32 in the first column of `ids`, or NaN where it has none."""
    k = Kernel("embed", machine)
    (pointer, (rows, *rest)), panel, other = k.input(ids), table.bind(k), k.input(added).pointer if added else None
    result, item = k.output([rows, table.length]), k.distribute(rows, work=4 * table.length)
    known = k.compare("ult", number := (pointer + item * math.prod(map(static, rest))).read(), table.columns)
    row = k.select(known, number, 0).cast("index_cast", "index")
    for column, (weight,) in numbers(k, [panel(row // k.lanes, row % k.lanes)], table.length, []):
        x, at = k.select(known, weight * scale, math.nan), item * table.length + column
        (result + at).store(x + (other + at).read() if other else x)
    return k
