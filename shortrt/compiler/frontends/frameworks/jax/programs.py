"""A jitted function, its export or that export's bytes as a source."""

import dataclasses
import inspect
import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shortrt.compiler import contracts
from shortrt.compiler.failures import ELSEWHERE, foreign_call
from shortrt.compiler.frontends.sources import Exported, Port, Source
from shortrt.dtypes import Array, DType
from shortrt.errors import ArgumentError, CompileError, require

# For a platform that it does not know, JAX spells out what it would otherwise leave to LAPACK or to a GPU's libraries.
_PLATFORM = "iree"
_SYMBOL = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")  # in the formula of a size


def _exporter(function: Any, platform: str) -> Any:
    export = require("jax", "jax").export
    from shortrt.compiler.frontends.frameworks.jax.fourier import LOWERING_RULES, SYMBOLIC_FOURIER

    allowed = [export.DisabledSafetyCheck.custom_call(SYMBOLIC_FOURIER)]
    return export.export(
        function, platforms=[platform], disabled_checks=allowed, _override_lowering_rules=LOWERING_RULES
    )


def from_function(function: Any, args: tuple[Any, ...], named: dict[str, Any]) -> "JaxProgram":
    name = getattr(function, "__name__", "the function")
    try:
        export = _exporter(function, _PLATFORM)(*args, **named)
    except Exception as error:  # it runs the user's code, which may raise anything
        if lacking := re.search(r"rule for primitive '(\w+)' not found", str(error)):
            raise CompileError(f"{name} needs {lacking[1]!r}, which is not supported.\n{ELSEWHERE}") from None
        reason = f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
        raise CompileError(f"JAX cannot export {name} ({reason}).\nCheck that it runs on the example.") from None
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names = [*names, *(f"input{at}" for at in range(len(names), len(args)))][: len(args)]
    given, options = dict(zip(names, args, strict=True)) | named, getattr(function, "_jit_info", None)
    fixed = [names[at] for at in getattr(options, "static_argnums", ()) if -len(names) <= at < len(names)]
    fixed += [name for name in getattr(options, "static_argnames", ()) if name in named]
    return JaxProgram(export, function, names, {name: given[name] for name in fixed})


