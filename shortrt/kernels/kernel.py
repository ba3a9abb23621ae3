"""A kernel: its operands, its grid, and the MLIR that lets a function on tensors dispatch it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shortrt.dtypes import TO_MLIR, Array
from shortrt.kernels.language import Code, Index, Value, ceil_div, listed, product
from shortrt.kernels.machine import Machine
from shortrt.kernels.pointers import ADDRESS, WIDTHS, Address, Pointer, Words

Shape = tuple[int | None, ...]  # None is a size known only at run time
_LEAST_WORK = 20_000  # for a CPU's workgroup, a few microseconds
_THREADS = 64  # in a GPU's workgroup
_MOST_WORKGROUPS = 65535  # all that Vulkan promises
_BOUND_WORDS = "memref<?xi32, strided<[1], offset: ?>, #hal.descriptor_type<storage_buffer>>"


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


class Kernel(Code):
    """Written in two parts: operands, results and arithmetic on their sizes, then `distribute`, then one item's code.

    The first part runs on the host as well, where it sizes the results and the grid and checks the operands.
    """

    def __init__(self, name: str, machine: Machine) -> None:
        super().__init__(machine)
        self.name = name
        self.operands: list[str | Array] = []  # for the caller to pass: what it has named, or a constant
        self._arguments: list[Buffer | Value] = []
        self._results: list[Buffer] = []
        self._checks: list[str] = []
        self._stack: list[str] = []
        self._shared: dict[int, Pointer] = {}
        self.workers = Value(self, "%workers", "index")  # the threads of a CPU device

    def input(self, tensor: Tensor) -> Buffer:
        self.operands.append(tensor.name)
        buffer = self._buffer([self.fresh("index") if size is None else size for size in tensor.shape], tensor.element)
        self._arguments.append(buffer)
        return buffer

    def constant(self, array: Array, element: str = "f32") -> Pointer:
        """Numbers as float32, or else the bytes of elements of another type."""
        data = np.ascontiguousarray(array, np.float32 if element == "f32" else None).reshape(-1)
        if element != "f32":  # in whole words, for a GPU
            data = np.pad(data.view(np.uint8), (0, -data.nbytes % 4)).view(np.int32)
        pointer = self.input(Tensor("", data.shape, TO_MLIR[data.dtype])).pointer
        self.operands[-1] = data
        return pointer.view(element)

    def index(self, name: str) -> Value:
        """An operand that is one index."""
        self.operands.append(name)
        self._arguments.append(value := self.fresh("index"))
        return value

    def output(self, shape: Sequence[Index], element: str = "f32") -> Pointer:
        self._results.append(self._buffer(shape, element))
        return self._results[-1].pointer

    def update(self, tensor: Tensor) -> Buffer:
        """An operand that is written in place, and so is a result too."""
        self._results.append(self.input(tensor))
        return self._results[-1]

    def counters(self, count: int) -> Pointer:
        """Numbers of the type i32 that all items share, and that start from zero."""
        pointer = self.update(Tensor("", (count,), "i32")).pointer
        self.operands[-1] = np.zeros(count, np.int32)
        return pointer

    def _buffer(self, shape: Sequence[Index], element: str) -> Buffer:
        kind, base = (Words, _BOUND_WORDS) if self.machine.gpu else (Address, ADDRESS)
        return Buffer(kind(self.fresh(base), element), tuple(shape))

    def require(self, condition: Value, message: str) -> None:
        """Fail the call, before any kernel runs out of bounds, unless `condition` holds."""
        self._checks.append(f'cf.assert {condition}, "{message}"')

    def require_equal(self, left: Sequence[Index], right: Sequence[Index]) -> None:
        for a, b in zip(left, right, strict=True):
            if a != b:
                self.require(self.compare("eq", a, b), "the sizes of the inputs do not fit one another")

    def stack(self, floats: int, shared: bool = False) -> Pointer:
        """Uninitialised memory of an item's own, on a CPU. All who ask for as much that is `shared` get the same."""
        if shared:
            return self._shared.get(floats) or self._shared.setdefault(floats, self.stack(floats))
        base = self.fresh(ADDRESS)
        self._stack.append(f"""{base}_size = arith.constant {floats} : i64
            {base} = "llvm.alloca"({base}_size) <{{elem_type = f32, alignment = 64}}> : (i64) -> {ADDRESS}""")
        return Address(base, "f32")

    def distribute(self, items: Index, work: Index, first: Callable[[], None] | None = None) -> Value:
        """End the first part. Gives the number of the item that the rest computes.

        `work` is about how many multiplications of vectors an item is worth. `first` writes what precedes the items.
        """
        # On a CPU each workgroup takes an equal run of items. There are fewer than 8 for each worker, since from there
        # on IREE hands them out 8 at a time, and 24 would be split 16 to 8.
        if self.machine.gpu:
            self._grid = self.at_most(ceil_div(items, _THREADS), _MOST_WORKGROUPS)
        else:
            workers = self.workers
            worthwhile = self.at_least(ceil_div(items * work, workers * _LEAST_WORK), 1)
            self._grid = self.at_most(items, workers * self.at_most(worthwhile, self.machine.tasks_per_worker))
        # IREE may add an offset to any binding, and its Vulkan backend then needs the dynamic offset in the type, yet
        # rejects that type where the offset is a constant zero. The grid is flat, so this is a zero that it cannot see.
        self._prologue = list(self.lines)
        start = self.op("stream.dispatch.workgroup.id[1] : index", "index") * 64 if self.machine.gpu else 0
        for buffer in self._buffers():
            self._bind(buffer, self.lift(start, "index"))
        group = self.op("stream.dispatch.workgroup.id[0] : index", "index")
        if first:
            first()
        if self.machine.gpu:
            start = group * _THREADS + self.op("gpu.thread_id x", "index")
            self._item = self._end = self._next_run = next(self.range(start, items, self._grid * _THREADS))
        else:
            start, self._end, self._next_run = ((group + step) * items // self._grid for step in (0, 1, workers))
            self._item = next(self.range(start, self._end))
        return self._item  # `mlir` closes its loop

    def _buffers(self) -> list[Buffer]:
        given = [each for each in self._arguments if isinstance(each, Buffer)]
        return given + [each for each in self._results if each not in given]

    def _bind(self, buffer: Buffer, start: Value) -> None:
        base = buffer.pointer.base
        subspan = f"stream.binding.subspan {base}_binding[{start}] : !stream.binding"
        if self.machine.gpu:
            words = self.lift(ceil_div(product(buffer.shape), 4 // WIDTHS[buffer.pointer.element]), "index")
            self.lines.append(f"{base} = {subspan} -> {base.type}{{{words}}}")
            return
        # Plain pointers, unlike memrefs, can be chosen at run time: a convolution points at zeros for its padding.
        memory = self.op(f"{subspan} -> memref<?xf32>{{{start}}}", "memref<?xf32>")
        address = self.op(f"memref.extract_aligned_pointer_as_index {memory} : {memory.type} -> index", "index")
        self.lines.append(f"{base} = llvm.inttoptr {address.cast('index_cast', 'i64')} : i64 to {ADDRESS}")

    def upcoming(self, distance: Index) -> Value:
        """The item `distance` ahead, or else the first of the run that this worker is likely to take next."""
        item = self._item + distance
        return self.select(self.compare("slt", item, self._end), item, self._next_run)

    @property
    def results(self) -> list[Tensor]:
        return [buffer.tensor() for buffer in self._results]

    @property
    def operand_types(self) -> list[str]:
        return ["index" if isinstance(each, Value) else each.tensor().type for each in self._arguments]

    def mlir(self, symbol: str) -> str:
        """An executable, and a private function named `symbol` that takes the operands and dispatches it."""
        given = [each for each in self._arguments if isinstance(each, Buffer)]
        sizes = [(b, axis, n) for b in given for axis, n in enumerate(b.shape) if isinstance(n, Value)]
        indices = [*(n for *_, n in sizes), *(each for each in self._arguments if isinstance(each, Value))]
        indices += [self.workers] * (not self.machine.gpu)
        bindings = [f"{b.pointer.base}_binding: !stream.binding" for b in self._buffers()]
        threads = f" workgroup_size = [{_THREADS}, 1, 1]" * self.machine.gpu

        padded = {b: text for b in given if self.machine.gpu and (text := _in_whole_words(b))}
        passed = [f"{b.pointer.base}{'_padded' * (b in padded)}" for b in given]

        def sized(buffer: Buffer, tied: bool = False) -> str:
            dynamic = listed(size for size in buffer.shape if isinstance(size, Value))
            if buffer in padded:
                return padded[buffer].rpartition(" as ")[2]
            return (str(buffer.pointer.base) if tied else buffer.tensor().type) + (dynamic and f"{{{dynamic}}}")

        names = [each if isinstance(each, Value) else each.pointer.base for each in self._arguments]
        measures = [
            f"{n}_axis = arith.constant {axis} : index\n{n} = tensor.dim {b.pointer.base}, {n}_axis : {b.tensor().type}"
            for b, axis, n in sizes
        ]
        workers = """%first = arith.constant 0 : index
          %device = hal.devices.get %first : !hal.device
          %known, %answer = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency")
              : i1, i32 = 1 : i32
          %workers = arith.index_cast %answer : i32 to index"""
        host = "\n".join(
            [workers * (not self.machine.gpu), *measures, *self._prologue, *self._checks, *padded.values()]
        )
        body, types = "\n".join(self._stack + self.lines), listed(each.type for each in self.results)
        results = listed(f"%result{at}" for at in range(len(self._results)))
        return f"""
        stream.executable private @{symbol}_executable {{
          stream.executable.export public @{symbol} workgroups(%count: index) -> (index, index, index) {{
            %one = arith.constant 1 : index
            stream.return %count, %one, %one : index, index, index
          }}
          builtin.module {{
            func.func @{symbol}({listed([*(f"{index}: index" for index in indices), *bindings])}) attributes {{
              translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{threads}>
            }} {{
              {body}
              }}
              return
            }}
          }}
        }}
        util.func private @{symbol}({listed(map("{}: {}".format, names, self.operand_types))}) -> ({types}) {{
          {host}
          {results} = flow.dispatch @{symbol}_executable::@{symbol}[{self._grid}]
              ({listed([*indices, *passed])})
              : ({listed([*["index"] * len(indices), *map(sized, given)])})
              -> ({listed(sized(b, b in given) for b in self._results)})
          util.return {results} : {types}
        }}"""


def _in_whole_words(buffer: Buffer) -> str:
    """Code for a longer copy of an operand that ends inside a word, of which Vulkan would give a kernel nothing."""
    name, tensor, count = buffer.pointer.base, buffer.tensor(), product(buffer.shape)
    if not isinstance(count, int) or not (lacking := -count % max(4 // WIDTHS[tensor.element], 1)):
        return ""
    flat, whole = (tensor._replace(shape=(size,)).type for size in (count, count + lacking))
    return f"""{name}_flat = flow.tensor.reshape {name} : {tensor.type} -> {flat}
        {name}_room = flow.tensor.empty : {whole}
        {name}_start = arith.constant 0 : index
        {name}_padded = flow.tensor.update {name}_flat, {name}_room[{name}_start] : {flat} -> {name}_room as {whole}"""


class Library:
    """The kernels of a module. Those that have the same code share one definition."""

    def __init__(self) -> None:
        self._symbols: dict[str, str] = {}

    def symbol(self, kernel: Kernel) -> str:
        return self._symbols.setdefault(kernel.mlir("\0"), f"{kernel.name}_{len(self._symbols)}")

    def text(self) -> str:
        return "\n".join(text.replace("\0", symbol) for text, symbol in self._symbols.items())
