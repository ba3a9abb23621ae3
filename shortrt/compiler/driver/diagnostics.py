"""Cutting the compiler's messages down to the located errors."""

import re

from shortrt.errors import ArgumentError

_ERRORS = 3
_NOTES = 2
_WIDTH = 400
_SOURCE_WIDTH = 160
_OTHER_LINES = 8

_DIAGNOSTIC = re.compile(r"(.*?):? ?\b(error|warning|note|remark): (.*)")
_CARET = re.compile(r"\s*\^~*")
_NOISE = ("see current operation", "see existing live user", "called from", "diagnostic emitted with trace")
_CRASH_REPORT = re.compile(r"Please report issues|PLEASE submit|Stack dump|\s*#?\d+\.?\s")
UNKNOWN_CHIP = re.compile(
    r"Unknown (CPU for|CUDA|ROCM|HIP|Vulkan) target|missing GPU target in|is not a recognized processor"
)


def unknown_chip(target: str, messages: str) -> ArgumentError:
    accepted = re.search(r"List of accepted CPUs: (.*)", messages)
    names = {
        "cpu": accepted[1] if accepted else "LLVM's, such as x86-64-v3",
        "cuda": "sm_60 and later, or one such as ampere or a100",
        "hip": "gfx90a, gfx942, gfx1100 and the like, or one such as cdna3 or mi300x",
        "vulkan": "rdna3, ampere, valhall4, adreno and the like, or one such as gfx1100 or rtx4090",
    }
    backend = target.partition(":")[0]
    otherwise = "\nFor a GPU that it lacks, use the device 'vulkan'." if backend in ("cuda", "hip") else ""
    return ArgumentError(
        f"The compiler does not know the chip {target!r}, or one that flags name.\n"
        f"It takes these names: {names[backend]}.{otherwise}"
    )


def condense(messages: str) -> str:
    """The first few errors, each with its place, its source line and its notes, and none of the IR."""
    lines = messages.splitlines()
    if "Traceback (most recent call last):" in lines:
        return "\n".join(map(_clip, lines[-_OTHER_LINES:]))
    kept: list[str] = []
    places: dict[str, None] = {}
    notes = 0
    for index, line in enumerate(lines):
        match = _DIAGNOSTIC.fullmatch(line)
        if not match:
            continue
        place, level, text = match.groups()
        if level == "error":
            # Each enclosing pass reports the same failure again.
            new = place not in places or place == "iree-lld"
            places[text if place == "iree-lld" else place] = None
            notes = _NOTES if new and len(places) <= _ERRORS else 0
            if notes:
                kept += [_headline(place, level, text), *_excerpt(lines[index + 1 : index + 3])]
        elif level == "note" and notes and not text.startswith(_NOISE):
            notes -= 1
            kept.append(_headline(place, level, text))
    if len(places) > _ERRORS:
        kept.append(f"... and errors in {len(places) - _ERRORS} more places.")
    others = [_clip(line) for line in lines if line.strip() and not _CRASH_REPORT.match(line)]
    return "\n".join(kept or others[:_OTHER_LINES])


def _headline(place: str, level: str, text: str) -> str:
    # The description of a target runs to thousands of characters.
    text = re.sub(r"#hal\.executable\.target<(\"[^\"]*\").*", r"\1", text)
    place = "" if place.startswith("<unknown>") else place
    return (f"{place}: " if place else "") + _clip(f"{level}: {text}")


def _excerpt(following: list[str]) -> list[str]:
    """The source line and the caret under it, cut to the neighbourhood of the caret."""
    if len(following) < 2 or not _CARET.fullmatch(following[1]):
        return []
    start = max(0, following[1].index("^") - _SOURCE_WIDTH // 2) if len(following[0]) > _SOURCE_WIDTH else 0
    return ["".join(c if c.isprintable() else "?" for c in line[start : start + _SOURCE_WIDTH]) for line in following]


def _clip(line: str) -> str:
    return line if len(line) <= _WIDTH else f"{line[:_WIDTH]} ..."
