"""The MLIR of a Llama: `prefill` for any number of tokens, and `decode` for one."""

import math
from collections.abc import Mapping

from shortrt.kernels.attention import Transposed, attention, merge
from shortrt.kernels.epilogue import Epilogue, Step
from shortrt.kernels.host import Host
from shortrt.kernels.kernel import Tensor
from shortrt.kernels.language import Index, Value
from shortrt.kernels.lookup import lookup
from shortrt.kernels.machine import Machine
from shortrt.kernels.normalization import normalization
from shortrt.kernels.product import Part, dense
from shortrt.kernels.rotary import rotate, rotations
from shortrt.kernels.weights import WEIGHT_TYPES, Weight
from shortrt.llm.config import Config

_LONGEST_GPU_LOOP = 16384  # Mesa's lavapipe silently leaves a thread's loops after 65,535 iterations in all


def source(config: Config, elements: Mapping[str, str], machine: Machine) -> str:
    """The program's text. `elements` gives each parameter's element type: bf16, f16 or f32."""
    host = Host(machine._replace(rows_per_block=48))
    weights = {key: Tensor(f"%{key}", shape, elements[key]) for key, shape in config.weights().items()}
    for key, weight in weights.items():
        host.lines.append(f'util.global private @{key} = #flow.parameter.named<"{key}"> : {weight.type}')
    # Layers whose weights have the same types share one function, and so their kernels.
    types = [[elements[key] for key in config.layer_weights(layer)] for layer in range(config.layers)]
    alike = [types.index(own) for own in types]
    for name, count in (("prefill", None), ("decode", 1)):
        for layer in sorted(set(alike)):
            own = {key.removeprefix(f"model.layers.{layer}."): weights[key] for key in config.layer_weights(layer)}
            _layer(host, f"{name}_layer{layer}", count, config, own)
        _entry(host, name, count, alike, config, weights)
    return host.text()


def _weight(tensor: Tensor) -> Weight:
    return Weight(tensor, WEIGHT_TYPES[tensor.element])


def _cache(host: Host, config: Config) -> Tensor:
    return host.tensor((config.layers, 2, config.kv_heads, None, config.head_dim))


def _normalized(host: Host, x: Tensor, gain: Tensor, config: Config) -> Tensor:
    scaled = Epilogue("x", [Step("Mul", ("x", "gain"), "y")], channels={"gain": _weight(gain)})
    return host.call(normalization(host.machine, x, config.epsilon, False, scaled))[0]


def _entry(
    host: Host, name: str, count: int | None, alike: list[int], config: Config, weights: Mapping[str, Tensor]
) -> None:
    ids, position, cache = host.tensor((count,), "i32"), host.fresh("index"), _cache(host, config)
    notes = [f'iree.abi.name = "{each}"' for each in ("tokens", "position", "cache")]
    notes[2] += ", iree.abi.output = 1 : index"
    host.begin(f"public @{name}", [ids, position, cache], [host.tensor((config.vocabulary,)), cache], *notes)
    tokens, room = host.lift(host.size(ids, 0), "index"), host.size(cache, 3)
    # Kernels check no bounds, so these stand between a wrong argument and someone else's memory.
    limits: list[tuple[Index, Index, str]] = [
        (tokens - 1, config.context, f"tokens must hold between 1 and {config.context} ids"),
        (position, room, "position must lie inside the cache"),
        (position + tokens, room + 1, "the tokens do not fit in the cache from this position on"),
        (
            position + tokens,
            config.context + 1,
            f"the tokens run past the model's context of {config.context} positions",
        ),
    ]
    if host.machine.gpu:  # Vulkan's offsets have 32 bits
        most = 2**32 // (4 * math.prod(config.cache_shape(1))) - 1
        limits.append((room, most + 1, f"on a GPU one sequence's cache must stay under 4 GiB, or {most} positions"))
    for value, limit, message in limits:
        host.require(host.compare("ult", value, limit), message)
    host.lines += [f"%{key} = util.global.load immutable @{key} : {weight.type}" for key, weight in weights.items()]

    (turns,) = host.call(rotations(host.machine, config.frequencies, position.name, count or tokens.name))
    table = weights["model.embed_tokens.weight"]
    (x,) = host.call(lookup(host.machine, ids, _weight(table)))
    for layer, like in enumerate(alike):
        given: list[Tensor | Value] = [host.lift(layer, "index"), position, x, cache, turns]
        given += [weights[key] for key in config.layer_weights(layer)]
        x, cache = host.invoke(f"{name}_layer{like}", [v.name for v in given], [v.type for v in given], [x, cache])
    last = host.tensor((1, config.width))
    window = f"[{tokens - 1}, 0] [1, {config.width}] [1, 1]"
    host.lines.append(f"{last.name} = tensor.extract_slice {x.name}{window} : {x.type} to {last.type}")
    scores = Part(_weight(weights.get("lm_head.weight", table)), Epilogue(""))
    (logits,) = host.call(dense(host.machine, _normalized(host, last, weights["model.norm.weight"], config), scores))
    host.end(host.reshape(logits, (config.vocabulary,)), cache)