class JaxProgram(Exported):
    framework = "JAX"

    def __init__(
        self, given: Any, function: Any = None, names: Sequence[str] = (), fixed: Mapping[str, Any] = {}
    ) -> None:
        """`names` are those of a function's arguments that go by position, and `fixed` has its static ones."""
        super().__init__(str(given) if isinstance(given, Path) else getattr(given, "fun_name", "<source>"))
        self._given, self._function, self._names, self._fixed = given, function, list(names), fixed

    @cached_property
    def _export(self) -> Any:
        if not isinstance(self._given, Path | bytes):
            return self._given
        jax, _ = require("jax", "jax"), require("flatbuffers", "jax")
        try:
            return jax.export.deserialize(
                bytearray(self._given.read_bytes() if isinstance(self._given, Path) else self._given)
            )
        except Exception as error:  # a damaged buffer raises nearly anything
            raise CompileError(f"JAX cannot read {self.name} ({str(error)[:200]}).\nSerialize it again.") from None

    @cached_property
    def _module(self) -> Any:
        return _parse(self._export.mlir_module())

    @cached_property
    def _arguments(self) -> dict[str, contracts.Tree]:
        ordered, named = self._export.in_tree.children()
        trees, names = list(map(_tree, ordered.children())), self._names
        if self._function is None:  # an export has its names only as locations, such as params['w']
            functions = {op.attributes["sym_name"].value: op for op in self._module.body.operations}
            given = functions.get("_wrapped_jax_export_main", functions["main"]).regions[0].blocks[0].arguments
            places = [re.findall(r'^loc\("(\w+)', str(each.location)) for each in given]
            found = dict(zip(self._export.module_kept_var_idx[::-1], places[::-1], strict=False))
            ends = np.cumsum([0, *(each.num_leaves for each in ordered.children())])
            known = [[n for at in range(*span) for n in found.get(at, ())] for span in itertools.pairwise(ends)]
            names = [each[0] if each else f"input{at}" for at, each in enumerate(known)]
            names = names if len(set(names)) == len(names) else [f"input{at}" for at in range(len(names))]
        traced = iter(trees)
        fixed = {
            n: ["constant", v if isinstance(v, int | float | str | None) else repr(v)] for n, v in self._fixed.items()
        }
        arguments = {name: fixed.get(name) or next(traced) for name in names}
        return arguments | dict(zip(named.node_data()[1], map(_tree, named.children()), strict=True)) | fixed

    @property
    def _inputs(self) -> list[str]:
        return [path for name, tree in self._arguments.items() for path in contracts.leaf_names(tree, name)]

    @property
    def structure(self) -> str:
        parts = {"names": list(self._arguments), "arguments": list(self._arguments.values())}
        return json.dumps({"version": contracts.VERSION, **parts, "result": _tree(self._export.out_tree)})

    def identity(self) -> Iterator[Path | bytes | memoryview]:
        if isinstance(self._given, Path | bytes):
            yield self._given
        else:  # without locations, which depend on who calls
            self._module.operation.print(file=(text := io.BytesIO()), binary=True, enable_debug_info=False)
            yield from (
                text.getbuffer(),
                repr((self.structure, self._export.in_avals, self._export.module_kept_var_idx)).encode(),
            )

    def convert(self, shapes: Mapping[str, Sequence[int]]) -> Source:
        onnx, export = require("onnx", "jax"), self._export
        from shortrt.compiler.frontends.frameworks.jax.translating import translate
        from shortrt.compiler.frontends.frameworks.jax.writer import ForeignCall, NeedsFixedShapes, Untranslatable

        if export.nr_devices > 1 or export.ordered_effects or export.unordered_effects:
            raise CompileError(f"{self.name} is for several devices, or has effects.\nExport it without them.")
        inputs = [(name, *_stored(aval)) for name, aval in zip(self._inputs, export.in_avals, strict=True)]
        contract = contracts.Contract(self.structure, contracts.result_names(_tree(export.out_tree)))
        sizes = self._shapes(shapes)
        module, kept, platform = self._module, export.module_kept_var_idx, self._platform
        if shapes and all(isinstance(size, int) for shape in sizes for size in shape):
            module, kept, platform = self._specialised(sizes), range(len(inputs)), None
        try:
            model = translate(module, inputs, kept, platform)
        except NeedsFixedShapes as lacking:
            raise CompileError(
                f"{self.name} needs {lacking}, which is not supported with symbolic shapes.\nFix them with shapes=."
            ) from None
        except ForeignCall as lacking:
            raise foreign_call(self.name, str(lacking)) from None
        except Untranslatable as lacking:
            raise CompileError(f"{self.name} needs {lacking}, which is not supported.\n{ELSEWHERE}") from None
        model.metadata_props.add(key=contracts.KEY, value=json.dumps(contract))
        (self.folder / "weights").unlink(missing_ok=True)
        onnx.save(model, path := self.folder / "model.onnx", save_as_external_data=True, location="weights")
        return Source(self.name, "onnx", path)

    @property
    def _platform(self) -> int | None:
        """The place among several platforms of the one whose branches are taken. JAX does the same on a CPU."""
        platforms = self._export.platforms
        return None if len(platforms) == 1 else platforms.index("cpu") if "cpu" in platforms else 0

    @cached_property
    def _call(self) -> Any:
        """The export as a function that JAX runs here, whichever platforms it is for."""
        anywhere = require("jax", "jax").export.DisabledSafetyCheck.platform()
        return dataclasses.replace(self._export, disabled_safety_checks=(anywhere,)).call

    def _shapes(self, shapes: Mapping[str, Sequence[int]]) -> list[Sequence[int | str]]:
        """Those of the inputs, with the symbols that `shapes` fixes put in."""
        declared = dict(zip(self._inputs, (_stored(aval)[0] for aval in self._export.in_avals), strict=True))
        known: dict[str, int] = {}
        for name, shape in shapes.items():
            if name not in declared or len(shape) != len(declared[name]):
                listed = ", ".join(f"{name!r} {shape}" for name, shape in declared.items())
                raise ArgumentError(
                    f"shapes: {self.name} has no input {name!r} of that rank.\nIts inputs are {listed}."
                )
            known |= {n: size for n, size in zip(declared[name], shape, strict=True) if str(n).isidentifier()}  # type: ignore[misc]

        def put_in(size: int | str) -> int | str:
            text = _SYMBOL.sub(lambda name: str(known.get(name[0], name[0])), str(size))
            (found,) = require("jax", "jax").export.symbolic_shape(text)
            return found if isinstance(found, int) else size

        return [shapes.get(name) or list(map(put_in, shape)) for name, shape in declared.items()]

    def _specialised(self, sizes: Sequence[Sequence[int | str]]) -> Any:
        """The module for these fixed shapes, with all its arguments."""
        import jax
        from jax.extend import mlir

        export = self._export
        specs = [jax.ShapeDtypeStruct(s[: a.ndim], a.dtype) for s, a in zip(sizes, export.in_avals, strict=True)]
        args, named = export.in_tree.unflatten(specs)
        try:
            platform = export.platforms[self._platform or 0]
            again = _exporter(jax.jit(export.call, keep_unused=True), platform)(*args, **named)
            _parse(again.mlir_module()).operation.write_bytecode(data := io.BytesIO())
            return _parse(mlir.refine_polymorphic_shapes(data.getvalue()))
        except (ValueError, TypeError, RuntimeError) as error:
            raise ArgumentError(f"shapes: {self.name} cannot take these.\n{str(error).splitlines()[0][:400]}") from None

    def ports(self, shapes: Mapping[str, Sequence[int]]) -> list[Port]:
        described = zip(self._inputs, self._export.in_avals, self._shapes(shapes), strict=True)
        return [Port(name, _stored(aval)[1], axes) for name, aval, axes in described]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        import jax

        pairs = zip(inputs, self._export.in_avals, strict=True)
        leaves = [jax.random.wrap_key_data(x, impl=a.dtype._impl) if _is_key(a) else x for x, a in pairs]
        args, named = self._export.in_tree.unflatten(leaves)
        with jax.default_matmul_precision("highest"):
            if self._function is None:
                results = self._call(*args, **named)
            else:
                traced = iter(args)
                ordered = [self._fixed[name] if name in self._fixed else next(traced) for name in self._names]
                results = self._function(
                    *ordered, **named, **{k: v for k, v in self._fixed.items() if k not in self._names}
                )
        return [np.asarray(jax.random.key_data(x) if _is_key(x) else x) for x in jax.tree.leaves(results)]


