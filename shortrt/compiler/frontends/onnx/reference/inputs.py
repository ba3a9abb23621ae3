"""The inputs of a check: the user's samples, and made-up ones that the reference accepts."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from shortrt.compiler.frontends.onnx.reading import has_fixed_inputs
from shortrt.compiler.frontends.onnx.reference.session import Feed, NoVerdict, Session
from shortrt.dtypes import Array, DType, describe
from shortrt.errors import ArgumentError

Shapes = dict[str, tuple[int, ...]]
Sizing = Callable[[int, int, int], int]  # from the set, the axis and the number of the axis's name to a size

_MOST_ELEMENTS = 1 << 23  # of a made-up input with a dynamic axis
_LOOP_SECONDS = 10  # for a model with a Loop, which may never end on made-up inputs


def _spaced(first: int, step: int) -> Sizing:
    """A small leading axis, which is usually the batch, and larger others."""
    return lambda which, axis, number: 2 + which + 2 * number if axis == 0 else first + step * (which + number)


# Tried in order until the reference accepts one. Images may have to be large or divisible, audio long, and axes of
# different names equal.
_SIZINGS: list[Sizing] = [
    lambda which, axis, number: 2 + which + 3 * number + 3 * (axis > 0),
    lambda which, axis, number: 2 + which + 5 * axis,
    _spaced(32, 32),
    lambda which, axis, number: 2 + which if axis == 0 else 32 * (which + axis),
    lambda which, axis, number: 2 + which if axis == 0 else 3 if axis == 1 else 32 * (which + axis),
    lambda which, axis, number: 2 + which if axis == 0 else 224,
    _spaced(4000, 800),
    lambda which, axis, number: 4 + 4 * which,
    lambda which, axis, number: 1 if axis == 0 else 32 * (which + axis),
    lambda which, axis, number: 1,
]


class Trial(NamedTuple):
    feed: Feed
    expected: list[Array]


def element_type(value: ValueInfoProto) -> DType:
    return np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def _axes(value: ValueInfoProto) -> list[int | str]:
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in value.type.tensor_type.shape.dim]


def bind(model: ModelProto, samples: Sequence[Any] | Mapping[str, Any]) -> Feed:
    """The user's samples by name, as arrays. Raises if they do not fit the model."""
    inputs = {value.name: value for value in model.graph.input}
    given = dict(samples) if isinstance(samples, Mapping) else dict(zip(inputs, samples, strict=False))
    if len(samples) != len(inputs) or given.keys() != inputs.keys():
        got = ", ".join(map(repr, samples)) if isinstance(samples, Mapping) else len(samples)
        raise ArgumentError(
            f"check: the model's inputs are {', '.join(map(repr, inputs)) or 'none'}, but got {got}.\n"
            "Give one sample for each, as a list or by name."
        )
    feed = {}
    for name, value in inputs.items():
        array, wanted = np.asarray(given[name]), element_type(value)
        shape = [size if isinstance(size, int) else None for size in _axes(value)]
        # As in a call, Python's numbers take the type that is wanted.
        typed = (
            array.dtype == wanted if hasattr(given[name], "dtype") else np.can_cast(array.dtype, wanted, "same_kind")
        )
        typed = typed or (not hasattr(given[name], "dtype") and np.array_equal(array, array.astype(wanted)))
        if (
            not typed
            or len(shape) != array.ndim
            or any(a not in (None, b) for a, b in zip(shape, array.shape, strict=True))
        ):
            raise ArgumentError(
                f"check: the sample for {name!r} must be {describe(wanted, shape)}, "
                f"but got {describe(array.dtype, array.shape)}.\nGive what a call would take."
            )
        feed[name] = np.array(array, wanted, order="C")
    return feed


