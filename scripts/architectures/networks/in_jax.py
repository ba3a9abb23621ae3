"""A few of the networks as a user of JAX would write them. They take their weights from the PyTorch module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp


def _numbers(tensor: Any) -> Any:
    return jnp.asarray(tensor.detach().numpy())


def _linear(layer: Any, x: Any) -> Any:
    return x @ _numbers(layer.weight.T) + _numbers(layer.bias)


def _layer_norm(layer: Any, x: Any) -> Any:
    return jax.nn.standardize(x, epsilon=layer.eps) * _numbers(layer.weight) + _numbers(layer.bias)


def _batch_norm(layer: Any, x: Any) -> Any:
    normal = (x - _numbers(layer.running_mean)) * jax.lax.rsqrt(_numbers(layer.running_var) + layer.eps)
    return normal * _numbers(layer.weight) + _numbers(layer.bias)


def _convolution(layer: Any, x: Any) -> Any:
    weights, padding = _numbers(layer.weight.permute(2, 3, 1, 0)), [(each, each) for each in layer.padding]
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": layer.groups}
    return jax.lax.conv_general_dilated(x, weights, layer.stride, padding, **options)


def _in_turn(layers: Any, x: Any) -> Any:
    for layer in layers:
        x = _apply(layer, x)
    return x


# By the name of the layer's class. Images have their channels last.
_LAYERS: dict[str, Callable[[Any, Any], Any]] = {
    "Sequential": _in_turn,
    "Residual": lambda layer, x: x + _in_turn(layer.layers, x),
    "Linear": _linear,
    "LayerNorm": _layer_norm,
    "BatchNorm2d": _batch_norm,
    "Conv2d": _convolution,
    "AdaptiveAvgPool2d": lambda _, x: x.mean((1, 2)),
    "Flatten": lambda _, x: x.reshape(len(x), -1),
    "ELU": lambda _, x: jax.nn.elu(x),
    "GELU": lambda _, x: jax.nn.gelu(x, approximate=False),
    "ReLU": lambda _, x: jax.nn.relu(x),
    "ReLU6": lambda _, x: jax.nn.relu6(x),
}


def _apply(layer: Any, x: Any) -> Any:
    return _LAYERS[type(layer).__name__](layer, x)


def _policy(network: Any, observations: Any) -> Any:
    return jnp.tanh(_apply(network.layers, (observations - _numbers(network.bias)) / _numbers(network.scale)))


def _mobilenet(network: Any, images: Any) -> Any:
    x = _apply(network.first, images.transpose(0, 2, 3, 1))
    for block, residual in zip(network.blocks, network.residual, strict=True):
        x = x + _apply(block, x) if residual else _apply(block, x)
    return _apply(network.head, x)


def _message_passing(network: Any, nodes: Any, edges: Any) -> Any:
    x, (sources, targets) = _apply(network.first, nodes), edges
    for message, update in zip(network.messages, network.updates, strict=True):
        messages = _apply(message, jnp.concatenate([x[sources], x[targets]], 1))
        x += _apply(update, jnp.concatenate([x, jax.ops.segment_sum(messages, targets, len(x))], 1))
    return _apply(network.head, x)


def _local_attention(network: Any, tokens: Any) -> Any:
    x = _numbers(network.embedding.weight)[tokens]
    for projection, mixer, feed in zip(network.projections, network.mixers, network.feeds, strict=True):
        parts = (each.reshape(*tokens.shape, network.heads, -1) for each in jnp.split(_apply(projection, x), 3, -1))
        attended = jax.nn.dot_product_attention(*parts, local_window_size=network.reach)
        x = _apply(feed, x + _apply(mixer, attended.reshape(x.shape)))
    return x


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "policy": _policy,
    "mobilenet": _mobilenet,
    "message_passing": _message_passing,
    "local_attention": _local_attention,
}


def translated(name: str, network: Any) -> Callable[..., Any]:
    """A function of the architecture's inputs."""
    return partial(FUNCTIONS[name], network)