def _layer(host: Host, name: str, count: int | None, config: Config, weights: Mapping[str, Tensor]) -> None:
    machine, layer, position = host.machine, host.fresh("index"), host.fresh("index")
    x, cache, turns = (
        host.tensor((count, config.width)),
        _cache(host, config),
        host.tensor((count, 2, config.head_dim // 2)),
    )
    host.begin(f"private @{name}", [layer, position, x, cache, turns, *weights.values()], [x, cache])

    def linear(key: str, residual: Tensor | None = None) -> Part:
        epilogue = Epilogue(key)
        if bias := weights.get(f"{key}_proj.bias"):
            epilogue.channels[bias.name] = _weight(bias)
        if residual:
            epilogue.tensors[residual.name] = residual
        for added in (*epilogue.channels, *epilogue.tensors):
            epilogue.steps.append(Step("Add", (epilogue.result, added), f"{added} added"))
        return Part(_weight(weights[f"{key}_proj.weight"]), epilogue)

    normal = _normalized(host, x, weights["input_layernorm.weight"], config)
    projected = host.call(dense(machine, normal, *(linear(f"self_attn.{each}") for each in "qkv")))
    cache, queries = host.call(rotate(machine, projected, turns, cache, layer.name, position.name))
    # One token alone has too few heads to keep a device busy, so its past is cut into splits.
    splits = 1 if count is None else 32 if machine.gpu else 4
    splits = max(splits, math.ceil(config.context / _LONGEST_GPU_LOOP) * machine.gpu)
    keys, values = (
        Transposed(cache, axes, (layer.name, at)) for at, axes in enumerate([(2, None, 4, 3), (2, None, 3, 4)])
    )
    operands, scale = [Transposed(queries, (1, 0, 2, 3)), keys, values], config.head_dim**-0.5
    mixed = host.call(
        attention(machine, operands, scale, Epilogue(""), (1, 0, 2, 3), past=position.name, splits=splits)
    )
    (attended,) = mixed if splits == 1 else host.call(merge(machine, *mixed))
    attended = host.reshape(attended, (count, config.heads * config.head_dim))
    (x,) = host.call(dense(machine, attended, linear("self_attn.o", residual=x)))

    gate, up = linear("mlp.gate"), linear("mlp.up")
    gated, level = gate.epilogue, gate.epilogue.result
    gated.channels |= up.epilogue.channels
    gated.steps += [*up.epilogue.steps, Step("Sigmoid", (level,), "open"), Step("Mul", ("open", level), "silu")]
    gated.steps.append(Step("Mul", ("silu", up.epilogue.result), "gated"))
    normal = _normalized(host, x, weights["post_attention_layernorm.weight"], config)
    (hidden,) = host.call(dense(machine, normal, Part(gate.weight, gated, {up.epilogue.source: up.weight})))
    host.end(*host.call(dense(machine, hidden, linear("mlp.down", residual=x))), cache)
