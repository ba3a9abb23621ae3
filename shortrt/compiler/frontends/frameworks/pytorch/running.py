"""Running a module, or the graph that it was exported to, in PyTorch and without a trace."""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from shortrt.compiler.frontends.frameworks.pytorch.attributes import borrowed
from shortrt.compiler.frontends.frameworks.pytorch.devices import true_float32
from shortrt.compiler.frontends.frameworks.pytorch.interface import is_constant

_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}  # as a share of the largest magnitude
_TOLERANCE = 1e-4


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@contextlib.contextmanager
def as_exported(module: Any, written: Collection[str] = ()) -> Iterator[None]:
    """The setting in which a module is traced and run. It and the random generators are as they were afterwards."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    # That path gives zeros for padded positions, and cannot be exported.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with borrowed(module, written), _generators_kept(), torch.no_grad():
            # A model of transformers returns a cache by default, as an object that no export can hold.
            for each in module.modules():
                if getattr(getattr(each, "config", None), "use_cache", None) is True:
                    each.config.use_cache = False
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


class Runner(NamedTuple):
    """Gives a program's results, constants among them, then the tensors that it wrote. It changes no argument.

    With state, they are those of a second call. Without a `seed`, random numbers differ from run to run.
    """

    program: Any
    written: Sequence[int]
    state: Sequence[str]
    devices: Sequence[Any] | None = None  # on which a module that is on a GPU takes its tensors

    def eager(self, module: Any, tensors: Sequence[Any], seed: int | None = None) -> list[Any]:
        def call(leaves: list[Any]) -> list[Any]:
            args, named = pytree.tree_unflatten(leaves, self.program.call_spec.in_spec)
            return list(pytree.tree_leaves(module(*args, **named)))

        with as_exported(module, self.state):
            if self.devices is None:
                return self._results(call, tensors, seed)
            with true_float32():
                moved = [x.to(device) for x, device in zip(tensors, self.devices, strict=True)]
                return [y.cpu() if torch.is_tensor(y) else y for y in self._results(call, moved, seed)]

    def traced(self, interpreter: Any, tensors: Sequence[Any], seed: int | None = None) -> list[Any]:
        """Node by node, since the program's own `module()` runs the text of its guards as code."""
        signature, weights = self.program.graph_signature, {**self.program.state_dict, **self.program.constants}
        weights |= {name: weights[name].detach().clone() for name in self.state}

        def call(leaves: list[Any]) -> list[Any]:
            given = iter(leaves)
            arguments = {s.arg.name: weights[s.target] if s.target else next(given) for s in signature.input_specs}
            pairs = list(zip(signature.output_specs, map(_own, interpreter.run(*arguments.values())), strict=True))
            for spec, value in pairs:
                if spec.kind.name.endswith("_MUTATION"):
                    (arguments if spec.kind.name.startswith("USER") else weights)[spec.target].copy_(value)
            return [value for spec, value in pairs if spec.kind.name == "USER_OUTPUT"]

        with _generators_kept(), torch.no_grad():
            return self._results(call, tensors, seed)

    def _results(self, call: Callable[[list[Any]], list[Any]], tensors: Sequence[Any], seed: int | None) -> list[Any]:
        given = [spec.arg for spec in self.program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
        if seed is None:
            torch.default_generator.seed()
        else:
            torch.default_generator.manual_seed(seed)
        for _ in range(1 + bool(self.state)):
            copies = list(map(_own, tensors))
            rest = iter(copies)
            results = call([each.value if is_constant(each) else next(rest) for each in given])
        return [*results, *(copies[at] for at in self.written)]


def _own(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def agree(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two lists of results are the same but for rounding."""
    return len(first) == len(second) and all(map(_is_close, first, second))


def _is_close(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return type(a) is type(b) and bool(a == b)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if not a.is_floating_point() or not a.numel():
        return bool(torch.equal(a, b))
    # A mask's least float would make any difference look small.
    scale = float(a.double().nan_to_num(0, 0, 0).abs().where(a > torch.finfo(a.dtype).min / 2, 0).max())
    tolerance = _TOLERANCES.get(a.dtype, _TOLERANCE)
    return bool(torch.allclose(a.double(), b.double(), tolerance, tolerance * scale, equal_nan=True))
