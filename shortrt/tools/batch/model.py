"""The program of a run: what identifies it, and how any device or node loads it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shortrt.compiler.frontends.frameworks import recognise
from shortrt.compiler.frontends.onnx.external import source_files
from shortrt.compiler.frontends.onnx.inputs import graph_inputs
from shortrt.compiler.frontends.sources import open_source
from shortrt.errors import ArgumentError
from shortrt.execution.parameters import Parameters, StrPath, normalise
from shortrt.execution.program import Program, main_functions
from shortrt.execution.signature import Signature, Value
from shortrt.hal.device import Device
from shortrt.loading import Shapes, is_compiled, load
from shortrt.tools.batch.hashing import Tracked, hash_array, hash_files


class Model:
    """The arguments of `load()`, by absolute paths, and the hashes of what they name."""

    def __init__(
        self,
        path: StrPath | Sequence[StrPath],
        function: str | None,
        parameters: Parameters | None,
        flags: Iterable[str],
        shapes: Shapes | None,
        check: bool = True,
    ) -> None:
        paths = path if isinstance(path, list | tuple) and path else [path]
        if not all(isinstance(each, str | os.PathLike) for each in paths):
            raise ArgumentError(f"batch() takes the path of a .vmfb, MLIR or ONNX file, but got {type(path).__name__}.")
        self._paths = [Path(each).absolute() for each in paths]  # type: ignore[arg-type]
        self._function = function
        self._flags = flags if isinstance(flags, str) else list(flags)  # load() words the error for a string
        self.shapes = shapes
        self._checks = check

        self._code = [Tracked(each) for each in self._paths]
        sources = [each for each in self._paths if not is_compiled(each) and recognise(each) is each]
        self._onnx = [each for each in sources if open_source(each).form == "onnx"]
        self._code += [Tracked(data) for each in self._onnx for data in source_files(each)[1:]]
        self._parameters: Any = {}
        self._weights: list[tuple[str | None, Tracked]] = []
        self._arrays: list[dict[str, Any]] = []
        for scope, source in normalise(parameters).items():
            if isinstance(source, list):
                self._parameters[scope] = source
                self._weights += [(scope, Tracked(each)) for each in source]
            else:
                assert isinstance(parameters, Mapping)
                self._parameters[scope] = parameters.get(scope, parameters)  # type: ignore[arg-type]
                self._arrays += [
                    {"scope": scope or "", "key": key, "sha256": hash_array(source[key].data)} for key in sorted(source)
                ]
        self._files = [*self._code, *(file for _, file in self._weights)]
        hash_files(self._files)

    def declared_signature(self) -> Signature | None:
        """The inputs of an ONNX model that leaves sizes open, which are known before it is compiled."""
        inputs = graph_inputs(self._paths[-1]) if self._paths[-1] in self._onnx else {}
        if all(shape is not None and None not in shape for shape in inputs.values()):
            return None
        values = tuple(Value(name, "tensor", None, shape) for name, shape in inputs.items())
        return Signature(self._function or "main", values, (), fenced=False)

    def load(self, device: Device) -> tuple[Program, str]:
        """The program on `device`, and the name of the function to run."""
        self._check()
        program = load(
            self._paths, device, parameters=self._parameters, flags=self._flags, shapes=self.shapes, check=self._checks
        )
        self._check()
        if self._function:
            return program, program[self._function].name
        if len(main_functions(program)) != 1:
            listed = "".join(f"\n  {function.signature}" for function in main_functions(program))
            raise ArgumentError(
                f"{self._paths[-1]} has {len(main_functions(program))} functions.\n"
                f"Choose one with --function NAME or function=NAME:{listed}"
            )
        return program, main_functions(program)[0].name

    def _check(self) -> None:
        for file in self._files:
            file.check()

    def record(self, signature: Signature) -> dict[str, Any]:
        weights = [
            {"scope": scope or "", "path": str(file.path), "sha256": file.sha256} for scope, file in self._weights
        ]
        return {
            "files": [{"path": str(file.path), "sha256": file.sha256} for file in self._code],
            "function": signature.name,
            "parameters": sorted(weights + self._arrays, key=lambda each: each["scope"]),
            "flags": list(self._flags),
            "shapes": {name: list(map(int, shape)) for name, shape in (self.shapes or {}).items()},
        }
