"""Choosing the next token from a model's scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from shortrt.dtypes import Array
from shortrt.errors import ArgumentError, Error


@dataclass(frozen=True)
class Sampling:
    """Applied in this order, as in transformers. A temperature of 0 takes the likeliest token."""

    repetition_penalty: float | None = None
    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        tiny, huge = math.ulp(0), 1e30
        for name, kind, low, high, wanted in (
            ("repetition_penalty", Real, tiny, huge, "a positive number"),
            ("temperature", Real, 0, huge, "a number of 0 or more"),
            ("top_k", Integral, 1, math.inf, "a positive integer"),
            ("top_p", Real, tiny, 1, "above 0 and at most 1"),
            ("min_p", Real, 0, 1, "from 0 to 1"),
            ("seed", Integral, 0, math.inf, "an integer of 0 or more"),
        ):
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, kind) and low <= float(value) <= high
            ):
                raise ArgumentError(f"{name} must be {wanted}, but got {value!r:.60}.")

    def choose(
        self,
        scores: Array,
        earlier: Sequence[int],
        random: np.random.Generator,
        suppressed: Sequence[int] = (),
        allowed: Array | None = None,
    ) -> int:
        if not np.isfinite(scores).all():
            raise Error("The model's scores are not finite.\nCheck its weights for NaN and infinity.")
        if suppressed:
            scores = np.where(np.isin(np.arange(len(scores)), suppressed), -np.inf, scores)
        if allowed is not None and (scores := np.where(allowed, scores, -np.inf)).max() == -np.inf:
            raise Error("The model has no token with which the schema could go on.")
        if penalty := self.repetition_penalty:
            scores, seen = scores.copy(), np.unique(earlier)
            scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        if not self.temperature:
            return int(scores.argmax())
        count = min(self.top_k or len(scores), len(scores))
        tokens = np.flatnonzero(scores >= (np.partition(scores, -count)[-count] if self.top_k else -np.inf))
        with np.errstate(over="ignore"):
            weights = np.exp((scores[tokens].astype(np.float64) - scores.max()) / self.temperature)
        least = self.min_p or 0  # of the highest weight, which is 1
        if self.top_p:
            # Those below this bound cannot be needed, and leaving them out spares most of the sorting.
            falling = -np.sort(-weights[weights >= (1 - self.top_p) * (total := weights.sum()) / len(weights)])
            least = max(least, falling[min(np.searchsorted(falling.cumsum(), self.top_p * total), len(falling) - 1)])
        totals = np.where(weights >= least, weights, 0).cumsum()
        return int(tokens[np.searchsorted(totals, random.random() * totals[-1], "right")])


def log_probabilities(scores: Array, chosen: int, count: int) -> dict[int, float]:
    """Of the model itself, before any option of sampling: the chosen token, and then the likeliest in their order."""
    shifted = scores.astype(np.float64) - scores.max()
    count, total = min(count, len(scores)), np.log(np.exp(shifted).sum())
    best = np.flatnonzero(shifted >= np.partition(shifted, -count)[-count]).tolist() if count else []
    return {at: float(shifted[at] - total) for at in (chosen, *sorted(best, key=lambda at: -shifted[at])[:count])}
