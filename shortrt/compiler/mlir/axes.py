"""What a function needs of its inputs' dynamic axes and of its scalar arguments.

IREE takes it on trust: adding a `tensor<?xf32>` of four elements to one of a million reads far out of bounds. Here
sizes are merged wherever an operation that always runs needs them equal, so the runtime can refuse such a call and
will refuse no valid one. An operation that is not known merges nothing.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from iree.compiler import ir

from shortrt.compiler import irtools
from shortrt.compiler.mlir.guards import Asserted, Equal, Formula, Known, Need, Within
from shortrt.compiler.mlir.interface import Interface

_MAX_DEPTH = 8  # Of calls and loops.
_SAME_AS_OPERAND = {
    "flow.tensor.clone", "flow.tensor.tie_shape", "flow.tensor.transfer", "hal.tensor.alias",
    "hal.tensor.barrier", "tensor.cast", "util.assume.int", "util.optimization_barrier",
}  # fmt: skip
# The last operands are the sizes of the result's dynamic axes.
_SIZED_BY_OPERANDS = {"flow.tensor.empty", "flow.tensor.reshape", "flow.tensor.splat", "tensor.empty", "tensor.splat"}


class Constraints(NamedTuple):
    """Groups of (input, axis) that must be equal, and (input, axis, size) where only one size will do.

    `needs` has those too, and whatever else can be checked when a call starts.
    """

    equal: list[list[tuple[int, int]]]
    fixed: list[tuple[int, int, int]]
    needs: list[Need]


def constraints(function: ir.Operation, interface: Interface, functions: dict[str, ir.Operation]) -> Constraints:
    """What a function, as input conversion leaves it, needs of its inputs' dynamic axes."""
    dynamic = [
        (index, axis)
        for index, value in enumerate(interface.inputs)
        if value.is_tensor and isinstance(kind := ir.Type.parse(value.type), ir.RankedTensorType)
        for axis in range(kind.rank)
        if kind.is_dynamic_dim(axis)
    ]
    arguments = irtools.arguments(function)
    scalars = [argument for argument in arguments if _is_integer(argument)]
    if not (dynamic or scalars):
        return Constraints([], [], [])
    frame = _Frame(_Sets(function), functions, 0)
    for index, axis in dynamic:
        frame.sets.merge(frame.axis(arguments[index], axis), Formula(arguments[index], axis))
    for argument in scalars:
        frame.sets.merge(frame.number(argument), Formula(argument))
    frame.run(function)
    groups = defaultdict(list)
    for index, axis in dynamic:
        groups[frame.sets.find(frame.axis(arguments[index], axis))].append((index, axis))
    return Constraints(
        [group for size, group in groups.items() if not isinstance(size, int) and len(group) > 1],
        [(*place, size) for size, group in groups.items() if isinstance(size, int) for place in group],
        frame.sets.needs,
    )


class _Sets:
    """Union-find over integers. A set is represented by its number, or else by its formula, if it has one.

    Merging two sets that are both known is therefore something to check; any other merge only names a size.
    """

    def __init__(self, op: ir.Operation) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._formulas: dict[Hashable, Formula] = {}
        self.op = op  # The one that is being read.
        self.needs: list[Need] = []

    def find(self, size: Hashable) -> Hashable:
        root = size
        while root in self._parents:
            root = self._parents[root]
        while size != root:
            self._parents[size], size = root, self._parents[size]
        return root

    def merge(self, *sizes: Hashable) -> None:
        roots = sorted(dict.fromkeys(map(self.find, sizes)), key=_obscurity)
        self.needs += [Equal(self.op, *pair) for root in roots[1:] if (pair := self.known(roots[0], root))]
        self._parents |= {root: roots[0] for root in roots[1:] if not isinstance(root, int)}

    def known(self, *sizes: Hashable) -> list[Known]:
        """The numbers or formulas of some sizes, if all have one."""
        roots = [root for root in map(self.find, sizes) if isinstance(root, Known)]
        return roots if len(roots) == len(sizes) else []

    def compute(self, result: Hashable, operands: list[Hashable]) -> None:
        """Note that the current operation makes one integer from others."""
        if known := tuple(self.known(*operands)):
            op = self.op
            key = (op.name, op.results[0].type, *(op.attributes[name] for name in op.attributes), known)
            self.merge(result, self._formulas.setdefault(key, Formula(op, operands=known)))

    def product(self, sizes: Sequence[Hashable]) -> Hashable:
        """The product of some sizes, which is a new unknown unless all are known."""
        known = self.known(*sizes)
        if len(known) != len(sizes):
            return object()
        result: Known = math.prod(each for each in known if isinstance(each, int))
        for factor in known:
            if not isinstance(factor, int):
                pair = (result, factor)
                result = factor if result == 1 else self._formulas.setdefault(pair, Formula(None, operands=pair))
        return result

    def within(self, start: Hashable, length: Hashable, extent: Hashable) -> None:
        """Note that the current operation takes a run of elements from an axis."""
        known = self.known(start, length, extent)
        if known and known[:2] != [0, known[2]] and not all(isinstance(each, int) for each in known):
            self.needs.append(Within(self.op, *known))


