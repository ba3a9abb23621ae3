"""Deciding which values are stored. Every other one is computed within the kernels that read it.

The graph is walked from its results, so that each node knows all the ways in which it would be read.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx_ir import Node, Value

from shortrt.compiler.backend import nodes
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, Graph, constant, dims, dtype, kind, label, only_user, rank
from shortrt.compiler.graph.sizes import Dims
from shortrt.kernels import arithmetic
from shortrt.kernels.targets.machine import Machine

Axes = tuple[int, ...]

_MOST_READS, _MOST_GPU_READS = 20, 12  # A dispatch takes 32 buffers, but only 16 on CUDA and HIP.
_MOST_NODES = 96  # in one kernel, whose time to compile grows faster than that
_MOST_REDUCTIONS = 4
_MOST_PARTS = 8  # of a kernel that each read their own places, such as the corners of an interpolation
_CHEAP = 4  # instructions, which cost less to repeat than to store and load
_COSTLY = 12  # likewise, which cost more
_LONGEST_HEAD = 1024  # features, with which a run of keys stays within the steps that a thread may take
_SELECTIVE = {f"{OWN}.{name}" for name in ("Remap", "Slice", "Take", "Window")}
_EVERY_LOOP = (-1,)


@dataclass(eq=False)
class _Group:
    """One kernel so far."""

    root: Node
    reads: set[Value] = field(default_factory=set)
    size: int = 0
    reductions: int = 0
    rows: Axes | None = None  # the axes of its result that only repeat its reductions
    tiled: tuple[Dims, ...] | None = None  # the shapes of the factors, if a GPU takes its sums in tiles


class _Read(NamedTuple):
    """One way in which a kernel reads a value."""

    group: _Group
    path: tuple[object, ...] = ()  # The maps on the way. Two reads with the same path take the same element.
    within: Node | None = None  # the reduction whose term it is part of
    repeats: bool = False  # an element may be read many times
    row: tuple[Dims, Axes] | None = None  # it is only broadcast, to this shape along these axes
    is_moved: bool = False  # by a map other than a reshape
    is_partial: bool = False  # some elements may never be read
    spent: int = 0  # instructions on the way that are repeated


class Fused(NamedTuple):
    stored: set[Value]
    # By a kernel's last node, a costly value that one of its reductions leaves in the result's memory for the last pass
    parked: dict[Node, Value]
    shows_alignment: bool  # A kernel knows to what the offset of a slice is aligned, since its loads depend on that.


def fuse(graph: Graph, machine: Machine, by_node: bool) -> Fused:
    """With `by_node`, no kernel computes parts of two nodes of the source."""
    fusion = _Fusion(graph, machine, by_node)
    return Fused(fusion.stored, fusion.parked, bool(machine.workgroups and machine.workgroups.widest))


def _own_axes(x: Value, shape: Dims) -> Axes | None:
    """The axes along which an operand is repeated, if it has the others as they are."""
    if rank(x) != len(shape) or any(own not in (1, whole) for own, whole in zip(dims(x), shape, strict=True)):
        return None
    return tuple(axis for axis, whole in enumerate(shape) if dims(x)[axis] != whole)


def _reduced_axes(node: Node) -> Axes | None:
    return _own_axes(node.outputs[0], dims(nodes.data(node)[0])) if kind(node) == f"{OWN}.Reduce" else None


def _tiled(node: Node) -> tuple[Dims, ...] | None:
    """For a sum that a GPU takes in tiles, what it has in common with another that can share them."""
    if not node.meta["details"].get("is_tiled"):
        return None
    terms = nodes.home(nodes.data(node)[0]).producer()
    assert terms is not None
    return dims(node.outputs[0]), *map(dims, nodes.data(terms))


def _ends_a_kernel(node: Node) -> bool:
    """Whether an element-wise node can be the last of the kernel that has to store its operand anyway."""
    if kind(node) not in nodes.ELEMENTWISE or node.op_type == "Convert":
        return False
    while kind(node) in nodes.ELEMENTWISE or kind(node) == f"{OWN}.Reshape":
        tensors = [x for x in nodes.data(node) if sizes.product(dims(x)) != 1]
        if len(set(tensors)) != 1:
            return len(tensors) > 1
        if only_user(tensors[0]) is not node or (source := tensors[0].producer()) is None:
            return False
        node = source
    return kind(node) in (f"{OWN}.Reduce", f"{OWN}.Window")


class _Fusion:
    def __init__(self, graph: Graph, machine: Machine, by_node: bool) -> None:
        self._machine, self._by_node = machine, by_node
        self._reads: dict[Value, set[_Read]] = defaultdict(set)
        self.stored: set[Value] = set()
        self.parked: dict[Node, Value] = {}
        order = list(graph.nodes())
        self._after_reduction: set[Value] = set()
        for node in order:
            follows = kind(node) in nodes.ELEMENTWISE and any(
                x in self._after_reduction and dims(x) == dims(node.outputs[0]) for x in nodes.data(node)
            )
            if follows or kind(node) == f"{OWN}.Reduce":
                self._after_reduction.add(node.outputs[0])
            self._store_what_is_needed_whole(node)
        for node in reversed(order):
            self._visit(node)

    def _store_what_is_needed_whole(self, node: Node) -> None:
        name, symbols = kind(node), node.meta.get("symbols", ())
        origins = node.inputs[len(node.inputs) - len(symbols) :]
        self.stored.update(x for x, (*_, is_element) in zip(origins, symbols, strict=True) if x and is_element)
        for at, x in enumerate(nodes.data(node)):
            source = x.producer()
            is_apart = source is not None and source.graph is not node.graph
            is_apart |= self._by_node and source is not None and label(source) != label(node)
            is_fused = name in nodes.NESTS or name == f"{OWN}.Reshape"
            if is_apart or not is_fused or (at == 0 and name in nodes.IN_PLACE):
                self.stored.add(x)

    def _visit(self, node: Node) -> None:
        name = kind(node)
        if name not in nodes.NESTS and name != f"{OWN}.Reshape":
            self.stored.update(node.outputs)
            return
        result, given = node.outputs[0], nodes.data(node)
        reads = self._reads.pop(result, set())
        if result not in self.stored and self._can_join(node, reads):
            for read in reads:
                read.group.reads.discard(result)
                read.group.size += 1
            self._park(node, reads)
        else:
            self.stored.add(result)
            if name == f"{OWN}.Reshape":
                self.stored.add(given[0])
                return
            reads = {_Read(_Group(node), is_moved=name in nodes.IN_PLACE or name == nodes.SCAN)}
        if name in nodes.REDUCTIONS:
            self._count_reduction(node, reads)
        is_repeated = len(reads) > 1 or any(read.repeats and not self._is_hoisted(result, read) for read in reads)
        for read in reads:
            read = read._replace(spent=read.spent + self._cost(node)) if is_repeated else read
            for at, x in enumerate(given):
                if (array := constant(x)) is None or array.size > 1:
                    read.group.reads.add(x)
                    self._reads[x].add(self._through(node, at, x, read))

    def _can_join(self, node: Node, reads: set[_Read]) -> bool:
        name, given = kind(node), nodes.data(node)
        if name == f"{OWN}.Reshape":
            return True
        if name in nodes.IN_PLACE or name in (nodes.SCAN, nodes.ATTEND):
            return False
        if nodes.can_fault(node) and all(read.is_partial for read in reads):  # every element is checked
            return False
        most_reads = _MOST_GPU_READS if self._machine.gpu else _MOST_READS
        if any(len(r.group.reads) + len(given) > most_reads or r.group.size > _MOST_NODES for r in reads):
            return False
        if node.meta.get("unpacks"):  # Weights stay as small as they came.
            return True
        if name in nodes.REDUCTIONS:
            return self._can_reduce_within(node, reads)
        if name == "Concat" and any(read.within is not None for read in reads):
            return False  # It would choose a part for each term, and in each pass over a row.
        is_one = len({(read.group, read.path) for read in reads}) == 1
        if is_one and all(not read.repeats or self._is_hoisted(node.outputs[0], read) for read in reads):
            return True
        if name in ("Concat", f"{OWN}.Pad", f"{OWN}.Take"):  # which would choose or look up again each time
            return name == f"{OWN}.Pad" and len(reads) == 1 and self._machine.gpu
        if self._machine.workgroups and _ends_a_kernel(node):
            return False
        if len(reads) > _MOST_PARTS and name not in nodes.SOURCES:
            return False
        tensors = {x for x in given if sizes.product(dims(x)) != 1}
        return len(tensors) <= 1 and all(read.spent + self._cost(node) <= _CHEAP for read in reads)

    def _park(self, node: Node, reads: set[_Read]) -> None:
        """Such as the exponentials of a softmax. A GPU would rather compute them twice."""
        if self._machine.gpu:
            return
        value, root = node.outputs[0], next(iter(reads)).group.root if reads else node
        is_of_rows = {(read.group.root, read.path, read.is_moved) for read in reads} == {(root, (), False)}
        is_read_twice = {read.within is None for read in reads} == {True, False}
        if is_of_rows and is_read_twice and self._cost(node) >= _COSTLY and dtype(value) == dtype(root.outputs[0]):
            self.parked.setdefault(root, value)

    def _cost(self, node: Node) -> int:
        if kind(node) in arithmetic.OPERATORS:
            return arithmetic.cost(kind(node))
        return int(kind(node) in nodes.ELEMENTWISE)

    def _is_hoisted(self, value: Value, read: _Read) -> bool:
        """Whether a value that is read many times would still be computed once, outside the loops that repeat it."""
        if read.row is None or (self._machine.gpu and not self._machine.workgroups):
            return False
        shape, axes = read.row
        if read.within is not None:
            return axes == _reduced_axes(read.within)
        if self._machine.gpu:  # where only the rows of a reduction are loops of their own
            return value in self._after_reduction
        is_last = all(axis in axes or size == 1 for axis, size in enumerate(shape) if axis > axes[0])
        return is_last or value in self._after_reduction

    def _can_reduce_within(self, node: Node, reads: set[_Read]) -> bool:
        (group, *others), axes = {read.group for read in reads}, _reduced_axes(node)
        if others or group.reductions >= _MOST_REDUCTIONS or any(read.is_moved for read in reads):
            return False
        if kind(group.root) == nodes.ATTEND:  # which takes the product of its queries and keys
            is_direct = all(read.within is group.root and not read.repeats for read in reads)
            return is_direct and len(reads) == 1 and group.reductions == 1 and self._gives_scores(node, group.root)
        if (tiled := _tiled(node)) or group.tiled:
            is_direct = len(reads) == 1 and all(read.within is None and not read.repeats for read in reads)
            return is_direct and (not group.reductions or (group.reductions == 1 and tiled == group.tiled))
        row = dims(nodes.data(node)[0]), axes
        for read in reads:
            if read.within is not None:
                fits = read.row == row and _reduced_axes(read.within) == axes
            elif read.repeats:
                fits = read.row == row and group.rows in (None, axes)
            else:
                fits = group.rows in (None, _EVERY_LOOP)
            if not fits or (read.repeats and self._machine.gpu and not self._machine.workgroups):
                return False
        return True

    def _gives_scores(self, node: Node, attention: Node) -> bool:
        """Whether it is a product whose columns are the keys."""
        (terms,), keys = nodes.data(node), dims(nodes.data(attention)[0])[-1]
        if kind(node) != f"{OWN}.Reduce" or (source := terms.producer()) is None or kind(source) != "Mul":
            return False
        depth = sizes.product(dims(terms)[axis] for axis in node.meta["details"]["axes"])
        assert self._machine.workgroups
        is_long = self._machine.workgroups.limits_steps and not (isinstance(depth, int) and depth <= _LONGEST_HEAD)
        has_keys = sizes.likely(dims(node.outputs[0])[-1]) == sizes.likely(keys)  # A mask may spell them otherwise.
        return has_keys and not is_long and dims(nodes.data(source)[0])[-1:] == (1,)

    def _count_reduction(self, node: Node, reads: set[_Read]) -> None:
        group = next(iter(reads)).group
        group.reductions += 1
        group.tiled = _tiled(node)
        for read in reads:
            if read.within is None:
                group.rows = _reduced_axes(node) if read.repeats else _EVERY_LOOP

    def _through(self, node: Node, at: int, x: Value, read: _Read) -> _Read:
        """How an operand is read, given how its node's result is."""
        name, shape = kind(node), dims(node.outputs[0])
        if name == f"{OWN}.Reduce":
            # A row is read again for each of its reductions and for the result, while it is in the cache.
            return _Read(read.group, read.path[:-1] if read.repeats else (*read.path, x), node)
        further = read._replace(path=(*read.path, (node, at)), row=None)
        if name == nodes.ATTEND:
            return further._replace(within=node, repeats=at == 1, is_moved=at == 1)
        if at == 0 and kind(read.group.root) == nodes.ATTEND and _is_term(node, read):
            return further._replace(within=None, is_moved=True)  # A workgroup computes its queries once.
        if name in nodes.ELEMENTWISE:
            if sizes.product(dims(x)) == sizes.product(shape):
                return read if rank(x) == len(shape) else further
            if [size == 1 for size in (1,) * (len(shape) - rank(x)) + dims(x)] == [size == 1 for size in shape]:
                return further  # A dynamic axis may prove to be 1, but is unlikely to.
            axes = _own_axes(x, shape)
            is_straight = not read.repeats and not read.is_moved and (read.within is not None or not read.path)
            if axes and is_straight:
                return read._replace(path=(*read.path, axes), repeats=True, row=(shape, axes))
            return further._replace(repeats=True)
        if name == f"{OWN}.Reshape":
            return further
        within = node if name == f"{OWN}.Window" else read.within
        further = further._replace(is_partial=read.is_partial or (name in _SELECTIVE and at == 0))
        return further._replace(repeats=read.repeats or _repeats(node, at, x), within=within, is_moved=True)