def made_up(model: ModelProto, session: Session, operators: set[str]) -> list[Trial]:
    """Two trials if sizes or branches could make the second differ in kind, else one."""
    has_loop = "Loop" in operators
    tables, trials, problem = _table_lengths(model), [], None
    for which in range(1 if has_fixed_inputs(model) and not has_loop and "If" not in operators else 2):
        fallback, tried = None, []
        for sizing, style in itertools.product(_SIZINGS, range(3)):
            shapes = _shapes(model, sizing, which)
            if shapes is None or (shapes, style) in tried or (fallback and style == 0):
                continue
            tried.append((shapes, style))
            random = np.random.default_rng([which, style])
            feed = {
                v.name: _draw(random, shapes[v.name], element_type(v), style, tables.get(v.name))
                for v in model.graph.input
            }
            try:
                trial = Trial(feed, session.run(feed, *[_LOOP_SECONDS] * has_loop))
            except NoVerdict as error:
                problem = problem or error
                continue
            except TimeoutError as error:
                raise NoVerdict(f"{error} on made-up inputs") from None
            if not any(array.dtype.kind == "f" and np.isnan(array).any() for array in trial.expected):
                fallback = trial
                break
            fallback = fallback or trial
            if style == 2:
                break
        trials += [fallback] if fallback else []
    if not trials:
        raise NoVerdict(f"no inputs could be made up that the model takes ({problem or 'they would be too large'})")
    return trials


def _shapes(model: ModelProto, sizing: Sizing, which: int) -> Shapes | None:
    """Each input's shape. Axes of one name have one size, and one named `past + new` or `2*half` has that."""
    sizes: dict[object, int] = {}
    names = {size for value in model.graph.input for size in _axes(value) if isinstance(size, str)}
    places = {
        v.name: [size or (v.name, axis) if size != 0 else 0 for axis, size in enumerate(_axes(v))]
        for v in model.graph.input
    }

    def size_of(name: Any, axis: int) -> int:
        if isinstance(name, int):
            return name
        if isinstance(name, str) and re.fullmatch(r"\w+( ?[+*] ?\w+)+", name) and names & set(re.findall(r"\w+", name)):
            terms = [[each.strip() for each in term.split("*")] for term in name.split("+")]
            return sum(math.prod(int(f) if f.isdecimal() else size_of(f, axis) for f in term) for term in terms)
        return sizes.setdefault(name, sizing(which, axis, len(sizes)))

    shapes = {name: tuple(size_of(size, axis) for axis, size in enumerate(axes)) for name, axes in places.items()}
    dynamic = [shape for name, shape in shapes.items() if list(shape) != places[name]]
    return shapes if all(math.prod(shape) <= _MOST_ELEMENTS for shape in dynamic) else None


def _table_lengths(model: ModelProto) -> dict[str, int]:
    """For the inputs that are looked up in a table of weights, as token ids are, the length of the shortest."""
    weights = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    sources, lengths = {value.name: value.name for value in model.graph.input}, dict[str, int]()
    for node in model.graph.node:
        if (
            node.op_type in ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
            and node.input[0] in sources
        ):
            sources[node.output[0]] = sources[node.input[0]]
        elif node.op_type == "Gather" and node.input[0] in weights and (name := sources.get(node.input[1])):
            length = weights[node.input[0]][next((attribute.i for attribute in node.attribute), 0)]
            lengths[name] = min(length, lengths.get(name, length))
    return lengths


def _draw(random: np.random.Generator, shape: tuple[int, ...], dtype: DType, style: int, table: int | None) -> Array:
    """Style 0 has floats of both signs and integers that could be a mask, 1 is positive, and 2 has integers of 0."""
    values: Any
    if "float" in dtype.name or dtype.kind == "c":
        values = random.standard_normal(shape, np.float32) if style == 0 else random.uniform(0.1, 0.9, shape)
    elif style == 2:
        values = np.zeros(shape)
    elif table:
        values = random.integers(0, table, shape)
    elif style == 0 and dtype.name in ("int8", "uint8"):
        values = random.integers(0, 256, shape)
    else:
        values = np.asarray(random.random(shape) < (1 if style else 0.7 if shape else 0.5))
        if shape:
            values[..., :1] = True  # a row that is all masked has no one right answer
    return np.asarray(values).astype(dtype)


def describe_feed(feed: Feed) -> Iterator[str]:
    return (f"{name}: {describe(array.dtype, array.shape)}" for name, array in feed.items())
