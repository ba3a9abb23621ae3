"""Printing reports: tables for people, JSON for programs."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

STATISTICS = ("min", "max", "mean", "std", "nans", "infs", "zeros")


def print_json(report: object) -> None:
    """Print strict JSON, in which what is not finite is "nan", "inf" or "-inf", and a complex number a pair."""
    print(json.dumps(_plain(report), allow_nan=False))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def printable(text: str) -> str:
    """A name out of a file, with anything that would disturb a terminal escaped."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Print aligned columns: the first `left` of them to the left, the others to the right."""
    cells = [[printable(_cell(value)) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (text.ljust(widths[i]) if i < left else text.rjust(widths[i]) for i, text in enumerate(row))
        print("  ".join(padded).rstrip())


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def statistics(summary: object | None) -> dict[str, Any]:
    """The fields of a Summary by name, or None for each if there is none."""
    return {name: getattr(summary, name, None) for name in STATISTICS}


def size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.2f} {unit}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"
