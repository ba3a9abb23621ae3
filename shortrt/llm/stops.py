"""Finding stop strings in a text that grows."""

from collections.abc import Sequence
from itertools import compress


class Stops:
    """Special tokens are no part of the text, but a stop string may spell one, so they are held here as well."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings, self._held, self._shown = strings, "", list[bool]()

    def add(self, piece: str, is_shown: bool = True) -> None:
        self._held += piece
        self._shown += [is_shown] * len(piece)

    def release(self, is_last: bool) -> tuple[str, bool]:
        """The text that can be no part of a stop string, and whether such a string follows it."""
        held = self._held
        found = [held.index(each) for each in self.strings if each in held]
        open_ends = (at for at in range(len(held)) if any(each.startswith(held[at:]) for each in self.strings))
        certain = min(found) if found else len(held) if is_last else next(open_ends, len(held))
        piece = "".join(compress(held[:certain], self._shown))
        self._held, self._shown = held[certain:], self._shown[certain:]
        return piece, bool(found)
