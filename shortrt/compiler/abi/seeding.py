"""Giving a graph that draws random numbers its last two inputs from counters, one of which the runtime can set."""

from iree.compiler import ir

from shortrt.compiler import irtools
from shortrt.formats.vmfb.module import SEED

_DEFINITIONS = f"""
util.global private mutable @random_key = 0 : i64
util.global private mutable @random_call = 0 : i64
util.func public @{SEED}(%key: i64) {{
  util.global.store %key, @random_key : i64
  util.return
}}"""


def declare_seed(module: ir.Operation) -> None:
    """For `main` in the torch dialect. The counters are numbers on the host, so advancing them queues no work."""
    function = irtools.exports(module)["main"]
    definitions = ir.Module.parse(_DEFINITIONS)
    for definition in list(definitions.body.operations):
        definition.move_before(function)
    block, first = function.regions[0].blocks[0], next(irtools.children(function))
    here, integer = ir.InsertionPoint(first), ir.IntegerType.get_signless(64)
    for name in ("random_call", "random_key"):
        argument, counter = irtools.arguments(function)[-1], {"global": ir.FlatSymbolRefAttr.get(name)}
        old = ir.Operation.create("util.global.load", [integer], [], counter, ip=here).result
        new = irtools.splice(
            first, "%one = arith.constant 1 : i64\n%result = arith.addi %old, %one : i64", "i64", old=old
        )
        ir.Operation.create("util.global.store", [], [new], counter, ip=here)
        text = f"""%tensor = tensor.from_elements %new : tensor<i64>
            %result = torch_c.from_builtin_tensor %tensor : tensor<i64> -> {argument.type}"""
        argument.replace_all_uses_with(irtools.splice(first, text, str(argument.type), new=new))
        block.erase_argument(len(block.arguments) - 1)
    kind = ir.FunctionType.get([each.type for each in block.arguments], irtools.function_type(function).results)
    function.attributes["function_type"] = ir.TypeAttr.get(kind)
