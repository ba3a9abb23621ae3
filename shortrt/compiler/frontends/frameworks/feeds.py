"""The inputs on which a framework's program is checked."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from shortrt.compiler.frontends.sources import Port
from shortrt.dtypes import Array, DType, kind


def made_up(shape: Sequence[int], dtype: DType, seed: int) -> Array:
    """Normal floats, and integers of 1, which are valid as masks and nearly always as indices."""
    values = np.random.default_rng(seed).standard_normal(shape) if kind(dtype) in "fc" else np.ones(shape)
    return np.asarray(values).astype(dtype)


def resized(array: Array, shape: Sequence[int]) -> Array:
    """The array's own elements, repeated along each axis, so that token ids and masks stay valid."""
    if not array.size:
        return made_up(shape, array.dtype, 0)
    return array[np.ix_(*(np.arange(new) % old for new, old in zip(shape, array.shape, strict=True)))].reshape(shape)


def other_sizes(example: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Values for the symbols of dynamic axes, to try in order. A network may need multiples of its stride."""
    yield {name: size + 1 + at for at, (name, size) in enumerate(example.items())}
    yield {name: size + (32 if size >= 32 else 2) for name, size in example.items()}
    yield {name: 2 * size for name, size in example.items()}
    yield {name: max(size - 1, 1) for name, size in example.items()}


def of(ports: Sequence[Port]) -> Iterator[list[Array]]:
    """The example, or else made-up inputs."""
    shapes = [[n if isinstance(n, int) else 3 for n in port.axes] for port in ports]
    yield [made_up(s, p.dtype, 0) if p.example is None else p.example for p, s in zip(ports, shapes, strict=True)]
