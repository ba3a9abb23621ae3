"""What a module holds in its attributes, and lending the module to code that may change them."""

import collections
import contextlib
import copy
import operator
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_LISTS = (list, collections.deque)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_DEEPEST = 3  # objects within objects. Beyond those lie trainers and data sets, rather than a module's state.


class Holder(NamedTuple):
    """A container that a module reaches, which for an object is its `__dict__`, and what it held then."""

    path: str
    container: Any
    items: dict[Any, Any]
    has_attributes: bool

    def path_of(self, key: Any) -> str:
        return f"{self.path}.{key}".removeprefix(".") if self.has_attributes else f"{self.path}[{key!r}]"


def _items(container: Any) -> dict[Any, Any]:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def _is_container(value: Any) -> bool:
    return type(value) in (*_DICTS, *_LISTS, set) or isinstance(value, tuple)


def _is_users_object(value: Any) -> bool:
    """Python's and PyTorch's own objects, such as queues and graphs, are not ours to put back."""
    package = str(type(value).__module__).partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package == "torch" or isinstance(value, type | torch.Tensor)
    return isinstance(value, types.SimpleNamespace) or (not is_foreign and hasattr(value, "__dict__"))


def holders(module: Any) -> list[Holder]:
    found: dict[int, Holder] = {}

    def visit(path: str, value: Any, depth: int, is_registry: bool = False) -> None:
        is_module = isinstance(value, torch.nn.Module)
        is_object = is_module or (depth < _DEEPEST and _is_users_object(value))
        container = vars(value) if is_object else value
        if not _is_container(container) or id(container) in found:
            return
        found[id(container)] = holder = Holder(path, container, _items(container), is_object or is_registry)
        for key, item in holder.items.items():
            if is_module and key in _REGISTRIES:
                visit(path, item, 0, is_registry=True)
            elif item is not None and not isinstance(item, str | int | float):
                visit(holder.path_of(key), item, 0 if is_module else depth + is_object)

    visit("", module, 0)
    return list(found.values())


def contents(module: Any) -> dict[str, Any]:
    """By path, such as `layer.cache['keys']`, each value that is not itself looked into."""
    found = holders(module)
    opened = {id(holder.container) for holder in found}
    return {
        holder.path_of(key): value.copy() if isinstance(value, np.ndarray) else value
        for holder in found
        for key, value in holder.items.items()
        if id(value) not in opened and id(getattr(value, "__dict__", None)) not in opened
    }


@contextlib.contextmanager
def borrowed(module: Any, written: Collection[str] = ()) -> Iterator[None]:
    """Undo whatever is done to a module. Its arrays are copies meanwhile, but of parameters only those `written`."""
    before, copies = holders(module), dict[int, Any]()
    parameters = {id(each) for name, each in module.named_parameters(remove_duplicate=False) if name in written}
    storages: dict[Any, Any] = {}  # so that the copies of two views of one tensor are views of one too

    def copied(value: Any) -> Any:
        is_parameter = isinstance(value, torch.nn.Parameter)
        if type(value) is tuple:
            items = tuple(map(copied, value))
            return value if all(map(operator.is_, items, value)) else items
        if not isinstance(value, torch.Tensor | np.ndarray) or (is_parameter and id(value) not in parameters):
            return value
        if id(value) not in copies:
            plain = value if is_parameter or isinstance(value, np.ndarray) else value.detach()
            copies[id(value)] = copy.deepcopy(plain, storages)
        return copies[id(value)]

    try:
        for holder in before:
            for key, value in holder.items.items() if isinstance(holder.container, (dict, *_LISTS)) else ():
                if (other := copied(value)) is not value:
                    holder.container[key] = other
        yield
    finally:
        for holder in before:
            _put_back(holder)


def _put_back(holder: Holder) -> None:
    container, old, new = holder.container, holder.items, _items(holder.container)
    if list(old) == list(new) and all(value is new[key] for key, value in old.items()):
        return
    if isinstance(container, dict):
        if list(old) != list(new):
            container.clear()
        for key, value in old.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(old.values())
