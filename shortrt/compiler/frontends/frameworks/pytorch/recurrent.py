"""Exporting a recurrent layer as one operator. PyTorch would trace each step, and so fix the length."""

from typing import Any

import torch

# The operator, and where its gates are among PyTorch's.
_LAYERS = {torch.lstm: ("LSTM", (0, 3, 1, 2)), torch.gru: ("GRU", (1, 0, 2)), torch.rnn_tanh: ("RNN", (0,))}


class WholeLayers(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A packed sequence has its batch sizes second, training may drop out, and a projection makes the states unlike.
        if function in _LAYERS and len(args) == 9 and isinstance(args[3], bool) and not (args[5] and args[6]):
            states = list(args[1]) if function is torch.lstm else [args[1]]
            if states[0].shape[-1] == states[-1].shape[-1]:
                return _layers(*_LAYERS[function], args[0], states, *args[2:])
        return function(*args, **(kwargs or {}))


class NoisyLayers(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Has such an operator give random numbers when it is run. Its zeros would hide what follows."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = function(*args, **(kwargs or {}))
        return [each.normal_() for each in results] if "onnx_symbolic" in str(function) else results


def _layers(operator: str, order: tuple[int, ...], x: Any, states: list[Any], weights: Any, *options: Any) -> Any:
    biased, count, _, _, both_ways, batch_first = options
    ways, each, width = 1 + both_ways, 2 + 2 * biased, int(states[0].shape[-1])
    attributes = {"hidden_size": width, "direction": "bidirectional" if both_ways else "forward"}
    attributes |= {"linear_before_reset": 1} if operator == "GRU" else {}
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for layer in range(count):
        own = weights[layer * ways * each : (layer + 1) * ways * each]
        ordered = [torch.cat([w[gate * width : (gate + 1) * width] for gate in order]) for w in own]
        inputs, recurrent, *biases = (torch.stack(ordered[at::each]) for at in range(each))
        starts = [state[layer * ways : (layer + 1) * ways] for state in states]
        y, *ends = torch.onnx.ops.symbolic_multi_out(
            operator,
            [x, inputs, recurrent, torch.cat(biases, 1) if biased else None, None, *starts],
            attributes,
            dtypes=[x.dtype] * (1 + len(starts)),
            shapes=[(x.shape[0], ways, x.shape[1], width), *(start.shape for start in starts)],
        )
        x = torch.cat(y.unbind(1), -1)
        finals.append(ends)
    return (x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True)))