def _obscurity(size: Hashable) -> int:
    return 0 if isinstance(size, int) else 1 if isinstance(size, Formula) else 2


class _Frame:
    """One run through a function or a loop's body. Each call has its own, as each may bring other sizes."""

    def __init__(self, sets: _Sets, functions: dict[str, ir.Operation], depth: int) -> None:
        self.sets, self._functions, self._depth = sets, functions, depth

    def axis(self, value: ir.Value, axis: int) -> Hashable:
        kind = value.type
        static = isinstance(kind, ir.RankedTensorType) and not kind.is_dynamic_dim(axis)
        return int(kind.shape[axis]) if static else (self, value, axis)

    def number(self, value: ir.Value) -> Hashable:
        known = irtools.constant(value) if _is_integer(value) else None
        return (self, value) if known is None else known

    def sizes(self, value: ir.Value) -> list[Hashable]:
        """A tensor's axes, or an integer itself."""
        if isinstance(value.type, ir.RankedTensorType):
            return [self.axis(value, axis) for axis in range(value.type.rank)]
        return [self.number(value)] if _is_integer(value) else []

    def run(self, parent: ir.Operation) -> None:
        """Only the first block is certain to run."""
        for op in parent.regions[0].blocks[0].operations:
            self._visit(op.operation)

    def _equate(self, *shapes: Sequence[Hashable]) -> None:
        if len({len(shape) for shape in shapes}) == 1:
            for sizes in zip(*shapes, strict=True):
                self.sets.merge(*sizes)

    def _equally_many(self, these: Sequence[Hashable], those: Sequence[Hashable]) -> None:
        self.sets.merge(self.sets.product(these), self.sets.product(those))

    def _alike(self, these: Iterable[ir.Value], those: Iterable[ir.Value]) -> None:
        for this, that in zip(these, those, strict=False):
            self._equate(self.sizes(this), self.sizes(that))

    def _visit(self, op: ir.Operation) -> None:
        name, operands, results = op.name, list(op.operands), list(op.results)
        tensors = [value for value in operands + results if isinstance(value.type, ir.RankedTensorType)]
        self.sets.op = op
        lossless = name == "arith.index_cast" and {str(v.type) for v in operands + results} == {"index", "i64"}
        if name in _SAME_AS_OPERAND or lossless:
            self._alike(operands, results)
        elif name.startswith(("arith.", "affine.")) and len(results) == 1 and all(map(_is_integer, operands + results)):
            if not op.regions:
                self.sets.compute(self.number(results[0]), [self.number(value) for value in operands])
        elif name in ("tensor.dim", "hal.buffer_view.dim"):
            axis = irtools.constant(operands[1]) if name == "tensor.dim" else op.attributes["index"].value
            if axis is not None:
                self.sets.merge(self.number(results[0]), self.axis(operands[0], axis))
        elif name == "hal.tensor.import":
            if results[0].type.shape == op.attributes["target_encoding"].value.shape:
                self._sized_by(results[0], [value for value in operands if _is_integer(value)])
        elif name in _SIZED_BY_OPERANDS:
            self._sized_by(results[0], operands)
            if name == "flow.tensor.reshape":
                self._equally_many(self.sizes(operands[0]), self.sizes(results[0]))
        elif name.startswith(("arith.", "math.", "complex.")):
            self._equate(*map(self.sizes, tensors))
        elif name.startswith(("linalg.", "iree_linalg_ext.")):
            self._structured(op, operands, results)
        elif name in ("tensor.insert_slice", "tensor.extract_slice"):
            self._sliced(op, operands, results[0])
        elif name in ("flow.tensor.slice", "flow.tensor.update"):
            self._flow_sliced(op, results[0])
        elif name.startswith("tensor."):
            self._rearranged(op, operands, results)
        elif name == "cf.assert":
            self._asserted(op, operands[0])
        elif name in ("util.call", "scf.for") and self._depth < _MAX_DEPTH:
            self._enter(op, operands, results)

    def _sized_by(self, tensor: ir.Value, operands: list[ir.Value]) -> None:
        dynamic = [size for size in self.sizes(tensor) if not isinstance(size, int)]
        self._equate(dynamic, [self.number(value) for value in operands[len(operands) - len(dynamic) :]])

    def _structured(self, op: ir.Operation, operands: list[ir.Value], results: list[ir.Value]) -> None:
        if op.name == "linalg.softmax":
            self._alike(operands[:1] * 2, [operands[1], *results])
        maps = irtools.indexing_maps(op)
        if not maps or len(maps) != len(operands):
            return
        loops = defaultdict(list)
        for operand, indexing in zip(operands, maps, strict=True):
            for axis, expression in enumerate(indexing.results):
                if isinstance(expression, ir.AffineDimExpr):
                    loops[expression.position].append(self.axis(operand, axis))
        for sizes in loops.values():
            self.sets.merge(*sizes)
        self._alike(reversed(operands), reversed(results))

    def _sliced(self, op: ir.Operation, operands: list[ir.Value], result: ir.Value) -> None:
        inserts = op.name == "tensor.insert_slice"
        whole, window = (operands[1], operands[0]) if inserts else (operands[0], result)
        given, dynamic = iter(operands[1 + inserts :]), ir.ShapedType.get_dynamic_size()
        starts, lengths, strides = (
            [self.number(next(given)) if number == dynamic else number for number in op.attributes[f"static_{name}"]]
            for name in ("offsets", "sizes", "strides")
        )
        # A window may leave out axes of length one.
        self._equate(*([n for n in sizes if not isinstance(n, int)] for sizes in (self.sizes(window), lengths)))
        self._alike([whole], [result] if inserts else [])
        for start, length, stride, extent in zip(starts, lengths, strides, self.sizes(whole), strict=True):
            if stride == 1:
                self.sets.within(start, length, extent)

    def _flow_sliced(self, op: ir.Operation, result: ir.Value) -> None:
        given = iter(op.operands)
        (whole,), _, starts, *rest = ([next(given) for _ in range(n)] for n in op.attributes["operandSegmentSizes"])
        if op.name == "flow.tensor.update":
            lengths = self.sizes(rest[0][0])
            self._alike([whole], [result])
        else:
            lengths = [self.number(length) for length in rest[0]]
            self._sized_by(result, rest[1])
        for start, length, extent in zip(starts, lengths, self.sizes(whole), strict=False):
            self.sets.within(self.number(start), length, extent)

    def _rearranged(self, op: ir.Operation, operands: list[ir.Value], results: list[ir.Value]) -> None:
        name = op.name.removeprefix("tensor.")
        if name in ("insert", "extract"):
            whole, *positions = operands[name == "insert" :]
            self._alike([whole], results if name == "insert" else [])
            for position, extent in zip(positions, self.sizes(whole), strict=False):
                self.sets.within(self.number(position), 1, extent)
        elif name == "reshape":
            shape = irtools.producer(operands[1])
            if shape is not None and shape.name == "tensor.from_elements":
                self._equate(self.sizes(results[0]), [self.number(size) for size in shape.operands])
                self._equally_many(self.sizes(operands[0]), self.sizes(results[0]))
        elif name in ("expand_shape", "collapse_shape"):
            few, many = (operands[0], results[0]) if name == "expand_shape" else (results[0], operands[0])
            if name == "expand_shape":
                self._sized_by(many, operands[1:])
            for axis, group in enumerate(op.attributes["reassociation"]):
                parts = [size for each in group if self.sets.find(size := self.axis(many, each.value)) != 1]
                self.sets.merge(self.axis(few, axis), parts[0] if len(parts) == 1 else self.sets.product(parts))
        elif name == "concat":
            joined = op.attributes["dim"].value
            self._equate(*([s for axis, s in enumerate(self.sizes(v)) if axis != joined] for v in operands + results))
        elif name == "pad":
            for axis, pads in enumerate(zip(op.attributes["static_low"], op.attributes["static_high"], strict=True)):
                if pads == (0, 0):
                    self.sets.merge(self.axis(operands[0], axis), self.axis(results[0], axis))

    def _asserted(self, op: ir.Operation, condition: ir.Value) -> None:
        self.sets.needs += [Asserted(op, known) for known in self.sets.known(self.number(condition))]
        test = irtools.producer(condition)
        if test is not None and test.name == "arith.cmpi" and test.attributes["predicate"].value == 0:  # eq
            self.sets.merge(*map(self.number, test.operands))

    def _enter(self, op: ir.Operation, operands: list[ir.Value], results: list[ir.Value]) -> None:
        if op.name == "scf.for":
            # The first round, if there is sure to be one.
            low, high = (self.sets.find(self.number(bound)) for bound in operands[:2])
            if isinstance(low, int) and isinstance(high, int) and 0 <= low < high:
                self._alike([operands[0], *operands[3:]], irtools.arguments(op))
                self.run(op)
            return
        callee = self._functions[op.attributes["callee"].value]
        if irtools.has_body(callee):
            inner = _Frame(self.sets, self._functions, self._depth + 1)
            pairs = list(zip(operands, irtools.arguments(callee), strict=True))
            if len(ends := irtools.returns(callee)) == 1:
                pairs += zip(results, ends[0].operands, strict=True)
            for outside, inside in pairs:
                self._equate(self.sizes(outside), inner.sizes(inside))
            inner.run(callee)


def _is_integer(value: ir.Value) -> bool:
    return isinstance(value.type, ir.IndexType) or (isinstance(value.type, ir.IntegerType) and value.type.is_signless)
