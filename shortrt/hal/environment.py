"""Environment variables that are meant for a library as it starts, and not for the user's own child processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """Set a variable for the block, unless the user has."""
    unset = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if unset:
            os.environ.pop(name, None)
