"""What every dispatch of a call reads and writes."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shortrt.arrays.summary import Summary, summarize
from shortrt.dtypes import Array
from shortrt.files import atomic_write
from shortrt.formats.arrays import write_npy


class TracedTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    summary: Summary
    file: str | None


@dataclass
class Dispatch:
    """One launch. A dispatch that a program uses twice appears twice."""

    number: int
    name: str
    nodes: list[str]  # of the source, if that is a model
    inputs: list[TracedTensor] = field(default_factory=list)
    outputs: list[TracedTensor] = field(default_factory=list)
    is_scratch: bool = False  # its outputs are only a step within a node


class Tracer:
    """The callback of a program compiled with tracing. It keeps statistics, and saves tensors in `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        self.dispatches: list[Dispatch] = []
        self._folder = folder
        self._open: dict[object, list[Dispatch]] = {}  # those whose outputs are still to come
        self._error: Exception | None = None

    def __call__(self, key: str, tensors: list[Array]) -> None:
        # IREE's keys are "executable::export inputs" and "... outputs". shortrt adds a number and the source nodes, as
        # JSON, and may say "scratch" for "outputs". Any other is the source's own trace.
        match = re.fullmatch(r"(?:[^ ]*::)?@?(.*?)(?: #(\[.*\]))? (inputs|outputs|scratch)", key)
        name, mark, side = match.groups() if match else (key, None, "outputs")
        waiting = self._open.setdefault((name, mark), [])
        if side != "inputs" and waiting:
            last = waiting.pop(0)
        else:
            self.dispatches.append(last := Dispatch(len(self.dispatches), name, json.loads(mark or "[]")[1:]))
            waiting += [last] * (side == "inputs")
        last.is_scratch, side = side == "scratch", side.replace("scratch", "outputs")
        try:
            setattr(last, side, [self._note(last, f"{side[:-1]}{i}", tensor) for i, tensor in enumerate(tensors)])
        except Exception as error:  # it cannot pass through IREE's frames intact
            self._error = self._error or error

    def _note(self, dispatch: Dispatch, role: str, tensor: Array) -> TracedTensor:
        path = None
        if self._folder is not None:
            path = (
                self._folder / f"{dispatch.number:04}_{re.sub(r'[^A-Za-z0-9_-]', '_', dispatch.name)[:150]}_{role}.npy"
            )
            with atomic_write(path) as file:
                write_npy(file, tensor)
        return TracedTensor(tensor.dtype.name, tensor.shape, summarize(tensor), str(path) if path else None)

    def check(self) -> None:
        """Raise whatever went wrong in the callback."""
        if self._error is not None:
            raise self._error

    def first(self, *kinds: str) -> Dispatch | None:
        """The first dispatch with any of `kinds` ("nans", "infs") in its outputs, if they reach its node's result."""
        suspect = None
        for dispatch in self.dispatches:
            if suspect and suspect.nodes != dispatch.nodes:
                suspect = None
            if total(dispatch.outputs, *kinds):
                suspect = suspect or dispatch
                if not dispatch.is_scratch:
                    return suspect
        return None


def total(tensors: list[TracedTensor], *kinds: str) -> int:
    return sum(getattr(tensor.summary, kind) for tensor in tensors for kind in kinds)
