"""The hook through which `record()` captures what a thread does to arrays."""

from threading import get_ident
from typing import Any

from shortrt.errors import ArgumentError

# The recorder of each thread that is inside `record()`. Test it for emptiness first: that is nearly free.
recorders: dict[int, Any] = {}


def current() -> Any:
    return recorders.get(get_ident())


def refuse_reading() -> None:
    if recorders and current():
        raise ArgumentError(
            "A value cannot be read, or branched on, while recording: nothing has run, and each replay has its own.\n"
            "Return it from the recorded function, or compute with it inside a program."
        )
