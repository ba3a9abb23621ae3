"""Modules beside their ONNX files, eager PyTorch and torch.compile; and JAX functions beside jax.jit."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from architectures.catalogue import ARCHITECTURES

import shortrt as srt

from benchmarks.harness import Row, settings
from benchmarks.interfaces import fixed
from benchmarks.peers import THREADS, Contender, Feed, calling, device, distance, race, setting
from benchmarks.subjects import subject

_COMPILED = ("bert", "gpt2", "resnet")  # also beside torch.compile, which takes minutes on each


def _modules() -> Iterator[Row]:
    import torch

    torch.set_num_threads(THREADS)

    def on_tensors(network: Any, feed: Feed) -> Contender:
        call = torch.inference_mode()(lambda: [y.numpy() for y in network(*map(torch.from_numpy, feed.values()))])
        return Contender.of(call)

    for name in settings.models or ARCHITECTURES:
        if (model := subject(name, settings.sizes[0])).is_forest:
            continue
        network, arrays = model.network(), tuple(model.feed.values())
        ours = calling(srt.load(network, device(), example=arrays), *arrays)
        peers: dict[str, tuple[Contender, float | None]] = {
            "its ONNX file": (fixed(model, device()), 1.05),
            "eager PyTorch": (on_tensors(network, model.feed), 1),
        }
        if name in _COMPILED:
            peers["torch.compile"] = on_tensors(torch.compile(network), model.feed), None
        for label, (peer, target) in peers.items():
            assert distance(ours, peer) < 1e-3, name
            yield race(f"{name}, as a module", ours, {label: peer}, target, setting())


def _functions() -> Iterator[Row]:
    import jax

    jnp, random = jax.numpy, np.random.default_rng(0)

    def weights(*shape: int) -> Any:
        return random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[:-1]) ** 0.5)

    def norm(x: Any) -> Any:
        return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)

    def block(p: Any, x: Any) -> Any:
        q, k, v = ((norm(x) @ w).reshape(*x.shape[:2], 8, 64) for w in p[:3])
        scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8)
        x += jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape) @ p[3]
        return x + jax.nn.gelu(norm(x) @ p[4]) @ p[5]

    def network(p: Any, x: Any) -> Any:
        for w in p[:-1]:
            x = jax.nn.relu(jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")))
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return x.mean((1, 2)) @ p[-1]

    cases: dict[str, Any] = {
        "transformer block": (block, [(512, 512)] * 4 + [(512, 2048), (2048, 512)], (2, 128, 512)),
        "convolutional network": (network, [(3, 3, 3, 32), (3, 3, 32, 64), (3, 3, 64, 128), (128, 10)], (8, 64, 64, 3)),
    }
    for name, (function, shapes, shape) in cases.items():
        p, x = [weights(*each) for each in shapes], random.standard_normal(shape, np.float32)
        for how, jitted, given in (
            ("constants", jax.jit(partial(function, p)), []),
            ("arguments", jax.jit(function), [p]),
        ):
            program = partial(srt.load(jitted, example=(*given, x)), *jax.tree.map(srt.asarray, given))
            peer = partial(jitted, *jax.device_put(given))
            ours, theirs = calling(program, x), Contender.of(partial(lambda f, x: [np.asarray(f(x))], peer, x))
            assert distance(ours, theirs) < 1e-4, name
            cores = f"float32, {os.cpu_count()} cores each"
            yield race(f"JAX {name}, weights as {how}", ours, {"jax.jit": theirs}, 1, cores)


def run() -> Iterator[Row]:
    yield from _functions()
    yield from _modules()
