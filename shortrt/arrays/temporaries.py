"""Telling that a method was called on a temporary, as in `program(x).numpy()`, which goes when the method returns."""

import sys


class _Probe:
    def references(self) -> int:
        return sys.getrefcount(self)


def _counts_tell() -> bool:
    """From Python 3.14 on, a method may borrow its caller's reference, and a named object looks like a temporary."""
    named = _Probe()
    return (_Probe().references(), named.references()) == (2, 3)


# What `sys.getrefcount(self)` gives for a temporary: the frame's reference and its own. Else a count that never comes.
OF_A_TEMPORARY = 2 if _counts_tell() else -1
