"""One run of `torch.export`, with a record of what the module did that its graph does not show."""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from shortrt.compiler.frontends.frameworks.pytorch.aliasing import is_idle_dropout, storage_of, written_weights
from shortrt.compiler.frontends.frameworks.pytorch.attributes import contents
from shortrt.compiler.frontends.frameworks.pytorch.recurrent import WholeLayers
from shortrt.compiler.frontends.frameworks.pytorch.running import as_exported


class Trace(NamedTuple):
    program: Any
    changed: bool  # whether it may have changed anything but buffers and parameters
    branching: Sequence[str]  # the code that tested a dynamic size, whose other branches the graph lacks


class _AsEager(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """What tracing would give another meaning."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__set__:
            raise RuntimeError("it assigns to a tensor's .data")
        if args and is_idle_dropout(function, args, kwargs or {}):
            return args[0]
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _branching_code() -> Iterator[set[str]]:
    """Collects the functions outside PyTorch that ask for the truth of a condition on sizes."""
    found, decide = set[str](), torch.SymBool.__bool__

    def noted(condition: Any) -> bool:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") == "torch":  # as for the truth of a size itself
            frame = frame.f_back
        if not frame.f_globals.get("__name__", "").startswith("torch."):
            constants = [each for each in frame.f_code.co_consts if isinstance(each, int | float | str | tuple)]
            found.add(repr((frame.f_code.co_code, frame.f_code.co_names, constants)))
        return bool(decide(condition))

    torch.SymBool.__bool__ = noted
    try:
        yield found
    finally:
        torch.SymBool.__bool__ = decide


def _generators() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), *rest


def is_unchanged(old: Any, new: Any) -> bool:
    """Tensors count by their identity, since those of a trace have no values."""
    if type(old) is not type(new):
        return False
    if isinstance(old, np.ndarray):
        return bool(old.shape == new.shape and old.tobytes() == new.tobytes())
    return old is new or (isinstance(old, int | float | str | bytes | torch.device | np.generic) and bool(old == new))


def is_alike(old: Any, new: Any) -> bool:
    """Whether both are tensors, and one can be copied into the other as it is."""
    are_tensors = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
    return are_tensors and (old.shape, old.dtype) == (new.shape, new.dtype)


def owner_of(module: Any, path: str) -> tuple[Any, str]:
    prefix, _, name = path.rpartition(".")
    return module.get_submodule(prefix), name


def make_buffers(module: Any, paths: Sequence[str]) -> None:
    """Of a borrowed module. A buffer that is None becomes an attribute, since PyTorch would write it to an argument."""
    for owner, name in (owner_of(module, path) for path in paths):
        owner.register_buffer(name, vars(owner).pop(name), persistent=False)
    for owner in module.modules():
        for name in [name for name, buffer in owner._buffers.items() if buffer is None]:
            vars(owner)[name] = owner._buffers.pop(name)


class _Watch:
    """Hooks that see the attributes before and after a call, which PyTorch then puts back."""

    def __init__(self) -> None:
        self.changed = False

    def before(self, module: Any, args: Any) -> None:
        self._contents, self._generators = contents(module), _generators()
        self._buffers = dict(module.named_buffers(remove_duplicate=False))

    def after(self, module: Any, args: Any, results: Any) -> Any:
        old, new = self._contents, contents(module)
        changed = {path for path in old.keys() | new.keys() if not is_unchanged(old.get(path), new.get(path))}
        # A recurrent layer notes where its weights are whenever those are swapped, as they are for a trace.
        others = [path for path in changed - self._buffers.keys() if "_flat_weight" not in path]
        self.changed = bool(others) or _generators() != self._generators
        assigned = sorted(changed & self._buffers.keys())
        for path in assigned:
            if not is_alike(old[path], new.get(path)):
                raise RuntimeError(f"a call changes the shape or type of the state {path}")
            setattr(*owner_of(module, path), new[path].clone())
        # Each assignment becomes a copy into the old buffer at the end, which must reach no view of that.
        return pytree.tree_map_only(torch.Tensor, torch.clone, results) if assigned else None


def trace(module: Any, args: Any, named: Any, dynamic_shapes: Any, buffers: Sequence[str]) -> Trace:
    """`buffers` are plain attributes that count as buffers."""
    watch = _Watch()
    with as_exported(module), WholeLayers(), _AsEager(), _branching_code() as branching:
        make_buffers(module, buffers)
        module.register_forward_pre_hook(watch.before, prepend=True)
        module.register_forward_hook(watch.after)
        program = torch.export.export(module, args, named, dynamic_shapes=dynamic_shapes, strict=False)
        own = {storage_of(value) for value in contents(module).values()}
    written = (written_weights(program) - set(program.graph_signature.buffers)) & program.constants.keys()
    if any(storage_of(program.constants[name]) not in own for name in written):  # running it would change that tensor
        raise RuntimeError("it writes to a tensor that is neither an argument nor an attribute of a module")
    return Trace(program, watch.changed or bool(written), sorted(branching))
