"""Reading a .pt2 file without running any of it.

`torch.export.load` unpickles weights and examples, loads compiled libraries, imports the modules that the file names,
evaluates its formulas and guards as Python, and writes its names into generated code. Here all of that is examined
first or left out, and only then does PyTorch build the graph.
"""

import ast
import io
import json
import operator
import re
import zipfile
from typing import IO, Any

import sympy
import torch
from torch._export.serde import schema, serialize
from torch.export.pt2_archive import PT2ArchiveReader, _package
from torch.utils._sympy import functions

_NAMESPACES = "aten|prims|onnx|onnx_symbolic|quantized_decomposed|torchvision"
_WITH_BODIES = "cond|while_loop|map_impl|scan|associative_scan|invoke_subgraph|wrap_with_(set_grad_enabled|autocast)"
_OPERATOR = re.compile(
    rf"torch\.ops\.({_NAMESPACES})\.(?!(from_file|save|_print)\.)\w+\.\w+"
    rf"|torch\.ops\.higher_order\.({_WITH_BODIES})"
    r"|torch\._functorch\.predispatch\.(_(add|remove)_batch_dim|_vmap_(in|de)crement_nesting|lazy_load_decompositions)"
)
_ARITHMETIC = {f"{each.__module__}.{each.__name__}" for each in (*serialize._SYM_OPS, operator.getitem)}
_FACTORIES = ("dict", "float", "int", "list", "set", "str", "tuple")  # of a defaultdict


class Unsafe(Exception):
    """What a file holds that only running it could read."""


def read_archive(file: IO[bytes]) -> tuple[Any, list[str], Any]:
    """The program, the text of its guards, and its example or None."""
    archive = zipfile.ZipFile(file)
    text, weights, constants, example = _old_parts(archive) if "version" in archive.namelist() else _parts(file)
    facts = json.loads(text)
    _examine(facts)
    saved = serialize._dict_to_dataclass(schema.ExportedProgram, facts)
    guards, saved.guards_code = saved.guards_code, []
    program = serialize.ExportedProgramDeserializer().deserialize(saved, weights, constants)
    for name in program.call_spec.in_spec.child(1).context:
        _require_name(name)
    try:
        return program, guards, _tensors(example)
    except Unsafe:  # it has objects of the user's classes, and the check can make up inputs
        return program, guards, None


def _tensors(pickled: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(pickled), "cpu", weights_only=True) if pickled else {}
    except Exception:  # a damaged pickle raises nearly anything
        raise Unsafe("pickled objects") from None


def _weights(given: Any) -> dict[str, Any]:
    weights = _tensors(given) if isinstance(given, bytes) else given
    if not isinstance(weights, dict) or not all(isinstance(each, torch.Tensor) for each in weights.values()):
        raise Unsafe("weights that are not tensors")
    for name in weights:
        _require_path(name)
    return weights


def _old_parts(archive: zipfile.ZipFile) -> tuple[bytes, dict[str, Any], dict[str, Any], bytes]:
    """As PyTorch wrote them up to 2.7."""
    weights, constants = (_weights(archive.read(f"serialized_{part}.pt")) for part in ("state_dict", "constants"))
    text, example = archive.read("serialized_exported_program.json"), archive.read("serialized_example_inputs.pt")
    return text, weights, constants, example


def _parts(file: IO[bytes]) -> tuple[bytes, dict[str, Any], dict[str, Any], bytes]:
    file.seek(0)
    reader = PT2ArchiveReader(file)
    # Each list is read as PyTorch will read it, so that no name can mean one entry here and another there.
    for listing, prefix in (
        (_package.WEIGHTS_CONFIG_FILENAME_FORMAT.format("model"), ""),
        (_package.CONSTANTS_CONFIG_FILENAME_FORMAT.format("model"), _package.TENSOR_CONSTANT_FILENAME_PREFIX),
    ):
        entries = _package._load_payload_config(reader, listing).config if listing in reader.get_file_names() else {}
        for name, entry in entries.items():
            if entry.use_pickle or not entry.path_name.startswith(prefix):
                raise Unsafe(f"the pickled object {name!r:.60}")
    weights, constants = (
        _weights(load(reader, "model")) for load in (_package._load_state_dict, _package._load_constants)
    )
    text = reader.read_bytes(_package.MODELS_FILENAME_FORMAT.format("model"))
    return text, weights, constants, reader.read_bytes(_package.SAMPLE_INPUTS_FILENAME_FORMAT.format("model"))


