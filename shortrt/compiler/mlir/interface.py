"""What a source declares about its exported functions, read before the compiler lowers it away."""

import re
from dataclasses import dataclass

from iree.compiler import ir

from shortrt.compiler import irtools
from shortrt.errors import ArgumentError

_TORCH_TENSOR = re.compile(r"!torch\.v?tensor<\[(.*)\],(.*)>")


@dataclass
class Value:
    """An argument or a result. `type` is spelled as MLIR's builtin types are."""

    name: str | None
    type: str
    written: bool = False  # An argument that the source declares it writes.
    aliases: int | None = None  # The argument that is this result's memory.

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("tensor<")

    @property
    def is_reference(self) -> bool:
        """A raw buffer, a list or the like."""
        return self.type.startswith("!")


@dataclass
class Interface:
    """One exported function."""

    inputs: list[Value]
    outputs: list[Value]


def read_source(module: ir.Operation, text: bytes, source_name: str) -> dict[str, Interface]:
    """The interfaces of a freshly parsed module. An argument without `iree.abi.name` is called as `text` calls it."""
    interfaces = {}
    lines = text.split(b"\n")
    for name, function in irtools.exports(module).items():
        kinds = irtools.function_type(function)
        inputs = [Value(_given_name(function, "arg_attrs", i), _spell(t)) for i, t in enumerate(kinds.inputs)]
        outputs = [Value(_given_name(function, "res_attrs", i), _spell(t)) for i, t in enumerate(kinds.results)]
        for value, argument in zip(inputs, irtools.arguments(function), strict=True):
            written_as = _name_in_text(argument.location, lines, source_name)
            if value.name is None and all(other.name != written_as for other in inputs):
                value.name = written_as
        interfaces[name] = Interface(inputs, outputs)
    return interfaces


def fix_shapes(module: ir.Operation, interfaces: dict[str, Interface], shapes: dict[str, tuple[int, ...]]) -> None:
    """Give the inputs named in `shapes` static types, in every function that has one of that name."""
    known: dict[str, None] = {}
    for (name, interface), function in zip(interfaces.items(), irtools.exports(module).values(), strict=True):
        for index, value in enumerate(interface.inputs):
            key = value.name or f"input{index}"
            if value.is_tensor:
                known[key] = None
                if key in shapes:
                    _fix_shape(module, function, index, value, shapes[key], f"{name}(): input {key!r}")
    if unknown := [name for name in shapes if name not in known]:
        raise ArgumentError(
            f"shapes names the input {unknown[0]!r}, but the program has no such tensor.\n"
            f"Its tensor inputs are: {', '.join(known) or 'none'}."
        )


def read_lowered(module: ir.Operation, declared: dict[str, Interface]) -> dict[str, Interface]:
    """Complete the interfaces from the module as input conversion leaves it, which flags may have narrowed."""
    interfaces = {}
    exports = irtools.exports(module)
    for name, function in exports.items():
        if f"{name}$async" in exports:
            continue
        kinds = irtools.function_type(function)
        count = len(kinds.inputs) - 2 * is_fenced(function)
        source = declared.get(name) or declared.get(name.removesuffix("$async")) or Interface([], [])
        if name.endswith("$async") and name not in declared:
            _cross_as_computed(function)
        inputs = _lowered(function, "arg_attrs", list(kinds.inputs)[:count], source.inputs)
        outputs = _lowered(function, "res_attrs", list(kinds.results), source.outputs)
        _make_ties_binding(function, inputs)
        for index, (value, argument) in enumerate(zip(inputs, irtools.arguments(function), strict=False)):
            result = irtools.value_of(irtools.attributes_at(function, "arg_attrs", index), "iree.abi.output")
            value.written = result is not None or _is_storage(argument)
            if result is not None and result < len(outputs):
                outputs[result].aliases = index
        interfaces[name] = Interface(inputs, outputs)
    return interfaces


def choose_calling_models(module: ir.Operation) -> None:
    """Take the fences from functions that return tensors and something else, which IREE cannot wrap in fences."""
    for function in irtools.functions(module).values():
        kinds = {isinstance(kind, ir.RankedTensorType) for kind in irtools.function_type(function).results}
        if len(kinds) == 2 and "iree.abi.model" not in function.attributes:
            function.attributes["iree.abi.model"] = ir.StringAttr.get("sync")


def is_fenced(function: ir.Operation) -> bool:
    """Whether a function's last two arguments are the wait and signal fences of the calling model."""
    models = [irtools.value_of(each, "iree.abi.model") for each in (function.attributes, irtools.reflection(function))]
    last = [str(kind) for kind in list(irtools.function_type(function).inputs)[-2:]]
    return "coarse-fences" in models and last == ["!hal.fence"] * 2


def _spell(kind: ir.Type) -> str:
    if match := _TORCH_TENSOR.fullmatch(str(kind)):
        return "tensor<" + "".join(f"{size}x" for size in match[1].split(",") if size) + f"{match[2]}>"
    if isinstance(kind, ir.RankedTensorType):  # Without its encoding.
        return str(ir.RankedTensorType.get(kind.shape, kind.element_type))
    return str(kind)


def _given_name(function: ir.Operation, group: str, index: int) -> str | None:
    name = irtools.value_of(irtools.attributes_at(function, group, index), "iree.abi.name")
    return name if isinstance(name, str) else None


def _name_in_text(location: ir.Location, lines: list[bytes], source_name: str) -> str | None:
    """`image` for an argument written `%image`; None for the `%arg0` and `%0` that tools write."""
    if not isinstance(location, ir.FileLineColLoc) or location.filename != source_name:
        return None
    line = b"".join(lines[location.start_line - 1 : location.start_line])
    match = re.match(rb"%(?!arg\d+\b)([A-Za-z_]\w*)\s*:", line[location.start_col - 1 :])
    return match[1].decode() if match else None


