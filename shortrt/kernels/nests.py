"""The kernel that computes a nest of loops, on any machine."""

from functools import cache

from shortrt.kernels.cpu import nests as cpu
from shortrt.kernels.gpu import nests as gpu
from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.primitives.expressions import Nest, Size
from shortrt.kernels.primitives.operands import Operands
from shortrt.kernels.primitives.reductions import reduce
from shortrt.kernels.primitives.scopes import Scope
from shortrt.kernels.targets.machine import Machine


@cache
def nest_kernel(machine: Machine, name: str, nest: Nest) -> tuple[Kernel, dict[str, Size]]:
    """Also gives what each number among its operands stands for. The others are buffers, by their names in the nest."""
    k = Kernel(name, machine, typed=True)
    operands = Operands(k, nest)
    (gpu if machine.gpu else cpu).schedule(Scope(operands, reduce), nest)
    return k, operands.sizes
