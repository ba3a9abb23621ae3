"""The back end of `torch.compile(model, backend="shortrt")`, which PyTorch finds by its entry point."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from shortrt.arrays.creation import asarray, from_dlpack
from shortrt.compiler.frontends.frameworks.pytorch.exporting import to_numpy, to_tensor
from shortrt.compiler.frontends.frameworks.pytorch.programs import from_module
from shortrt.errors import ArgumentError, Error, require
from shortrt.execution.program import Program
from shortrt.hal.device import as_device
from shortrt.loading import load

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
        self._graph, self._device, self._options = graph, as_device(options.pop("device", None)), options
        nodes = [node for node in graph.graph.nodes if node.op == "placeholder"]
        self._fakes = fakes = [node.meta["example_value"] for node in nodes]
        tensors = [at for at, fake in enumerate(fakes) if isinstance(fake, torch.Tensor)]
        self._weights = [at for at in tensors if _is_weight(nodes[at])]
        self._inputs = [at for at in tensors if at not in self._weights]
        axes = {str(n): (at, axis) for at in self._inputs for axis, n in enumerate(fakes[at].shape)}
        numbers = [at for at in range(len(fakes)) if at not in tensors]
        self._sizes = {at: axes[str(fakes[at])] for at in numbers if str(fakes[at]) in axes}
        self._numbers = [at for at in numbers if at not in self._sizes]
        self._programs: dict[object, list[Program]] = {}

    def _key(self, args: Sequence[Any]) -> object:
        return *(_fingerprint(args[at]) for at in self._weights), *(args[at] for at in self._numbers)

    def call(self, *args: Any) -> Any:
        for program in self._programs.get(self._key(args), ()):
            with suppress(ArgumentError):  # it was exported for other sizes
                return self._run(program, args)
        program = self._load(args)
        key = self._key(args)  # anew, since loading may find that some weights are arguments
        self._programs = dict(list(self._programs.items())[1 - _KEPT :]) | {
            key: [*self._programs.get(key, ()), program]
        }
        return self._run(program, args)

    def _load(self, args: Sequence[Any]) -> Program:
        graph, inputs, sizes = self._graph, self._inputs, self._sizes

        class Graph(torch.nn.Module):  # type: ignore[misc]
            def forward(self, tensors: list[Any]) -> Any:
                given = dict(enumerate(args)) | dict(self.weights()) | dict(zip(inputs, tensors, strict=True))
                given |= {at: given[source].shape[axis] for at, (source, axis) in sizes.items()}
                return list(graph.forward(*given.values()))

            def weights(self) -> Any:
                return ((int(name), weight) for name, weight in self.named_buffers(remove_duplicate=False))

        module = Graph().eval()
        for at in self._weights:
            module.register_buffer(str(at), args[at].detach())
        auto = torch.export.Dim.AUTO
        axes = [{a: auto for a, n in enumerate(self._fakes[at].shape) if not isinstance(n, int)} for at in inputs]
        exported = from_module(module, ([args[at] for at in inputs],), {}, (axes,))
        if changed := [int(name) for name in exported.mutated[1]]:  # these are the user's to see, so they are arguments
            self._weights, self._inputs = [at for at in self._weights if at not in changed], inputs + changed
            return self._load(args)
        return load(exported, self._device, **self._options)

    def _run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        tensors, ports = [args[at] for at in self._inputs], program["main"].signature.inputs
        # The call has ended before this returns, so it may read the tensors' own memory.
        arrays = [
            (asarray if port.written else from_dlpack)(to_numpy(tensor), device=self._device)
            for port, tensor in zip(ports, tensors, strict=True)
        ]
        nodes = next(node for node in self._graph.graph.nodes if node.op == "output").args[0]
        results = [_result(*pair) for pair in zip(program(arrays), nodes, strict=True)]
        for port, tensor, array in zip(ports, tensors, arrays, strict=True):
            if port.written:
                tensor.detach().copy_(to_tensor(array.numpy()))
        learning = [x for x in args if getattr(x, "requires_grad", False)] if torch.is_grad_enabled() else []
        places = [at for at, x in enumerate(results) if learning and torch.is_tensor(x) and x.is_floating_point()]
        for at, x in zip(
            places, _NoGradient.apply([results[at] for at in places], *learning) if places else (), strict=True
        ):
            results[at] = x
        return results


def _is_weight(node: Any) -> bool:
    fake = node.meta["example_value"]
    static = isinstance(fake, torch.nn.Parameter) or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(static) and all(isinstance(size, int) for size in fake.shape)


def _fingerprint(weight: Any) -> int:
    """A change through `.data` or NumPy leaves PyTorch's version counter as it was, so only the bytes can tell."""
    return int(require("xxhash", "torch").xxh3_128_intdigest(to_numpy(weight).reshape(-1).view(np.uint8)))


def _result(value: Any, node: Any) -> Any:
    if not hasattr(value, "map"):
        return value
    fake = node.meta["example_value"]
    with value.map() as host:
        return to_tensor(host).to(fake.device) if isinstance(fake, torch.Tensor) else host.item()