def _is_key(value: Any) -> bool:
    return str(value.dtype).startswith("key<")


def _stored(aval: Any) -> tuple[list[int | str], DType]:
    """An input's shape, with formulas as text, and its type. A random key is the numbers that it holds."""
    shape: list[int | str] = [size if isinstance(size, int) else str(size) for size in aval.shape]
    return (
        ([*shape, *aval.dtype._impl.key_shape], np.dtype(np.uint32)) if _is_key(aval) else (shape, np.dtype(aval.dtype))
    )


def _parse(module: str | bytes) -> Any:
    from jax.extend.mlir import ir
    from jax.interpreters import mlir

    return ir.Module.parse(module, mlir.make_ir_context())


def _tree(definition: Any) -> contracts.Tree:
    if (node := definition.node_data()) is None:
        return ["leaf"]
    (kind, keys), parts = node, list(map(_tree, definition.children()))
    if kind is type(None):
        return ["constant", None]
    if issubclass(kind, tuple | list):
        return (
            ["namedtuple", list(kind._fields), parts]
            if hasattr(kind, "_fields")
            else ["list" if kind is list else "tuple", parts]
        )
    if kind is dict and all(isinstance(key, str | int) for key in keys):
        return ["dict", list(keys), parts]
    return ["opaque", definition.num_leaves]
