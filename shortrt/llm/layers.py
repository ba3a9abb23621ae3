"""The layers that know of a token's place in its sequence. Each declares the state that it needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shortrt.compiler.frontends.sources import Source
from shortrt.kernels.layers.paged.keys import page_shape
from shortrt.kernels.layers.paged.pages import COLUMNS, IS_LONG, PAGE, POSITION
from shortrt.llm.frequencies import Rotary
from shortrt.llm.tensors import Recording, Shape, Tensor

RECURRENT = 0  # in place of a window: a state that each token overwrites


class Step:
    """One call of a model, with some tokens of each of several sequences."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self._turns = recording, dict[tuple[Rotary, int], list[Tensor]]()
        self.lifetimes: dict[int | None, list[State]] = {}  # by their window. Those of one share a table of pages.
        self.long_from: int | None = None
        self.ids, self.positions, self._is_long = self._inputs()

    def _inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Columns of int32."""
        tokens = self.recording.given("tokens", "int32", (-1, len(COLUMNS)))
        return tokens, tokens.part(POSITION, POSITION + 1), tokens.part(IS_LONG, IS_LONG + 1)

    def wanted(self, x: Tensor) -> Tensor:
        """The rows of the tokens whose scores the caller asks for."""
        return x.take(self.recording.given("wanted", "int32", (-1,)))

    def places(self, offset: int = 0) -> Tensor:
        """The positions as floats [token, 1]."""
        return self.positions.apply("Cast", to=1) + offset

    def rotate(self, x: Tensor, rotary: Rotary | None, offset: int = 0) -> Tensor:
        """Turn x[token, head, feature] by each token's position, plus an offset."""
        if rotary is None:
            return x
        if (key := (rotary, offset)) not in self._turns:
            sets, self.long_from = np.array(rotary.frequencies, np.float32), rotary.long_from or self.long_from
            shape = -1, sets.shape[1]
            speeds: Any = sets[0]
            if len(sets) > 1:
                (speeds,) = self.recording.add("Take", [sets, self._is_long.reshape(-1)], shape)
            angles = self.places(offset).apply("Mul", speeds, shape=shape)
            self._turns[key] = [angles.apply(name) * rotary.gain for name in ("Cos", "Sin")]
        return x.apply("Rotate", *self._turns[key])

    def state(self, window: int | None, shape: Shape, element: str = "float32") -> "State":
        """`shape` is that of a page."""
        alike = self.lifetimes.setdefault(window, [])
        table = self.recording.given(f"table {window}", "int32", (-1, -1))
        pool = self.recording.given(f"pool {window}.{len(alike)}", element, (-1, *shape))
        alike.append(State(pool, self.ids, table))
        return alike[-1]

    def past(self, heads: int, depth: int, window: int | None) -> "Past":
        return Past(self.state(window, page_shape(heads, depth), "narrow"), window)

    def short_convolution(self, x: Tensor, taps: Tensor) -> Tensor:
        """Of each channel of x[token, channel] with its last few values, by taps[tap, channel]."""
        if taps.shape[0] == 1:
            return x * taps
        return self.state(RECURRENT, (taps.shape[0] - 1, x.shape[1])).write("ShortConv", [x, taps], x.shape)

    def delta_rule(self, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, rates: Tensor) -> Tensor:
        """Linear attention. The first three are [token, head, feature], and the others [token, head of the values]."""
        state = self.state(RECURRENT, (values.shape[1], keys.shape[2], values.shape[2]))
        return state.write("DeltaRule", [queries, keys, values, decays, rates], values.shape)

    def index(self, queries: Tensor, keys: Tensor, group: int, count: int) -> Tensor:
        """A bias for attention, by which a token sees the `count` most relevant groups of positions, and its own.

        A group's key is that of its last token in keys[token, feature]. Its size must divide that of a page.
        """
        return self.state(None, (keys.shape[1], PAGE // group)).write("Index", [queries, keys], (-1, -1), groups=count)

    def source(self, name: str, scores: Tensor, is_rounded: bool) -> Source:
        """If the model's products round their rows, a CPU keeps keys and values in 16 bits."""
        declared, inputs = self.recording.declared, ["tokens", "wanted"]
        for states in self.lifetimes.values():
            inputs += [states[0].table.name, *(state.name for state in states)]
        if not is_rounded:
            declared |= {key: ("float32", shape) for key, (element, shape) in declared.items() if element == "narrow"}
        changes = {state.name: state.pool for states in self.lifetimes.values() for state in states}
        return self.recording.source(name, inputs, {"scores": scores}, changes)


class State:
    def __init__(self, pool: Tensor, tokens: Tensor, table: Tensor) -> None:
        self.name, self.pool, self._tokens, self.table = pool.name, pool, tokens, table

    def read(self, layer: str, inputs: list[Tensor | None], shape: Shape, **attributes: Any) -> Tensor:
        return self.pool.apply(layer, self._tokens, self.table, *inputs, shape=shape, **attributes)

    def write(self, layer: str, inputs: list[Tensor | None], shape: Shape, **attributes: Any) -> Tensor:
        given = [self.pool, self._tokens, self.table, *inputs]
        result, self.pool = self.pool.recording.add(layer, given, shape, self.pool.shape, **attributes)
        return result


class Past(NamedTuple):
    """The keys and values of a layer of attention."""

    state: State
    window: int | None

    def attend(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        scale: float,
        cap: float | None = None,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """For tensors [token, head, feature]. A layer without keys and values reads those of an earlier one."""
        options = {name: value for name, value in {"scale": scale, "cap": cap, "window": self.window}.items() if value}
        apply = self.state.write if keys else self.state.read
        mixed = apply("Attention", [queries, keys, values, bias, sinks], queries.shape, **options)
        return mixed.reshape(-1, queries.shape[1] * queries.shape[2])


class Routes(NamedTuple):
    """Of the rows that experts get. Each is one choice of one token."""

    table: Tensor

    def own(self, x: Tensor) -> Tensor:
        """For each row, its expert's part of x[expert, ...]."""
        return x.take(self.table.part(0, 1).reshape(-1))


def mixture(x: Tensor, shares: Tensor, chosen: Tensor, expert: Callable[[Tensor, Routes], Tensor]) -> Tensor:
    """The sum of what each token's experts make of it. `shares` and `chosen` are [token, choice]."""
    table, rows = x.recording.add("Route", [chosen], (-1, 4), chosen.shape)
    results = expert(x.take(table.part(1, 2).reshape(-1)), Routes(table))
    return (results.take(rows) * shares.reshape(*shares.shape, 1)).sum(1)
