"""A kernel: its operands, its grid and its code. `executables` and `streams` each wrap that for IREE."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from shortrt.dtypes import TO_MLIR, Array
from shortrt.kernels.language.pointers import ADDRESS, WIDTHS, Address, Elements, Pointer, Words
from shortrt.kernels.language.values import Code, Index, Value, ceil_div
from shortrt.kernels.targets.machine import Machine

Shape = tuple[int | None, ...]  # None is a size known only at run time
_LEAST_WORK = 20_000  # for a CPU's workgroup, a few microseconds
THREADS = 64  # in a GPU's workgroup, where each works alone
_MOST_WORKGROUPS = 65535  # all that Vulkan promises


class Tensor(NamedTuple):
    """A row-major tensor, under the name by which the kernel's caller knows it."""

    name: str
    shape: Shape
    element: str = "f32"

    @property
    def type(self) -> str:
        sizes = "".join("?x" if size is None else f"{size}x" for size in self.shape)
        return f"tensor<{sizes}{self.element.replace('u8', 'i8')}>"


class Buffer(NamedTuple):
    """A tensor as a kernel sees it."""

    pointer: Pointer
    shape: tuple[Index, ...]

    def tensor(self, name: str = "") -> Tensor:
        return Tensor(name, tuple(n if isinstance(n, int) else None for n in self.shape), self.pointer.element)


class _Declared(Exception):
    """Ends the writing of a kernel after its first part."""


_declares_only = ContextVar("declares_only", default=False)


def operands_of(write: Callable[[], "Kernel"]) -> list[str | Array]:
    """Those of a kernel, without the time that it takes to write its code."""
    token = _declares_only.set(True)
    try:
        return write().operands
    except _Declared as declared:
        return list(declared.args[0].operands)
    finally:
        _declares_only.reset(token)


