"""A module as C: a function for each form of instruction, and a table for each kernel."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from standins.ptx.inlining import inlined
from standins.ptx.instructions import step_for
from standins.ptx.memory import without_unread_results
from standins.ptx.places import PARAMETER_BYTES, Slots, lay_out
from standins.ptx.steps import Constant, Step
from standins.ptx.syntax import Function, Label, Refusal, Variable

_MOST_PARAMETERS, _MOST_STATIC_SHARED_BYTES = 128, 48 << 10
_SIGNATURE = '__attribute__((visibility("hidden"))) void {}(Warp *warp, const Instruction *instruction)'


class Translation(NamedTuple):
    tables: str
    functions: dict[str, str]  # the source of each, by a name that is a digest of it


@functools.cache
def _name_of(body: str) -> str:
    return f"run_{hashlib.sha256(body.encode()).hexdigest()[:16]}"


def translate(module: Sequence[Function]) -> Translation:
    bodies: set[str] = set()
    kernels = [_kernel(at, each, module, bodies) for at, each in enumerate(module) if each.is_kernel]
    heads = {body: _SIGNATURE.format(_name_of(body)) for body in sorted(bodies)}
    tables = [
        '#include "machine/machine.h"',
        *(f"{head};" for head in heads.values()),
        *(definitions for definitions, _ in kernels),
        f"const Kernel kernels[] = {{{''.join(f'{entry}, ' for _, entry in kernels)}{{0}}}};",
    ]
    functions = {
        _name_of(body): f'#include "machine/numbers.h"\n{head} {{\n{body}\n}}\n' for body, head in heads.items()
    }
    return Translation("\n".join(tables), functions)


def _steps(kernel: Function, module: Sequence[Function]) -> tuple[list[Step], dict[str, int]]:
    """With the place of each label."""
    steps, labels = list[Step](), {}
    for statement in without_unread_results(inlined(kernel, module)):
        if isinstance(statement, Label):
            labels[statement.name] = len(steps)
        else:
            steps.append(step_for(statement))
    return steps, labels


def _kernel(number: int, kernel: Function, module: Sequence[Function], bodies: set[str]) -> tuple[str, str]:
    """Its tables, and the `Kernel` that points to them. The functions that it needs are added to `bodies`."""
    if len(kernel.parameters) > _MOST_PARAMETERS or any(each.size > PARAMETER_BYTES for each in kernel.parameters):
        raise Refusal(f"{kernel.name} has too many parameters, or one that is no number")
    steps, labels = _steps(kernel, module)
    slots = Slots(steps, set(labels.values()))
    named = [*(step.base for step in steps), *(constant.value for constant in slots.constants())]
    (shared, shared_bytes), (local, local_bytes), (own, own_bytes) = (
        lay_out(each for each in named if isinstance(each, Variable) and each.space == space)
        for space in ("shared", "local", "global")
    )
    if shared_bytes > _MOST_STATIC_SHARED_BYTES:
        raise Refusal(f"{kernel.name} declares over {_MOST_STATIC_SHARED_BYTES} bytes of shared memory")
    addresses = {
        **{variable: str(offset) for variable, offset in (shared | local).items()},
        **{variable: f"MODULE_WINDOW + {offset}" for variable, offset in own.items()},
        **{variable: str(at * PARAMETER_BYTES) for at, variable in enumerate(kernel.parameters)},
    }
    code = [_row(step, slots, labels, addresses, bodies) for step in steps]
    constants = [_constant(constant, slots, addresses) for constant in slots.constants()]
    data = [f"[{offset + at}] = {byte}" for variable, offset in own.items() for at, byte in enumerate(variable.data)]
    sizes = [str(parameter.size) for parameter in kernel.parameters]
    definitions = [
        _array(f"const Instruction code{number}[]", code),
        _array(f"const Constant constants{number}[]", [*constants, "{NO_SLOT}"]),
        _array(f"const int sizes{number}[]", [*sizes, "0"]),
        _array(f"_Alignas(16) char data{number}[{own_bytes + 1}]", data or ["0"]),
    ]
    entry = (
        f'{{"{kernel.name}", code{number}, constants{number}, sizes{number}, FIRST_FREE_SLOT + {slots.count}, '
        f"{shared_bytes}, {local_bytes}, {kernel.most_threads}, data{number}, {own_bytes}}}"
    )
    return "\n".join(definitions), entry


def _array(declaration: str, rows: Sequence[str]) -> str:
    return f"static {declaration} = {{\n" + ",\n".join(rows) + "\n};"


def _constant(constant: Constant, slots: Slots, addresses: Mapping[Variable, str]) -> str:
    bits = addresses[constant.value] if isinstance(constant.value, Variable) else hex(constant.value)
    return f"{{{slots[constant]}, {int(constant.bits == 64)}, {bits}}}"


def _row(
    step: Step, slots: Slots, labels: Mapping[str, int], addresses: Mapping[Variable, str], bodies: set[str]
) -> str:
    """An `Instruction`."""
    function, offset = "NULL", str(step.offset)
    if step.kind in ("PLAIN", "COLLECTIVE"):
        bodies.add(body := step.body())
        function = _name_of(body)
    if step.base:
        offset += f" + {addresses[step.base]}"
    if step.target:
        offset = str(labels[step.target])
    guard = step.instruction.guard
    guarded = f"{slots[guard]}, {int(bool(guard and guard.is_negated))}"
    operands = ", ".join(slots[held] for held in step.held) or "0"
    fields = [step.kind, function, str(step.instruction.line), guarded, slots[step.members], offset, f"{{{operands}}}"]
    return f"{{{', '.join(fields)}}}"
