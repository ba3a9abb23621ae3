"""DETR, for one image of any size."""

import math

import numpy as np
from onnx import ModelProto, TensorProto

from exporting.network import Network, settings

REPOSITORY = "facebook/detr-resnet-50"


def _positions(net: Network, features: str, width: int) -> str:
    """[pixel, width]: the sines and cosines of each pixel's row, then those of its column."""
    op, halves = net.op, []
    for axis, shape in ((2, [-1, 1, 1]), (3, [1, -1, 1])):
        size = op("Cast", op("Gather", op("Shape", features), axis), to=TensorProto.FLOAT)
        angles = op("Div", op("Mul", op("Range", 1.0, op("Add", size, 1.0), 1.0), math.tau), op("Add", size, 1e-6))
        angles = op("Div", op("Reshape", angles, shape), 10000 ** (np.arange(width // 2) // 2 * 4 / width))
        waves = op("Sin", op("Add", angles, np.arange(width // 2) % 2 * math.pi / 2))
        halves.append(op("Pad", waves, [0, 0, (axis - 2) * width // 2, 0, 0, (3 - axis) * width // 2]))
    return op("Reshape", op("Add", *halves), [-1, width])


def detector() -> ModelProto:
    """From a normalised `image` to each query's `logits`, and its `boxes` as centre and size in parts of the image."""
    net, config = Network(REPOSITORY), settings(REPOSITORY)
    op, width, count = net.op, config["d_model"], config["encoder_attention_heads"]
    features = net.convolve(
        net.residual_stages("image", "model.backbone.conv_encoder.model."), "model.input_projection"
    )
    seen, places = (
        op("Reshape", op("Transpose", features, perm=[0, 2, 3, 1]), [-1, width]),
        _positions(net, features, width),
    )

    def attend(x: str, own: object, source: str, theirs: object, layer: str) -> str:
        keys, values = (
            net.heads(op("Add", source, theirs), f"{layer}.k_proj", count),
            net.heads(source, f"{layer}.v_proj", count),
        )
        return net.norm(op("Add", x, net.attend(op("Add", x, own), keys, values, layer, count)), f"{layer}_layer_norm")

    def feed_forward(x: str, layer: str) -> str:
        y = net.linear(op("Relu", net.linear(x, f"{layer}.fc1")), f"{layer}.fc2")
        return net.norm(op("Add", x, y), f"{layer}.final_layer_norm")

    for layer in (f"model.encoder.layers.{at}" for at in range(config["encoder_layers"])):
        seen = feed_forward(attend(seen, places, seen, places, f"{layer}.self_attn"), layer)
    (queries,) = net.parts("model.query_position_embeddings")
    x = op("Identity", np.zeros_like(queries))
    for layer in (f"model.decoder.layers.{at}" for at in range(config["decoder_layers"])):
        x = attend(x, queries, x, queries, f"{layer}.self_attn")
        x = feed_forward(attend(x, queries, seen, places, f"{layer}.encoder_attn"), layer)
    boxes = x = net.norm(x, "model.decoder.layernorm")
    for at, activation in enumerate(("Relu", "Relu", "Sigmoid")):
        boxes = op(activation, net.linear(boxes, f"bbox_predictor.layers.{at}"))
    return net.model(
        {"image": [1, 3, "height", "width"]}, {"logits": net.linear(x, "class_labels_classifier"), "boxes": boxes}
    )
