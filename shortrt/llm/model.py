"""LanguageModel: from prompts to text."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from shortrt.compiler import build
from shortrt.compiler.driver.cache import hold
from shortrt.compiler.driver.flags import BF16
from shortrt.compiler.driver.recipes import default_recipes
from shortrt.compiler.driver.targets import resolve_target
from shortrt.compiler.frontends.sources import Source
from shortrt.dtypes import Array
from shortrt.errors import ArgumentError, LoadError
from shortrt.hal.device import Device, as_device
from shortrt.llm import saving
from shortrt.llm.chat import Message
from shortrt.llm.preparing import prepare
from shortrt.llm.requests import Generation, Request, Scoring, Stream
from shortrt.llm.sampling import Sampling
from shortrt.llm.scheduling import Scheduler
from shortrt.llm.schemas import Schemas
from shortrt.llm.sequences import Sequences
from shortrt.llm.text import check_prompt
from shortrt.loading import load

Prompt = str | Sequence[int] | Sequence[Message] | Array


class LanguageModel:
    """A language model on a device. `model` is a Hugging Face name, a folder or a .gguf file.

    `quantize`, which is "q8_0" or "q4_0", rounds float weights once, into the cache. `precision="bf16"` lets products
    with float weights round both factors. `context` is the most tokens in a sequence, by default the model's own limit.
    `revision` is a commit, a tag or a branch on the Hub. Calls from several threads or tasks join one running batch.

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
        precision: Literal["bf16"] | None = None,
        revision: str | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ArgumentError(f"model must be a Hugging Face name, a folder or a .gguf file, but got {model!r:.60}.")
        if (kind := quantize and str(quantize).lower()) not in (None, "q8_0", "q4_0"):
            raise ArgumentError(
                f'quantize must be "q8_0", "q4_0" or None, but got {quantize!r}.\nFor other types, load a .gguf file.'
            )
        if precision not in (None, "bf16"):
            raise ArgumentError(f'precision must be "bf16" or None, but got {precision!r}.\nLeave it out for float32.')
        self._name, self._flags, device = os.fspath(model), [BF16] * bool(precision), as_device(device)
        self._source: Source | None = None
        if not saving.is_saved(folder := Path(self._name).expanduser()):
            self._compiled = self._compile(device, kind or precision, revision)
        elif quantize or precision or revision:
            raise ArgumentError(
                f"{folder} is a saved model.\nChoose quantize, precision and revision before you save it."
            )
        else:
            self._compiled = saving.open_saved(folder)
        self._facts, program, weights, self._text = self._compiled
        for path in (program, weights):
            hold(path, self)
        self._context = self._facts.context if context is None else _count(context, "context")
        if not 0 < self._context <= self._facts.context:
            raise ArgumentError(f"context must be from 1 to the model's own {self._facts.context}, but got {context}.")
        try:
            self._program = load(program, device, parameters=weights)
        except LoadError as error:
            if self._source:
                raise
            cause = str(error).partition("\n")[0]
            raise LoadError(f"{cause}\nOpen it on its own kind of device, or save the original for this one.") from None
        self._scheduler = Scheduler(Sequences(self._program, self._facts, weights.stat().st_size))
        self._schemas = Schemas(self._text, self._facts.vocabulary)

    def _compile(self, device: Device, rounding: str | None, revision: str | None) -> saving.Compiled:
        """The weights are packed while the compiler runs."""
        early, compile_ = list[Future[Path]](), partial(build_recorded, target=device, flags=self._flags)
        pool = ThreadPoolExecutor(1)
        try:
            facts, self._source, weights, text = prepare(
                self._name, rounding, revision, lambda source: early.append(pool.submit(compile_, source))
            )
        finally:
            pool.shutdown(wait=False)
        hold(weights, self)
        return saving.Compiled(facts, early[-1].result() if early else compile_(self._source), weights, text)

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
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
        schema: Mapping[str, Any] | None = None,
        logprobs: int | None = None,
    ) -> Generation:
        """Continue text, token ids or a list of chat messages. What it shares with an earlier prompt is reused.

        A `temperature` of 0 takes the likeliest token. The text ends before the first of the strings in `stop`.
        `tools` and `template_args` go to the chat template. With a `schema`, the text is JSON that fits it. With a
        count as `logprobs`, the result has the log-probabilities of each token and of that many of the likeliest.

        >>> model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> model.generate([{"role": "user", "content": "Hello!"}], temperature=0.7, seed=1).finish_reason
        'stop'
        """
        options = {name: value for name, value in locals().items() if name not in ("self", "prompt")}
        return self.generate_batch([prompt], **options)[0]

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """`generate`, as pieces of text that never split a character. It serves `async for` too, and has `close()`.

        >>> model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> list(model.stream("One, two, three,", max_tokens=2))
        [' four', ',']
        """
        self._text.require_tokenizer("stream()")
        return stream_of(self, request_for(self, prompt, **options))

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Generation]:
        """`generate` for each prompt, with the same options. Sixteen go together, and the next starts when one ends.

        >>> model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> [each.text for each in model.generate_batch(["1, 2, 3,", "a, b, c,"], max_tokens=2)]
        [' 4', ' d,']
        """
        if isinstance(prompts, str):
            raise ArgumentError("generate_batch() takes a list of prompts, but got one text.\nUse generate().")
        if isinstance(stop := options.get("stop"), Iterable) and not isinstance(stop, str):
            options["stop"] = list(stop)
        prompts = list(prompts)
        if any(isinstance(each, Mapping) for each in prompts):
            raise ArgumentError("generate_batch() takes a list of prompts, but got one chat.\nUse generate().")
        requests = [request_for(self, prompt, **options) for prompt in prompts]
        self._scheduler.finish(*requests)
        return [request.result for request in requests]

    def logits(self, token_ids: Prompt) -> Array:
        """The scores for the token after each position, as float32 [positions, vocabulary].

        >>> model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> model.logits([1, 2, 3]).shape
        (3, 49152)
        """
        ids = check_prompt(self._encode(token_ids), self._facts.vocabulary, self._context)
        self._scheduler.finish(job := Scoring(ids, self._facts.vocabulary))
        return job.scores

    def tokenize(self, prompt: str | Sequence[Message]) -> list[int]:
        """The ids that `generate` makes of text, or of messages in the model's chat format.

        >>> LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct").tokenize("Hello world")
        [19556, 905]
        """
        return self._encode(prompt)

    def detokenize(self, ids: Sequence[int] | Array) -> str:
        """The text of some ids. As in a result, special tokens are left out.

        >>> LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct").detokenize([19556, 905])
        'Hello world'
        """
        if (numbers := _as_ids(ids)) is None:
            raise ArgumentError(f"detokenize() takes a list of token ids, but got {ids!r:.60}.")
        self._text.require_tokenizer("detokenize()")
        if odd := [each for each in numbers if not 0 <= each < self._facts.vocabulary]:
            raise ArgumentError(f"There is no token id {odd[0]}, since the model has {self._facts.vocabulary} tokens.")
        return self._text.decode(numbers)

    def save(self, folder: str | os.PathLike[str], target: Device | str | None = None) -> None:
        """Write a folder that `LanguageModel` opens with no compiler, network or original weights.

        `target` is a device or a chip, as for `compile()`. By default it is this model's device.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct").save(folder)
        ...     LanguageModel(folder).generate("The capital of France is", max_tokens=1).text
        ' Paris'
        """
        compiled, path = self._compiled, Path(folder).expanduser()
        if target is not None:
            if self._source is None:
                raise ArgumentError(f"{self._name} is compiled already.\nFor another target, save the original model.")
            compiled = compiled._replace(program=build_recorded(self._source, target, self._flags))
        if not (path.exists() and path.samefile(compiled.weights.parent)):
            saving.save(compiled, path)

    def _encode(self, prompt: Any, tools: Any = None, template_args: Any = None) -> list[int]:
        items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(items, Sequence) and items and all(isinstance(x, Mapping) and "role" in x for x in items):
            return self._text.encode(items, tools, template_args)
        if (ids := self._text.encode(items) if isinstance(items, str) else _as_ids(items)) is None:
            raise ArgumentError(
                f"A prompt must be text, a list of token ids or a list of messages, but got {prompt!r:.60}.\n"
                'A message is written {"role": "user", "content": "Hello"}. For several prompts, use generate_batch().'
            )
        if tools or template_args:
            raise ArgumentError(
                "tools and template_args go to the chat template.\nGive a list of messages as the prompt."
            )
        return ids

    def __repr__(self) -> str:
        return f"<LanguageModel {self._name} on {self._program.device}>"


