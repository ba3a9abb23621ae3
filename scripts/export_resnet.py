"""Write timm's ResNet-18 as an ONNX file, straight from its published weights (no PyTorch needed).

python scripts/export_resnet.py [OUTPUT.onnx]
"""

import argparse
from pathlib import Path
from typing import Any

import platformdirs
from huggingface_hub import hf_hub_download
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from shortrt.files import atomic_write

REPOSITORY = "timm/resnet18.a1_in1k"
DEFAULT_PATH = platformdirs.user_cache_path("shortrt-examples") / "resnet18.onnx"


def resnet(weights: dict[str, Any]) -> ModelProto:
    """The graph of a ResNet of basic blocks, from `image` [batch, 3, 224, 224] to `logits`."""
    nodes: list[NodeProto] = []

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def conv_norm(x: str, conv: str, norm: str, stride: int) -> str:
        size = weights[f"{conv}.weight"].shape[-1]
        x = op("Conv", x, f"{conv}.weight", kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        return op("BatchNormalization", x, *(f"{norm}.{p}" for p in ("weight", "bias", "running_mean", "running_var")))

    x = op("Relu", conv_norm("image", "conv1", "bn1", stride=2))
    x = op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted(key.removesuffix(".conv1.weight") for key in weights if key.endswith(".conv1.weight")):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = op("Relu", conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride=2 if shrinks else 1))
        y = conv_norm(y, f"{block}.conv2", f"{block}.bn2", stride=1)
        if shrinks:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride=2)
        x = op("Relu", op("Add", y, x))
    x = op("Flatten", op("GlobalAveragePool", x))
    nodes.append(helper.make_node("Gemm", [x, "fc.weight", "fc.bias"], ["logits"], "fc", transB=1))

    used = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", len(weights["fc.bias"])])],
        [numpy_helper.from_array(array, name) for name, array in sorted(weights.items()) if name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def export(path: Path = DEFAULT_PATH) -> Path:
    """Download the weights and write the model to `path`."""
    model = resnet(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(model.SerializeToString())
    return path


def exported() -> Path:
    """The model's file in the user's cache folder, written on first use."""
    return DEFAULT_PATH if DEFAULT_PATH.exists() else export()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write ResNet-18 as an ONNX file.")
    parser.add_argument("output", nargs="?", type=Path, default=DEFAULT_PATH)
    print(export(parser.parse_args().output))
