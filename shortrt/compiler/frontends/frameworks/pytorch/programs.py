"""A module, an ExportedProgram or a .pt2 file as a source. A file that is in the cache needs no PyTorch."""

import io
import itertools
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shortrt.compiler import contracts
from shortrt.compiler.frontends.sources import Exported, Port, Source
from shortrt.dtypes import BY_NAME, Array
from shortrt.errors import CompileError, require


def from_module(module: Any, args: tuple[Any, ...], named: dict[str, Any], dynamic_shapes: Any) -> "TorchProgram":
    """Each load traces the module, since nothing else shows all that its code and its attributes make of it."""
    from shortrt.compiler.frontends.frameworks.pytorch.exporting import export

    return TorchProgram(export(module, args, named, dynamic_shapes), module)


class TorchProgram(Exported):
    framework = "PyTorch"

    def __init__(self, given: Any, module: Any = None) -> None:
        kind = type(given if module is None else module).__name__
        super().__init__(str(given) if isinstance(given, Path) else "<source>" if isinstance(given, bytes) else kind)
        self._given, self._module = given, module

    @cached_property
    def _program(self) -> Any:
        if not isinstance(self._given, Path | bytes):
            return self._given
        torch, file = require("torch", "torch"), io.BytesIO(self._given) if isinstance(self._given, bytes) else None
        from shortrt.compiler.frontends.frameworks.pytorch.exporting import explained

        try:
            with explained(self.name), file or open(self._given, "rb") as opened:
                zipfile.ZipFile(opened).close()
                opened.seek(0)
                return torch.export.load(opened)
        except CompileError:
            raise CompileError(
                f"{self.name} is not a whole .pt2 file that PyTorch {torch.__version__} can read.\n"
                "Save it again with torch.export.save."
            ) from None

    @cached_property
    def _interface(self) -> Any:
        from shortrt.compiler.frontends.frameworks.pytorch.interface import Interface

        return Interface(self._program)

    @cached_property
    def _functional(self) -> Any:
        from shortrt.compiler.frontends.frameworks.pytorch.converting import functional

        return functional(self._program, self.name)

    @property
    def mutated(self) -> tuple[list[int], list[str]]:
        from shortrt.compiler.frontends.frameworks.pytorch.converting import mutated

        return mutated(self._functional)

    @property
    def structure(self) -> str:
        parts = {name: getattr(self._interface, name) for name in ("names", "arguments", "result")}
        return json.dumps({"version": contracts.VERSION, "framework": self.framework, **parts})

    def identity(self) -> Iterator[Path | bytes | memoryview]:
        if isinstance(self._given, Path | bytes):
            yield self._given
            return
        from shortrt.compiler.frontends.frameworks.pytorch.converting import weights_of
        from shortrt.compiler.frontends.frameworks.pytorch.exporting import to_numpy

        program, interface = self._program, self._interface
        code = [each.code for each in program.graph_module.modules() if hasattr(each, "code")]
        shapes = [(each.dtype, str(each.shape)) for each in interface.tensors]
        facts = code, str(program.graph_signature), shapes, interface.conditions, self.structure
        yield repr((require("torch", "torch").__version__, facts)).encode()
        for name, weight in weights_of(program).items():
            if not hasattr(weight, "is_meta") or weight.is_meta:
                raise CompileError(f"{self.name} has no values for {name!r}.\nLoad its weights first.")
            yield f"{name} {weight.dtype} {weight.shape}".encode()
            yield to_numpy(weight).reshape(-1).view(np.uint8).data

    def conversions(self, shapes: Mapping[str, Sequence[int]]) -> Iterator[Source]:
        require("onnxscript", "torch")
        from shortrt.compiler.frontends.frameworks.pytorch.converting import convert

        if not (path := self.folder / "model.onnx").exists():
            convert(self._functional, self._interface, self.structure, self.name, path)
        yield Source(self.name, "onnx", path)

    def ports(self, shapes: Mapping[str, Sequence[int]]) -> list[Port]:
        from torch.utils import _pytree as pytree

        from shortrt.compiler.frontends.frameworks.pytorch.exporting import to_numpy

        fakes = dict(zip(self._interface.inputs, self._interface.tensors, strict=True))
        examples = [to_numpy(x) for x in pytree.tree_leaves(self._program.example_inputs) if hasattr(x, "detach")]
        formulas = {name: [n if isinstance(n, int) else n.node.expr for n in x.shape] for name, x in fakes.items()}
        pairs = (pair for name in shapes for pair in zip(formulas.get(name, ()), shapes[name], strict=False))
        fixed = {formula: size for formula, size in pairs if not isinstance(formula, int)}

        def axis(formula: Any) -> int | str:
            formula = formula if isinstance(formula, int) else formula.subs(fixed)
            return int(formula) if getattr(formula, "is_number", True) else str(formula)

        return [
            Port(name, BY_NAME[str(x.dtype).removeprefix("torch.")], list(map(axis, formulas[name])), example)
            for (name, x), example in itertools.zip_longest(fakes.items(), examples)
        ]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        import torch
        from torch.utils import _pytree as pytree

        from shortrt.compiler.frontends.frameworks.pytorch.exporting import to_numpy, to_tensor, without_cache
        from shortrt.compiler.frontends.frameworks.pytorch.interface import is_constant

        module, (written, state) = self._program.module() if self._module is None else self._module, self.mutated
        own = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
        copies = {name: own[name].detach().clone() for name in state}
        for _ in range(1 + bool(state)):
            given = iter(tensors := list(map(to_tensor, inputs)))
            leaves = [each.value if is_constant(each) else next(given) for each in self._interface.given]
            args, named = pytree.tree_unflatten(leaves, self._program.call_spec.in_spec)
            # A random module is left unchecked, and must not move the user's generator.
            with torch.no_grad(), without_cache(module), torch.random.fork_rng([]):
                torch.seed()
                results = pytree.tree_leaves(torch.func.functional_call(module, copies, args, named))
        pairs = zip(results, self._interface.returned, strict=True)
        kept = [x if torch.is_tensor(x) else to_tensor(np.array(x)) for x, spec in pairs if not is_constant(spec)]
        return [to_numpy(each).copy() for each in (*kept, *(tensors[at] for at in written))]