def build_recorded(source: Source, target: Device | str, flags: Sequence[str] = ()) -> Path:
    resolved = resolve_target(target)
    return build(source, resolved, flags=flags, recipe=default_recipes(resolved, "onnx", flags)[0])


def _as_ids(given: Any) -> list[int] | None:
    items = given.tolist() if hasattr(given, "tolist") else given
    is_list = isinstance(items, Sequence) and not isinstance(items, bytes | bytearray)
    are_ids = is_list and all(isinstance(each, int | np.integer) for each in items)
    return list(map(int, items)) if are_ids else None


def _count(value: Any, name: str) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ArgumentError(f"{name} must be an integer of 0 or more, but got {value!r:.60}.")
    return operator.index(value)


def request_for(
    model: LanguageModel,
    prompt: Prompt,
    *,
    max_tokens: int = 64,
    stop: Any = (),
    tools: Any = None,
    template_args: Any = None,
    schema: Any = None,
    logprobs: Any = None,
    **options: Any,
) -> Request:
    if unknown := options.keys() - Sampling.__dataclass_fields__.keys():
        raise TypeError(f"There is no option {unknown.pop()!r}.")
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [] if stop is None else [stop]
    if not all(each and isinstance(each, str) for each in stops):
        raise ArgumentError(f"stop must be strings that are not empty, but got {stop!r:.60}.")
    if stops and schema is not None:
        raise ArgumentError("A stop string could cut the JSON of a schema short.\nLeave out stop.")
    ids = check_prompt(model._encode(prompt, tools, template_args), model._facts.vocabulary, model._context)
    limit = min(_count(max_tokens, "max_tokens"), model._context + 1 - len(ids))  # the last token needs no place
    constraint = None if schema is None else model._schemas.constraint(schema)
    count = None if logprobs is None else _count(logprobs, "logprobs")
    return Request(ids, limit, Sampling(**options), stops, model._text, constraint, count)


def stream_of(model: LanguageModel, request: Request) -> Stream:
    return Stream(model._scheduler, request)
