"""Whisper as two models: one hears 30 seconds, and one writes the next token."""

import numpy as np
from onnx import ModelProto

from exporting.network import Network, settings

REPOSITORY = "openai/whisper-tiny"
RATE, WINDOW = 16000, 480000  # samples in a second, and in what the encoder hears
_FRAME, _HOP = 400, 160


def encoder() -> ModelProto:
    """From `sound` to the keys and values of it that each of the decoder's layers attends to."""
    net, config = Network(REPOSITORY), settings(REPOSITORY)
    op, count = net.op, config["encoder_attention_heads"]
    padded = op("Reshape", op("Pad", "sound", [_FRAME // 2, _FRAME // 2], mode="reflect"), [1, -1, 1])
    spectrum = op("Slice", op("STFT", padded, _HOP, np.hanning(_FRAME + 1)[:-1]), [0], [-1], [1])
    filters = np.array(settings(REPOSITORY, "preprocessor_config.json")["mel_filters"]).T.repeat(2, 0)
    powers = op("MatMul", op("Reshape", op("Mul", spectrum, spectrum), [1, -1, len(filters)]), filters)
    levels = op("Div", op("Log", op("Max", powers, 1e-10)), np.log(10))
    levels = op("Div", op("Add", op("Max", levels, op("Sub", op("ReduceMax", levels), 8.0)), 4.0), 4.0)
    x = op("Gelu", net.convolve(op("Transpose", levels, perm=[0, 2, 1]), "model.encoder.conv1"))
    x = op("Transpose", op("Gelu", net.convolve(x, "model.encoder.conv2", stride=2)), perm=[0, 2, 1])
    x = op("Add", op("Squeeze", x, [0]), *net.parts("model.encoder.embed_positions"))
    for layer in (f"model.encoder.layers.{at}" for at in range(config["encoder_layers"])):
        y = net.norm(x, f"{layer}.self_attn_layer_norm")
        keys, values = (net.heads(y, f"{layer}.self_attn.{kind}_proj", count) for kind in "kv")
        x = _feed_forward(net, op("Add", x, net.attend(y, keys, values, f"{layer}.self_attn", count)), layer)
    x = net.norm(x, "model.encoder.layer_norm")
    heard = {
        f"heard_{kind}{at}": net.heads(x, f"model.decoder.layers.{at}.encoder_attn.{kind}_proj", count)
        for at in range(config["decoder_layers"])
        for kind in "kv"
    }
    return net.model({"sound": [WINDOW]}, heard)


def decoder() -> ModelProto:
    """From a `token`, what was heard and the cache of the earlier tokens, to `scores` and the longer cache."""
    net, config = Network(REPOSITORY), settings(REPOSITORY)
    op, count, cache = net.op, config["decoder_attention_heads"], dict[str, str]()
    (words,), (places,) = (net.parts(f"model.decoder.embed_{name}") for name in ("tokens", "positions"))
    x = op("Add", op("Gather", words, "token"), op("Gather", places, op("Shape", "past_k0", start=1, end=2)))
    for at in range(config["decoder_layers"]):
        y = net.norm(x, f"{(layer := f'model.decoder.layers.{at}')}.self_attn_layer_norm")
        for kind in "kv":
            cache[f"{kind}{at}"] = op(
                "Concat", f"past_{kind}{at}", net.heads(y, f"{layer}.self_attn.{kind}_proj", count), axis=1
            )
        x = op("Add", x, net.attend(y, cache[f"k{at}"], cache[f"v{at}"], f"{layer}.self_attn", count))
        y = net.norm(x, f"{layer}.encoder_attn_layer_norm")
        x = _feed_forward(
            net, op("Add", x, net.attend(y, f"heard_k{at}", f"heard_v{at}", f"{layer}.encoder_attn", count)), layer
        )
    scores, depth = op("MatMul", net.norm(x, "model.decoder.layer_norm"), words.T), config["d_model"] // count
    lengths = {"heard": config["max_source_positions"], "past": "past"}
    inputs = {f"{side}_{name}": [count, length, depth] for side, length in lengths.items() for name in cache}
    return net.model({"token": [1], **inputs}, {"scores": scores, **cache}, integers=["token"])


def _feed_forward(net: Network, x: str, layer: str) -> str:
    y = net.op("Gelu", net.linear(net.norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1"))
    return net.op("Add", x, net.linear(y, f"{layer}.fc2"))
