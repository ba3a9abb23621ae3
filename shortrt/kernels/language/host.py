"""Functions that run on the host and call kernels, for a program that is written from nothing else."""

from collections.abc import Sequence

from shortrt.dtypes import TO_MLIR
from shortrt.kernels.language.kernel import Kernel, Shape, Tensor
from shortrt.kernels.language.streams import Library
from shortrt.kernels.language.values import Code, Index, Value, listed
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

    def require(self, condition: Value, message: str) -> None:
        self.lines.append(f'cf.assert {condition}, "{message}"')

    def size(self, x: Tensor, axis: int) -> Index:
        size = x.shape[axis]
        return self.op(f"tensor.dim {x.name}, {self.lift(axis, 'index')} : {x.type}", "index") if size is None else size

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """One axis may be dynamic, and keeps its size."""
        result, sizes = (
            self.tensor(shape, x.element),
            f"{{{self.size(x, x.shape.index(None))}}}" if None in shape else "",
        )
        self.lines.append(f"{result.name} = flow.tensor.reshape {x.name} : {x.type}{sizes} -> {result.type}{sizes}")
        return result

    def invoke(self, symbol: str, names: Sequence[str], types: Sequence[str], like: Sequence[Tensor]) -> list[Tensor]:
        results = [self.tensor(each.shape, each.element) for each in like]
        signature = f"({listed(types)}) -> ({listed(x.type for x in results)})"
        self.lines.append(f"{listed(x.name for x in results)} = util.call @{symbol}({listed(names)}) : {signature}")
        return results

    def call(self, kernel: Kernel) -> list[Tensor]:
        names = []
        for operand in kernel.operands:
            if not isinstance(operand, str):
                kind = Tensor("", (operand.size,), TO_MLIR[operand.dtype]).type
                operand = self.op(f'arith.constant dense<"0x{operand.tobytes().hex()}"> : {kind}', kind).name
            names.append(operand)
        return self.invoke(self._library.symbol(kernel), names, kernel.operand_types, kernel.results)
