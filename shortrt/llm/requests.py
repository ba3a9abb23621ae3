"""What callers ask of a model: text that continues a prompt, whole or in pieces, and the scores of a sequence."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from shortrt.dtypes import Array
from shortrt.llm.sampling import Sampling, log_probabilities
from shortrt.llm.scheduling import Job, Scheduler
from shortrt.llm.schemas import Constraint
from shortrt.llm.stops import Stops
from shortrt.llm.text import Text

_LEAD = 32  # pieces that a stream computes ahead of its reader


@dataclass
class Generation:
    """What a prompt of `prompt_tokens` was continued with.

    `finish_reason` is "stop" after a stop string, the end of a schema's JSON, or the model's end-of-text token, which
    `token_ids` includes. It is "length" after `max_tokens` or at the end of the context. If they were asked for,
    `logprobs` has a dict for each token, from id to log-probability.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int = 0
    logprobs: list[dict[int, float]] | None = None


class Request(Job):
    """One prompt on its way to a `Generation`."""

    def __init__(
        self,
        prompt: list[int],
        limit: int,
        sampling: Sampling,
        stop: Sequence[str],
        text: Text,
        constraint: Constraint | None = None,
        logprobs: int | None = None,
    ) -> None:
        super().__init__(prompt)
        self.result = Generation("", [], "length", len(prompt), None if logprobs is None else [])
        self.done, self.times = limit == 0, [time.perf_counter()]  # and then that of each token
        self.pieces: deque[str] | None = None  # if it is streamed, those that have not been read
        self._limit, self._sampling, self._text = limit, sampling, text
        self._constraint, self._logprobs = constraint, logprobs
        self._random, self._text_of = np.random.default_rng(sampling.seed), text.stream(prompt)
        self._stops = Stops([] if constraint else [*stop, *text.endings.strings])
        if self._stops.strings:
            text.require_tokenizer("A stop string")

    @property
    def is_paused(self) -> bool:
        return len(self.pieces or ()) >= _LEAD

    @property
    def has_news(self) -> bool:
        return self.done or bool(self.pieces)

    def take(self, scores: Array) -> None:
        """Choose the next token. What may be the start of a stop string waits until that is certain."""
        (row,), endings, stops, constraint = scores, self._text.endings, self._stops, self._constraint
        allowed = constraint.allowed() if constraint else None
        self.ids.append(token := self._sampling.choose(row, self.ids, self._random, endings.suppressed, allowed))
        self.result.token_ids.append(token)
        if self.result.logprobs is not None:
            self.result.logprobs.append(log_probabilities(row, token, self._logprobs or 0))
        has_ended = token in endings.tokens or (constraint is not None and constraint.ends_with(token))
        is_last = has_ended or len(self.result.token_ids) == self._limit
        stops.add(self._text_of(token) + (self._text_of(None) if is_last else ""))
        stops.add(self._text.unseen.get(token, ""), is_shown=False)
        piece, is_found = stops.release(is_last)
        self.result.finish_reason = "stop" if is_found or has_ended else "length"
        self.result.text += piece
        self.times.append(time.perf_counter())
        if piece and self.pieces is not None:
            self.pieces.append(piece)
        if is_last or is_found:
            self.end()


class Scoring(Job):
    scores_each = 64

    def __init__(self, ids: list[int], vocabulary: int) -> None:
        super().__init__(ids)
        self.scores, self._count = np.empty((len(ids), vocabulary), np.float32), 0

    def take(self, scores: Array) -> None:
        self.scores[self._count : self._count + len(scores)] = scores
        self._count += len(scores)
        if self._count == len(self.ids):
            self.end()


class Stream:
    """Pieces of text, for `for` or `async for`. It starts with the first that is asked for."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler, self._request, self._has_started = scheduler, request, False
        self._pieces = request.pieces = deque[str]()
        self._is_closed = False

    def close(self) -> None:
        """Stop it, from any thread. It then has no more pieces."""
        self._is_closed = True
        self._request.end()

    async def aclose(self) -> None:
        """The same, as asynchronous generators spell it."""
        self.close()

    def __del__(self) -> None:
        self._request.done = True

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while (piece := self._poll()) == "":
            self._request.news().result()
        if piece is None:
            raise StopIteration
        return piece

    async def __anext__(self) -> str:
        while (piece := self._poll()) == "":
            await asyncio.wrap_future(self._request.news())
        if piece is None:
            raise StopAsyncIteration
        return piece

    def _poll(self) -> str | None:
        """The next piece, which is empty if it has yet to come, or None after the last."""
        request, was_done = self._request, self._request.done
        if self._is_closed:
            return None
        piece = self._pieces.popleft() if self._pieces else ""
        if not was_done and len(self._pieces) <= _LEAD // 2:
            self._scheduler.submit(*[request] * (not self._has_started))
            self._has_started = True
        if piece or not was_done:
            return piece
        self._is_closed = True
        if request.error:
            raise request.error
        return None
