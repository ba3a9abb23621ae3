"""Which memory an exported function reads, writes, keeps and returns.

IREE overwrites arguments whenever that saves a copy, and only the `stream` dialect shows where. This is a points-to
analysis of that dialect: every value gets the set of memories it may refer to, regardless of order and through all
calls, branches and loops. An operation that it does not know is taken to write and keep whatever it is given.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from iree.compiler import ir

from shortrt.compiler import irtools

_WRITE_BIT = 2  # In a dispatch's resource_accesses.
_NO_MEMORY = ("!stream.timepoint", "!hal.fence", "!hal.device", "!hal.allocator", "!util.buffer", "!stream.channel")

# Look at a buffer's size or type, never at its contents.
_DESCRIBE = {
    "hal.buffer.assert", "hal.buffer.length", "hal.buffer_view.assert", "hal.buffer_view.dim",
    "hal.buffer_view.element_type", "hal.buffer_view.encoding_type", "hal.buffer_view.rank", "stream.resource.size",
    "util.cmp.eq", "util.cmp.ne",
}  # fmt: skip
_READ = {
    "hal.buffer.load", "hal.buffer_view.trace", "stream.cmd.flush", "stream.cmd.invalidate",
    "stream.cmd.parameter.scatter", "stream.cmd.parameter.write", "stream.file.write", "stream.resource.load",
    "stream.tensor.trace",
}  # fmt: skip
# The result is the same memory as the operands.
_REWRAP = {
    "arith.select", "hal.buffer.subspan", "hal.buffer_view.buffer", "hal.buffer_view.create",
    "stream.resource.subview", "stream.tensor.export", "stream.tensor.import", "util.cast",
}  # fmt: skip
# Each result is the operand in its position.
_PASS_ON = {"stream.timepoint.await", "stream.timepoint.barrier", "util.optimization_barrier"}
_ALLOCATE = {"stream.resource.alloc", "stream.resource.alloca"}
_MAP_CONSTANT = {"stream.cmd.parameter.load", "stream.resource.try_map"}


class Memory(NamedTuple):
    """An argument (by position), the program's state and constants, an allocation, or what another module returned."""

    kind: Literal["argument", "state", "fresh", "foreign"]
    which: "int | ir.Value | None" = None
    part: "tuple[ir.Value, ir.Value] | None" = None  # Offset and size: IREE packs results into one allocation.


STATE = Memory("state")


class Access(NamedTuple):
    """One operation's use of some memory. For a command, `op` is the `stream.cmd.execute` that submits it."""

    op: ir.Operation
    memories: set[Memory]
    writes: bool


