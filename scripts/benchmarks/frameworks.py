"""Modules beside their ONNX files, eager PyTorch and torch.compile; and JAX functions beside jax.jit."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from architectures.catalogue import ARCHITECTURES

import shortrt as srt

from benchmarks.harness import Row, settings
from benchmarks.peers import THREADS, Run, distance, race
from benchmarks.zoo import exported

_COMPILED = ("bert", "gpt2", "resnet")  # also beside torch.compile, which takes minutes on each


def _modules() -> Iterator[Row]:
    import torch
    from architectures.exporting import build

    torch.set_num_threads(THREADS)
    device = srt.device(workers=THREADS)

    def on_tensors(network: Any) -> Run:
        return torch.inference_mode()(lambda feed: network(*map(torch.from_numpy, feed.values()))[0].numpy())  # type: ignore[no-any-return]

    for name in settings.models or ARCHITECTURES:
        export, network = exported(name), build(ARCHITECTURES[name], ARCHITECTURES[name].usual)
        feed, outputs = export.runs()[0]
        module = srt.load(network, device, example=tuple(feed.values()))
        file = srt.load(export.model, device, shapes={key: array.shape for key, array in feed.items()})
        ours, theirs = (partial(_first, program) for program in (module, file))
        assert distance(ours(feed), outputs[0].value) < 1e-3, name
        yield race(f"{name}, as a module", ours, {"its ONNX file": theirs}, feed, "float32", 1.05)
        yield race(f"{name}, as a module", ours, {"eager PyTorch": on_tensors(network)}, feed, "float32", 1)
        if name in _COMPILED:
            peer = {"torch.compile": on_tensors(torch.compile(network))}
            yield race(f"{name}, as a module", ours, peer, feed, "float32", None)


def _first(program: srt.Program, feed: Any) -> Any:
    results = program(*feed.values())
    return next(iter([each.numpy() for each in (results if isinstance(results, tuple) else [results])]))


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
            ours, theirs = (partial(lambda f, feed: np.asarray(f(feed["x"])), f) for f in (program, peer))
            assert distance(ours({"x": x}), theirs({"x": x})) < 1e-4, name
            row = race(f"JAX {name}, weights as {how}", ours, {"jax.jit": theirs}, {"x": x}, "float32", 1)
            yield replace(row, setting=f"float32, {os.cpu_count()} cores each")


def run() -> Iterator[Row]:
    yield from _functions()
    yield from _modules()
