"""LanguageModel: from prompts to text."""

import operator
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from shortrt.compiler.driver.cache import hold
from shortrt.compiler.driver.recipes import STACK
from shortrt.compiler.driver.targets import resolve_target
from shortrt.dtypes import Array
from shortrt.errors import ArgumentError, DeviceError
from shortrt.hal.device import Device, as_device
from shortrt.kernels.layers.packed import integers
from shortrt.kernels.targets.table import machine_for
from shortrt.llm.chat import Message
from shortrt.llm.preparing import prepare
from shortrt.llm.program import packed_source
from shortrt.llm.sampling import Sampling
from shortrt.llm.sequences import Cache
from shortrt.llm.stops import Stops
from shortrt.llm.text import Text, check_prompt
from shortrt.loading import loads

Prompt = str | Sequence[int] | Sequence[Message] | Array
SLOTS = 8  # sequences that are decoded together
_SCORED_AT_ONCE = 64  # rows


@dataclass
class Generation:
    """What a prompt was continued with.

    `finish_reason` is "stop" after a stop string or the model's end-of-text token, which `token_ids` includes. It is
    "length" after `max_tokens` or at the end of the context.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]


class Request:
    """One prompt on its way to a `Generation`."""

    def __init__(self, prompt: list[int], limit: int, sampling: Sampling, stop: Sequence[str], text: Text) -> None:
        self.ids, self.result, self.done = prompt, Generation("", [], "length"), limit == 0
        self._limit, self._sampling, self._text = limit, sampling, text
        self._random, self._text_of = np.random.default_rng(sampling.seed), text.stream(prompt)
        self._stops = Stops([*stop, *text.endings.strings])
        if self._stops.strings:
            text.require_tokenizer()

    def advance(self, scores: Array) -> str:
        """Take the next token. Gives the text that is now certain: what may be the start of a stop string waits."""
        endings, stops = self._text.endings, self._stops
        self.ids.append(token := self._sampling.choose(scores, self.ids, self._random, endings.suppressed))
        self.result.token_ids.append(token)
        is_last = token in endings.tokens or len(self.result.token_ids) == self._limit
        stops.add(self._text_of(token) + (self._text_of(None) if is_last else ""))
        stops.add(self._text.unseen.get(token, ""), is_shown=False)
        piece, is_found = stops.release(is_last)
        self.done = is_last or is_found
        self.result.finish_reason = "stop" if is_found or token in endings.tokens else "length"
        self.result.text += piece
        return piece


class LanguageModel:
    """A language model on a device. `model` is a Hugging Face name, a folder or a .gguf file.

    `quantize`, which is "q8_0" or "q4_0", rounds float weights once, into the cache. `context` is the most tokens in a
    sequence, by default the model's own limit.

    >>> model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> model.generate("The capital of France is", max_tokens=2).text
    ' Paris.'
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: Device | str | None = None,
        *,
        quantize: Literal["q8_0", "q4_0"] | None = None,
        context: int | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ArgumentError(f"model must be a Hugging Face name, a folder or a .gguf file, but got {model!r:.60}.")
        if (kind := quantize and str(quantize).lower()) not in (None, "q8_0", "q4_0"):
            raise ArgumentError(
                f'quantize must be "q8_0", "q4_0" or None, but got {quantize!r}.\nFor other types, load a .gguf file.'
            )
        self._name, device = os.fspath(model), as_device(device)
        machine = machine_for(resolve_target(device))
        self._model, types, weights, self._text, fits_float16 = prepare(self._name, kind, machine.lanes)
        hold(weights, self)
        self._context = self._model.context if context is None else _count(context, "context")
        if not 0 < self._context <= self._model.context:
            raise ArgumentError(f"context must be from 1 to the model's own {self._model.context}, but got {context}.")
        # Beside products whose rows are rounded to 8 bits, a cache of 16 loses nothing.
        halves = integers.is_possible(machine) and fits_float16
        source = packed_source(self._model, types, machine, "f16" if halves else "f32")
        self._program = loads(source, device, parameters=weights, flags=[] if machine.gpu else [STACK])
        self._dtype, self._idle = np.dtype(np.float16 if halves else np.float32), deque[Cache](maxlen=1)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 64,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
    ) -> Generation:
        """Continue text, token ids or a list of chat messages. What it shares with the last prompt is reused.

        A `temperature` of 0 takes the likeliest token. The text ends before the first of the strings in `stop`.

        >>> model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> model.generate([{"role": "user", "content": "Hello!"}], temperature=0.7, seed=1).finish_reason
        'stop'
        """
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": seed}
        request = request_for(
            self, prompt, max_tokens=max_tokens, stop=stop, repetition_penalty=repetition_penalty, **sampling
        )
        deque(advance(self, [request]), maxlen=0)
        return request.result

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """`generate`, as pieces of text that never split a character. It takes the same options.

        >>> model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> list(model.stream("One, two, three,", max_tokens=2))
        [' four', ',']
        """
        return filter(None, advance(self, [request_for(self, prompt, **options)]))

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Generation]:
        """`generate` for each prompt, with the same options. Eight go together, and the next starts when one ends.

        >>> model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> [each.text for each in model.generate_batch(["1, 2, 3,", "a, b, c,"], max_tokens=2)]
        [' 4', ' d,']
        """
        if isinstance(prompts, str):
            raise ArgumentError("generate_batch() takes a list of prompts, but got one text.\nUse generate().")
        requests = [request_for(self, prompt, **options) for prompt in prompts]
        deque(advance(self, requests), maxlen=0)
        return [request.result for request in requests]

    def logits(self, token_ids: Prompt) -> Array:
        """The scores for the token after each position, as float32 [positions, vocabulary].

        >>> model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> model.logits([1, 2, 3]).shape
        (3, 49152)
        """
        ids, at = self._encode(token_ids), 0
        scores = np.empty((len(ids), self._model.vocabulary), np.float32)
        with self._cache(1) as cache:
            for rows in cache.hidden(0, ids, reuse=False):
                for start in range(0, len(rows), _SCORED_AT_ONCE):
                    with self._program.scores(rows[start : start + _SCORED_AT_ONCE]).map() as part:
                        scores[at : (at := at + len(part))] = part
        return scores

    def _encode(self, prompt: Any) -> list[int]:
        items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(items, str):
            ids = self._text.encode(items)
        elif isinstance(items, Sequence) and all(isinstance(each, int | np.integer) for each in items):
            ids = list(map(int, items))
        elif isinstance(items, Sequence) and all(map(_is_message, items)):
            ids = self._text.encode(items)
        else:
            raise ArgumentError(
                f"A prompt must be text, a list of token ids or a list of messages, but got {prompt!r:.60}.\n"
                'A message is written {"role": "user", "content": "Hello"}. For several prompts, use generate_batch().'
            )
        return check_prompt(ids, self._model.vocabulary, self._context)

    @contextmanager
    def _cache(self, slots: int) -> Iterator[Cache]:
        """A cache of one slot is kept for the next call. While a stream or a thread has it, others get their own."""
        try:
            cache = self._idle.pop() if slots == 1 else None
        except IndexError:
            cache = None
        cache = cache or Cache(self._program, self._model, self._dtype, slots)
        try:
            yield cache
        except DeviceError:  # which leaves it undefined
            slots = 0
            raise
        finally:
            self._idle.extend([cache] * (slots == 1))

    def __repr__(self) -> str:
        return f"<LanguageModel {self._name} on {self._program.device}>"


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)


