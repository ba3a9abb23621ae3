"""From a checkpoint to a recorded graph and its packed weights. That is done once, into the cache, for all devices."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from shortrt.compiler.driver import cache
from shortrt.compiler.driver.fingerprints import digest
from shortrt.compiler.frontends.sources import Source
from shortrt.dtypes import Array
from shortrt.errors import ArgumentError, LoadError
from shortrt.files import atomic_write
from shortrt.formats.arrays import read_entries, read_metadata
from shortrt.formats.safetensors import write_header
from shortrt.kernels.weights.packing import pack
from shortrt.kernels.weights.types import PANEL, WEIGHT_TYPES
from shortrt.llm.decoder import Decoder
from shortrt.llm.families import describe, describe_gguf, model_types
from shortrt.llm.folder_tokenizer import folder_text
from shortrt.llm.gguf_tokenizer import store_gguf_text
from shortrt.llm.hub import find_folder, find_gguf, gguf_parts, read_json, weight_files
from shortrt.llm.layers import Step
from shortrt.llm.stored import Stored
from shortrt.llm.tensors import Recording
from shortrt.llm.text import Text, stored_text
from shortrt.llm.weights import Checkpoint, Order, Wanted, Weights

WEIGHTS, _FACTS, _GRAPH = "weights.safetensors", "model.json", "graph.json"
_AT_ONCE = 1 << 19  # numbers that are packed together, and stay in the cache meanwhile
_LARGEST_ROUNDED = 65504 * 8  # a block's scale is a float16, and at most an eighth of its largest number


class Facts(NamedTuple):
    """What a caller has to know of a model's program."""

    vocabulary: int
    context: int
    long_from: int | None  # the length above which all tokens of a sequence are turned otherwise
    lifetimes: list[tuple[int | None, int]]  # each table of pages has a window, and so many pools that follow it


class Prepared(NamedTuple):
    facts: Facts
    source: Source
    weights: Path
    text: Text


def prepare(
    name: str | Path, rounding: str | None = None, revision: str | None = None, on_source: Callable[[Source], Any] = id
) -> Prepared:
    """`rounding` is a weight type for float matrices. `on_source` can start the compiler while those are packed."""
    path = find_gguf(name, revision) or find_folder(name, describe, revision)
    files = gguf_parts(path) if path.is_file() else [path / "config.json", *weight_files(path)]
    here = Path(__file__).parent
    shaping = [*sorted(here.rglob("*.py")), *sorted(here.parent.glob("kernels/weights/*.py"))]
    shaping += sorted(here.parent.glob("kernels/layers/paged/*.py"))
    try:
        settings = rounding, model_types(), digest(b"".join(each.read_bytes() for each in shaping))
        folder = cache.derived(files, settings, partial(_write, str(name), path, rounding, on_source))
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.\nDownload the model again.") from None
    except ArgumentError as error:
        raise LoadError(str(error)) from None
    text = stored_text(folder, str(path)) if path.is_file() else folder_text(path)
    source = Source(str(name), "recorded", (folder / _GRAPH).read_bytes())
    return Prepared(Facts(**read_json(folder / _FACTS)), source, folder / WEIGHTS, text)


def open_folder(path: Path) -> tuple[Decoder, Checkpoint]:
    model = describe(read_json(path / "config.json"))
    entries = {entry.name: entry for file in weight_files(path) for entry in read_entries(file)}
    return model, Checkpoint(entries, "config.json")


def _write(name: str, path: Path, rounding: str | None, on_source: Callable[[Source], Any], folder: Path) -> None:
    if in_gguf := path.is_file():
        first, *others = gguf_parts(path)
        metadata, entries = read_metadata(first)
        if (parts := metadata.get("split.count") or 1) != 1 + len(others):
            raise LoadError(
                f"{path} is one of {parts} parts.\nGive each a name that ends like -00001-of-{parts:05}.gguf."
            )
        entries |= {entry.name: entry for file in others for entry in read_entries(file)}
        model = describe_gguf(metadata, entries, str(path))
        checkpoint = Checkpoint(entries, str(path), model.gguf_names)
    else:
        model, checkpoint = open_folder(path)
    order, step = Order(recording := Recording(), rounding, {}), Step(recording)
    scores = model.scores(step, Weights(checkpoint, order))
    if in_gguf and checkpoint.unused:
        raise LoadError(f"{path} has the weight {min(checkpoint.unused)!r}, for which its family has no place here.")
    is_quantised = any(each.type and not WEIGHT_TYPES[each.type].element for each in order.wanted.values())
    on_source(source := step.source(name, scores, is_quantised or rounding == "bf16"))
    assert isinstance(source.content, bytes)
    (folder / _GRAPH).write_bytes(source.content)
    lifetimes = [(window, len(states)) for window, states in step.lifetimes.items()]
    (folder / _FACTS).write_text(
        json.dumps(Facts(model.vocabulary, model.context, step.long_from, lifetimes)._asdict())
    )
    _write_weights(folder / WEIGHTS, order.wanted, recording)
    if in_gguf:
        store_gguf_text(metadata, str(path), folder)


def _write_weights(path: Path, wanted: Mapping[str, Wanted], recording: Recording) -> None:
    from tqdm import tqdm

    keys = sorted(wanted, key=lambda key: not wanted[key].type)  # Matrices are whole cache lines, and stay aligned.
    forms = {
        key: np.broadcast_to(np.zeros((), element), shape)
        for key in keys
        for element, shape in [recording.declared[key]]
    }
    with atomic_write(path) as file:
        write_header(file, forms)
        for key in tqdm(keys, "Preparing the weights", leave=False, delay=2, disable=None):
            end = file.tell() + forms[key].nbytes
            for piece in _pieces(wanted[key]):
                file.write(piece.data)
            file.write(bytes(end - file.tell()))


def _pieces(wanted: Wanted) -> Iterator[Array]:
    stored, (*matrices, rows, length) = wanted.stored, wanted.stored.shape
    if not wanted.type:
        whole = np.stack([stored.floats(matrix) for matrix in range(math.prod(matrices))])
        yield np.ascontiguousarray(wanted.change(whole), np.float32)
        return
    step = max(_AT_ONCE // length // PANEL, 1) * PANEL
    for matrix in range(math.prod(matrices)):
        for start in range(0, rows, step):
            yield pack(WEIGHT_TYPES[wanted.type], _converted(stored, matrix, slice(start, start + step), wanted.type))


def _converted(stored: Stored, matrix: int, part: slice, kind: str) -> Array:
    if kind == stored.type:
        return stored.read(matrix, part)
    if not np.isfinite(rows := stored.floats(matrix, part)).all():
        raise LoadError(f"The weight {stored.name!r} is not finite.\nDownload the model again.")
    if kind == "bf16":
        return rows.astype(ml_dtypes.bfloat16)
    if np.abs(rows).max() > _LARGEST_ROUNDED:
        raise LoadError(f"The weight {stored.name!r} is too large for {kind}.\nLeave out quantize.")
    import gguf

    return np.asarray(gguf.quantize(rows, gguf.GGMLQuantizationType[kind.upper()]))