class Effects:
    """What one function of a module in the `stream` dialect does, with everything that it calls."""

    def __init__(self, function: ir.Operation, functions: dict[str, ir.Operation]) -> None:
        self._functions = functions
        self._memories: defaultdict[ir.Value, set[Memory]] = defaultdict(set)
        self._flows: defaultdict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._parts: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
        self._uses: list[tuple[ir.Operation, ir.Value, bool]] = []
        self._seen = {function}
        self.stores: list[ir.Operation] = []  # To globals.
        self.frees: list[ir.Operation] = []
        self.calls_out = False
        for index, argument in enumerate(irtools.arguments(function)):
            self._start([argument], Memory("argument", index))
        self._visit_all(function)
        self._solve()
        self.accesses = [Access(op, self.memories(value), writes) for op, value, writes in self._uses]
        self.written = {memory for access in self.accesses if access.writes for memory in access.memories}
        self.kept = {memory for store in self.stores for memory in self.memories(store.operands[0])}

    def memories(self, value: ir.Value) -> set[Memory]:
        """What a value may refer to."""
        return self._memories[value]

    def _visit_all(self, parent: ir.Operation, submission: ir.Operation | None = None) -> None:
        for op in irtools.children(parent):
            self._visit(op, submission)
            self._visit_all(op, op if op.name == "stream.cmd.execute" else submission)

    def _visit(self, op: ir.Operation, submission: ir.Operation | None) -> None:
        name = op.name
        if name in _DESCRIBE or (name.startswith("arith.") and name not in _REWRAP) or self._follow_control(op):
            return
        operands, results = _buffers(op.operands), _buffers(op.results)
        user = submission or op
        if name == "stream.cmd.execute":
            self._pair(operands, op.regions[0].blocks[0].arguments)
        elif name == "stream.cmd.dispatch":
            for operand, access in zip(operands, op.attributes["resource_accesses"], strict=True):
                self._uses.append((user, operand, bool(access.value & _WRITE_BIT)))
        elif name == "stream.cmd.copy":
            self._uses += [(user, operands[0], False), (user, operands[1], True)]
        elif name in _READ:
            self._uses += [(user, operand, False) for operand in operands]
        elif name in _REWRAP:
            self._mix(operands, results)
            if name == "stream.resource.subview":
                self._parts[results[0]] = (op.operands[2], op.operands[3])
        elif name in _PASS_ON:
            self._pair(operands, results)
        elif name in _ALLOCATE:
            self._start(results, Memory("fresh", results[0]))
        elif name == "stream.resource.dealloca":
            self.frees.append(op)
        elif name in _MAP_CONSTANT or name.startswith("util.global.load"):
            self._start(results, STATE)
        elif name.startswith("util.global.store"):
            self.stores.append(op)
        else:
            self.calls_out |= name == "util.call"
            self._uses += [(user, operand, True) for operand in operands]
            self._start(results, Memory("foreign"))
            inner = [a for region in op.regions for block in region.blocks for a in _buffers(block.arguments)]
            self._mix(operands, [*results, *inner])

    def _follow_control(self, op: ir.Operation) -> bool:
        """Record where a call, branch or loop carries values. False for any other operation."""
        name, operands = op.name, list(op.operands)
        if name == "util.call":
            callee = self._functions[op.attributes["callee"].value]
            if not irtools.has_body(callee):
                return False
            self._pair(operands, irtools.arguments(callee))
            for end in irtools.returns(callee):
                self._pair(end.operands, op.results)
            if callee not in self._seen:
                self._seen.add(callee)
                self._visit_all(callee)
        elif name in ("cf.br", "cf.cond_br", "cf.switch"):
            # After the condition, if there is one, come the arguments of each successor in turn.
            self._pair(operands[name != "cf.br" :], [a for block in op.successors for a in block.arguments])
        elif name == "scf.for":
            self._pair(operands[3:], list(op.regions[0].blocks[0].arguments)[1:])
            self._pair(operands[3:], op.results)
        elif name == "scf.while":
            self._pair(operands, op.regions[0].blocks[0].arguments)
        elif name == "scf.condition":
            self._pair(operands[1:], op.parent.regions[1].blocks[0].arguments)
            self._pair(operands[1:], op.parent.results)
        elif name == "scf.yield":
            parent = op.parent
            if parent.name in ("scf.for", "scf.while"):
                self._pair(operands, list(parent.regions[0].blocks[0].arguments)[parent.name == "scf.for" :])
            if parent.name != "scf.while":
                self._pair(operands, parent.results)
        elif name not in ("scf.if", "scf.index_switch", "util.return"):
            return False
        return True

    def _start(self, values: Iterable[ir.Value], memory: Memory) -> None:
        for value in _buffers(values):
            self._memories[value].add(memory)

    def _pair(self, sources: Iterable[ir.Value], targets: Iterable[ir.Value]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._flows[source].append(target)

    def _mix(self, sources: list[ir.Value], targets: list[ir.Value]) -> None:
        for source in sources:
            self._flows[source] += targets

    def _solve(self) -> None:
        changed = list(self._memories)
        while changed:
            source = changed.pop()
            for target in self._flows[source]:
                arriving = self._memories[source]
                if part := self._parts.get(target):
                    arriving = {m._replace(part=part) if m.kind == "fresh" and not m.part else m for m in arriving}
                if not arriving <= self._memories[target]:
                    self._memories[target] |= arriving
                    changed.append(target)


def overlap(these: set[Memory], those: set[Memory]) -> bool:
    """Whether two values may share bytes. What another module returns is that module's concern."""
    return any(
        (a.kind, a.which) == (b.kind, b.which) and a.kind != "foreign" and not (_before(a, b) or _before(b, a))
        for a in these
        for b in those
    )


def _before(first: Memory, second: Memory) -> bool:
    """Whether one part of an allocation provably ends before another starts."""
    if not (first.part and second.part):
        return False
    gap = _terms(second.part[0])
    gap.subtract(_terms(first.part[0]))
    size = first.part[1]
    padded = [op.results[0] for op in irtools.users(size) if op.name == "util.align" and op.operands[0] == size]
    return any(gap >= _terms(bound) for bound in (size, *padded))


def _terms(value: ir.Value) -> "Counter[ir.Value | None]":
    """A size as a sum of multiples of other sizes, none of which is negative. None stands for the number one."""
    op = irtools.producer(value)
    if (number := irtools.constant(value)) is not None:
        return Counter({None: number})
    if op is not None and op.name == "arith.addi":
        total = _terms(op.operands[0])
        total.update(_terms(op.operands[1]))
        return total
    if op is not None and op.name == "arith.muli" and (factor := irtools.constant(op.operands[1])) is not None:
        return Counter({term: count * factor for term, count in _terms(op.operands[0]).items()})
    return Counter({value: 1})


def _buffers(values: Iterable[ir.Value]) -> list[ir.Value]:
    """The values that may refer to device memory, lists included."""
    return [value for value in values if (kind := str(value.type))[0] == "!" and kind not in _NO_MEMORY]
