"""The kinds of node that reach the back end. docs/architecture.md says what each of shortrt's own computes."""

from onnx_ir import Node, Value

from shortrt import dtypes
from shortrt.compiler.graph.core import OWN, constant, dtype, kind, operands
from shortrt.kernels.arithmetic import OPERATORS

ELEMENTWISE = {*OPERATORS, "Cast", *(f"{OWN}.{name}" for name in ("Bitcast", "Convert", "Narrow"))}
ALIASES = {f"{OWN}.Reshape", f"{OWN}.View"}
MAPS = {"Concat", "Transpose", *(f"{OWN}.{name}" for name in ("Expand", "Pad", "Remap", "Slice", "Take"))}
SOURCES = {f"{OWN}.Iota", f"{OWN}.Sizes"}
ATTEND = f"{OWN}.Attend"
REDUCTIONS = {f"{OWN}.Reduce", f"{OWN}.Window", ATTEND}
IN_PLACE = {f"{OWN}.Insert", f"{OWN}.Scatter"}  # they write into their first operand
SCAN = f"{OWN}.Scan"
NESTS = ELEMENTWISE | MAPS | SOURCES | REDUCTIONS | IN_PLACE | {SCAN}
KERNEL, REQUIRE, EMPTY, END = (f"{OWN}.{name}" for name in ("Kernel", "Require", "Empty", "Results"))
CONTROL = {"If", "Loop"}
ALL = NESTS | ALIASES | CONTROL | {KERNEL, REQUIRE, EMPTY, END}


def data(node: Node) -> list[Value]:
    """The operands whose elements a node reads, without those that only tell the host a size or a condition."""
    given = operands(node)[node.meta.get("on_host", 0) : len(node.inputs) - len(node.meta.get("symbols", ()))]
    return [value for value in given if value is not None]


def can_fault(node: Node) -> bool:
    """Whether its kernel has to check an index or a divisor."""
    if kind(node) in ("Div", "Mod") and dtypes.kind(dtype(node.outputs[0])) in "iu":
        divisor = constant(operands(node)[1])
        return divisor is None or not divisor.all()
    return bool(node.meta.get("details", {}).get("is_checked"))


def home(value: Value) -> Value:
    """The value in whose memory one lies, if it lies anywhere."""
    while (node := value.producer()) is not None and kind(node) in ALIASES:
        value = operands(node)[0]
    return value
