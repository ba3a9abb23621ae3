"""Reading the values of a config.json, and refusing those that make no sense."""

import math
from collections.abc import Mapping
from typing import Any

from shortrt.errors import LoadError


class Settings(dict[str, Any]):
    """A null counts as left out, except where `optional` reads it."""

    def __init__(self, given: Mapping[str, Any], origin: str = "config.json") -> None:
        super().__init__({key: value for key, value in given.items() if value is not None})
        self.origin, self._nulls = origin, {key for key, value in given.items() if value is None}

    def refusal(self, key: str, wanted: str, value: Any) -> LoadError:
        return LoadError(
            f"{self.origin}: {key} must be {wanted}, but is {value!r:.60}.\nCorrect it, or download it again."
        )

    def size(self, key: str, default: int | None = None, multiple: int = 1) -> int:
        if type(value := self.get(key, default)) is not int or not 0 < value < 2**31 or value % multiple:
            raise self.refusal(key, f"a positive {'integer' if multiple == 1 else f'multiple of {multiple}'}", value)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.refusal(key, "a positive number", value)
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (True, False):
            raise self.refusal(key, "true or false", value)
        return bool(value)

    def optional(self, key: str, default: float | None = None) -> float | None:
        return None if key in self._nulls or self.get(key, default) is None else self.number(key, default)

    def part(self, key: str) -> "Settings":
        if not isinstance(value := self.get(key, {}), dict):
            raise self.refusal(key, "an object", value)
        return Settings(value, self.origin)
