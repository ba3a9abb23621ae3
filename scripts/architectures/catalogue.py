"""Every architecture by name, and the cache of their exports. Reading the cache does not import PyTorch."""

import functools
import hashlib
import importlib.metadata
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
from trials.comparing import Array, Expected, Run

from architectures import audio, images, records, text
from architectures.definition import TORCH_EXPORTERS

ARCHITECTURES = {each.name: each for kind in (text, images, audio, records) for each in kind.ARCHITECTURES}
EXPORTERS = (*TORCH_EXPORTERS, "skl2onnx")
SHAPES = ("fixed", "dynamic")
TOLERANCE = 1e-3
_LIBRARIES = (
    "torch",
    "transformers",
    "scikit-learn",
    "skl2onnx",
    "onnx",
    "onnxscript",
    "onnx-ir",
    "onnxruntime",
    "numpy",
)


@functools.cache
def _code(network: str) -> bytes:
    """All the code that the exports of a network depend on."""
    files = ("definition", "exporting", "networks/parts", f"networks/{network.partition(':')[0]}")
    sources = b"".join((Path(__file__).parent / f"{name}.py").read_bytes() for name in files)
    return sources + " ".join(map(_version, _LIBRARIES)).encode()


def _version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:  # only the forests need some of them
        return "none"


def cache_folder() -> Path:
    return platformdirs.user_cache_path("shortrt-zoo")


class Export(NamedTuple):
    """One architecture by one exporter. Its folder has model.onnx, runN.npz for each run, and export.json."""

    name: str
    exporter: str
    shapes: str
    size: str = "tiny"

    @property
    def folder(self) -> Path:
        return cache_folder() / self.size / f"{self.name}-{self.exporter}-{self.shapes}"

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def record(self) -> Path:
        """This is written last, so an export that has it is complete."""
        return self.folder / "export.json"

    def key(self) -> str:
        architecture = ARCHITECTURES[self.name]
        definition = architecture.network, architecture.arguments, architecture.inputs, architecture.size(self.size)
        return hashlib.sha256(_code(architecture.network) + repr(definition).encode()).hexdigest()

    def is_current(self) -> bool:
        return self.record.exists() and json.loads(self.record.read_text())["key"] == self.key()

    def problem(self) -> str | None:
        """Why the export is of no use, if it failed or ONNX Runtime disagrees with the network on it."""
        problem: str | None = json.loads(self.record.read_text())["problem"]
        return problem

    def runs(self) -> list[Run]:
        record, runs = json.loads(self.record.read_text()), []
        for index in range(record["runs"]):
            with np.load(self.folder / f"run{index}.npz") as arrays:
                inputs = {name: arrays[name] for name in record["inputs"]}
                runs.append(Run(inputs, [Expected(name, arrays[name], TOLERANCE) for name in record["outputs"]]))
        return runs

    def finish(self, runs: list[Run], problem: str | None) -> None:
        names: dict[str, list[str]] = {"inputs": [], "outputs": []}
        for index, run in enumerate(runs):
            outputs: dict[str, Array] = {name: value for name, value, _ in run.outputs}
            np.savez(self.folder / f"run{index}.npz", allow_pickle=False, **run.inputs, **outputs)
            names = {"inputs": list(run.inputs), "outputs": list(outputs)}
        unfinished = self.record.with_suffix(".tmp")
        unfinished.write_text(json.dumps({"key": self.key(), "problem": problem, "runs": len(runs), **names}))
        unfinished.replace(self.record)
