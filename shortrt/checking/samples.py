"""The user's own inputs for a check or for tuning."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shortrt.arrays.values import as_ndarray
from shortrt.compiler.driver.fingerprints import digest
from shortrt.compiler.frontends.sources import Exported, Port
from shortrt.dtypes import Array, describe
from shortrt.errors import ArgumentError
from shortrt.execution.structure import Structure

Samples = list[Any] | dict[str, Any]


def as_samples(samples: Any, keyword: str) -> Samples:
    """What was given as `tune` or `check`, as a list or a dict. One array is the only argument."""
    if isinstance(samples, Mapping):
        return dict(samples)
    if isinstance(samples, list | tuple):
        return list(samples)
    if getattr(samples, "shape", ()):
        return [samples]
    raise ArgumentError(
        f"{keyword} must be True, False or sample inputs, but got {samples!r:.60}.\nGive samples as a list, or by name."
    )


def host_samples(given: Any, keyword: str, exported: Exported | None) -> Samples:
    """The same with their arrays as NumPy's, and flat for a framework's program."""

    def on_host(value: Any) -> Any:
        return as_ndarray(value) if hasattr(value, "dtype") else value

    samples = as_samples(given, keyword)
    if exported:
        arguments = ((), samples) if isinstance(samples, dict) else (samples, {})
        return list(map(on_host, Structure(exported.structure, keyword).flatten(*arguments)))
    return {k: on_host(v) for k, v in samples.items()} if isinstance(samples, dict) else list(map(on_host, samples))


def fingerprint(samples: Samples) -> str:
    def one(value: Any) -> object:
        return (value.dtype, value.shape, digest(value.tobytes())) if hasattr(value, "dtype") else value

    named = samples.items() if isinstance(samples, dict) else enumerate(samples)
    return digest(repr(sorted((str(name), repr(one(value))) for name, value in named)).encode())


def bind(ports: Sequence[Port], samples: Samples) -> list[Array]:
    """The samples in the order of the inputs, as arrays. Raises if they do not fit."""
    names = [port.name for port in ports]
    given = samples if isinstance(samples, dict) else dict(zip(names, samples, strict=False))
    if len(samples) != len(names) or given.keys() != set(names):
        got = ", ".join(map(repr, samples)) if isinstance(samples, dict) else len(samples)
        raise ArgumentError(
            f"check: the model's inputs are {', '.join(map(repr, names)) or 'none'}, but got {got}.\n"
            "Give one sample for each, as a list or by name."
        )
    return [_fit(port, given[port.name]) for port in ports]


def _fit(port: Port, sample: Any) -> Array:
    array, shape = np.asarray(sample), [size if isinstance(size, int) else None for size in port.axes]
    if hasattr(sample, "dtype"):
        is_typed = array.dtype == port.dtype
    else:  # As in a call, Python's numbers take the type that is wanted.
        is_typed = np.can_cast(array.dtype, port.dtype, "same_kind") or np.array_equal(array, array.astype(port.dtype))
    is_shaped = len(shape) == array.ndim and all(a in (None, b) for a, b in zip(shape, array.shape, strict=True))
    if not (is_typed and is_shaped):
        raise ArgumentError(
            f"check: the sample for {port.name!r} must be {describe(port.dtype, shape)}, "
            f"but got {describe(array.dtype, array.shape)}.\nGive what a call would take."
        )
    return np.array(array, port.dtype, order="C")