def _examine(facts: Any) -> None:
    """Go through the JSON of a program. Notes that nothing needs are dropped, and formulas are spelled anew."""
    for item in facts if isinstance(facts, list) else ():
        _examine(item)
    for key, value in facts.items() if isinstance(facts, dict) else ():
        if key == "metadata" and isinstance(value, dict) and all(isinstance(each, str) for each in value.values()):
            value.clear()
        elif isinstance(value, dict) or value is None:  # also where a tensor is called as one of the fields below is
            _examine(value)
        elif key in ("name", "as_name", "user_input_name", "forward_arg_names"):
            for name in value if isinstance(value, list) else [value] * (value != ""):
                _require_name(name)
        elif key.endswith("_name") or key == "fqn":
            _require_path(value)
        elif key in ("target", "as_operator"):
            if value not in _ARITHMETIC and not _OPERATOR.fullmatch(value):
                raise Unsafe(f"a call of {value!r:.80}")
        elif key == "expr_str":
            facts[key] = _formula(value)
        elif key in ("in_spec", "out_spec"):
            _examine_nesting(json.loads(value))
        else:
            _examine(value)


def _require_name(name: Any) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise Unsafe(f"the name {name!r:.60}")


def _require_path(path: Any) -> None:
    """Generated code has it between quotes."""
    if not isinstance(path, str) or not path.isprintable() or set(path) & set("\"'\\"):
        raise Unsafe(f"the name {path!r:.60}")


def _examine_nesting(facts: Any) -> None:
    """A key that is an enumeration, and the factory of a defaultdict, name a module to import."""
    if isinstance(facts, dict):
        factory = facts.get("default_factory_module", "builtins"), facts.get("default_factory_name", "list")
        if "__enum__" in facts or factory[0] != "builtins" or factory[1] not in _FACTORIES:
            raise Unsafe("a dict that needs a module imported")
        context = facts.get("context")
        if isinstance(context, str) and context.lstrip()[:1] in ("[", "{"):
            _examine_nesting(json.loads(context))
    for item in facts.values() if isinstance(facts, dict) else facts if isinstance(facts, list) else ():
        _examine_nesting(item)


def _is_sympys(name: str) -> bool:
    """SymPy makes an unknown name a symbol or a function, but looks among Python's builtins and its own first."""
    if re.fullmatch(r"[su]\d+|zu?f\d+|int_oo|ExprCondPair|(OpaqueUnaryFn|BitwiseFn)_[a-z_2]+", name):
        return True
    found = getattr(functions, name, None) or getattr(sympy, name, None)
    is_function = isinstance(found, type) and issubclass(found, sympy.Expr | sympy.logic.boolalg.Boolean)
    return is_function or name in ("true", "false", "oo")


def _formula(text: str) -> str:
    def is_plain(node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Name("Symbol" | "Float"), [ast.Constant(str(word))], options):
                # SymPy evaluates text anywhere else.
                return bool(re.fullmatch(r"[a-z]+\d+|[\d.e+-]+", word)) and all(
                    is_plain(each.value) for each in options
                )
            case ast.Call(ast.Name(name), operands, []):
                return _is_sympys(name) and all(map(is_plain, operands))
            case ast.Name(name):
                return _is_sympys(name)
            case ast.Constant(int() | float()):
                return True
            case ast.UnaryOp(_, operand):
                return is_plain(operand)
            case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
                return is_plain(left) and is_plain(right)
        return False

    tree = ast.parse(text, mode="eval").body
    if not is_plain(tree):
        raise Unsafe(f"the formula {text!r:.80}")
    return ast.unparse(tree)
