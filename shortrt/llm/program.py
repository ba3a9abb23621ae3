"""The MLIR of a language model, with the functions that `LanguageModel` calls or with those of `programs.llama`."""

import math
from collections.abc import Mapping

from shortrt.kernels.language.host import Host
from shortrt.kernels.language.kernel import Tensor
from shortrt.kernels.language.values import Index
from shortrt.kernels.layers.rotary import consecutive
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.packed import Packed
from shortrt.kernels.weights.types import WEIGHT_TYPES, Weight
from shortrt.llm.architecture import Architecture
from shortrt.llm.config import Config, architecture_of
from shortrt.llm.layers import MOST_GPU_BYTES, Decoder
from shortrt.llm.preparing import stored_size

_WRITTEN = "iree.abi.output = 1 : index"


def packed_source(model: Architecture, types: Mapping[str, str], machine: Machine, cached: str) -> str:
    """`forward` takes any tokens, each with its place, and `scores` their rows. `decode` is both for one token.

    `prefill` is `forward` for tokens that follow one another in one slot.
    They trust their arguments. The cache is of the type `cached`.
    """
    host, weights = Host(machine._replace(rows_per_block=128)), dict[str, Weight | Packed]()
    for key, shape in model.weights().items():
        words = Tensor(
            f"%{key}", (stored_size(shape, types.get(key), machine.lanes),), "i32" if key in types else "f32"
        )
        weights[key] = Packed(words, WEIGHT_TYPES[types[key]], *shape) if key in types else Weight(words)
    decoder = Decoder(host, model, weights)
    for name, count in (("prefill", None), ("forward", None), ("decode", 1)):
        ids, places = host.tensor((count,), "i32"), host.tensor((count, 3), "i32")
        cache = host.tensor((None, len(model.layers), 2, model.kv_heads, None, model.head_dim), cached)
        result = host.tensor((count, model.vocabulary if count else model.width))
        host.begin(f"public @{name}", [ids, places, cache], [result, cache], "", "", _WRITTEN)
        decoder.load_weights()
        x, cache = decoder.hidden(ids, places, cache, is_run=name == "prefill")
        host.end(decoder.scores(x) if count else x, cache)
    host.begin("public @scores", [x := host.tensor((None, model.width))], [host.tensor((None, model.vocabulary))])
    decoder.load_weights()
    host.end(decoder.scores(x))
    return decoder.text()


def source(config: Config, elements: Mapping[str, str], machine: Machine) -> str:
    """`prefill` and `decode` for weights as their files have them. `elements` gives each one's type."""
    host, model = Host(machine._replace(rows_per_block=48)), architecture_of(config)
    tensors = {key: Tensor(f"%{key}", shape, elements[key]) for key, shape in model.weights().items()}
    decoder = Decoder(host, model, {key: Weight(each, WEIGHT_TYPES[each.element]) for key, each in tensors.items()})
    for name, count in (("prefill", None), ("decode", 1)):
        ids, position = host.tensor((count,), "i32"), host.fresh("index")
        cache = host.tensor((config.layers, 2, config.kv_heads, None, config.head_dim))
        notes = [f'iree.abi.name = "{each}"' for each in ("tokens", "position", "cache")]
        notes[2] += f", {_WRITTEN}"
        host.begin(f"public @{name}", [ids, position, cache], [host.tensor((config.vocabulary,)), cache], *notes)
        tokens = host.lift(host.size(ids, 0), "index")
        _require_room(host, config, position, tokens, host.size(cache, 3))
        decoder.load_weights()
        (places,) = host.call(consecutive(machine, position.name, count or tokens.name))
        x, slots = decoder.hidden(ids, places, host.reshape(cache, (1, *cache.shape)))
        last, window = host.tensor((1, config.width)), f"[{tokens - 1}, 0] [1, {config.width}] [1, 1]"
        host.lines.append(f"{last.name} = tensor.extract_slice {x.name}{window} : {x.type} to {last.type}")
        host.end(host.reshape(decoder.scores(last), (config.vocabulary,)), host.reshape(slots, cache.shape))
    return decoder.text()


def _require_room(host: Host, config: Config, position: Index, tokens: Index, room: Index) -> None:
    """Kernels check no bounds, so these stand between a wrong argument and someone else's memory."""
    context = config.context
    limits: list[tuple[Index, Index, str]] = [
        (tokens - 1, context, f"tokens must hold between 1 and {context} ids"),
        (position, room, "position must lie inside the cache"),
        (position + tokens, room + 1, "the tokens do not fit in the cache from this position on"),
        (position + tokens, context + 1, f"the tokens run past the model's context of {context} positions"),
    ]
    if host.machine.gpu:
        most = MOST_GPU_BYTES // (4 * math.prod(config.cache_shape(1)))
        limits.append((room, most + 1, f"on a GPU one sequence's cache must stay under 4 GiB, or {most} positions"))
    for value, limit, message in limits:
        host.require(host.compare("ult", value, limit), message)