def _count(value: Any, name: str) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ArgumentError(f"{name} must be an integer of 0 or more, but got {value!r:.60}.")
    return operator.index(value)


def request_for(
    model: LanguageModel, prompt: Prompt, *, max_tokens: int = 64, stop: Any = (), **options: Any
) -> Request:
    if unknown := options.keys() - Sampling.__dataclass_fields__.keys():
        raise TypeError(f"There is no option {unknown.pop()!r}.")
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [] if stop is None else [stop]
    if not all(each and isinstance(each, str) for each in stops):
        raise ArgumentError(f"stop must be strings that are not empty, but got {stop!r:.60}.")
    ids = model._encode(prompt)
    limit = min(_count(max_tokens, "max_tokens"), model._context + 1 - len(ids))  # the last token needs no place
    return Request(ids, limit, Sampling(**options), stops, model._text)


def advance(model: LanguageModel, requests: Sequence[Request]) -> Iterator[str]:
    """Run requests to their ends. Gives the text of each token as it comes, which may be none."""
    waiting, running = deque(each for each in requests if not each.done), dict[int, Request]()
    with model._cache(slots := min(len(waiting), SLOTS)) as cache:
        while waiting or running:
            running |= {slot: waiting.popleft() for slot in range(slots) if waiting and slot not in running}
            scores = cache.scores({slot: request.ids for slot, request in running.items()})
            for request, row in zip(running.values(), scores, strict=True):
                yield request.advance(row)
            running = {slot: request for slot, request in running.items() if not request.done}


def text_of(model: LanguageModel) -> Text:
    return model._text
