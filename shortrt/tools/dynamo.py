"""The back end of `torch.compile(model, backend="shortrt")`, which PyTorch finds by its entry point."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from shortrt.arrays.array import DeviceArray
from shortrt.arrays.creation import asarray
from shortrt.compiler.frontends.frameworks.pytorch import splitting
from shortrt.compiler.frontends.frameworks.pytorch.devices import uri_of
from shortrt.compiler.frontends.frameworks.pytorch.layouts import (
    Layouts,
    changes_layouts,
    memory_order,
    operator_name,
    overlap,
)
from shortrt.compiler.frontends.frameworks.pytorch.programs import TorchProgram, from_module
from shortrt.compiler.frontends.frameworks.pytorch.tensors import to_numpy, to_tensor
from shortrt.dtypes import Array
from shortrt.errors import ArgumentError, CompileError, Error
from shortrt.execution.function import flat_call
from shortrt.execution.program import Program
from shortrt.hal.device import as_device
from shortrt.loading import load
from shortrt.tools.fingerprints import Fingerprints

_KEPT = 64  # programs for one graph: modules of one class share it, and each has its own weights
_OPTIONS = ("check", "device", "flags", "precision")


def backend(
    graph: Any, example: Sequence[Any], options: Mapping[str, Any] | None = None, **_: Any
) -> Callable[..., Any]:
    if unknown := set(options or ()) - set(_OPTIONS):
        raise ArgumentError(f"The back end has no option {unknown.pop()!r}.\nIt has: {', '.join(_OPTIONS)}.")
    return _Graph(graph, dict(options or {})).call


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    """Inference works with gradients enabled, as they are by default. It is asking for one that fails."""

    @staticmethod
    def forward(context: Any, results: list[Any], *_: Any) -> tuple[Any, ...]:
        return tuple(results)

    @staticmethod
    def backward(context: Any, *_: Any) -> None:
        raise Error(
            'torch.compile(backend="shortrt") is for inference, and computes no gradients.\n'
            "Train with another back end, and run this one under torch.no_grad()."
        )


class _Graph:
    """Weights are compiled in, since only constants are packed and folded. Each call checks that they still hold."""

    def __init__(self, graph: Any, options: dict[str, Any]) -> None:
        self._graph, self._options = graph, options
        nodes = [node for node in graph.graph.nodes if node.op == "placeholder"]
        self._fakes = fakes = [node.meta["example_value"] for node in nodes]
        tensors = [at for at, fake in enumerate(fakes) if isinstance(fake, torch.Tensor)]
        gpus = (uri_of(fakes[at].device) for at in tensors if fakes[at].is_cuda)
        self._device = as_device(options.pop("device", None) or next(gpus, None))
        self._floats = [at for at in tensors if _is_float(nodes[at])]
        tensors = [at for at in tensors if at not in self._floats]
        self._weights = [at for at in tensors if _is_weight(nodes[at])]
        self._inputs = [at for at in tensors if at not in self._weights]
        axes = {str(n): (at, axis) for at in self._inputs for axis, n in enumerate(fakes[at].shape)}
        numbers = [at for at in range(len(fakes)) if at not in tensors + self._floats]
        self._sizes = {at: axes[str(fakes[at])] for at in numbers if str(fakes[at]) in axes}
        self._numbers = [at for at in numbers if at not in self._sizes]
        self._programs: dict[object, list[_Built]] = {}
        self._fingerprints = Fingerprints()
        self._layouts, self._orders = Layouts(graph.graph), dict[int, list[int]]()
        can_be_compiled = self._layouts.can_be_kept and self._inputs  # a program needs an argument
        self._instead: Callable[..., Any] | None = None if can_be_compiled else graph.forward

    def _key(self, args: Sequence[Any]) -> object:
        numbers = [args[at] for at in self._numbers] + [args[at].item().hex() for at in self._floats]
        return self._fingerprints.of([args[at] for at in self._weights]), *numbers

    def call(self, *args: Any) -> Any:
        if self._instead:
            return self._instead(*args)
        for program in self._programs.get(self._key(args), ()):
            try:
                return self._run(program, args)
            except ArgumentError:  # it was exported for other sizes
                continue
        try:
            exported = self._export(args)
            if self._layouts.computed or exported.mutated[0]:
                program = _Built(load(exported, self._device, **self._options), len(self._layouts.computed))
            else:  # it only makes views
                self._instead = self._graph.forward
        except CompileError as error:
            self._instead = self._in_pieces(error)
        if self._instead:
            return self._instead(*args)
        key = self._key(args)  # anew, since exporting may find that some weights are arguments
        self._programs = dict(list(self._programs.items())[1 - _KEPT :]) | {
            key: [*self._programs.get(key, ()), program]
        }
        return self._run(program, args)

    def _in_pieces(self, error: CompileError) -> Callable[..., Any]:
        """For a graph that cannot be compiled as a whole."""
        graph, options = self._graph.graph, self._options | {"device": self._device}
        eager = []
        if not changes_layouts(graph) and not (eager := splitting.settings(graph)):
            eager = splitting.refused(graph)
            if names := ", ".join(sorted(set(map(operator_name, eager)))):
                _warn_once(f"shortrt cannot compile {names}, so PyTorch runs that eagerly.")
        if not eager:
            _warn_once(f"PyTorch runs a whole graph eagerly, since shortrt cannot compile it: {error}")
            return cast(Callable[..., Any], self._graph.forward)
        return splitting.split(self._graph, set(eager), lambda piece: _Graph(piece, dict(options)).call)

    def _in_memory_order(self, args: Sequence[Any]) -> list[Any]:
        """The inputs as a program takes them. Their layout decides whether a reshape is a view or a copy."""
        tensors = []
        for at in self._inputs:
            if (order := self._orders.get(at)) is None:
                order = self._orders[at] = memory_order(args[at])
            tensors.append(args[at] if order == sorted(order) else args[at].permute(order))
        return tensors

    def _export(self, args: Sequence[Any]) -> TorchProgram:
        graph, inputs, sizes, computed = self._graph, self._inputs, self._sizes, self._layouts.computed
        example, orders = self._in_memory_order(args), self._orders
        floats = {at: np.float64(args[at].item()) for at in self._floats}  # whose `item` gives a constant

        def as_given(tensor: Any, order: list[int]) -> Any:
            return tensor if order == sorted(order) else tensor.permute(np.argsort(order).tolist())

        class Graph(torch.nn.Module):  # type: ignore[misc]
            def forward(self, tensors: list[Any]) -> Any:
                given = dict(enumerate(args)) | floats | dict(self.weights())
                given |= {at: as_given(tensor, orders[at]) for at, tensor in zip(inputs, tensors, strict=True)}
                given |= {at: given[source].shape[axis] for at, (source, axis) in sizes.items()}
                results = graph.forward(*given.values())
                return [results[at] for at in computed]

            def weights(self) -> Any:
                return ((int(name), weight) for name, weight in self.named_buffers(remove_duplicate=False))

        module = Graph().eval()
        for at in self._weights:
            module.register_buffer(str(at), args[at].detach())
        shapes = [[self._fakes[at].shape[axis] for axis in orders[at]] for at in inputs]
        axes = [{a: torch.export.Dim.AUTO for a, n in enumerate(shape) if not isinstance(n, int)} for shape in shapes]
        exported = from_module(module, (example,), {}, (axes,))
        exported.takes_small_sizes = False
        if changed := [int(name) for name in exported.mutated[1]]:  # these are the user's to see, so they are arguments
            self._weights, self._inputs = [at for at in self._weights if at not in changed], inputs + changed
            return self._export(args)
        return exported

    def _run(self, built: "_Built", args: Sequence[Any]) -> Any:
        tensors, layouts = self._in_memory_order(args), self._layouts
        arrays: list[Any] = list(map(_as_array, tensors))
        for port in built.written:
            others = (x for at, x in enumerate(args) if at != self._inputs[port] and isinstance(x, torch.Tensor))
            # A program has each argument to itself, and without gaps.
            if not tensors[port].is_contiguous() or any(overlap(tensors[port], other) for other in others):
                return self._graph.forward(*args)
            arrays[port] = asarray(arrays[port], device=self._device)
        given = built.run(arrays)[::-1]
        values = [_take_result(given, layouts.results[at]) for at in layouts.computed]
        for port in built.written:
            tensors[port].detach().copy_(_take_result([arrays[port]], tensors[port]))
        results = layouts.arranged(args, values)
        if not torch.is_grad_enabled():
            return results
        learning = [x for x in args if getattr(x, "requires_grad", False)]
        places = [at for at in layouts.computed if torch.is_tensor(results[at]) and results[at].is_floating_point()]
        if learning and places:
            for at, x in zip(places, _NoGradient.apply([results[at] for at in places], *learning), strict=True):
                results[at] = x
        return results


@functools.cache
def _warn_once(text: str) -> None:
    """PyTorch hands over a graph again for each new kind of call."""
    warnings.warn(text, stacklevel=2)


def _is_float(node: Any) -> bool:
    """Whether it is a Python float that may change, such as a norm's epsilon. PyTorch passes that as a tensor."""
    is_wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_wrapped and node.meta["example_value"].ndim == 0 and all(user.target == "item" for user in node.users)


