"""A kernel: its operands, its grid of workgroups, and the MLIR that lets a function on tensors dispatch it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shortrt.compiler.kernels.code import POINTER, Code, Index, Value, ceil_div
from shortrt.compiler.recipes import Machine

Shape = tuple[int | None, ...]  # None is a size known only at run time
_MEMREF = "memref<?xf32>"
_LEAST_WORK = 20_000  # for a workgroup, a few microseconds


class Tensor(NamedTuple):
    """A row-major float32 tensor of the graph."""

    name: str
    shape: Shape


class Buffer(NamedTuple):
    """A tensor as a kernel sees it."""

    pointer: Value
    shape: tuple[Index, ...]


def tensor_type(shape: Sequence[Index | None]) -> str:
    return f"tensor<{''.join(f'{size}x' if isinstance(size, int) else '?x' for size in shape)}f32>"


def _sized_type(shape: Sequence[Index]) -> str:
    sizes = ", ".join(str(size) for size in shape if isinstance(size, Value))
    return tensor_type(shape) + (f"{{{sizes}}}" if sizes else "")


class Kernel(Code):
    """Written in two parts: operands and arithmetic on their sizes, then `distribute`, then one workgroup's code.

    The first part runs on the host as well, where it sizes the result and the grid and checks the operands.
    """

    def __init__(self, name: str, machine: Machine) -> None:
        super().__init__(machine.lanes)
        self.name = name
        self.machine = machine
        self.operands: list[str | NDArray[np.float32]] = []
        self._inputs: list[Buffer] = []
        self._checks: list[str] = []
        self._stack = ""

    def input(self, tensor: Tensor) -> Buffer:
        self.operands.append(tensor.name)
        return self._bind(tensor.shape)

    def constant(self, array: NDArray[Any]) -> Value:
        self.operands.append(np.ascontiguousarray(array, np.float32).reshape(-1))
        return self._bind((array.size,)).pointer

    def _bind(self, shape: Shape) -> Buffer:
        sizes = tuple(self.fresh("index") if size is None else size for size in shape)
        self._inputs.append(Buffer(self.fresh(POINTER), sizes))
        return self._inputs[-1]

    def require(self, condition: Value, message: str) -> None:
        """Fail the call, before any kernel runs out of bounds, unless `condition` holds."""
        self._checks.append(f'cf.assert {condition}, "{message}"')

    def require_equal(self, left: Sequence[Index], right: Sequence[Index]) -> None:
        for a, b in zip(left, right, strict=True):
            if a != b:
                self.require(self.test("eq", a, b), "the sizes of the inputs do not fit one another")

    def stack(self, floats: int) -> Value:
        """Uninitialised memory of a workgroup's own."""
        pointer = self.fresh(POINTER)
        self._stack += f"""
            {pointer}_size = arith.constant {floats} : i64
            {pointer} = "llvm.alloca"({pointer}_size) <{{elem_type = f32, alignment = 64}}> : (i64) -> {POINTER}"""
        return pointer

    def distribute(self, result_shape: Sequence[Index], items: Index, work: Index) -> tuple[Value, Value]:
        """End the first part. Gives a pointer to the result, and the number of the item that the rest computes.

        `work` is about how many multiplications of vectors an item is worth.
        """
        self._result = Buffer(self.fresh(POINTER), tuple(result_shape))
        # Each workgroup takes an equal run of items. There are fewer than 8 for each worker, since from there on IREE
        # hands them out 8 at a time, and 24 would be split 16 to 8.
        workers = Value(self, "%workers", "index")
        worthwhile = ceil_div(items * work, workers * _LEAST_WORK)
        self._grid = self.smaller(items, workers * self.smaller(worthwhile, self.machine.tasks_per_worker))
        self._prologue = list(self.lines)
        group = self.op("stream.dispatch.workgroup.id[0] : index", "index")
        first, self._end, self._next_run = ((group + step) * items // self._grid for step in (0, 1, workers))
        self._item = next(self.range(first, self._end))  # `mlir` closes this loop
        return self._result.pointer, self._item

    def upcoming(self, distance: Index) -> Value:
        """The item `distance` ahead, or else the first of the run that this worker is likely to take next."""
        item = self._item + distance
        return self.select(self.test("slt", item, self._end), item, self._next_run)

    @property
    def result_shape(self) -> Shape:
        return tuple(size if isinstance(size, int) else None for size in self._result.shape)

    def mlir(self, symbol: str) -> str:
        """An executable, and a private function named `symbol` that takes the operands as tensors and dispatches it."""
        sizes = [size for buffer in self._inputs for size in buffer.shape if isinstance(size, Value)]
        return self._executable(symbol, sizes) + self._caller(symbol, sizes)

    def _executable(self, symbol: str, sizes: list[Value]) -> str:
        pointers = [buffer.pointer for buffer in (*self._inputs, self._result)]
        arguments = [f"{p}_binding: !stream.binding" for p in pointers[:-1]]
        arguments += [f"{size}: index" for size in [*sizes, "%workers"]] + [f"{pointers[-1]}_binding: !stream.binding"]
        # Plain pointers, unlike memrefs, can be chosen at run time: a convolution points at zeros for its padding.
        addresses = "".join(
            f"""
            {p}_memref = stream.binding.subspan {p}_binding[%zero] : !stream.binding -> {_MEMREF}{{%zero}}
            {p}_index = memref.extract_aligned_pointer_as_index {p}_memref : {_MEMREF} -> index
            {p}_address = arith.index_cast {p}_index : index to i64
            {p} = llvm.inttoptr {p}_address : i64 to {POINTER}"""
            for p in pointers
        )
        body = "\n".join(self.lines)
        return f"""
        stream.executable private @{symbol}_executable {{
          stream.executable.export public @{symbol} workgroups(%count: index) -> (index, index, index) {{
            %one = arith.constant 1 : index
            stream.return %count, %one, %one : index, index, index
          }}
          builtin.module {{
            func.func @{symbol}({", ".join(arguments)}) attributes {{
              translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>
            }} {{
              %zero = arith.constant 0 : index
              {addresses}
              {self._stack}
              {body}
              }}
              return
            }}
          }}
        }}"""

    def _caller(self, symbol: str, sizes: list[Value]) -> str:
        tensors = [f"%t{i}" for i in range(len(self._inputs))]
        parameters, lines = [], []
        for tensor, buffer in zip(tensors, self._inputs, strict=True):
            parameters.append(f"{tensor}: {tensor_type(buffer.shape)}")
            for axis, size in enumerate(buffer.shape):
                if isinstance(size, Value):
                    lines.append(f"{size}_axis = arith.constant {axis} : index")
                    lines.append(f"{size} = tensor.dim {tensor}, {size}_axis : {tensor_type(buffer.shape)}")
        body = "\n".join([*lines, *self._prologue, *self._checks])
        arguments = ", ".join([*tensors, *map(str, sizes), "%workers"])
        types = ", ".join([_sized_type(buffer.shape) for buffer in self._inputs] + ["index"] * (len(sizes) + 1))
        result = self._result.shape
        return f"""
        util.func private @{symbol}({", ".join(parameters)}) -> {tensor_type(result)} {{
          %first = arith.constant 0 : index
          %device = hal.devices.get %first : !hal.device
          %known, %answer = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency")
              : i1, i32 = 1 : i32
          %workers = arith.index_cast %answer : i32 to index
          {body}
          %result = flow.dispatch @{symbol}_executable::@{symbol}[{self._grid}]({arguments})
              : ({types}) -> {_sized_type(result)}
          util.return %result : {tensor_type(result)}
        }}"""
