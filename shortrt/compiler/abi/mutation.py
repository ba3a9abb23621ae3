"""Turning the extra inputs and results of a pure graph into writes in place and into state."""

from collections.abc import Sequence

from iree.compiler import ir

from shortrt.compiler import irtools
from shortrt.dtypes import TO_MLIR, Array


def declare_writes(module: ir.Operation, written: Sequence[int], state: Sequence[Array]) -> None:
    """For `main` in the torch dialect, whose last results are the new values of those arguments and of the state."""
    function = irtools.exports(module)["main"]
    (end,), arguments, block = irtools.returns(function), irtools.arguments(function), function.regions[0].blocks[0]
    first, results = next(irtools.children(function)), list(end.operands)
    kept, taken = len(results) - len(written) - len(state), len(arguments) - len(state)
    for at, new in zip(written, results[kept:], strict=False):
        argument, pure = arguments[at], arguments[at].type
        argument.set_type(ir.Type.parse(str(pure).replace("vtensor", "tensor", 1)))
        value = irtools.splice(first, f"%result = torch.copy.to_vtensor %x : {pure}", str(pure), x=argument)
        argument.replace_all_uses_except(value, irtools.producer(value))
        text = f"""%same = torch.tensor_static_info_cast %new : {new.type} to {pure}
            torch.overwrite.tensor.contents %same overwrites %x : {pure}, {argument.type}"""
        irtools.splice(end, text, new=new, x=argument)
    for at, (array, argument, new) in enumerate(
        zip(state, arguments[taken:], results[kept + len(written) :], strict=True)
    ):
        element = TO_MLIR[array.dtype].removeprefix("u")
        kind, symbol = (
            f"tensor<{''.join(f'{size}x' for size in array.shape)}{element}>",
            ir.FlatSymbolRefAttr.get(f"state{at}"),
        )
        values = str(array.tolist()).lower() if element == "i1" else f'"0x{array.tobytes().hex()}"'
        holder = ir.Module.parse(f"util.global private mutable {symbol} = dense<{values}> : {kind}")
        holder.body.operations[0].move_before(function)
        pure, at_start, at_end = str(argument.type), ir.InsertionPoint(first), ir.InsertionPoint(end)
        loaded = ir.Operation.create("util.global.load", [ir.Type.parse(kind)], [], {"global": symbol}, ip=at_start)
        text = f"""%same = torch.tensor_static_info_cast %new : {new.type} to {pure}
            %result = torch_c.to_builtin_tensor %same : {pure} -> {kind}"""
        ir.Operation.create(
            "util.global.store", [], [irtools.splice(end, text, kind, new=new)], {"global": symbol}, ip=at_end
        )
        text = f"%result = torch_c.from_builtin_tensor %x : {kind} -> {pure}"
        argument.replace_all_uses_with(irtools.splice(first, text, pure, x=loaded.result))
    ir.Operation.create("func.return", [], results[:kept], ip=ir.InsertionPoint(end))
    end.erase()
    for at in reversed(range(taken, len(arguments))):
        block.erase_argument(at)
    types = ([each.type for each in side] for side in (block.arguments, results[:kept]))
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
