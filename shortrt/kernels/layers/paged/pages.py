"""How a kernel finds a token's place in its sequence, and that sequence's pages."""

from typing import NamedTuple

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, product

PAGE = 128  # positions
# The int32 that describe each token of a call. Those of one sequence follow one another.
ID, POSITION, SEQUENCE, BEFORE, LEFT, IS_LONG = COLUMNS = range(6)


class State(NamedTuple):
    pool: Tensor  # [page, ...]
    tokens: Tensor  # [token, column]
    table: Tensor  # [sequence, position // PAGE]: the page that holds it


class Token(NamedTuple):
    position: Value
    sequence: Value
    before: Value  # how many tokens of its sequence precede it in this call
    left: Value  # and how many there are from it on


class Pages:
    def __init__(self, k: Kernel, state: State, writes: bool = False) -> None:
        """If it `writes`, the pool is the kernel's next result."""
        self._pool, (_, *shape) = (k.update if writes else k.input)(state.pool)
        self._tokens, (self.tokens, _) = k.input(state.tokens)
        self._table, (_, self.most) = k.input(state.table)
        self._size = product(shape)

    def token(self, number: Value) -> Token:
        row = self._tokens + number * len(COLUMNS)
        return Token(*(_index(row + column) for column in (POSITION, SEQUENCE, BEFORE, LEFT)))

    def page(self, token: Token, number: Index) -> Pointer:
        """One of those of a token's sequence."""
        return self._pool + _index(self._table + (token.sequence * self.most + number)) * self._size


def _index(pointer: Pointer) -> Value:
    return pointer.read().cast("index_cast", "index")
