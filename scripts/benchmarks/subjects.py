"""The zoo's architectures as the suites time them: a dynamic export, and inputs at one size."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from architectures.catalogue import ARCHITECTURES, Export
from architectures.definition import Architecture
from zoo import export_missing

from benchmarks.peers import Feed


class Subject(NamedTuple):
    architecture: Architecture
    size: str
    model: Path
    feed: Feed

    @property
    def is_forest(self) -> bool:
        return "skl2onnx" in self.architecture.exporters

    def network(self) -> Any:
        """The module that was exported, with the same weights."""
        from architectures.exporting import build  # this imports PyTorch

        return build(self.architecture, self.architecture.size(self.size))


def subject(name: str, size: str = "usual") -> Subject:
    architecture = ARCHITECTURES[name]
    feed = architecture.feed(architecture.size(size).runs()[0], np.random.default_rng(0))
    for exporter in architecture.exporters:
        # The large network is the usual one, and only its inputs differ.
        export_missing([export := Export(name, exporter, "dynamic", "usual" if size == "large" else size)])
        if not export.problem():
            return Subject(architecture, size, export.model, feed)
    raise RuntimeError(f"{name} cannot be exported: {export.problem()}")
