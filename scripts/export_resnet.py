"""Write timm's ResNet-18 as an ONNX file, straight from its published weights (no PyTorch needed).

python scripts/export_resnet.py [OUTPUT.onnx]
"""

import argparse
from pathlib import Path

import platformdirs
from exporting.network import Network
from onnx import ModelProto

from shortrt.files import atomic_write

REPOSITORY = "timm/resnet18.a1_in1k"
DEFAULT_PATH = platformdirs.user_cache_path("shortrt-examples") / "resnet18.onnx"


def resnet() -> ModelProto:
    """From `image` [batch, 3, 224, 224] to `logits`."""
    net = Network(REPOSITORY)
    pooled = net.op("Flatten", net.op("GlobalAveragePool", net.residual_stages("image")))
    return net.model({"image": ["batch", 3, 224, 224]}, {"logits": net.op("Gemm", pooled, *net.parts("fc"), transB=1)})


def export(path: Path = DEFAULT_PATH) -> Path:
    """Download the weights and write the model to `path`."""
    model = resnet()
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
