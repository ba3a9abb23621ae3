"""Forests of scikit-learn, fitted to random rows. They take and give NumPy arrays."""

from typing import Any

import numpy as np
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from trials.comparing import Array


def _examples(rows: int, features: int) -> tuple[Array, Array]:
    """Rows, and three noisy scores of each that depend on all features."""
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, features), np.float32)
    return x, np.sin(x @ random.standard_normal((features, 3)) / features**0.5) + random.normal(0, 0.1, (rows, 3))


class RandomForest:
    def __init__(self, rows: int, features: int, **options: Any) -> None:
        x, scores = _examples(rows, features)
        self.estimator = RandomForestClassifier(random_state=0, **options).fit(x, scores.argmax(1))
        self.conversion = {"zipmap": False}

    def __call__(self, x: Array) -> tuple[Array, ...]:
        return self.estimator.predict(x), self.estimator.predict_proba(x).astype(np.float32)


class BoostedTrees:
    def __init__(self, rows: int, features: int, **options: Any) -> None:
        x, scores = _examples(rows, features)
        self.estimator = GradientBoostingRegressor(random_state=0, max_features="sqrt", **options).fit(x, scores[:, 0])
        self.conversion = None

    def __call__(self, x: Array) -> tuple[Array, ...]:
        return (self.estimator.predict(x).astype(np.float32)[:, None],)