class Kernel(Code):
    """Written in two parts: operands, results and arithmetic on their sizes, then `distribute`, then one item's code.

    The first part runs on the host as well, where it sizes the results and the grid and checks the operands.
    """

    def __init__(self, name: str, machine: Machine, typed: bool = False) -> None:
        """On a GPU its buffers are `Words`, or if it is `typed`, `Elements`."""
        super().__init__(machine)
        self.name, self._typed = name, typed
        self.operands: list[str | Array] = []  # for the caller to pass: what it has named, or a constant
        self.arguments: list[Buffer | Value] = []  # the same, as the code sees them
        self.outputs: list[Buffer] = []
        self.checks: list[tuple[Value, str]] = []
        self._stack: list[str] = []
        self._shared: dict[tuple[int, int], Pointer] = {}
        self.may_idle = False  # It often has no items, so the host looks before it dispatches.
        self.workers = Value(self, "%workers", "index")  # the threads of a CPU device
        self.threads, self.shared_bytes = THREADS, 0  # of a GPU's workgroup

    def input(self, tensor: Tensor, unit: str = "") -> Buffer:
        """A `typed` kernel on a GPU may take the tensor's bytes in another `unit`, such as a vector."""
        self.operands.append(tensor.name)
        shape = [self.fresh("index") if size is None else size for size in tensor.shape]
        buffer = self._buffer(shape, tensor.element, unit)
        self.arguments.append(buffer)
        return buffer

    def constant(self, array: Array, element: str = "f32") -> Pointer:
        """Numbers as float32, or else the bytes of elements of another type. The code reads them in row-major order."""
        data = np.asarray(array, np.float32 if element == "f32" else None)
        if element != "f32":  # in whole words, for a GPU
            data = np.pad(np.ascontiguousarray(data).reshape(-1).view(np.uint8), (0, -data.nbytes % 4)).view(np.int32)
        pointer = self.input(Tensor("", (data.size,), TO_MLIR[data.dtype])).pointer
        self.operands[-1] = data
        return pointer.view(element)

    def index(self, name: str, element: str = "index") -> Value:
        """An operand that is one index, or one i64. On Vulkan an index has only 32 bits."""
        self.operands.append(name)
        self.arguments.append(value := self.fresh(element))
        return value

    def output(self, shape: Sequence[Index], element: str = "f32") -> Pointer:
        self.outputs.append(self._buffer(shape, element))
        return self.outputs[-1].pointer

    def update(self, tensor: Tensor, unit: str = "") -> Buffer:
        """An operand that is written in place, and so is a result too."""
        self.outputs.append(self.input(tensor, unit))
        return self.outputs[-1]

    def counters(self, count: int) -> Pointer:
        """Numbers of the type i32 that all items share, and that start from zero."""
        pointer = self.update(Tensor("", (count,), "i32")).pointer
        self.operands[-1] = np.zeros(count, np.int32)
        return pointer

    def _buffer(self, shape: Sequence[Index], element: str, unit: str = "") -> Buffer:
        if not self.machine.gpu:
            return Buffer(Address(self.fresh(ADDRESS), element), tuple(shape))
        kind, stored = (Elements, unit or element) if self._typed else (Words, "i32")
        memory = f"memref<?x{stored}, strided<[1], offset: ?>, #hal.descriptor_type<storage_buffer>>"
        return Buffer(kind(self.fresh(memory), element), tuple(shape))

    def require(self, condition: Value, message: str) -> None:
        """Fail the call, before any kernel runs out of bounds, unless `condition` holds."""
        self.checks.append((condition, message))

    def require_equal(self, left: Sequence[Index], right: Sequence[Index]) -> None:
        for a, b in zip(left, right, strict=True):
            if a != b:
                self.require(self.compare("eq", a, b), "the sizes of the inputs do not fit one another")

    def stack(self, floats: int, shared: int = 0) -> Pointer:
        """Uninitialised memory of an item's own, on a CPU. All who ask for as much under one number share it."""
        if shared:
            return self._shared.get(key := (floats, shared)) or self._shared.setdefault(key, self.stack(floats))
        base = self.fresh(ADDRESS)
        self._stack.append(f"""{base}_size = arith.constant {floats} : i64
            {base} = "llvm.alloca"({base}_size) <{{elem_type = f32, alignment = 64}}> : (i64) -> {ADDRESS}""")
        return Address(base, "f32")

    def distribute(
        self, items: Index, work: Index, first: Callable[[], None] | None = None, tasks: "Index | None" = None
    ) -> Value:
        """End the first part. Gives the number of the item that the rest computes.

        `work` is about how many multiplications of vectors an item is worth. `first` writes what precedes the items.
        A CPU's worker gets no more than `tasks` runs of items, for a kernel that has to prepare for each run.
        """
        if _declares_only.get():
            raise _Declared(self)
        # On a CPU each workgroup takes an equal run of items. There are fewer than 8 for each worker, since from there
        # on IREE hands them out 8 at a time, and 24 would be split 16 to 8.
        if self.machine.gpu:
            self.grid = self.at_most(ceil_div(items, THREADS), _MOST_WORKGROUPS)
        else:
            workers = self.workers
            worthwhile = self.at_least(ceil_div(items * work, workers * _LEAST_WORK), 1)
            most = self.machine.tasks_per_worker
            each = self.at_most(worthwhile, most if tasks is None else self.at_most(tasks, most))
            self.grid = self.at_most(items, workers * each)
        self.work, self.prologue = items * work, list(self.lines)
        group = Value(self, "%group", "index")
        if first:
            first()
        if self.machine.gpu:
            start = group * THREADS + self.op("gpu.thread_id x", "index")
            step = self.at_least(self.grid, 1) * THREADS  # IREE's compiler divides by it
            self._item = self._end = self._next_run = next(self.range(start, items, step))
        else:
            start, self._end, self._next_run = ((group + step) * items // self.grid for step in (0, 1, workers))
            self._item = next(self.range(start, self._end))
        self.first_item = start
        return self._item  # `body` closes its loop

    def distribute_to_workgroups(self, items: Index, threads: int) -> Value:
        """Like `distribute`, but all threads of a GPU's workgroup get the same item. `thread` tells them apart."""
        self.threads, self.grid = threads, self.at_most(items, _MOST_WORKGROUPS)
        self.prologue = list(self.lines)
        self.thread = self.op(f"gpu.thread_id x upper_bound {threads}", "index")
        return next(self.range(Value(self, "%group", "index"), items, self.at_least(self.grid, 1)))

    def shared(self, count: int, element: str = "i32") -> Elements:
        """Uninitialised memory of a workgroup's own."""
        base = self.fresh(f"memref<{count}x{element}, #gpu.address_space<workgroup>>")
        self._stack.append(f"{base} = memref.alloc() alignment = 16 : {base.type}")
        self.shared_bytes += count * WIDTHS[element]
        return Elements(base, element)

    def barrier(self) -> None:
        """Wait for all threads of the workgroup, and see what they have written to its memory."""
        self.lines.append("gpu.barrier memfence [#gpu.address_space<workgroup>]")

    def scratch(self, floats: Index) -> Pointer:
        """Memory that a CPU's run of items has to itself, where the stack is too small. It is one more result."""
        return self.output([self.grid, floats]) + Value(self, "%group", "index") * floats

    def buffers(self) -> list[Buffer]:
        """In the order of their bindings."""
        given = [each for each in self.arguments if isinstance(each, Buffer)]
        return given + [each for each in self.outputs if each not in given]

    def indices(self) -> list[Value]:
        """The numbers that the code is given: the operands' dynamic sizes, and the operands that are numbers."""
        sizes = [n for each in self.arguments if isinstance(each, Buffer) for n in each.shape if isinstance(n, Value)]
        numbers = [each for each in self.arguments if isinstance(each, Value)]
        return [*sizes, *numbers, *[self.workers] * (not self.machine.gpu)]

    def body(self, subspan: Callable[[int, Buffer], str], group: str) -> str:
        """A function's code, once its `indices` are defined.

        `subspan` gives the start of the operation that binds a buffer at `%zero`, and `group` names the operation that
        tells a workgroup's place.
        """
        lines = [f"%group = {group}[0] : index", *self._stack]
        if self.machine.gpu:
            # IREE may add an offset to any binding, and its Vulkan backend then needs the dynamic offset in the type,
            # yet rejects that type where the offset is a constant. The grid is flat, so this is a zero it cannot see.
            lines += [f"%row = {group}[1] : index", "%step = arith.constant 64 : index"]
            lines.append("%zero = arith.muli %row, %step : index")
        else:
            lines.append("%zero = arith.constant 0 : index")
        for at, buffer in enumerate(self.buffers()):
            base = buffer.pointer.base
            if self.machine.gpu:  # No target reads a binding's length.
                lines.append(f"{base} = {subspan(at, buffer)} {base.type}{{%zero}}")
                continue
            # Plain pointers, unlike memrefs, can be chosen at run time: a convolution points at zeros for its padding.
            lines.append(f"""{base}_memory = {subspan(at, buffer)} memref<?xf32>{{%zero}}
                {base}_index = memref.extract_aligned_pointer_as_index {base}_memory : memref<?xf32> -> index
                {base}_address = arith.index_cast {base}_index : index to i64
                {base} = llvm.inttoptr {base}_address : i64 to {ADDRESS}""")
        return "\n".join([*lines, *self.lines, "}", "return"])

    @property
    def translation(self) -> str:
        """The function's attributes, of which the first keeps IREE from scheduling the code."""
        threads = f" workgroup_size = [{self.threads}, 1, 1]" * self.machine.gpu
        if (groups := self.machine.workgroups) and groups.subgroup:
            threads += f" subgroup_size = {groups.subgroup}"
        text = f"translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{threads}>"
        return f"{text}, {self.machine.attributes}" if self.machine.attributes else text

    def upcoming(self, distance: Index) -> Value:
        """The item `distance` ahead, or else the first of the run that this worker is likely to take next."""
        item = self._item + distance
        return self.select(self.compare("slt", item, self._end), item, self._next_run)

    @property
    def results(self) -> list[Tensor]:
        return [buffer.tensor() for buffer in self.outputs]

    @property
    def operand_types(self) -> list[str]:
        return ["index" if isinstance(each, Value) else each.tensor().type for each in self.arguments]
