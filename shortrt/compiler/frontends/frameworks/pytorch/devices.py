"""A module on a GPU. Its graph is converted as if it were on the CPU, and only the module itself runs where it is."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

from shortrt.errors import CompileError

_AUTOCAST = torch.ops.higher_order.wrap_with_autocast  # it takes a device, a type and whether it is on


def input_devices(program: Any) -> list[Any]:
    """Where each of its tensor arguments lay when it was traced."""
    names = set(program.graph_signature.user_inputs)
    fakes = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    return [fake.device for fake in fakes if isinstance(fake, torch.Tensor)]


def gpu_of(program: Any) -> Any:
    """The first GPU on which it has a tensor, if any. PyTorch calls AMD's `cuda` too."""
    fakes = (node.meta.get("val") for node in program.graph.nodes)
    return next((fake.device for fake in fakes if isinstance(fake, torch.Tensor) and fake.is_cuda), None)


def uri_of(gpu: Any) -> str:
    return f"{'hip' if torch.version.hip else 'cuda'}://{gpu.index or 0}"


def _uses_autocast(program: Any) -> bool:
    """Around it, or within it. A graph does not show those casts, and the CPU has other rules for them."""
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    regions = (node for graph in graphs for node in graph.nodes if node.target is _AUTOCAST)
    return any(map(torch.is_autocast_enabled, ("cpu", "cuda"))) or any(node.args[2] for node in regions)


def on_cpu(program: Any, name: str) -> Any:
    """It leaves the given program as it is."""
    if gpu_of(program) is None:
        return program
    if _uses_autocast(program):
        raise CompileError(
            f"{name} is on a GPU and runs under torch.autocast, which shortrt does not follow there.\n"
            'Turn autocast off, and give precision="bf16" or convert the module with .bfloat16().'
        )
    moved = copy.copy(program)
    moved._graph_module = copy.deepcopy(program.graph_module)
    moved._state_dict, moved._constants = dict(program.state_dict), dict(program.constants)
    return move_to_device_pass(moved, "cpu")


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """By default, convolutions on NVIDIA's GPUs round their operands to 10 bits."""
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    before = [each.fp32_precision for each in settings]
    try:
        for each in settings:
            each.fp32_precision = "ieee"
        yield
    finally:
        for each, precision in zip(settings, before, strict=True):
            each.fp32_precision = precision