def _is_weight(node: Any) -> bool:
    fake = node.meta["example_value"]
    static = isinstance(fake, torch.nn.Parameter) or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(static) and all(isinstance(size, int) for size in fake.shape)


class _Built:
    """A program for one graph, and how to call it on tensors."""

    def __init__(self, program: Program, count: int) -> None:
        """It gives `count` values."""
        self._function = function = program["main"]
        self.written = [at for at, port in enumerate(function.signature.inputs) if port.written]
        self._flat = flat_call(function) if len(function.signature.outputs) == count > 0 else None

    def run(self, arrays: list[Any]) -> list[Any]:
        if self._flat is None:  # some of its values are constants
            return list(self._function(arrays))
        results = self._flat(*arrays)
        return list(results) if type(results) is tuple else [results]


def _as_array(tensor: Any) -> Any:
    try:
        array: Array = tensor.numpy()
    except (TypeError, RuntimeError):  # it needs a gradient, lies on a GPU, or has a type that NumPy itself lacks
        return tensor.detach().resolve_conj().resolve_neg() if tensor.is_cuda else to_numpy(tensor)
    return array


def _take_result(values: list[Any], fake: Any) -> Any:
    """From the end of the list. An array that nothing else refers to hands over its memory."""
    if type(values[-1]) is not DeviceArray:
        return values.pop()
    if getattr(fake, "is_cuda", False):
        return torch.from_dlpack(values.pop()).to(fake.device)
    host = values.pop().numpy()
    if not isinstance(fake, torch.Tensor):
        return host.item()
    tensor = torch.from_numpy(host) if host.size and host.dtype.isbuiltin == 1 else to_tensor(host)
    return tensor if fake.is_cpu else tensor.to(fake.device)
