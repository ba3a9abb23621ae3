"""Write MLIR, kernels included, as Python expressions: each operation on a Value appends one line of text."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

Index: TypeAlias = "Value | int"
Operand: TypeAlias = "Value | float"

GPU_THREADS = 64
MOST_WORKGROUPS = 65535  # all that Vulkan promises


@dataclass(frozen=True)
class Value:
    """A number, or a vector of `lanes` numbers. Python numbers and single lanes are broadcast as needed."""

    builder: Builder = field(repr=False)
    name: str
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.name

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    def _arithmetic(self, on_floats: str, on_integers: str, other: Operand) -> Value:
        return self.builder.apply(f"arith.{on_floats if self.element == 'f32' else on_integers}", self, other)

    def __add__(self, other: Operand) -> Value:
        return self._arithmetic("addf", "addi", other)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("subf", "subi", other)

    def __mul__(self, other: Operand) -> Value:
        return self._arithmetic("mulf", "muli", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.apply("arith.divf", self, other)

    def __floordiv__(self, other: Index) -> Value:
        return self.builder.apply("arith.divui", self, other)

    def __mod__(self, other: Index) -> Value:
        return self.builder.apply("arith.remui", self, other)

    def __getitem__(self, lane: int) -> Value:
        return self if self.lanes == 1 else self.builder.shuffle(self, self, [lane])

    def at_most(self, limit: Index) -> Value:
        return self.builder.apply("arith.minui", self, limit)

    def at_least(self, limit: Operand) -> Value:
        return self._arithmetic("maxnumf", "maxui", limit)

    def below(self, limit: Index) -> Value:
        """Whether this integer lies in range(limit)."""
        left, right = self.builder.unify(self, limit)
        return self.builder.emit(f"arith.cmpi ult, {left}, {right} : {left.type}", "i1", left.lanes)

    def cast(self, operation: str, element: str) -> Value:
        text = f"arith.{operation} {self} : {self.type} to {vector_type(element, self.lanes)}"
        return self.builder.emit(text, element, self.lanes)


@dataclass(eq=False)
class Tensor:
    """A row-major tensor that kernels read and write. It has no name until something gives it contents."""

    builder: Builder = field(repr=False)
    shape: tuple[Index, ...]
    element: str = "f32"
    name: str | None = None

    @property
    def type(self) -> str:
        return f"tensor<{''.join('?x' if isinstance(n, Value) else f'{n}x' for n in self.shape)}{self.element}>"

    @property
    def dimensions(self) -> str:
        """The dynamic sizes, which IREE wants after a type."""
        dynamic = [n for n in self.shape if isinstance(n, Value)]
        return f"{{{listed(dynamic)}}}" if dynamic else ""

    @property
    def packing(self) -> int:
        """Elements to a 32-bit word. Kernels read whole words, since not every GPU can address 16 bits."""
        return 2 if self.element in ("bf16", "f16") else 1

    @property
    def word(self) -> str:
        return "i32" if self.packing == 2 else self.element

    def _address(self, indices: Sequence[Index], word: int = 0) -> str:
        offset = indices[0]
        for size, index in zip(self.shape[1:], indices[1:], strict=True):
            offset = offset * size + index
        memory = self.builder.bound.setdefault(self, f"%memory{len(self.builder.bound)}")
        return f"{memory}[{self.builder.lift(offset // self.packing + word, 'index')}]"

    def load(self, *indices: Index, lanes: int = 1) -> Value:
        """Adjacent elements, with 16-bit floats (an even number, from an even offset) widened to float32."""
        b, words = self.builder, lanes // self.packing
        if words == 1:
            value = self._load_word(indices, 0)
        elif b.gpu:  # for a vector, IREE casts the pointer, which SPIR-V forbids
            each = listed([self._load_word(indices, word) for word in range(words)])
            value = b.emit(f"vector.from_elements {each} : {vector_type(self.word, words)}", self.word, words)
        else:
            source = f"{self._address(indices)} : {b.memref(self)}"
            value = b.emit(f"vector.load {source}, {vector_type(self.word, words)}", self.word, words)
        return b.widen(value, self.element) if self.packing == 2 else value

    def _load_word(self, indices: Sequence[Index], word: int) -> Value:
        b = self.builder
        return b.emit(f"memref.load {self._address(indices, word)} : {b.memref(self)}", self.word)

    def store(self, value: Value, *indices: Index) -> None:
        b = self.builder
        b.written.add(self)
        if value.lanes > 1 and not b.gpu:
            b.lines.append(f"vector.store {value}, {self._address(indices)} : {b.memref(self)}, {value.type}")
            return
        for word in range(value.lanes):  # as in `load`
            element = value[word] if value.lanes > 1 else value
            b.lines.append(f"memref.store {element}, {self._address(indices, word)} : {b.memref(self)}")

    def prefetch(self, *indices: Index) -> None:
        """Ask a CPU for the cache line of this element, which need not exist."""
        b = self.builder
        if not b.gpu:
            b.lines.append(f"memref.prefetch {self._address(indices)}, read, locality<2>, data : {b.memref(self)}")


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"vector<{lanes}x{element}>"


def listed(items: Any) -> str:
    return ", ".join(map(str, items))


class Builder:
    """Collects the lines of host functions, and an executable for each kernel that they dispatch."""

    def __init__(self, gpu: bool) -> None:
        self.gpu = gpu
        self.lines: list[str] = []
        self.executables: list[str] = []
        self.values: list[Value] = []
        self.bound: dict[Tensor, str] = {}  # what the open kernel uses, and under which name
        self.written: set[Tensor] = set()

    def text(self) -> str:
        return "\n".join(self.executables + self.lines) + "\n"

    def new(self, element: str, lanes: int = 1) -> Value:
        self.values.append(Value(self, f"%v{len(self.values)}", element, lanes))
        return self.values[-1]

    def emit(self, text: str, element: str, lanes: int = 1) -> Value:
        value = self.new(element, lanes)
        self.lines.append(f"{value} = {text}")
        return value

    def lift(self, operand: Operand, element: str = "f32", lanes: int = 1) -> Value:
        """`operand` as a Value of this many lanes."""
        if not isinstance(operand, Value):
            literal = f"{np.float32(operand).view(np.uint32):#010x}" if element == "f32" else operand
            operand = self.emit(f"arith.constant {literal} : {element}", element)
        if operand.lanes == lanes:
            return operand
        text = f"vector.broadcast {operand} : {operand.type} to {vector_type(operand.element, lanes)}"
        return self.emit(text, operand.element, lanes)

    def iota(self, lanes: int) -> Value:
        return self.emit(f"arith.constant dense<{list(range(lanes))}> : vector<{lanes}xi32>", "i32", lanes)

    def unify(self, *operands: Operand) -> list[Value]:
        widest = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.lanes)
        return [self.lift(x, widest.element, widest.lanes) for x in operands]

    def apply(self, operation: str, *operands: Operand) -> Value:
        """An elementwise operation whose operands and result have one type, such as math.exp."""
        values = self.unify(*operands)
        return self.emit(f"{operation} {listed(values)} : {values[0].type}", values[0].element, values[0].lanes)

    def select(self, condition: Value, chosen: Value, otherwise: Operand) -> Value:
        text = f"arith.select {condition}, {listed(self.unify(chosen, otherwise))} : {condition.type}, {chosen.type}"
        return self.emit(text, chosen.element, chosen.lanes)

    def shuffle(self, left: Value, right: Value, lanes: Sequence[int]) -> Value:
        """These lanes of the two vectors laid end to end. A single lane must come from the first."""
        if len(lanes) == 1:
            text = f"vector.extract {left}[{lanes[0]}] : {left.element} from {left.type}"
        else:
            text = f"vector.shuffle {left}, {right} {list(lanes)} : {left.type}, {right.type}"
        return self.emit(text, left.element, len(lanes))

    def widen(self, words: Value, element: str) -> Value:
        """The float32 values of the pairs of 16-bit floats in `words`."""
        lanes = 2 * words.lanes
        if not self.gpu:
            source = f"vector<{words.lanes}xi32>"
            vector = self.emit(f"vector.broadcast {words} : {words.type} to {source}", "i32")
            halves = self.emit(f"vector.bitcast {vector} : {source} to vector<{lanes}x{element}>", element, lanes)
            return halves.cast("extf", "f32")
        # A GPU may have no 16-bit types, so each half moves to the top of a word of its own.
        floats = []
        for word in (words[i] for i in range(words.lanes)):
            for top in (self.apply("arith.shli", word, 16), self.apply("arith.andi", word, -0x10000)):
                floats.append(top.cast("bitcast", "f32") if element == "bf16" else self._from_half(top))
        return self.emit(f"vector.from_elements {listed(floats)} : vector<{lanes}xf32>", "f32", lanes)

    def _from_half(self, top: Value) -> Value:
        """Decode the float16 in a word's top half without a subnormal float32, which a GPU may flush to zero."""
        bits = self.apply("arith.shrui", self.apply("arith.andi", top, 0x7FFF0000), 3)
        bias = self.select(bits.below(31 << 23), self.lift(112 << 23, "i32"), 224 << 23)  # the second for inf and NaN
        subnormal = bits.cast("sitofp", "f32") * 2.0**-37
        magnitude = self.select(bits.below(1 << 23), subnormal.cast("bitcast", "i32"), bits + bias)
        return self.apply("arith.ori", magnitude, self.apply("arith.andi", top, -(1 << 31))).cast("bitcast", "f32")

    def loop(self, start: Index, stop: Index, step: Index = 1, carry: list[Value] | None = None) -> Iterator[Value]:
        """For a `for` statement. The body assigns to the items of `carry`, which afterwards hold the last values."""
        carry = carry or []
        lower, upper, stride = (self.lift(x, "index") for x in (start, stop, step))
        index = self.new("index")
        inside, results = ([self.new(x.element, x.lanes) for x in carry] for _ in range(2))
        types = listed(x.type for x in carry)
        header = f"scf.for {index} = {lower} to {upper} step {stride}"
        if carry:
            initial = listed(f"{new} = {old}" for new, old in zip(inside, carry, strict=True))
            header = f"{listed(results)} = {header} iter_args({initial}) -> ({types})"
        self.lines.append(header + " {")
        carry[:] = inside
        yield index
        self.lines.append(f"scf.yield {listed(carry)} : {types} }}" if carry else "}")
        carry[:] = results

    def memref(self, tensor: Tensor) -> str:
        return f"memref<?x{tensor.word}, strided<[1], offset: ?>, #hal.descriptor_type<storage_buffer>>"

    @contextmanager
    def kernel(self, name: str, *grid: Index) -> Iterator[list[Value]]:
        """Dispatch the body once for each point of `grid`: as a workgroup on a CPU, as a thread on a GPU.

        Tensors and indices from outside become its arguments. A tensor that has contents is written in place.
        """
        threads = GPU_THREADS if self.gpu else 1
        points = self.lift(math.prod(grid), "index")
        workgroups = ((points + (threads - 1)) // threads).at_most(MOST_WORKGROUPS)
        host, first_own = self.lines, len(self.values)
        self.lines, self.bound, self.written = [], {}, set()

        first = self.emit("stream.dispatch.workgroup.id[0] : index", "index")
        if self.gpu:
            first = first * threads + self.emit("gpu.thread_id x", "index")
        for point in self.loop(first, points, workgroups * threads):
            coordinates: list[Value] = []
            for size in reversed(grid[1:]):
                coordinates.insert(0, point % size)
                point //= size
            yield [point, *coordinates]

        body, self.lines = self.lines, []
        # IREE may add an offset to any binding, and its Vulkan backend then needs the dynamic offset in the type, yet
        # rejects that type where the offset is a constant zero. The grid is flat, so this is a zero that it cannot see.
        start = (
            self.emit("stream.dispatch.workgroup.id[1] : index", "index") * 64 if self.gpu else self.lift(0, "index")
        )
        for tensor, memory in self.bound.items():
            words = math.prod(tensor.shape) // tensor.packing
            memref = f"{self.memref(tensor)}{{{self.lift(words, 'index')}}}"
            self.lines.append(f"{memory} = stream.binding.subspan {memory}_b[{start}] : !stream.binding -> {memref}")
        text = "\n".join(self.lines + body)
        captured = [self.values[n] for n in sorted(set(map(int, re.findall(r"%v(\d+)", text)))) if n < first_own]
        self.lines = host
        self._dispatch(f"{name}_{len(self.executables)}", text, workgroups, captured)

    def _dispatch(self, name: str, body: str, workgroups: Value, captured: list[Value]) -> None:
        given = [tensor for tensor in self.bound if tensor.name]
        fresh = [tensor for tensor in self.bound if not tensor.name]
        arguments = [f"{x}: {x.type}" for x in captured] + [
            f"{self.bound[t]}_b: !stream.binding" for t in given + fresh
        ]
        size = f" workgroup_size = [{GPU_THREADS}, 1, 1]" if self.gpu else ""
        self.executables.append(f"""stream.executable private @{name} {{
stream.executable.export public @{name} workgroups(%count: index) -> (index, index, index) {{
%one = arith.constant 1 : index
stream.return %count, %one, %one : index, index, index }}
builtin.module {{ func.func @{name}({listed(arguments)}) attributes {{
translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{size}>}} {{
{body}
return }} }} }}""")

        results = [tensor for tensor in given + fresh if tensor in self.written]
        operands = listed([*captured, *(t.name for t in given)])
        takes = listed([*(x.type for x in captured), *(t.type + t.dimensions for t in given)])
        gives = listed((t.name or t.type) + t.dimensions for t in results)  # an operand's name ties a result to it
        for tensor in results:
            tensor.name = self.new(tensor.element).name
        names = listed(t.name for t in results)
        self.lines.append(
            f"{names} = flow.dispatch @{name}::@{name}[{workgroups}]({operands}) : ({takes}) -> ({gives})"
        )