def _is_term(node: Node, read: _Read) -> bool:
    """Whether a node's result is just what a Reduce adds up."""
    return read.within is not None and kind(read.within) == f"{OWN}.Reduce" and node.outputs[0] in read.within.inputs


def _repeats(node: Node, at: int, x: Value) -> bool:
    """Whether a map is likely to read an element of its operand more than once."""
    name, count = kind(node), sizes.likely(sizes.product(dims(x)))
    if name == f"{OWN}.Window":
        return bool(node.meta["details"]["overlaps"])
    if name == f"{OWN}.Scatter":
        return at > 1 and not _is_per_row(dims(x), dims(nodes.data(node)[1]))
    if name == f"{OWN}.Take" and at > 0:
        return not _is_per_row(dims(x), dims(node.outputs[0]))
    return name in (f"{OWN}.Expand", f"{OWN}.Remap", f"{OWN}.Take") and count < sizes.likely(
        sizes.product(dims(node.outputs[0]))
    )


def _is_per_row(indices: Sequence[sizes.Size], whole: Sequence[sizes.Size]) -> bool:
    """Whether indices are repeated only along the last axes, outside whose loops they are computed."""
    count = max((axis + 1 for axis, size in enumerate(indices) if size != 1), default=0)
    return tuple(indices[:count]) == tuple(whole[:count])
