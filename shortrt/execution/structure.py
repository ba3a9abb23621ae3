"""Arguments and results that nest as a framework's do, around a function that takes and gives only arrays."""

import json
import sys
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

from shortrt.compiler.contracts import VERSION, Tree, leaf_names
from shortrt.errors import ArgumentError, LoadError
from shortrt.execution.arguments import SPREAD

_MISSING = object()


class Fields(dict[Any, Any]):
    """A dict of results that also gives them as attributes and by position, as a ModelOutput does."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no result {name!r}. There are: {', '.join(map(str, self))}.")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and key not in self):
            return tuple(self.values())[key]
        return super().__getitem__(key)


class Named(tuple[Any, ...]):
    """A tuple of results that also gives them by name, as an index or as an attribute."""

    __slots__ = ()
    _names: ClassVar[tuple[str, ...]]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self._names:
            raise KeyError(f"There is no result {key!r}. There are: {', '.join(self._names)}.")
        return super().__getitem__(self._names.index(key) if isinstance(key, str) else key)

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self._names, tuple(self))


@cache
def _named_type(names: tuple[str, ...]) -> type[Named]:
    return type("Named", (Named,), {"__slots__": (), "_names": names})


def _named(names: tuple[str, ...], results: tuple[Any, ...]) -> Named:
    return _named_type(names)(results)


def with_names(call: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    kind = _named_type(names)
    return lambda *args, **named: kind(call(*args, **named))


class Structure:
    def __init__(self, text: str, label: str) -> None:
        facts, self._label = json.loads(text), label
        if facts["version"] > VERSION:
            raise LoadError(f"{label} was compiled by a later shortrt.\nUpgrade shortrt, or compile it again.")
        self._arguments: dict[str, Tree] = dict(zip(facts["names"], facts["arguments"], strict=True))
        self._result: Tree = facts["result"]
        self._inputs = [path for name, tree in self._arguments.items() for path in leaf_names(tree, name)]

    def around(self, call: Callable[..., Any]) -> Callable[..., Any]:
        plain, tree = all(tree == ["leaf"] for tree in self._arguments.values()), self._result

        def nested(*args: Any, **named: Any) -> Any:
            results = call(*args, **named) if plain else call(*self.flatten(args, named))
            return _build(tree, iter(results if type(results) is tuple else [results]))

        is_flat = tree == ["leaf"] or (
            tree[0] == "tuple" and len(tree[-1]) > 1 and all(x == ["leaf"] for x in tree[-1])
        )
        return call if plain and is_flat else nested

    def flatten(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """The arrays of arguments that nest as the example did, or that are already flat, as in the signature."""
        trees = self._arguments
        try:
            if unknown := [name for name in named if name not in list(trees)[len(args) :]] or list(args[len(trees) :]):
                what = (
                    f"has no further argument {unknown[0]!r}" if len(args) <= len(trees) else "got too many arguments"
                )
                raise ArgumentError(f"{self._label} {what}.\nIt takes those of its example: {', '.join(trees)}.")
            given = dict(zip(trees, args, strict=False)) | dict(named)
            return [x for name, tree in trees.items() for x in self._leaves(tree, given.get(name, _MISSING), name)]
        except ArgumentError:
            rest = self._inputs[len(args) :]
            flat = [*args, *(named.get(name) for name in rest)]
            if len(args) + len(named) == len(self._inputs) and all(hasattr(x, "shape") for x in flat):
                return flat
            raise

    def _leaves(self, tree: Tree, value: Any, path: str) -> Iterator[Any]:
        def refusal(wanted: str, remedy: str = "Pass it as it was in the example.") -> ArgumentError:
            found = "nothing" if value is _MISSING else f"{value!r:.60}".partition("\n")[0]
            return ArgumentError(f"{self._label}: argument {path!r} must be {wanted}, but got {found}.\n{remedy}")

        keys: Sequence[Any]
        match tree:
            case ["leaf"] if value is _MISSING:
                raise refusal("an array")
            case ["leaf"] if isinstance(value, Mapping):
                raise refusal("an array", SPREAD)
            case ["leaf"]:
                yield value
                return
            case ["constant", fixed]:
                if value is not _MISSING and (hasattr(value, "shape") or value != fixed):
                    raise refusal(f"{fixed!r}, which the program was built for", "Load it with another example.")
                return
            case ["opaque", count]:
                parts, keys, items = [["leaf"]] * count, range(count), _taken_apart(value)
            case ["dict", keys, parts]:
                fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
                if not set(keys) <= set(fields) or any(fields[key] is not None for key in set(fields) - set(keys)):
                    raise refusal(f"a dict with the keys {keys}")
                items = [fields[key] for key in keys]
            case _:
                parts, items = (
                    tree[-1],
                    list(value) if isinstance(value, tuple | list) else [_MISSING] * (len(tree[-1]) + 1),
                )
                keys = tree[1] if tree[0] == "namedtuple" else range(len(parts))
        if len(items) != len(parts):
            raise refusal(f"a sequence of {len(parts)}")
        for key, part, item in zip(keys, parts, items, strict=True):
            yield from self._leaves(part, item, f"{path}.{key}")


def _taken_apart(value: Any) -> list[Any]:
    """The leaves of an object whose class is registered with a framework. A list of them does as well."""
    leaves = [value]
    for module in filter(None, map(sys.modules.get, ("jax.tree_util", "torch.utils._pytree"))):
        leaves = module.tree_leaves(leaves)
    return list(value) if type(value) in (tuple, list) else leaves


@cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("Results", fields)


def _build(tree: Tree, arrays: Iterator[Any]) -> Any:
    if tree[0] in ("leaf", "constant"):
        return next(arrays) if tree[0] == "leaf" else tree[1]
    items = [_build(part, arrays) for part in ([["leaf"]] * tree[1] if tree[0] == "opaque" else tree[-1])]
    if tree[0] == "dict":
        return Fields(zip(tree[1], items, strict=True))
    if tree[0] == "namedtuple":
        return _named_tuple(tuple(tree[1]))(*items)
    return items if tree[0] == "list" else tuple(items)
