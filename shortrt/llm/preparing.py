"""A model with its weights packed for one width of vector. That is done once, into the cache."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shortrt.compiler.driver import cache
from shortrt.compiler.driver.fingerprints import digest
from shortrt.dtypes import Array
from shortrt.errors import ArgumentError, Error, LoadError
from shortrt.files import atomic_write
from shortrt.formats.arrays import read_entries, read_metadata
from shortrt.formats.safetensors import write_header
from shortrt.kernels.packed.layout import GROUP, PACKINGS
from shortrt.kernels.packed.packing import pack
from shortrt.llm.architecture import EMBEDDING, HEAD, POSITIONS, Architecture
from shortrt.llm.families import describe
from shortrt.llm.hub import find_folder, find_gguf, read_json, weight_files
from shortrt.llm.tensors import Stored, locate
from shortrt.llm.text import Text, folder_text

_WEIGHTS = "weights.safetensors"
_AT_ONCE = 1 << 21  # numbers that are packed together


class Prepared(NamedTuple):
    architecture: Architecture
    types: dict[str, str]  # of each matrix
    weights: Path
    text: Text


def prepare(name: str | Path, quantize: str | None, lanes: int) -> Prepared:
    path = find_gguf(name) or find_folder(name, describe)
    files = [path] if path.is_file() else [path / "config.json", *weight_files(path)]
    here = Path(__file__).parent
    shaping = [
        *sorted(here.glob("*.py")),
        *(here.parent / f"kernels/packed/{name}.py" for name in ("layout", "packing")),
    ]
    code = [each.read_bytes() for each in shaping]
    try:
        settings = quantize, lanes, digest(b"".join(code))
        folder = cache.derived(files, settings, partial(_write, path, quantize, lanes))
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.\nDownload the model again.") from None
    except ArgumentError as error:
        raise LoadError(str(error)) from None
    facts = read_json(folder / "model.json")
    text = Text(folder / "tokenizer.json", facts["text"]) if path.is_file() else folder_text(path)
    return Prepared(describe(facts["settings"]), facts["types"], folder / _WEIGHTS, text)


def _write(path: Path, quantize: str | None, lanes: int, folder: Path) -> None:
    text: dict[str, Any] = {}
    if in_gguf := path.is_file():
        from shortrt.llm import gguf_settings, gguf_tokenizer

        metadata, entries = read_metadata(path)
        origin, text = str(path), gguf_tokenizer.text_settings(metadata)
        settings = gguf_settings.settings_of(metadata, entries, origin)
        try:
            (folder / "tokenizer.json").write_text(gguf_tokenizer.tokenizer_json(metadata, origin), "utf-8")
        except LoadError as error:  # the model still takes token ids
            text["problem"] = str(error)
        except (Error, OSError):
            raise
        except Exception as error:  # the library raises nothing narrower
            text["problem"] = f"The tokenizer in {origin} is damaged: {error}."
    else:
        entries = {entry.name: entry for file in weight_files(path) for entry in read_entries(file)}
        origin, settings = "config.json", read_json(path / "config.json")
    model = describe(settings, origin)
    model = replace(model, gain_offset=0) if in_gguf else model  # its converter has added that
    stored, shapes = locate(model, settings["model_type"], entries, in_gguf, origin), model.weights()
    types = {key: _type(key, each, shapes[key][1], quantize) for key, each in stored.items() if len(shapes[key]) == 2}
    _write_weights(folder / _WEIGHTS, model, stored, types, lanes)
    (folder / "model.json").write_text(json.dumps({"settings": settings, "types": types, "text": text}))


def _type(key: str, stored: Stored, depth: int, quantize: str | None) -> str:
    """The tables of tokens keep 8 bits, since their errors reach the scores undamped."""
    if quantize is None or stored.entry.quantization or depth % GROUP or key == POSITIONS:
        return stored.type
    return "q8_0" if key in (EMBEDDING, HEAD) else quantize


def stored_size(shape: tuple[int, ...], kind: str | None, lanes: int) -> int:
    """The words of a matrix of that type, or the floats of a vector. Each tensor is whole cache lines."""
    return PACKINGS[kind].words(shape[0], shape[1], lanes) if kind else -(-shape[0] // 16) * 16


def _write_weights(
    path: Path, model: Architecture, stored: Mapping[str, Stored], types: Mapping[str, str], lanes: int
) -> None:
    from tqdm import tqdm

    shapes = model.weights()
    sizes = {key: stored_size(shape, types.get(key), lanes) for key, shape in shapes.items()}
    with atomic_write(path) as file:
        write_header(
            file, {key: np.broadcast_to(np.zeros((), "i4" if key in types else "f4"), n) for key, n in sizes.items()}
        )
        for key, shape in tqdm(shapes.items(), "Preparing the weights", leave=False, delay=2, disable=None):
            weight, end = stored[key], file.tell() + 4 * sizes[key]
            if key in types:
                step = max(_AT_ONCE // shape[1] // lanes, 1) * lanes
                for start in range(0, shape[0], step):
                    file.write(pack(types[key], _converted(weight, slice(start, start + step), types[key]), lanes).data)
            else:
                file.write((weight.read(slice(None)).astype(np.float32) + model.gain_offset * ("norm" in key)).data)
            file.write(bytes(end - file.tell()))


def _converted(weight: Stored, part: slice, kind: str) -> Array:
    if kind == weight.type:
        return weight.read(part)
    import gguf

    if not np.isfinite(rows := weight.read(part).astype(np.float32)).all():
        raise LoadError(f"The weight {weight.entry.name!r} is not finite.\nDownload the model again.")
    return np.asarray(gguf.quantize(rows, gguf.GGMLQuantizationType[kind.upper()]))
