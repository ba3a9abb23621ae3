"""Continuing a prompt, with the likeliest token at each step."""

from collections.abc import Iterator

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.errors import Error
from shortrt.execution.program import Program

CHUNK = 512  # prompt tokens to a call, which bounds the memory for activations


def generate(program: Program, prompt: list[int], cache: DeviceArray) -> Iterator[int]:
    """Yield new tokens until `cache` is full. It may be any view of a larger array: each call writes it in place."""
    for start in range(0, len(prompt), CHUNK):
        logits, _ = program.prefill(prompt[start : start + CHUNK], start, cache)  # queued; nothing waits yet
    yield (token := likeliest(logits))
    for position in range(len(prompt), cache.shape[-2]):
        logits, _ = program.decode([token], position, cache)
        yield (token := likeliest(logits))


def likeliest(logits: DeviceArray) -> int:
    scores = logits.numpy()  # reading waits
    if not np.isfinite(scores).all():
        raise Error("The model's scores are not finite.\nCheck its weights for NaN and infinity.")
    return int(scores.argmax())
