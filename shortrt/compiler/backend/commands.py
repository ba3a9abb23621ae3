"""The commands of a call, as calls of the HAL and of the functions in `support.mlir`."""

from collections.abc import Sequence

from shortrt.compiler.backend.arena import Storage
from shortrt.compiler.backend.vm import BUFFER, VIEW, Function, Number, quoted
from shortrt.dtypes import TO_HAL, DType

COMMANDS, EXECUTABLE = "!vm.ref<!hal.command_buffer>", "!vm.ref<!hal.executable>"
ROW_MAJOR = 1
TRACE = "@hal.buffer_view.trace"


class Commands:
    def __init__(self, f: Function, is_gpu: bool) -> None:
        self.f, self._is_gpu = f, is_gpu

    def room(self, nbytes: Number) -> Number:
        """A GPU binds whole words, and nothing that is empty."""
        return self.f.apply("maxsi", self.f.aligned(nbytes, 4), 4) if self._is_gpu else nbytes

    def allocate(self, storage: Storage) -> None:
        storage.buffer = self.f.call("buffer", self.room(storage.nbytes), gives=BUFFER)

    def on_host(self, nbytes: Number) -> Storage:
        return Storage(nbytes, buffer=self.f.call("on_host", self.f.apply("maxsi", nbytes, 4), gives=BUFFER))

    def copy(self, source: Storage, target: Storage) -> None:
        self.f.call(
            "copy", (source.buffer, BUFFER), source.offset, (target.buffer, BUFFER), target.offset, source.nbytes
        )

    def text(self, text: str) -> tuple[str, str]:
        return self.f.pure(f"rodata.inline : !vm.buffer = {quoted(text)}"), "!vm.buffer"

    def view(self, storage: Storage, dtype: DType, shape: Sequence[Number]) -> str:
        f = self.f
        given = [storage.buffer, f.i64(storage.offset), f.i64(storage.nbytes), f.i32(TO_HAL[dtype]), f.i32(ROW_MAJOR)]
        return f.op(
            f"call.variadic @hal.buffer_view.create({', '.join(given)}, [{', '.join(map(f.i64, shape))}])"
            f" : ({BUFFER}, i64, i64, i32, i32, i64 ...) -> {VIEW}"
        )

    def show(self, key: str, views: Sequence[str]) -> None:
        """Hand some tensors to whoever traces the program."""
        call = f"{TRACE}({self.text(key)[0]}, [{', '.join(views)}])"
        self.f.lines.append(f"vm.call.variadic {call} : (!vm.buffer, {VIEW} ...)")

    def write(self, words: Sequence[str], target: Storage) -> None:
        f = self.f
        data = f.op(f"buffer.alloc {f.i64(4 * len(words))}, {f.i32(4)} : !vm.buffer")
        f.lines += [
            f"vm.buffer.store.i32 {word}, {data}[{f.i64(at)}] : i32 -> !vm.buffer" for at, word in enumerate(words)
        ]
        commands = f.op(f"global.load.ref @commands : {COMMANDS}"), COMMANDS
        where = (target.buffer, BUFFER), target.offset, 4 * len(words), (f.i32(0), "i32")
        f.call("hal.command_buffer.update_buffer", commands, (data, "!vm.buffer"), 0, *where, 0)
        f.call("barrier")

    def dispatch(
        self, function: int, grid: Number, words: Sequence[str], bindings: Sequence[Storage], may_idle: bool
    ) -> None:
        """A GPU refuses an empty grid. One workgroup of ours then finds nothing to do."""
        f = self.f
        grid = f.apply("maxsi", grid, 1) if self._is_gpu else grid
        given = [
            f.op(f"global.load.ref @commands : {COMMANDS}"),
            f.pure(f"global.load.ref @executable{function} : {EXECUTABLE}"),
            f.pure(f"global.load.i64 @function{function} : i64"),
            *map(f.i32, (grid, 1, 1)),
            f.i64(0),
            f"[{', '.join(words)}]",
            f"[{', '.join(map(self._binding, bindings))}]",
        ]
        types = f"{COMMANDS}, {EXECUTABLE}, i64, i32, i32, i32, i64, i32 ..., tuple<i32, i32, {BUFFER}, i64, i64> ..."
        with f.only_if(grid if may_idle else 1):
            f.lines.append(f"vm.call.variadic @hal.command_buffer.dispatch({', '.join(given)}) : ({types})")
            f.call("barrier")

    def _binding(self, storage: Storage) -> str:
        f, buffer, length = self.f, storage.buffer, storage.nbytes
        if storage.owner is not None:
            length = self.room(length)
        elif self._is_gpu and not (isinstance(length, int) and length):  # An empty argument may have no memory at all.
            spare = f.pure(f"global.load.ref @spare : {BUFFER}")
            buffer = f.pure(f"select.ref {f.is_true(length)}, {buffer}, {spare} : {BUFFER}")
            length = f.select(length, length, 4)
        return f"({f.i32(0)}, {f.i32(0)}, {buffer}, {f.i64(storage.offset)}, {f.i64(length)})"
