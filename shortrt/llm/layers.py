"""The layers that every family is made of, as calls of kernels."""

import math
from collections.abc import Mapping

from shortrt.kernels.language.host import Host
from shortrt.kernels.language.kernel import Tensor
from shortrt.kernels.language.values import Value
from shortrt.kernels.layers.attention import Causal, Transposed, attention, merge
from shortrt.kernels.layers.epilogue import Epilogue, Step
from shortrt.kernels.layers.lookup import lookup
from shortrt.kernels.layers.product import Part
from shortrt.kernels.layers.projection import Norm, embed, project
from shortrt.kernels.layers.rotary import rotate, rotations
from shortrt.kernels.weights.packed import Packed
from shortrt.kernels.weights.types import Weight
from shortrt.llm.architecture import ATTENTION, EMBEDDING, HEAD, MLP, POSITIONS, Architecture

Weights = Mapping[str, Weight | Packed]
MOST_GPU_BYTES = 2**32 - 1  # of a cache, since Vulkan's offsets have 32 bits
_LARGEST_RUN_HEAD = 128  # for which the blocks of attention for many queries fit the stack
_LONGEST_GPU_LOOP = 16384  # Mesa's lavapipe silently leaves a thread's loops after 65,535 iterations in all


def home(weight: Weight | Packed) -> Tensor:
    assert isinstance(weight.home, Tensor)
    return weight.home


