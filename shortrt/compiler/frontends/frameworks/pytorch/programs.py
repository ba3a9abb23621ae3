"""A module, an ExportedProgram or a .pt2 file as a source. A file that is in the cache needs no PyTorch."""

import contextlib
import io
import itertools
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shortrt.compiler import contracts
from shortrt.compiler.frontends.sources import Exported, Port, Source
from shortrt.dtypes import BY_NAME, Array
from shortrt.errors import CompileError, require


def from_module(module: Any, args: tuple[Any, ...], named: dict[str, Any], dynamic_shapes: Any) -> "TorchProgram":
    """Each load traces the module, since nothing else shows all that its code and its attributes make of it."""
    from shortrt.compiler.frontends.frameworks.pytorch import examples
    from shortrt.compiler.frontends.frameworks.pytorch.exporting import explained, export

    def traced(example: examples.Example) -> TorchProgram:
        trace = export(module, example)
        return TorchProgram(trace.program, module, trace.branching)

    given = examples.example_of(module, args, named, dynamic_shapes)
    if dynamic_shapes is None and examples.is_of_transformers(module):
        with contextlib.suppress(CompileError):
            with explained(type(module).__name__):
                opened = examples.with_any_batch_and_length(module, given)
            program = traced(opened)
            program.fallback = lambda: traced(given)
            program.needed = given.shapes if given.shapes != opened.shapes else None
            return program
    return traced(given)


def _unusual_settings() -> list[str]:
    """Those that choose the types of results. A trace does not show them, but its conversion follows them."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    casts = [f"{kind} {torch.get_autocast_dtype(kind)}" for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return casts + [str(torch.get_default_dtype())] * (torch.get_default_dtype() != torch.float32)


class Archive(NamedTuple):
    """A file's guards and examples are kept apart from its program, since PyTorch would make code of the two."""

    program: Any
    guards: list[str]
    examples: Any


