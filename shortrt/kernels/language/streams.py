"""Kernels as functions on tensors, for a program whose memory and order IREE plans."""

from shortrt.kernels.language.kernel import Buffer, Kernel
from shortrt.kernels.language.pointers import WIDTHS
from shortrt.kernels.language.values import Value, listed, product

_WORKERS = """%first = arith.constant 0 : index
    %device = hal.devices.get %first : !hal.device
    %known, %answer = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency") : i1, i32 = 1 : i32
    %workers = arith.index_cast %answer : i32 to index"""


def _subspan(_: int, buffer: Buffer) -> str:
    return f"stream.binding.subspan {buffer.pointer.base}_binding[%zero] : !stream.binding ->"


def as_function(k: Kernel, symbol: str) -> str:
    """An executable, and a private function named `symbol` that takes the operands and dispatches it."""
    given = [each for each in k.arguments if isinstance(each, Buffer)]
    sizes = [(b, axis, n) for b in given for axis, n in enumerate(b.shape) if isinstance(n, Value)]
    indices = k.indices()
    bindings = [f"{b.pointer.base}_binding: !stream.binding" for b in k.buffers()]
    padded = {b: text for b in given if k.machine.gpu and (text := _in_whole_words(b))}
    passed = [f"{b.pointer.base}{'_padded' * (b in padded)}" for b in given]

    def sized(buffer: Buffer, tied: bool = False) -> str:
        dynamic = listed(size for size in buffer.shape if isinstance(size, Value))
        if buffer in padded:
            return padded[buffer].rpartition(" as ")[2]
        return (str(buffer.pointer.base) if tied else buffer.tensor().type) + (dynamic and f"{{{dynamic}}}")

    names = [each if isinstance(each, Value) else each.pointer.base for each in k.arguments]
    measures = [
        f"{n}_axis = arith.constant {axis} : index\n{n} = tensor.dim {b.pointer.base}, {n}_axis : {b.tensor().type}"
        for b, axis, n in sizes
    ]
    checks = [f'cf.assert {condition}, "{message}"' for condition, message in k.checks]
    host = "\n".join([_WORKERS * (not k.machine.gpu), *measures, *k.prologue, *checks, *padded.values()])
    types = listed(each.type for each in k.results)
    results = listed(f"%result{at}" for at in range(len(k.outputs)))
    return f"""
    stream.executable private @{symbol}_executable {{
      stream.executable.export public @{symbol} workgroups(%count: index) -> (index, index, index) {{
        %one = arith.constant 1 : index
        stream.return %count, %one, %one : index, index, index
      }}
      builtin.module {{
        func.func @{symbol}({listed([*(f"{index}: index" for index in indices), *bindings])})
            attributes {{{k.translation}}} {{
          {k.body(_subspan, "stream.dispatch.workgroup.id")}
        }}
      }}
    }}
    util.func private @{symbol}({listed(map("{}: {}".format, names, k.operand_types))}) -> ({types}) {{
      {host}
      {results} = flow.dispatch @{symbol}_executable::@{symbol}[{k.grid}]
          ({listed([*indices, *passed])})
          : ({listed([*["index"] * len(indices), *map(sized, given)])})
          -> ({listed(sized(b, b in given) for b in k.outputs)})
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
        return self._symbols.setdefault(as_function(kernel, "\0"), f"{kernel.name}_{len(self._symbols)}")

    def text(self) -> str:
        return "\n".join(text.replace("\0", symbol) for text, symbol in self._symbols.items())
