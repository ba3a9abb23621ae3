"""Building a graph from a checkpoint's named weights."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from huggingface_hub import hf_hub_download
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference
from safetensors.numpy import load_file

from shortrt.files import atomic_write

Shapes = Mapping[str, Sequence[int | str]]


def settings(repository: str, name: str = "config.json") -> dict[str, Any]:
    return dict(json.loads(Path(hf_hub_download(repository, name)).read_bytes()))


def cached(name: str, build: Callable[[], ModelProto]) -> Path:
    """A model's file in the user's cache folder, written on first use."""
    path = platformdirs.user_cache_path("shortrt-examples", ensure_exists=True) / f"{name}.onnx"
    if not path.exists():
        with atomic_write(path) as file:
            file.write(build().SerializeToString())
    return path


class Network:
    """Values go by name. A layer is named as in the checkpoint, without `.weight` or `.bias`."""

    def __init__(self, repository: str) -> None:
        self.weights = load_file(hf_hub_download(repository, "model.safetensors"))
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is no name is a constant: float32, unless it holds integers."""
        names = []
        for given in inputs:
            if not isinstance(given, str):
                array = np.asarray(given, np.int64 if np.asarray(given).dtype.kind == "i" else np.float32)
                self._constants.append(numpy_helper.from_array(array, given := f"constant_{len(self._constants)}"))
            names.append(given)
        self._nodes.append(helper.make_node(kind, names, [name := f"{kind}_{len(self._nodes)}"], name, **attributes))
        return name

    def parts(self, layer: str, names: str = "weight bias") -> list[Any]:
        return [self.weights[key] for name in names.split() if (key := f"{layer}.{name}") in self.weights]

    def linear(self, x: str, layer: str) -> str:
        weight, *bias = self.parts(layer)
        y = self.op("MatMul", x, weight.T)
        return self.op("Add", y, *bias) if bias else y

    def norm(self, x: str, layer: str) -> str:
        return self.op("LayerNormalization", x, *self.parts(layer))

    def convolve(self, x: str, layer: str, stride: int = 1) -> str:
        taps = self.parts(layer)[0].shape[2:]
        return self.op("Conv", x, *self.parts(layer), strides=[stride] * len(taps), pads=[n // 2 for n in taps] * 2)

    def residual_stages(self, image: str, prefix: str = "") -> str:
        """A ResNet of basic or bottleneck blocks, up to its last feature map."""

        def unit(x: str, convolution: str, norm: str, stride: int) -> str:
            statistics = self.parts(norm, "weight bias running_mean running_var")
            return self.op("BatchNormalization", self.convolve(x, convolution, stride), *statistics)

        x = self.op("Relu", unit(image, f"{prefix}conv1", f"{prefix}bn1", 2))
        x = self.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for block in sorted(
            key.partition(".bn1.")[0] for key in self.weights if "layer" in key and key.endswith(".bn1.bias")
        ):
            count, projects = 2 + bool(self.parts(f"{block}.conv3")), bool(self.parts(f"{block}.downsample.0"))
            y, stride = x, 2 if projects and "layer1" not in block else 1
            for at in range(1, count + 1):
                y = unit(
                    self.op("Relu", y) if at > 1 else y,
                    f"{block}.conv{at}",
                    f"{block}.bn{at}",
                    stride if at == count - 1 else 1,
                )
            x = self.op(
                "Relu",
                self.op("Add", y, unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride) if projects else x),
            )
        return x

    def heads(self, x: str, layer: str, count: int) -> str:
        """A projection of [token, feature], as [head, token, feature]."""
        shape = [-1, count, len(self.parts(layer)[0]) // count]
        return self.op("Transpose", self.op("Reshape", self.linear(x, layer), shape), perm=[1, 0, 2])

    def attend(self, x: str, keys: str, values: str, layer: str, count: int) -> str:
        width = len(self.parts(f"{layer}.q_proj")[0])
        scores = self.op("MatMul", self.heads(x, f"{layer}.q_proj", count), self.op("Transpose", keys, perm=[0, 2, 1]))
        mixed = self.op("MatMul", self.op("Softmax", self.op("Mul", scores, (width // count) ** -0.5)), values)
        return self.linear(
            self.op("Reshape", self.op("Transpose", mixed, perm=[1, 0, 2]), [-1, width]), f"{layer}.out_proj"
        )

    def model(self, inputs: Shapes, outputs: Mapping[str, str], integers: Sequence[str] = ()) -> ModelProto:
        """`outputs` maps each result's public name to its value."""
        self._nodes += [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]

        def declared(name: str, shape: Sequence[int | str] | None) -> Any:
            return helper.make_tensor_value_info(
                name, TensorProto.INT64 if name in integers else TensorProto.FLOAT, shape
            )

        ends = [declared(*each) for each in inputs.items()], [declared(name, None) for name in outputs]
        graph = helper.make_graph(self._nodes, "main", *ends, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        return shape_inference.infer_shapes(model, data_prop=True)  # a valid file states the ranks of its results
