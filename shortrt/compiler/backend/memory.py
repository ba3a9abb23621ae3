"""Where each value of a call lies, and the commands that wait for their operands to be placed."""

from collections.abc import Callable, Sequence

from onnx_ir import Node, Value

from shortrt.compiler.backend import arena, nodes
from shortrt.compiler.backend.arena import Storage
from shortrt.compiler.backend.commands import Commands
from shortrt.compiler.backend.contents import Contents, as_stored
from shortrt.compiler.backend.formulas import Formulas
from shortrt.compiler.backend.steps import Body
from shortrt.compiler.backend.vm import BUFFER, Number
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, constant, dims, dtype, known_elements
from shortrt.compiler.graph.sizes import Size
from shortrt.dtypes import BITS

PROGRAM = object()  # owns the weights
LASTING = 1 << 62  # the last step of what is handed on


def byte_count(value: Value) -> Size:
    count, bits = sizes.product(dims(value)), BITS[dtype(value)]
    return sizes.steps(count, 2) if bits == 4 else sizes.times(count, bits // 8)


class Memory:
    """Commands are held back until the host has to wait or to branch, so that the arena is planned for all of them.

    What is alive beyond that point gets a buffer of its own.
    """

    def __init__(self, graph: Graph, commands: Commands, contents: Contents) -> None:
        self._graph, self._commands, self._contents, self._f = graph, commands, contents, commands.f
        self.size = Formulas(commands.f, self._find)
        self.storages: dict[Value, Storage] = {}  # by home
        self.body: Body
        self.step = 0
        self.waits = 0
        self.writable: dict[Node, Storage] = {}  # memory that outlives the call, by the nodes that may update it
        self._held: list[Callable[[], None]] = []
        self._unplaced: list[Storage] = []
        self._unread: list[tuple[Value, Storage]] = []  # copies for the host that it has not waited for
        self._weights: dict[Value, tuple[str, int, int]] = {}  # each one's global buffer, offset and size
        self._elements: dict[Value, list[tuple[Size, int]]] = {}  # the symbols that each holds, and where
        for symbol in {each[0] for node in graph.nodes() for each in node.meta.get("symbols", ()) if each[2]}:
            origin = graph.origins[symbol]
            self._elements.setdefault(nodes.home(origin.value), []).append((symbol, origin.position))

    def of(self, value: Value) -> Storage:
        if (home := nodes.home(value)) in self.storages:
            return self.storages[home]
        if home not in self._weights:
            array = constant(home)
            assert array is not None, f"{home.producer()} is not stored"
            data = as_stored(array)
            segment, offset = self._contents.weight(data)
            self._weights[home] = f"weights{segment}", offset, data.nbytes
        name, offset, nbytes = self._weights[home]
        return Storage(nbytes, owner=PROGRAM, buffer=self._f.pure(f"global.load.ref @{name} : {BUFFER}"), offset=offset)

    def take_parameter(self, key: str, value: Value) -> None:
        self._weights[value] = f"parameter{len(self._contents.parameters)}", 0, byte_count(value)
        self._contents.parameters[key] = byte_count(value)

    def new(self, nbytes: Number, likely: int) -> Storage:
        """Memory for this step, which `define` may keep for longer."""
        self._unplaced.append(storage := Storage(nbytes, likely, self.body, self.step, self.step))
        return storage

    def like(self, value: Value) -> Storage:
        return self.new(self.size(byte_count(value)), sizes.likely(byte_count(value)))

    def define(self, value: Value, storage: Storage) -> None:
        """Call it after the commands that compute the value."""
        self.storages[value] = storage
        storage.last = max(storage.last, self.body.last.get(value, self.step))
        if value in self._elements:
            self._unread.append((value, copy := self._commands.on_host(storage.nbytes)))
            self.copy(storage, copy)

    def later(self, command: Callable[[], None]) -> None:
        self._held.append(command)

    def copy(self, source: Storage, target: Storage) -> None:
        self.later(lambda: self._commands.copy(source, target))

    def take(self, values: Sequence[Value], shared: set[Value]) -> list[Storage]:
        """Memory with these values that this step may write: their own if nothing else needs it, or else copies."""
        taken: list[Storage] = []
        for value in values:
            storage = self.of(value)
            is_ours = storage.owner is self.body or storage is self.writable.get(self.body.steps[self.step].node)
            is_needed = storage.last > self.step or nodes.home(value) in shared or storage in taken
            if is_needed or not is_ours:
                self.copy(storage, storage := self.like(value))
            taken.append(storage)
        return taken

    def flush(self) -> None:
        """Place what is new, and record the commands that were held back."""
        passing = [storage for storage in self._unplaced if storage.last < self.step]
        if passing:
            buffer = self._f.call("working_memory", arena.place(self._f, passing), gives=BUFFER)
        for storage in self._unplaced:
            if storage.last < self.step:
                storage.buffer = buffer
            else:
                self._commands.allocate(storage)
        for command in self._held:
            command()
        self._held, self._unplaced = [], []

    def read_back(self) -> None:
        """Flush. If the host needs elements that it has not read yet, wait for all of them at once."""
        self.flush()
        if self._unread:
            self.waits += 1
            self._f.call("catch_up")
        for value, copy in self._unread:
            self._f.call("will_read", (copy.buffer, BUFFER))
            for symbol, position in sorted(self._elements[value], key=lambda each: each[1]):
                self.size.known[symbol] = self._f.call("read_integer", (copy.buffer, BUFFER), 8 * position, gives="i64")
        self._unread = []

    def bind(self, value: Value, shape: Sequence[Number]) -> None:
        """Say what sizes a value has which comes from elsewhere."""
        for size, number in zip(dims(value), shape, strict=True):
            if not isinstance(size, int) and size.is_Symbol and self._graph.origins[size].value is value:
                self.size.known[size] = number

    def _find(self, symbol: Size) -> Number:
        value, position, is_element = self._graph.origins[symbol]
        if is_element and (known := known_elements(value)) is not None:
            return self.size(sizes.normal(known.flat[position]))
        if is_element:
            self.read_back()
            return self.size.known[symbol]
        if dims(value)[position] != symbol:
            return self.size(dims(value)[position])
        slice_ = value.producer()  # of as many elements as a mask has
        assert slice_ is not None
        return self.size(slice_.meta["formulas"][position])