def _lowered(function: ir.Operation, group: str, kinds: list[ir.Type], declared: list[Value]) -> list[Value]:
    values = []
    for index, kind in enumerate(kinds):
        attributes = irtools.attributes_at(function, group, index)
        # StableHLO's unsigned types are signless by now, with the original kept here.
        value = Value(None, _spell(irtools.value_of(attributes, "iree.abi.encoding") or kind))
        if len(declared) in (len(kinds), len(kinds) + 2 * is_fenced(function)):
            value.name = declared[index].name
            if declared[index].is_tensor:
                value.type = _reconcile(declared[index].type, value.type, _crossing(function, group, index))
        values.append(value)
    return values


def _crossing(function: ir.Operation, group: str, index: int) -> str | None:
    """The type of the tensor in a buffer view, for torch functions, which are down to buffer views already."""
    if group == "arg_attrs":
        ops = irtools.users(irtools.arguments(function)[index])
        return next((_spell(op.results[0].type) for op in ops if op.name == "hal.tensor.import"), None)
    producers = [irtools.producer(end.operands[index]) for end in irtools.returns(function)]
    return next((_spell(op.operands[0].type) for op in producers if op and op.name == "hal.tensor.export"), None)


def _cross_as_computed(function: ir.Operation) -> None:
    """A flag that narrows a torch function leaves its buffer views of the old type, whose bytes it would misread."""
    for op in irtools.children(function):
        if op.name == "hal.tensor.import":
            op.attributes["target_encoding"] = ir.TypeAttr.get(op.results[0].type)
        elif op.name == "hal.tensor.export":
            op.attributes["source_encoding"] = ir.TypeAttr.get(op.operands[0].type)


def _reconcile(declared: str, lowered: str, crossing: str | None) -> str:
    """The declared type, which has the signs, unless lowering changed more than those."""
    actual = lowered if lowered.startswith("tensor<") else crossing or declared
    same = re.sub(r"[su]i(?=\d)", "i", _element(declared)) == re.sub(r"[su]i(?=\d)", "i", _element(actual))
    return declared if same and "*" not in declared else actual


def _element(kind: str) -> str:
    return re.sub(r"^tensor<([\d?*]+x)*", "", kind)


def _make_ties_binding(function: ir.Operation, inputs: list[Value]) -> None:
    """Locked `-> %argument`, which merely allows IREE to work in place, into `iree.abi.output`, which obliges it."""
    if "tied_operands" in function.attributes and "iree.abi.stub" not in function.attributes:
        for result, tie in enumerate(function.attributes["tied_operands"]):
            if tie.value >= 0 and inputs[tie.value].is_tensor:
                position = ir.IntegerAttr.get(ir.IndexType.get(), result)
                irtools.set_attribute_at(function, tie.value, "iree.abi.output", position)
        del function.attributes["tied_operands"]


def _is_storage(value: ir.Value) -> bool:
    """Whether the source places a tensor in this value's memory."""
    return any(
        (op.name == "hal.tensor.alias" and op.operands[0] != value)
        or (op.name in ("hal.tensor.export", "hal.buffer_view.buffer") and _is_storage(op.results[0]))
        for op in irtools.users(value)
    )


def _fix_shape(
    module: ir.Operation, function: ir.Operation, index: int, value: Value, shape: tuple[int, ...], label: str
) -> None:
    sizes = re.findall(r"([\d?*]+)x", value.type.removesuffix(_element(value.type)))
    fits = len(sizes) == len(shape) and all(old in ("?", str(new)) for old, new in zip(sizes, shape, strict=True))
    if not fits and sizes != ["*"]:
        raise ArgumentError(
            f"{label} is declared {value.type}, but shapes gives it {shape}.\n"
            "Give every axis, and change only those that are dynamic."
        )
    fixed = "tensor<" + "".join(f"{size}x" for size in shape) + _element(value.type)
    if fixed == value.type:
        return
    argument = irtools.arguments(function)[index]
    old = argument.type
    in_place = "iree.abi.output" in irtools.attributes_at(function, "arg_attrs", index)
    if in_place or str(old).startswith("!torch.tensor"):
        raise ArgumentError(f"{label} is written in place, so shapes cannot fix it.\nFix its shape in the source.")
    calls = [op for op in irtools.descendants(module) if op.name in ("func.call", "util.call")]
    if any(op.attributes["callee"].value == irtools.symbol(function) for op in calls):
        raise ArgumentError(f"{label} cannot be fixed, as the program calls that function too.\nFix it in the source.")
    torch = _TORCH_TENSOR.fullmatch(str(old))
    new = ir.Type.parse(f"!torch.vtensor<[{','.join(map(str, shape))}],{torch[2]}>" if torch else fixed)
    # The body keeps its dynamic types, and the compiler carries the sizes through it from this cast.
    argument.set_type(new)
    text = f"%result = {'torch.tensor_static_info_cast' if torch else 'tensor.cast'} %fixed : {new} to {old}"
    if "ui" in fixed and any(op.name.startswith("stablehlo.") for op in irtools.descendants(function)):
        text = f"%result = stablehlo.convert %fixed : ({new}) -> {old}"  # Its lowering takes no unsigned tensor.cast.
    cast = irtools.splice(next(irtools.children(function)), text, str(old), fixed=argument)
    argument.replace_all_uses_except(cast, irtools.producer(cast))
    inputs = [each.type for each in irtools.arguments(function)]
    signature = ir.FunctionType.get(inputs, irtools.function_type(function).results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    value.type = fixed
