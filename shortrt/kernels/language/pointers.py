"""Memory as a kernel reads and writes it: through addresses on a CPU, and as arrays of 32-bit words on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from shortrt.kernels.language.values import Code, Index, Value, vector_type

ADDRESS = "!llvm.ptr"
WIDTHS = {"f64": 8, "i64": 8, "f32": 4, "i32": 4, "f16": 2, "bf16": 2, "i16": 2, "i8": 1, "u8": 1}  # in bytes
_LARGEST_IMMEDIATE = 1 << 28  # that MLIR takes as an offset in the operation itself
_SHORT = ("i16", "i8", "u8")


@dataclass(frozen=True, eq=False)
class Pointer(ABC):
    """Where elements of one type lie. It counts in elements, as in C. Loads widen them to f32 or i32."""

    base: Value
    element: str

    @property
    def code(self) -> Code:
        return self.base.code

    @abstractmethod
    def __add__(self, offset: Index) -> Self: ...

    @abstractmethod
    def view(self, element: str) -> Self:
        """The same place as another type, to which it must be aligned."""

    @abstractmethod
    def load(self, count: "Index | None" = None, lanes: int = 0) -> Value:
        """A vector. With `count`, no more than that many elements are read, and the rest are zero."""

    @abstractmethod
    def store(self, x: Value, count: "Index | None" = None) -> None: ...

    def get(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Elements as they are stored. A lane that the mask leaves out is not read, and is zero."""
        return self.load(lanes=lanes)

    def put(self, x: Value, mask: Value | None = None) -> None:
        self.store(x)

    def floats(self, count: "Index | None" = None, lanes: int = 0) -> Value:
        """A vector as float32, also of integers."""
        x = self.load(count, lanes)
        return x if x.element == "f32" else x.cast("sitofp", "f32")

    def read(self) -> Value:
        """One element."""
        return self.load(lanes=1)

    def gather(self, offsets: Sequence[Value]) -> Value:
        """The elements at one offset for each lane."""
        return self.code.vector([(self + offset).read() for offset in offsets])

    def prefetch(self) -> None:  # noqa: B027 (a GPU has none)
        """Ask for a line in the second-level cache. Any address will do: a prefetch never faults."""


