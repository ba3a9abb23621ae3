"""Functions that run on the host and call kernels, for the copies and casts of arrays, which need no graph."""

from collections.abc import Sequence

from shortrt.dtypes import TO_MLIR
from shortrt.kernels.language.kernel import Kernel, Shape, Tensor
from shortrt.kernels.language.streams import Library
from shortrt.kernels.language.values import Code, Value, listed
from shortrt.kernels.targets.machine import Machine


class Host(Code):
    """A module's text. Kernels know its tensors and indices by their names in MLIR."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._library = Library()

    def text(self) -> str:
        return "\n".join([self._library.text(), *self.lines, ""])

    def tensor(self, shape: Shape, element: str = "f32") -> Tensor:
        return Tensor(self.fresh(element).name, shape, element)

    def begin(self, head: str, arguments: Sequence[Tensor | Value], results: Sequence[Tensor], *notes: str) -> None:
        """Start a function, as in `public @main`. `notes` are the attributes of its first arguments."""
        notes += ("",) * (len(arguments) - len(notes))
        declared = listed(f"{x.name}: {x.type} {{{note}}}" for x, note in zip(arguments, notes, strict=True))
        self.lines.append(f"util.func {head}({declared}) -> ({listed(x.type for x in results)}) {{")

    def end(self, *results: Tensor) -> None:
        self.lines.append(f"util.return {listed(x.name for x in results)} : {listed(x.type for x in results)} }}")

    def call(self, kernel: Kernel) -> list[Tensor]:
        names = []
        for operand in kernel.operands:
            if not isinstance(operand, str):
                kind = Tensor("", (operand.size,), TO_MLIR[operand.dtype]).type
                operand = self.op(f'arith.constant dense<"0x{operand.tobytes().hex()}"> : {kind}', kind).name
            names.append(operand)
        results = [self.tensor(each.shape, each.element) for each in kernel.results]
        signature = f"({listed(kernel.operand_types)}) -> ({listed(x.type for x in results)})"
        callee = f"@{self._library.symbol(kernel)}({listed(names)})"
        self.lines.append(f"{listed(x.name for x in results)} = util.call {callee} : {signature}")
        return results
