"""shortrt's operator Running in ONNX's own, so that ONNX Runtime can compute a framework's graph."""

import onnx
from onnx import FunctionProto, ModelProto

from shortrt.compiler import contracts
from shortrt.compiler.frontends.onnx.reading import all_nodes

# By operator: what its total starts from, given the `first` elements, and the step from `total` and `x` to `next`.
_SCANS = {
    "Max": ("start = Identity(first)", "next = Max(total, x)"),
    "Min": ("start = Identity(first)", "next = Min(total, x)"),
    "Mul": ("one = Constant<value_int = 1>() like = CastLike(one, first) start = Expand(like, shape)",
            "next = Mul(total, x)"),
    "LogAddExp": ("like = CastLike(zero, first) least = Log(like) start = Expand(least, shape)",
                  "top = Max(total, x) gap = Sub(total, x) size = Abs(gap) less = Neg(size) rest = Softplus(less) "
                  "sum = Add(top, rest) is_infinite = IsNaN(gap) next = Where(is_infinite, top, sum)"),
}  # fmt: skip


def _function(name: str, operator: str, axis: int, opset: int) -> FunctionProto:
    start, step = _SCANS[operator]
    return onnx.parser.parse_function(f"""
        <domain: "{contracts.DOMAIN}", opset_import: ["" : {opset}]>
        {name} (given) => (y) {{
            zero = Constant<value_int = 0>()
            first = Gather<axis = {axis}>(given, zero)
            shape = Shape(first)
            {start}
            last, y = Scan<
                num_scan_inputs = 1, scan_input_axes = [{axis}], scan_output_axes = [{axis}],
                body = step (total, x) => (next, copy) {{ {step} copy = Identity(next) }}
            >(start, given)
        }}""")


def define_running(model: ModelProto) -> None:
    """Make each such node the call of a function of the model."""
    opset = next((each.version for each in model.opset_import if not each.domain), 0)
    for node in all_nodes(model):
        if (node.domain, node.op_type) == (contracts.DOMAIN, "Running"):
            options = {each.name: each for each in node.attribute}
            node.op_type = f"Running{len(model.functions)}"
            model.functions.append(_function(node.op_type, options["operator"].s.decode(), options["axis"].i, opset))
            node.ClearField("attribute")