class Decoder:
    """Writes a model's steps into the open function. A cache has an axis of slots before those of one sequence."""

    def __init__(self, host: Host, model: Architecture, weights: Weights) -> None:
        self._host, self._model, self._weights = host, model, weights
        self._functions: dict[object, str] = {}
        self._definitions: list[str] = []

    def text(self) -> str:
        parameters = [
            f'util.global private @{key} = #flow.parameter.named<"{key}"> : {home(w).type}'
            for key, w in self._weights.items()
        ]
        return "\n".join([*parameters, *self._definitions, self._host.text()])

    def load_weights(self) -> None:
        self._host.lines += [
            f"{home(w).name} = util.global.load immutable @{key} : {home(w).type}" for key, w in self._weights.items()
        ]

    def hidden(self, ids: Tensor, places: Tensor, cache: Tensor, is_run: bool = False) -> list[Tensor]:
        """What the last layer gives for each token, and the cache with their keys and values in it.

        `is_run` promises that the tokens follow one another in one slot.
        """
        is_run = is_run and not self._host.machine.gpu and self._model.head_dim <= _LARGEST_RUN_HEAD
        host, model, machine = self._host, self._model, self._host.machine
        table, positions = self._weights[EMBEDDING], self._weights.get(POSITIONS)
        learned = host.call(embed(machine, places, positions))[0] if isinstance(positions, Packed) else None
        (x,) = host.call(
            embed(machine, ids, table, model.embedding_scale, learned)
            if isinstance(table, Packed)
            else lookup(machine, ids, table)
        )
        kinds = dict.fromkeys(layer.rotary for layer in model.layers)
        tables = {
            each: host.call(rotations(machine, each.frequencies, places, each.gain)) if each else [] for each in kinds
        }
        for at, layer in enumerate(model.layers):
            own = {key.removeprefix(f"model.layers.{at}."): self._weights[key] for key in model.layer_weights(at)}
            given: list[Tensor | Value] = [
                host.lift(at, "index"),
                x,
                cache,
                places,
                *tables[layer.rotary],
                *map(home, own.values()),
            ]
            # Layers that are alike share one function, and so their kernels.
            key = is_run, layer.window, *(each.type for each in given), *(weight.type for weight in own.values())
            if key not in self._functions:
                self._functions[key] = f"layer{len(self._functions)}"
                outer, host.lines = host.lines, self._definitions
                host.begin(f"private @{self._functions[key]}", given, [x, cache])
                host.end(
                    *self._layer(
                        Causal(places, layer.window, is_run), own, given[0].name, x, cache, *tables[layer.rotary]
                    )
                )
                host.lines = outer
            x, cache = host.invoke(self._functions[key], [v.name for v in given], [v.type for v in given], [x, cache])
        return [x, cache]

    def scores(self, x: Tensor) -> Tensor:
        weight = self._weights.get(HEAD) or self._weights[EMBEDDING]
        return project(
            self._host, x, [Part(weight, _capped(self._model.logit_cap))], self._norm(self._weights, "model.norm")
        )[0]

    def _norm(self, weights: Weights, name: str) -> Norm:
        gain, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
        assert isinstance(gain, Weight) and not isinstance(bias, Packed)
        return Norm(gain, bias, self._model.epsilon, self._model.layer_norms)

    def _layer(
        self,
        causal: Causal,
        weights: Weights,
        number: str,
        x: Tensor,
        cache: Tensor,
        turns: Tensor | None = None,
    ) -> list[Tensor]:
        host, model, machine = self._host, self._model, self._host.machine

        def add_to(x: Tensor, source: Tensor, name: str, norm: str) -> Tensor:
            (y,) = project(host, source, [_linear(weights, name, None if model.output_norms else x)])
            return host.call(self._norm(weights, norm).kernel(machine, y, x))[0] if model.output_norms else y

        projected = project(
            host, x, [_linear(weights, name) for name in ATTENTION[:3]], self._norm(weights, "input_layernorm")
        )
        gains = [self._norm(weights, f"self_attn.{each}_norm").gain for each in "qk" * model.head_norms]
        cache, queries = host.call(
            rotate(machine, projected, turns, cache, number, causal.places, gains, model.epsilon)
        )
        x = add_to(
            x,
            self._attend(queries, cache, number, causal),
            ATTENTION[3],
            "attention_output_layernorm",
        )
        (inner,) = project(host, x, [self._activated(weights)], self._norm(weights, "post_attention_layernorm"))
        return [add_to(x, inner, MLP[2], "mlp_output_layernorm"), cache]

    def _attend(self, queries: Tensor, cache: Tensor, layer: str, causal: Causal) -> Tensor:
        host, model, machine, count = self._host, self._model, self._host.machine, queries.shape[0]
        # One token alone has too few heads to keep a device busy, so its past is cut into splits.
        splits = 1 if count is None else 32 if machine.gpu else 4
        longest = min(model.context, MOST_GPU_BYTES // (4 * math.prod(model.cache_shape(1))))
        splits = max(splits, math.ceil(longest / _LONGEST_GPU_LOOP) * machine.gpu)
        keys, values = (
            Transposed(cache, axes, (0, layer, at)) for at, axes in enumerate([(3, None, 5, 4), (3, None, 4, 5)])
        )
        order, back = ((1, 2, 0, 3), (2, 0, 1, 3)) if causal.is_run else ((1, 0, 2, 3), (1, 0, 2, 3))
        operands, capped = [Transposed(queries, order), keys, values], _capped(model.attention_cap)
        mixed = host.call(
            attention(machine, operands, model.attention_scale, capped, back, causal=causal, splits=splits)
        )
        (attended,) = mixed if splits == 1 else host.call(merge(machine, *mixed))
        return host.reshape(attended, (count, model.heads * model.head_dim))

    def _activated(self, weights: Weights) -> Part:
        first = _linear(weights, MLP[0] if self._model.gated else MLP[1])
        epilogue, level = first.epilogue, first.epilogue.result
        if self._model.activation == "silu":
            epilogue.steps += [Step("Sigmoid", (level,), "open"), Step("Mul", ("open", level), "active")]
        else:
            epilogue.steps.append(
                Step("Gelu", (level,), "active", {"approximate": self._model.activation[5:] or "none"})
            )
        if not self._model.gated:
            return first
        up = _linear(weights, MLP[1])
        epilogue.channels |= up.epilogue.channels
        epilogue.steps += [*up.epilogue.steps, Step("Mul", ("active", up.epilogue.result), "gated")]
        return Part(first.weight, epilogue, {up.epilogue.source: up.weight})


def _linear(weights: Weights, name: str, residual: Tensor | None = None) -> Part:
    epilogue = Epilogue(name, tensors={"residual": residual} if residual else {})
    if isinstance(bias := weights.get(f"{name}.bias"), Weight):
        epilogue.channels[f"{name}.bias"] = bias
    for added in (*epilogue.channels, *epilogue.tensors):
        epilogue.steps.append(Step("Add", (epilogue.result, added), f"{added} added"))
    return Part(weights[f"{name}.weight"], epilogue)


def _capped(cap: float | None) -> Epilogue:
    steps = [Step("Div", ("x", "cap"), "share"), Step("Tanh", ("share",), "bent"), Step("Mul", ("bent", "cap"), "y")]
    return Epilogue("x", steps, {"cap": cap}) if cap else Epilogue("x")
