"""The MLIR of a Llama: `prefill` for any number of tokens, and `decode` for one."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .attention import attend
from .builder import Builder, Tensor, Value, listed
from .config import Config
from .kernels import Kernels, Linear, Tiling

LONGEST_GPU_LOOP = 16384  # Mesa's lavapipe silently leaves a thread's loops after 65,535 iterations in all

# For prefill and for decode. A GPU thread takes little, so that there are many; a CPU fills its vector registers.
TILINGS = {
    "gpu": (
        Tiling(lanes=4, rows=2, tokens=2, row_block=2, token_block=2, splits=1),
        Tiling(lanes=4, rows=2, tokens=1, row_block=2, token_block=1, splits=32),
    ),
    "avx512": (
        Tiling(lanes=16, rows=4, tokens=4, row_block=32, token_block=64, splits=1),
        Tiling(lanes=16, rows=4, tokens=1, row_block=96, token_block=1, splits=4),
    ),
    "cpu": (
        Tiling(lanes=8, rows=2, tokens=6, row_block=32, token_block=48, splits=1),
        Tiling(lanes=8, rows=4, tokens=1, row_block=96, token_block=1, splits=4),
    ),
}


def hardware(uri: str) -> str:
    """The entry of TILINGS that suits a device."""
    if not uri.startswith("local"):
        return "gpu"
    extensions = str(np.show_config("dicts")["SIMD Extensions"].get("found"))
    return "avx512" if "AVX512" in extensions or "X86_V4" in extensions else "cpu"


def source(config: Config, elements: Mapping[str, str], hardware: str) -> str:
    """The program's text. `elements` gives each parameter's element type: bf16, f16 or f32."""
    b = Builder(gpu=hardware == "gpu")
    weights = {key: Tensor(b, shape, elements[key], f"%{key}") for key, shape in config.weights().items()}
    for key, weight in weights.items():
        b.lines.append(f'util.global private @{key} = #flow.parameter.named<"{key}"> : {weight.type}')
    # Layers whose weights have the same types share one function, and so their kernels.
    types = [[elements[key] for key in config.layer_weights(layer)] for layer in range(config.layers)]
    alike = [types.index(own) for own in types]
    for name, tiling in zip(("prefill", "decode"), TILINGS[hardware], strict=True):
        if b.gpu:
            tiling = replace(tiling, splits=max(tiling.splits, math.ceil(config.context / LONGEST_GPU_LOOP)))
        kernels = Kernels(b, tiling)
        for layer in sorted(set(alike)):
            layer_function(name, layer, kernels, config, weights)
        entry_function(name, alike, kernels, config, weights)
    return b.text()


def entry_function(
    name: str, alike: list[int], kernels: Kernels, config: Config, weights: Mapping[str, Tensor]
) -> None:
    b = kernels.b
    count, position = b.new("index") if name == "prefill" else 1, b.new("index")
    ids = Tensor(b, (count,), "i32", "%tokens")
    cache, room = cache_argument(b, config)
    b.lines.append(
        f'util.func public @{name}(%tokens: {ids.type} {{iree.abi.name = "tokens"}}, '
        f'{position}: index {{iree.abi.name = "position"}}, '
        f'%cache: {cache.type} {{iree.abi.name = "cache", iree.abi.output = 1 : index}}) '
        f"-> (tensor<{config.vocabulary}xf32>, {cache.type}) {{"
    )
    measure(ids, cache)
    # Kernels check no bounds, so these stand between a wrong argument and someone else's memory.
    tokens, end = b.lift(count, "index"), position + count
    require((tokens - 1).below(config.context), f"tokens must hold between 1 and {config.context} ids")
    require(position.below(room), "position must lie inside the cache")
    require(end.below(room + 1), "the tokens do not fit in the cache from this position on")
    require(end.below(config.context + 1), f"the tokens run past the model's context of {config.context} positions")
    if b.gpu:  # Vulkan's offsets have 32 bits
        most = 2**32 // (4 * math.prod(config.cache_shape(1))) - 1
        require(room.below(most + 1), f"on a GPU one sequence's cache must stay under 4 GiB, or {most} positions")
    b.lines += [f"%{key} = util.global.load immutable @{key} : {weight.type}" for key, weight in weights.items()]

    frequencies = Tensor(b, (config.head_dim // 2,), name="%frequencies")
    data = np.array(config.frequencies, "<f4").tobytes().hex()
    b.lines.append(f'%frequencies = arith.constant dense<"0x{data}"> : {frequencies.type}')
    rotations = kernels.rotations(frequencies, position, count)
    table = weights["model.embed_tokens.weight"]
    x = kernels.embed(ids, table)
    for layer in range(config.layers):
        tensors = [x, cache, rotations, *(weights[key] for key in config.layer_weights(layer))]
        operands = listed([b.lift(layer, "index"), position, *(t.name for t in tensors)])
        x.name, cache.name = f"%x{layer}", f"%cache{layer}"
        b.lines.append(
            f"{x.name}, {cache.name} = util.call @{name}_layer{alike[layer]}({operands}) : "
            f"(index, index, {listed(t.type for t in tensors)}) -> ({x.type}, {cache.type})"
        )
    x = kernels.normalize(x, weights["model.norm.weight"], config.epsilon, last_only=True)
    logits = kernels.project(x, Linear(weights.get("lm_head.weight", table)))
    b.lines.append(f"%logits = flow.tensor.reshape {logits.name} : {logits.type} -> tensor<{config.vocabulary}xf32>")
    b.lines.append(f"util.return %logits, {cache.name} : tensor<{config.vocabulary}xf32>, {cache.type} }}")


def layer_function(name: str, like: int, kernels: Kernels, config: Config, weights: Mapping[str, Tensor]) -> None:
    b = kernels.b
    count, layer, position = b.new("index") if name == "prefill" else 1, b.new("index"), b.new("index")
    x = Tensor(b, (count, config.width), name="%x")
    cache, _ = cache_argument(b, config)
    rotations = Tensor(b, (count, 2, config.head_dim // 2), name="%rotations")
    own = {key.removeprefix(f"model.layers.{like}."): weights[key] for key in config.layer_weights(like)}
    arguments = listed(f"{t.name}: {t.type}" for t in [x, cache, rotations, *own.values()])
    b.lines.append(
        f"util.func private @{name}_layer{like}({layer}: index, {position}: index, {arguments}) "
        f"-> ({x.type}, {cache.type}) {{"
    )
    measure(x, cache)

    def linear(name: str) -> Linear:
        return Linear(own[f"{name}_proj.weight"], own.get(f"{name}_proj.bias"))

    normal = kernels.normalize(x, own["input_layernorm.weight"], config.epsilon)
    queries = kernels.queries(normal, linear("self_attn.q"), rotations)
    kernels.remember(normal, linear("self_attn.k"), linear("self_attn.v"), rotations, cache, layer, position)
    attended = attend(queries, cache, layer, position, kernels.tiling)
    x = kernels.project(attended, linear("self_attn.o"), residual=x)
    normal = kernels.normalize(x, own["post_attention_layernorm.weight"], config.epsilon)
    x = kernels.project(kernels.gated(normal, linear("mlp.gate"), linear("mlp.up")), linear("mlp.down"), residual=x)
    b.lines.append(f"util.return {x.name}, {cache.name} : {x.type}, {cache.type} }}")


def cache_argument(b: Builder, config: Config) -> tuple[Tensor, Value]:
    """The cache, and the number of positions that it has room for."""
    room = b.new("index")
    return Tensor(b, (config.layers, 2, config.kv_heads, room, config.head_dim), name="%cache"), room


def measure(*arguments: Tensor) -> None:
    """Define the dynamic sizes of a function's arguments."""
    for tensor in arguments:
        b = tensor.builder
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, Value):
                b.lines.append(f"{size} = tensor.dim {tensor.name}, {b.lift(axis, 'index')} : {tensor.type}")


def require(condition: Value, message: str) -> None:
    condition.builder.lines.append(f'cf.assert {condition}, "{message}"')
