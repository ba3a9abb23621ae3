"""File names for results. A result's name comes from a model, and so may be anything."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import count

_LONGEST = 200  # bytes; file systems allow 255
_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def file_names(names: Sequence[str]) -> list[str]:
    """A `.npy` name for each result, distinct even where a file system ignores case. Plain names are kept."""
    stems = [_plain(name) for name in names]
    taken: set[str] = set()
    chosen = {}
    # Names that can stay as they are choose first, so that no altered or repeated name displaces one.
    for at, stem in enumerate(stems):
        if stem == names[at] and _folded(stem) not in taken:
            taken.add(_folded(stem))
            chosen[at] = stem
    for at, stem in enumerate(stems):
        if at not in chosen:
            candidates = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
            chosen[at] = next(name for name in candidates if _folded(name) not in taken)
            taken.add(_folded(chosen[at]))
    return [f"{chosen[at]}.npy" for at in range(len(names))]


def is_file_name(name: str) -> bool:
    """Whether a name from a manifest is one that `file_names` could give."""
    return re.fullmatch(r"\w[\w.-]*\.npy", name) is not None


def _plain(name: str) -> str:
    stem = re.sub(r"[^\w.-]|^[.-]", "_", name).encode()[:_LONGEST].decode(errors="ignore")
    return f"_{stem}" if not stem or _WINDOWS_DEVICES.match(stem) else stem


def _folded(stem: str) -> str:
    return unicodedata.normalize("NFKC", stem).casefold()
