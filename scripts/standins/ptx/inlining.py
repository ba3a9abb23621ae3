"""Putting functions in the place of their calls. NVIDIA's mathematical library has a few that LLVM leaves apart."""

from collections.abc import Iterator, Mapping, Sequence

from standins.ptx.syntax import Address, Function, Instruction, Label, Operand, Refusal, Variable


def inlined(kernel: Function, functions: Sequence[Function]) -> list[Instruction | Label]:
    callable_ = {function.name: function for function in functions if not function.is_kernel}
    return [*_expand(kernel, "", {}, callable_), Instruction("exit", [], None, 0)]


def _expand(
    function: Function, site: str, passed: Mapping[Variable, Variable], functions: Mapping[str, Function]
) -> Iterator[Instruction | Label]:
    """`site` sets this copy's labels apart. All copies can share registers, as none runs within another."""
    end = f"the end{site}"
    for at, statement in enumerate(function.body):
        if isinstance(statement, Label):
            yield Label(statement.name + site)
            continue
        name = statement.opcode.partition(".")[0]
        if name == "bra":
            yield statement._replace(operands=[f"{statement.operands[0]}{site}"])
        elif name == "ret":
            yield statement._replace(opcode="bra", operands=[end]) if site else statement._replace(opcode="exit")
        elif name == "call":
            yield from _call(statement, f"{site} {at}", functions)
        elif passed:
            yield statement._replace(operands=[_replaced(operand, passed) for operand in statement.operands])
        else:
            yield statement
    yield Label(end)


def _call(call: Instruction, site: str, functions: Mapping[str, Function]) -> Iterator[Instruction | Label]:
    name = next((operand for operand in call.operands if isinstance(operand, str)), "")
    if name not in functions or call.guard:
        raise Refusal(f"line {call.line}: the call of {name or 'a pointer'} is guarded, recursive or to another module")
    callee = functions[name]
    given = [
        each for listed in call.operands if isinstance(listed, list) for each in listed if isinstance(each, Variable)
    ]
    passed = dict(zip(callee.results + callee.parameters, given, strict=True))
    return _expand(callee, site, passed, {other: each for other, each in functions.items() if other != name})


def _replaced(operand: Operand, passed: Mapping[Variable, Variable]) -> Operand:
    if isinstance(operand, Address) and isinstance(operand.base, Variable):
        return operand._replace(base=passed.get(operand.base, operand.base))
    return operand
