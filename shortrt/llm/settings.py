"""Reading the values of a config.json, and refusing those that make no sense."""

from collections.abc import Mapping
from typing import Any

from shortrt.errors import LoadError

_LARGEST_FLOAT32 = 3.4e38
MOST_LAYERS = 1000  # Far beyond any trained model. Tables of this length are made before a weight is looked at.


class Settings(dict[str, Any]):
    """A null counts as left out, except where `optional` reads it."""

    def __init__(self, given: Mapping[str, Any], origin: str = "config.json") -> None:
        super().__init__({key: value for key, value in given.items() if value is not None})
        self.origin, self._nulls = origin, {key for key, value in given.items() if value is None}

    def refusal(self, key: str, wanted: str, value: Any) -> LoadError:
        return LoadError(
            f"{self.origin}: {key} must be {wanted}, but is {value!r:.60}.\nCorrect it, or download it again."
        )

    def unsupported(self, key: str, remedy: str = "Choose a model without it.") -> LoadError:
        return LoadError(f"{self.origin} has {key} {self.get(key)!r:.60}, which is not supported.\n{remedy}")

    def size(self, key: str, default: int | None = None, multiple: int = 1, most: int = 2**31 - 1) -> int:
        if type(value := self.get(key, default)) is not int or value < 1 or value % multiple:
            raise self.refusal(key, f"a positive {'integer' if multiple == 1 else f'multiple of {multiple}'}", value)
        if value > most:
            raise self.refusal(key, f"at most {most:,}", value)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= _LARGEST_FLOAT32:
            raise self.refusal(key, "a positive number", value)
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (True, False):
            raise self.refusal(key, "true or false", value)
        return bool(value)

    def optional(self, key: str, default: float | None = None) -> float | None:
        return None if key in self._nulls or self.get(key, default) is None else self.number(key, default)

    def numbers(self, key: str, count: int) -> list[float]:
        if not isinstance(values := self.get(key), list) or len(values) != count:
            raise self.refusal(key, f"a list of {count} numbers", values)
        return [Settings({key: each}, self.origin).number(key) for each in values]

    def choices(self, key: str, default: list[Any], *known: Any) -> list[Any]:
        """One for each layer, like the default."""
        listed = self.get(key, default)
        if not isinstance(listed, list) or len(listed) != len(default) or any(each not in known for each in listed):
            raise self.refusal(key, f"{' or '.join(map(str, known))} for each layer", listed)
        return listed

    def only(self, *keys: str) -> "Settings":
        return Settings({key: self[key] for key in keys if key in self}, self.origin)

    def assume(self, **defaults: Any) -> None:
        """Give values to the keys that are left out. One that is null stays so."""
        self.update({key: value for key, value in defaults.items() if key not in self and key not in self._nulls})

    def part(self, key: str) -> "Settings":
        if not isinstance(value := self.get(key, {}), dict):
            raise self.refusal(key, "an object", value)
        return Settings(value, self.origin)
