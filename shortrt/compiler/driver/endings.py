"""What the exit status of a child process says about how it ended."""

import re
import signal

_FAULTS = {getattr(signal, name, 0) for name in ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTRAP")}
# Windows has no signals for these. A process ends with the code of the exception that it did not handle.
_FIRST_EXCEPTION = 0x8000_0000
_FROM_OUTSIDE = {0xC000_013A, 0xC000_0017, 0xC000_012D}  # Ctrl-C, no memory, no room in the page file
_SHORTAGE = re.compile(
    r"bad_alloc|MemoryError|out of memory|No space left|Resource temporarily unavailable|KeyboardInterrupt"
)


def cause(status: int) -> str | None:
    """The name of what ended the process, unless it ended itself."""
    if status >= _FIRST_EXCEPTION:
        return f"exception 0x{status:X}"
    return signal.strsignal(-status) if status < 0 else None


def is_fault(status: int) -> bool:
    """Whether its own code crashed."""
    return (status < 0 and -status in _FAULTS) or (status >= _FIRST_EXCEPTION and status not in _FROM_OUTSIDE)


def was_killed(status: int, messages: str) -> bool:
    """Whether it failed for a reason that lies outside its work."""
    return bool(cause(status) and not is_fault(status)) or bool(_SHORTAGE.search(messages))
