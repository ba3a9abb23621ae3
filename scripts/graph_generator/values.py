"""The tensors of a growing graph, and how far their values can be trusted."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, helper
from trials.comparing import Array, magnitudes, mismatches
from trials.reference import reference_session

Dim = int | tuple[int, ...]  # a fixed size, or a dynamic axis as its size in each set
DType = np.dtype[Any]
F32, F16, I64, I32, BOOL = (np.dtype(name) for name in ("float32", "float16", "int64", "int32", "bool"))
FLOATS, NUMBERS, ANY = (F32, F16), (F32, F16, I64, I32), (F32, F16, I64, I32, BOOL)

TOLERANCE: dict[DType, float] = {F32: 2e-4, F16: 2e-2}
ROUNDING: dict[DType, float] = {F32: 4e-7, F16: 7e-4}  # what one operator may be off by
_HEADROOM = 6  # the simulated error must be this many times smaller than the tolerance
_LARGEST = 1000  # keeps integer products far from overflow, and float16 in range


class Rejected(Exception):
    """A step made something that is invalid, or that two right implementations could disagree on."""


def require(condition: object) -> None:
    if not condition:
        raise Rejected


def least(dim: Dim) -> int:
    return dim if isinstance(dim, int) else min(dim)


def fixed(dim: Dim) -> int:
    if not isinstance(dim, int):
        raise Rejected
    return dim


def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor with its contents for each set of sizes.

    Its shadows are the same contents as computed with random rounding errors at every operator before it. Where they
    drift away from the examples, the result is ill-conditioned. A tolerance of 0 says that nothing was rounded.
    """

    name: str
    examples: Sequence[Array]
    shadows: Sequence[Array]
    tolerance: float = 0
    constant: bool = False

    @property
    def dtype(self) -> DType:
        return self.examples[0].dtype

    @property
    def rank(self) -> int:
        return self.examples[0].ndim

    @functools.cached_property
    def dims(self) -> tuple[Dim, ...]:
        axes = zip(*(example.shape for example in self.examples), strict=True)
        return tuple(sizes[0] if len(set(sizes)) == 1 else sizes for sizes in axes)

    @functools.cached_property
    def is_tame(self) -> bool:
        """Whether it may be an output or feed another step. A masked score, for one, may not."""
        if not all(np.abs(example).max() <= _LARGEST for example in self.examples):
            return False
        pairs = zip(self.shadows, self.examples, strict=True)
        return not (self.tolerance and any(mismatches(a, b, self.tolerance / _HEADROOM).any() for a, b in pairs))


def noise(random: np.random.Generator, array: Array) -> Array:
    """Numbers of either sign between 0.5 and 1, since one near zero would test nothing."""
    drawn = random.uniform(-0.5, 0.5, array.shape)
    return np.asarray(drawn + np.copysign(0.5, drawn))


def rounded_badly(random: np.random.Generator, array: Array, scale: Array | None = None) -> Array:
    scale = magnitudes(array) if scale is None else scale
    return np.asarray(array + ROUNDING[array.dtype] * scale * noise(random, array), array.dtype)


def opset_model(graph: Any, opset: int) -> Any:
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=helper.find_min_ir_version_for(imports))


@functools.lru_cache(maxsize=512)
def _session(node: bytes, types: tuple[tuple[str, DType], ...], opset: int) -> Any:
    parsed = NodeProto.FromString(node)
    inputs = [helper.make_tensor_value_info(name, element_type(dtype), None) for name, dtype in types]
    outputs = [helper.make_empty_tensor_value_info(name) for name in parsed.output]
    return reference_session(
        opset_model(helper.make_graph([parsed], "node", inputs, outputs), opset).SerializeToString()
    )


def evaluate(node: NodeProto, feeds: dict[str, Array], opset: int) -> list[Array]:
    """The results of one node by ONNX Runtime, which is thereby also the judge of what is valid."""
    types = tuple((name, array.dtype) for name, array in feeds.items())
    try:
        return list(_session(node.SerializeToString(), types, opset).run(None, feeds))
    except Exception as error:  # its exceptions have no base class of their own
        raise Rejected(str(error)) from None