class TorchProgram(Exported):
    framework = "PyTorch"

    def __init__(self, given: Any, module: Any = None, branching: Sequence[str] = ()) -> None:
        """`branching` is the module's code that tests sizes, which decides whether the graph holds for small ones."""
        kind = type(given if module is None else module).__name__
        super().__init__(str(given) if isinstance(given, Path) else "<source>" if isinstance(given, bytes) else kind)
        self._given, self._module, self._branching = given, module, branching
        self.takes_small_sizes = True  # whether a dynamic size may be 1 or 0, which `torch.compile` sees to itself
        self.needed: list[tuple[int, ...]] | None = None  # shapes that it must take, though traced on larger ones

    @cached_property
    def _archive(self) -> Archive:
        if not isinstance(self._given, Path | bytes):
            from shortrt.compiler.frontends.frameworks.pytorch.devices import on_cpu

            program = on_cpu(self._given, self.name)
            return Archive(program, [], program.example_inputs)
        torch, file = require("torch", "torch"), io.BytesIO(self._given) if isinstance(self._given, bytes) else None
        from shortrt.compiler.frontends.frameworks.pytorch.archives import Unsafe, read_archive
        from shortrt.compiler.frontends.frameworks.pytorch.exporting import quietly

        try:
            with quietly(), file or open(self._given, "rb") as opened:
                return Archive(*read_archive(opened))
        except Unsafe as found:
            raise CompileError(
                f"{self.name} holds {found}, and reading that could run code from the file.\n"
                "If you trust the file, give shortrt what torch.export.load returns for it."
            ) from None
        except Exception:  # PyTorch raises nearly anything for a damaged one
            raise CompileError(
                f"{self.name} is not a whole .pt2 file that PyTorch {torch.__version__} can read.\n"
                "Save it again with torch.export.save."
            ) from None

    @property
    def home(self) -> str | None:
        if isinstance(self._given, Path | bytes):
            return None
        from shortrt.compiler.frontends.frameworks.pytorch.devices import gpu_of, uri_of

        return None if (gpu := gpu_of(self._given)) is None else uri_of(gpu)

    def _runner(self, program: Any) -> Any:
        from shortrt.compiler.frontends.frameworks.pytorch.devices import input_devices
        from shortrt.compiler.frontends.frameworks.pytorch.running import Runner

        return Runner(program, *self.mutated, input_devices(self._given) if self.home else None)

    @property
    def _program(self) -> Any:
        return self._archive.program

    @cached_property
    def _interface(self) -> Any:
        from shortrt.compiler.frontends.frameworks.pytorch.interface import Interface

        return Interface(self._program, self._archive.guards)

    @cached_property
    def _examples(self) -> list[Any]:
        """One for each input, or none."""
        from torch.utils import _pytree as pytree

        tensors = [x for x in pytree.tree_leaves(self._archive.examples) if hasattr(x, "detach")]
        found, wanted = ([(x.dtype, x.ndim) for x in each] for each in (tensors, self._interface.tensors))
        return tensors if found == wanted else []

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
        yield from map(str.encode, _unusual_settings())
        if isinstance(self._given, Path | bytes):
            yield self._given
            return
        from shortrt.compiler.frontends.frameworks.pytorch.converting import weights_of
        from shortrt.compiler.frontends.frameworks.pytorch.exporting import code_of
        from shortrt.compiler.frontends.frameworks.pytorch.tensors import to_numpy

        program, interface = self._program, self._interface
        shapes = [(each.dtype, str(each.shape)) for each in interface.tensors]
        facts = code_of(program), str(program.graph_signature), shapes, interface.conditions, self.structure
        sizing = self._branching, self.takes_small_sizes, [[n == 1 for n in shape] for shape in self.needed or ()]
        yield repr((require("torch", "torch").__version__, facts, sizing)).encode()
        for name, weight in weights_of(program).items():
            if not hasattr(weight, "is_meta") or weight.is_meta:
                raise CompileError(f"{self.name} has no values for {name!r}.\nLoad its weights first.")
            yield f"{name} {weight.dtype} {weight.shape}".encode()
            yield to_numpy(weight).reshape(-1).view(np.uint8).data

    def convert(self, shapes: Mapping[str, Sequence[int]]) -> Source:
        require("onnxscript", "torch")
        from shortrt.compiler.frontends.frameworks.pytorch.conditions import holds
        from shortrt.compiler.frontends.frameworks.pytorch.converting import convert
        from shortrt.compiler.frontends.frameworks.pytorch.exporting import quietly
        from shortrt.compiler.frontends.frameworks.pytorch.small_sizes import least_sizes

        if not (path := self.folder / "model.onnx").exists():
            interface, runner = self._interface, self._runner(self._functional)
            with quietly():
                least = (
                    [*least_sizes(runner, self._module, interface, self._examples)] if self.takes_small_sizes else []
                )
            conditions = convert(self._functional, interface, least, self.structure, self.name, path)
            if self.needed and not all(holds(each, self.needed) for each in conditions):
                raise CompileError(f"With open axes, {self.name} does not take its example.\nGive dynamic_shapes={{}}.")
        return Source(self.name, "onnx", path)

    def ports(self, shapes: Mapping[str, Sequence[int]]) -> list[Port]:
        from shortrt.compiler.frontends.frameworks.pytorch.tensors import to_numpy

        fakes = dict(zip(self._interface.inputs, self._interface.tensors, strict=True))
        examples = list(map(to_numpy, self._examples))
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
        """It leaves the module and the random generators as they were."""
        import torch

        from shortrt.compiler.frontends.frameworks.pytorch.interface import is_constant
        from shortrt.compiler.frontends.frameworks.pytorch.tensors import to_numpy, to_tensor

        runner, tensors = self._runner(self._program), list(map(to_tensor, inputs))
        if self._module is None:
            results = runner.traced(torch.fx.Interpreter(self._program.graph_module), tensors)
        else:
            results = runner.eager(self._module, tensors)
        wanted = [not is_constant(spec) for spec in self._interface.returned] + [True] * len(runner.written)
        kept = [x for x, is_wanted in zip(results, wanted, strict=True) if is_wanted]
        return [to_numpy(x).copy() if torch.is_tensor(x) else np.array(x) for x in kept]