class Address(Pointer):
    @property
    def _stored(self) -> str:
        return {"u8": "i8", "bf16": "i16"}.get(self.element, self.element)

    def __add__(self, offset: Index) -> Self:
        if offset == 0:
            return self
        if isinstance(offset, int) and abs(offset) < _LARGEST_IMMEDIATE:
            text = f"llvm.getelementptr {self.base}[{offset}] : ({ADDRESS}) -> {ADDRESS}, {self._stored}"
        else:
            wide = self.code.lift(offset, "index").cast("index_cast", "i64")
            text = f"llvm.getelementptr {self.base}[{wide}] : ({ADDRESS}, i64) -> {ADDRESS}, {self._stored}"
        return type(self)(self.code.op(text, ADDRESS), self.element)

    def view(self, element: str) -> Self:
        return replace(self, element=element)

    def load(self, count: "Index | None" = None, lanes: int = 0) -> Value:
        k, lanes = self.code, lanes or self.code.lanes
        x = self.get(lanes, None if count is None else k.first_lanes(count))
        if self.element == "bf16":
            top = x.cast("extui", "i32") << 16
            return top.cast("bitcast", "f32")
        casts = {"f16": ("extf", "f32"), "u8": ("extui", "i32"), "i8": ("extsi", "i32"), "i16": ("extsi", "i32")}
        return x.cast(*casts[self.element]) if self.element in casts else x

    def store(self, x: Value, count: "Index | None" = None) -> None:
        if self.element == "bf16":  # to the nearest even
            bits = x.cast("bitcast", "i32")
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            x = self.code.select(self.code.compare("uno", x, x), 0x7FC0, rounded).cast("trunci", "i16")
        elif self.element == "f16":
            x = x.cast("truncf", "f16")
        elif self.element in _SHORT:
            x = (x.cast("fptosi", "i32") if x.element == "f32" else x).cast("trunci", self._stored)
        k = self.code
        if count is not None and k.machine.masks:
            self.put(x, k.first_lanes(count, x.lanes))
            return
        # Before AVX-512 a masked store can take tens of cycles, so a whole vector does without.
        for _ in [0] if count is None else k.when(k.compare("sge", count, x.lanes)):
            self.put(x)
        if count is not None:
            for _ in k.when(k.compare("slt", count, x.lanes)):
                self.put(x, k.first_lanes(count))

    @property
    def _aligned(self) -> str:
        return f"<{{alignment = {WIDTHS[self.element]} : i64}}>"

    def get(self, lanes: int = 1, mask: Value | None = None) -> Value:
        k, kind = self.code, vector_type(self._stored, lanes)
        if mask is None:
            return k.op(f"llvm.load {self.base} {self._aligned} : {ADDRESS} -> {kind}", self._stored, lanes)
        return self._masked_read("load", self.base, mask)

    def put(self, x: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.code.lines.append(f"llvm.store {x}, {self.base} {self._aligned} : {x.type}, {ADDRESS}")
        else:
            self._masked_write("store", x, self.base, mask)

    def get_each(self, offsets: Value, mask: Value) -> Value:
        """The elements at a vector of offsets."""
        return self._masked_read("gather", self._each(offsets), mask)

    def put_each(self, offsets: Value, x: Value, mask: Value) -> None:
        self._masked_write("scatter", x, self._each(offsets), mask)

    def _each(self, offsets: Value) -> Value:
        types = f"({ADDRESS}, {offsets.type}) -> {vector_type(ADDRESS, offsets.lanes)}, {self._stored}"
        return self.code.op(f"llvm.getelementptr {self.base}[{offsets}] : {types}", ADDRESS, offsets.lanes)

    def _masked_read(self, name: str, where: Value, mask: Value) -> Value:
        k, kind = self.code, vector_type(self._stored, mask.lanes)
        zeros = k.op(f"llvm.mlir.zero : {kind}", self._stored, mask.lanes)
        operands = f"({where}, {mask}, {zeros}) {self._aligned} : ({where.type}, {mask.type}, {kind})"
        return k.op(f'"llvm.intr.masked.{name}"{operands} -> {kind}', self._stored, mask.lanes)

    def _masked_write(self, name: str, x: Value, where: Value, mask: Value) -> None:
        operands = f"({x}, {where}, {mask}) {self._aligned} : ({x.type}, {where.type}, {mask.type})"
        self.code.lines.append(f'"llvm.intr.masked.{name}"{operands} -> ()')

    def prefetch(self) -> None:
        options = "rw = 0 : i32, hint = 2 : i32, cache = 1 : i32"
        self.code.lines.append(f'"llvm.intr.prefetch"({self.base}) <{{{options}}}> : ({ADDRESS}) -> ()')


def exchange(counter: Pointer, operation: str, operand: Index) -> Value:
    """Atomically `add` to an i32 on a CPU, or raise it to a `max`. Gives the number that it had, as an index."""
    text = f"llvm.atomicrmw {operation} {counter.base}, {counter.code.integer(operand)} acq_rel : {ADDRESS}, i32"
    return counter.code.op(text, "i32").cast("index_cast", "index")


def wait_for(counter: Pointer, least: Index) -> None:
    """Spin until another thread has raised a counter this far."""
    k = counter.code
    for _ in k.repeat(state := [k.lift(1, "i1")]):
        now = k.op(f"llvm.load {counter.base} atomic acquire <{{alignment = 4 : i64}}> : {ADDRESS} -> i32", "i32")
        state[0] = k.compare("slt", now, k.integer(least))
        for _ in k.when(state[0]) if k.machine.instructions.pause else ():
            k.lines.append(f'llvm.call_intrinsic "{k.machine.instructions.pause}"() : () -> ()')


def choose(condition: Value, then: Pointer, otherwise: Pointer) -> Pointer:
    """One of two pointers, which only a CPU can do."""
    return replace(then, base=then.code.select(condition, then.base, otherwise.base))


def differ(a: Pointer, b: Pointer) -> Value:
    """Whether two of a CPU's pointers do."""
    return a.code.op(f'llvm.icmp "ne" {a.base}, {b.base} : {ADDRESS}', "i1")


@dataclass(frozen=True, eq=False)
class Words(Pointer):
    """Not every GPU can address 8 or 16 bits. Each lane has its own load: for a vector, IREE casts the pointer."""

    offset: Index = 0

    def __add__(self, offset: Index) -> Self:
        return replace(self, offset=self.offset + offset)

    def view(self, element: str) -> Self:
        return replace(self, element=element, offset=self.offset * WIDTHS[self.element] // WIDTHS[element])

    def load(self, count: "Index | None" = None, lanes: int = 0) -> Value:
        k = self.code
        if count is None:
            return k.vector([self._element(self.offset + lane) for lane in range(lanes or k.lanes)])
        # A lane that is left out reads the buffer's first element, which is sure to exist.
        places = [k.select(k.compare("slt", lane, count), self.offset + lane, 0) for lane in range(k.lanes)]
        return k.select(k.first_lanes(count), k.vector(list(map(self._element, places))), 0)

    def _element(self, offset: Index) -> Value:
        k, bits = self.code, 8 * WIDTHS[self.element]
        x = k.op(f"memref.load {self.base}[{k.lift(offset // (32 // bits), 'index')}] : {self.base.type}", "i32")
        if bits < 32:  # to the top of a word of its own
            x = (x << k.integer(32 - bits - offset % (32 // bits) * bits)) & -(1 << 32 - bits)
        if bits == 8:
            return k.apply("arith.shrsi" if self.element == "i8" else "arith.shrui", x, 24)
        return x if self.element == "i32" else (_from_half(x) if self.element == "f16" else x).cast("bitcast", "f32")

    def store(self, x: Value, count: "Index | None" = None) -> None:
        k = self.code
        for lane in range(x.lanes):
            for _ in [0] if count is None else k.when(k.compare("slt", lane, count)):
                word = x[lane].cast("bitcast", "i32") if x.element == "f32" else x[lane]
                k.lines.append(
                    f"memref.store {word}, {self.base}[{k.lift(self.offset + lane, 'index')}] : {self.base.type}"
                )


@dataclass(frozen=True, eq=False)
class Elements(Pointer):
    """A GPU's memory as an array of its own type, of which a thread takes one element at a time."""

    offset: Index = 0

    def __add__(self, offset: Index) -> Self:
        return replace(self, offset=offset if self.offset == 0 else self.offset + offset)

    def view(self, element: str) -> Self:
        assert element == self.element, "a binding has one type"
        return self

    def _place(self) -> str:
        return f"{self.base}[{self.code.lift(self.offset, 'index')}] : {self.base.type}"

    def load(self, count: "Index | None" = None, lanes: int = 0) -> Value:
        return self.code.op(f"memref.load {self._place()}", self.element)

    def store(self, x: Value, count: "Index | None" = None) -> None:
        self.code.lines.append(f"memref.store {x}, {self._place()}")

    def _widest(self, count: int) -> int:
        groups = self.code.machine.workgroups
        return max(min(count, groups.widest // WIDTHS[self.element]), 1) if groups else 1

    def _wide_place(self, lanes: int) -> str:
        place, _, memory = self._place().partition(" : ")
        return f"{place} alignment = {lanes * WIDTHS[self.element]} : {memory}, {vector_type(self.element, lanes)}"

    def get_aligned(self, count: int) -> list[Value]:
        """A power of two of elements, at a multiple of that, in as few loads as the machine allows."""
        lanes = self._widest(count)
        if lanes == 1:
            return [(self + at).load() for at in range(count)]
        loads = [f"vector.load {(self + at)._wide_place(lanes)}" for at in range(0, count, lanes)]
        return [x[lane] for x in [self.code.op(text, self.element, lanes) for text in loads] for lane in range(lanes)]

    def put_aligned(self, values: Sequence[Value]) -> None:
        lanes = self._widest(len(values))
        for at in range(0, len(values), lanes):
            x = self.code.vector(values[at : at + lanes])
            if lanes == 1:
                (self + at).store(x)
            else:
                self.code.lines.append(f"vector.store {x}, {(self + at)._wide_place(lanes)}")


def _from_half(top: Value) -> Value:
    """The float32 bits for the float16 in a word's top half, without a subnormal float32, which a GPU may flush."""
    k, bits = top.code, (top & 0x7FFF0000) >> 3
    bias = k.select(k.compare("ult", bits, 31 << 23), k.lift(112 << 23, "i32"), 224 << 23)  # the second for inf and NaN
    subnormal = (bits.cast("sitofp", "f32") * 2.0**-37).cast("bitcast", "i32")
    return k.select(k.compare("ult", bits, 1 << 23), subnormal, bits + bias) | top & -(1 << 31)
