"""Bringing the factors of a product into shared memory, a few terms at a time, while the last are multiplied.

A factor is any expression. So a convolution's window, a transpose or the unpacking of weights is computed on the way.
"""

from collections.abc import Sequence

from shortrt.kernels.gpu.axes import Axis, Places, loads_of, read_run, spread
from shortrt.kernels.gpu.tiles import Method, Panel, Tile
from shortrt.kernels.language.subgroups import recast
from shortrt.kernels.language.values import Index, Value
from shortrt.kernels.primitives.expressions import Expr
from shortrt.kernels.primitives.scopes import Scope


def lies_along_depth(factor: Expr, side: Sequence[Expr], depth: Sequence[Expr]) -> bool:
    """Whether threads read less memory if they take neighbouring terms than if they take neighbouring sides."""
    return not side or spread(loads_of(factor), depth) <= spread(loads_of(factor), side)


class Staged:
    """`count` rows or columns of a factor, from `first` on. Each thread moves a few blocks of their terms."""

    def __init__(
        self, scope: Scope, method: Method, factor: Expr, side: Axis, first: Value, count: int, depth: Axis, to: Panel
    ) -> None:
        self._scope, self._method, self._factor, self.panel = scope, method, method.taken(factor), to
        self._side, self._depth, k, packing = side, depth, scope.k, method.packing
        self._along_depth = lies_along_depth(factor, side.loops, depth.loops)
        own = count * method.depth // k.threads
        if self._along_depth:
            self._run = min(depth.longest_run, own)
            self._block = 1, max(self._run, packing)
        else:
            self._run = min(side.longest_run, own // packing, 4 * packing)
            self._block = self._run, packing
        height, length = self._block
        in_a_line = method.depth // length if self._along_depth else count // height
        self._corners: list[tuple[Value, Value, Places]] = []
        for before in range(0, own * k.threads // (height * length), k.threads):
            line, within = k.thread // in_a_line + before // in_a_line, k.thread % in_a_line + before % in_a_line
            across, down = (line, within * length) if self._along_depth else (within * height, line * length)
            # Beyond the edge the last rows are repeated, and their sums are dropped.
            self._corners.append((across, down, side.places(k.at_most(first + across, side.length - height))))
        self.words = own // packing

    def fetch(self, start: Index) -> list[Value]:
        """The thread's words for the terms from `start` on. Those beyond the last are zero."""
        words: list[Value] = []
        for _, down, places in self._corners:
            if self._along_depth:
                runs = [self._read(places, start + down + at) for at in range(0, self._block[1], self._run)]
                terms = [x for run in runs for x in run]
            else:
                runs = [self._read(places, start + down + at) for at in range(self._block[1])]
                terms = [x for of_one_side in zip(*runs, strict=True) for x in of_one_side]
            if self._method.packing == 2:
                halves = [x.cast("extui", "i32") for x in terms]
                terms = [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]
            words += [recast(x, self.panel.start.element) for x in terms]
        return words

    def _read(self, places: Places, term: Value) -> list[Value]:
        k, depth = self._scope.k, self._depth
        along = depth if self._along_depth else self._side
        if isinstance(depth.length, int) and depth.length % self._method.depth == 0:
            return read_run(self._scope, self._factor, places | depth.places(term), along, self._run)
        last = depth.length - (self._run if self._along_depth else 1)
        run = read_run(self._scope, self._factor, places | depth.places(k.at_most(term, last)), along, self._run)
        exists = k.compare("slt", term, depth.length)
        return [k.select(exists, x, 0) for x in run]

    def put(self, words: Sequence[Value], offset: Index = 0) -> None:
        """Write what was fetched into the panel, `offset` terms deep."""
        (height, length), packing, given = self._block, self._method.packing, iter(words)
        for across, down, _ in self._corners:
            corner = self.panel._replace(start=self.panel.word(across, (down + offset) // packing))
            block = [next(given) for _ in range(height * length // packing)]
            if self._along_depth and self.panel.layout.depth_step != 1:
                for at, word in enumerate(block):
                    corner.word(0, at).put(word)
            else:
                corner.start.put_aligned(block)


def accumulate(tile: Tile, sums: list[Value], factors: Sequence[Staged | Panel], start: Index, count: Index) -> None:
    """Add the products of `count` terms from `start` on. A factor that is a panel holds all of those already.

    It ends with a barrier, and passes one before it reads or writes any shared memory.
    """
    k, method = tile.k, tile.method
    staged = [factor for factor in factors if isinstance(factor, Staged)]
    for step in k.range(0, count + method.depth, method.depth, carry=sums):
        is_needed = k.compare("slt", step, count)
        held = [k.lift(0, factor.panel.start.element, 1) for factor in staged for _ in range(factor.words)]
        for _ in k.only_if(is_needed, carry=held):
            held[:] = [word for factor in staged for word in factor.fetch(start + step)]
        for _ in k.only_if(k.compare("sgt", step, 0), carry=sums):
            last = (step - method.depth) // method.packing
            tile.multiply(sums, *(x.panel if isinstance(x, Staged) else x.deeper(last) for x in factors))
        k.barrier()
        for _ in k.only_if(is_needed):
            for factor in staged:
                factor.put(held[: factor.words])
                del held[: factor.words]
            k.barrier()
