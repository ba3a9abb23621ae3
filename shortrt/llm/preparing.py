"""A model with its weights packed for one width of vector. That is done once, into the cache."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shortrt.compiler.driver import cache
from shortrt.compiler.driver.fingerprints import digest
from shortrt.dtypes import Array
from shortrt.errors import ArgumentError, LoadError
from shortrt.files import atomic_write
from shortrt.formats.arrays import read_entries, read_metadata
from shortrt.formats.safetensors import write_header
from shortrt.kernels.weights.packing import pack
from shortrt.kernels.weights.types import GROUP, WEIGHT_TYPES
from shortrt.llm.architecture import EMBEDDING, HEAD, POSITIONS, Architecture
from shortrt.llm.families import describe
from shortrt.llm.folder_tokenizer import folder_text
from shortrt.llm.gguf_settings import settings_of
from shortrt.llm.gguf_tokenizer import store_text, stored_text
from shortrt.llm.hub import find_folder, find_gguf, read_json, weight_files
from shortrt.llm.ranges import fits_float16
from shortrt.llm.tensors import Stored, has_own_head, locate
from shortrt.llm.text import Text

_WEIGHTS = "weights.safetensors"
_AT_ONCE = 1 << 21  # numbers that are packed together
_LARGEST_ROUNDED = 65504 * 8  # a block's scale is a float16, and at most an eighth of its largest number


class Prepared(NamedTuple):
    architecture: Architecture
    types: dict[str, str]  # of each matrix
    weights: Path
    text: Text
    fits_float16: bool  # whether it is quantised, and float16 can hold its keys and values


def prepare(name: str | Path, quantize: str | None, lanes: int) -> Prepared:
    path = find_gguf(name) or find_folder(name, describe)
    files = [path] if path.is_file() else [path / "config.json", *weight_files(path)]
    here = Path(__file__).parent
    shaping = [*sorted(here.glob("*.py")), *sorted(here.parent.glob("kernels/weights/*.py"))]
    code = [each.read_bytes() for each in shaping]
    try:
        settings = quantize, lanes, digest(b"".join(code))
        folder = cache.derived(files, settings, partial(_write, path, quantize, lanes))
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.\nDownload the model again.") from None
    except ArgumentError as error:
        raise LoadError(str(error)) from None
    facts = read_json(folder / "model.json")
    text = stored_text(folder, str(path)) if path.is_file() else folder_text(path)
    model = replace(describe(facts["settings"]), tied=HEAD not in facts["types"])
    return Prepared(model, facts["types"], folder / _WEIGHTS, text, facts["fits_float16"])


def _write(path: Path, quantize: str | None, lanes: int, folder: Path) -> None:
    if in_gguf := path.is_file():
        (metadata, entries), origin = read_metadata(path), str(path)
        settings = settings_of(metadata, entries, origin)
        store_text(metadata, origin, folder)
    else:
        entries = {entry.name: entry for file in weight_files(path) for entry in read_entries(file)}
        origin, settings = "config.json", read_json(path / "config.json")
    model = describe(settings, origin)
    if in_gguf:
        model = replace(model, gain_offset=0)  # its converter has added that
    elif model.tied and has_own_head(settings["model_type"], entries):
        model = replace(model, tied=False)
    stored, shapes = locate(model, settings["model_type"], entries, in_gguf, origin), model.weights()
    types = {key: _type(key, each, shapes[key][1], quantize) for key, each in stored.items() if len(shapes[key]) == 2}
    _write_weights(folder / _WEIGHTS, model, stored, types, lanes)
    is_quantised = any(not WEIGHT_TYPES[each].element for each in types.values())
    facts = {"settings": settings, "types": types, "fits_float16": is_quantised and fits_float16(model, stored)}
    (folder / "model.json").write_text(json.dumps(facts))


def _type(key: str, stored: Stored, depth: int, quantize: str | None) -> str:
    """The tables of tokens keep 8 bits, since their errors reach the scores undamped."""
    if quantize is None or stored.entry.quantization or depth % GROUP or key == POSITIONS:
        return stored.type
    return "q8_0" if key in (EMBEDDING, HEAD) else quantize


def stored_size(shape: tuple[int, ...], kind: str | None, lanes: int) -> int:
    """The words of a matrix of that type, or the floats of a vector. Each tensor is whole cache lines."""
    return WEIGHT_TYPES[kind].words(shape[0], shape[1], lanes) if kind else -(-shape[0] // 16) * 16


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
                    rows = _converted(weight, slice(start, start + step), types[key])
                    file.write(pack(WEIGHT_TYPES[types[key]], rows, lanes).data)
            else:
                file.write((weight.floats() + model.gain_offset * ("norm" in key)).data)
            file.write(bytes(end - file.tell()))


def _converted(weight: Stored, part: slice, kind: str) -> Array:
    if kind == weight.type:
        return weight.read(part)
    import gguf

    if not np.isfinite(rows := weight.floats(part)).all():
        raise LoadError(f"The weight {weight.entry.name!r} is not finite.\nDownload the model again.")
    if np.abs(rows).max() > _LARGEST_ROUNDED:
        raise LoadError(f"The weight {weight.entry.name!r} is too large for {kind}.\nLeave out quantize.")
    return np.asarray(gguf.quantize(rows, gguf.GGMLQuantizationType[kind.upper()]))
