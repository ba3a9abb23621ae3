"""Shorter epilogues for quantised models, whose thin layers spend more time in them than in their products."""

import math

import numpy as np
from onnx_ir import Value

from shortrt.compiler.graph.core import Graph, constant
from shortrt.dtypes import Array
from shortrt.kernels.layers.epilogue import Epilogue, Step
from shortrt.kernels.layers.levels import TABLE

_FACTOR, _SHIFT = "\0joined factor", "\0joined shift"
_WORTH_A_TABLE = 4  # steps
_SMALL = 2**15  # of levels and their zero points


class _Line:
    """clip(x * factor + shift, low, high), with a factor and a shift for each channel."""

    def __init__(self) -> None:
        self.factor: Array = np.ones(())
        self.shift: Array = np.zeros(())
        self.low, self.high = -math.inf, math.inf

    @property
    def is_clipped(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    def follow(self, operator: str, numbers: list[Array]) -> bool:
        """Take in one more step with these constant operands, if the result is still such a line."""
        if operator in ("Add", "Sub"):
            return self._scale(np.ones(()), numbers[0] if operator == "Add" else -numbers[0])
        if operator in ("Mul", "Div"):
            return bool(numbers[0].all()) and self._scale(numbers[0] ** (1 if operator == "Mul" else -1), np.zeros(()))
        if operator == "Widen":
            return self._scale(numbers[0], -numbers[1] * numbers[0])
        bounds = [np.zeros(())] if operator == "Relu" else numbers
        if operator not in ("Clip", "Relu") or self.is_clipped or any(bound.ndim for bound in bounds):
            return False
        self.low, self.high, *_ = *map(float, bounds), *(self.low, self.high)[len(bounds) :]
        return True

    def _scale(self, factor: Array, shift: Array) -> bool:
        if self.is_clipped:
            if factor.ndim or shift.ndim or not factor > 0:
                return False
            self.low, self.high = (float(bound * factor + shift) for bound in (self.low, self.high))
        self.factor, self.shift = self.factor * factor, self.shift * factor + shift
        return True


def fold_scales(epilogue: Epilogue) -> None:
    """Shorten the steps before the first rounding, if they only scale, shift and clip by constants.

    ONNX Runtime's quantised operators join their scales too. That can tip a sum which lies next to a tie.
    """
    rows = {name: x.ravel() for name, x in epilogue.channels.items() if isinstance(x, np.ndarray)}
    given = {**epilogue.scalars, **rows}
    line, value, steps = _Line(), epilogue.source, epilogue.steps
    for at, (operator, inputs, output, _) in enumerate(steps):
        if any(value in later.inputs for later in steps[at + 1 :]) or value not in inputs:
            return
        if operator in ("Round", "Level") and inputs[0] == value:
            return _replace(epilogue, at, line)
        first, *others = inputs[::-1] if operator in ("Add", "Mul") and inputs[0] != value else inputs
        if first != value or not all(name in given for name in others):
            return
        if not line.follow(operator, [np.asarray(given[name], np.float64) for name in others]):
            return
        value = output


def _replace(epilogue: Epilogue, count: int, line: _Line) -> None:
    """The steps before the rounding, which is number `count`."""
    factor, shift = np.broadcast_arrays(line.factor, line.shift)
    if not factor.ndim or not (np.abs([factor, shift]) < 1e20).all():
        return
    rounding, steps = epilogue.steps[count], [Step("MulAdd", (epilogue.source, _FACTOR, _SHIFT), "\0line")]
    epilogue.channels |= {_FACTOR: factor, _SHIFT: shift}
    if line.is_clipped:
        steps.append(Step("Clip", ("\0line", *_scalars(epilogue, line.low, line.high)), "\0clipped"))
    _replace_step(epilogue, rounding, *steps, rounding._replace(inputs=(steps[-1].output, *rounding.inputs[1:])))


def shorten_roundings(graph: Graph, epilogue: Epilogue) -> None:
    """Give each quantisation one step, and replace a function from levels to levels by its table."""
    for step in [step for step in epilogue.steps if step.operator == "Narrow"]:
        _round_in_one_step(epilogue, step)
    for step in [step for step in epilogue.steps if step.operator == "Level"]:
        if step in epilogue.steps:
            _tabulate(graph, epilogue, step)


def _round_in_one_step(epilogue: Epilogue, narrow: Step) -> None:
    """In place of a Round, the zero points and the Clip."""
    makers, between = {step.output: step for step in epilogue.steps}, list[Step]()
    step = makers.get(narrow.inputs[0])
    while step is not None and step.operator in ("Add", "Sub", "Clip"):
        between.insert(0, step)
        step = makers.get(step.inputs[0])
    if step is None or step.operator != "Round":
        return
    line = _Line()
    for operator, inputs, *_ in between:
        numbers = [epilogue.scalars.get(name, math.nan) for name in inputs[1:]]
        if not all(float(x).is_integer() for x in numbers) or not line.follow(operator, list(map(np.asarray, numbers))):
            return
    zero = float(line.shift)
    if max(abs(line.low), abs(line.high), abs(zero)) <= _SMALL:
        ends = _scalars(epilogue, line.low - zero, line.high - zero, zero)
        _replace_step(epilogue, narrow, Step("Level", (*step.inputs, *ends), narrow.output))


def _tabulate(graph: Graph, epilogue: Epilogue, first: Step) -> None:
    """A quantised activation, such as a SiLU with its three roundings, has only 256 different inputs."""
    low, high, zero = (epilogue.scalars[name] for name in first.inputs[1:])
    known, following = {first.output, *epilogue.scalars}, list[Step]()
    for step in epilogue.steps:
        if known.issuperset(step.inputs):
            known.add(step.output)
            following.append(step)
    while following and following[-1].operator != "Level":
        following.pop()
    if len(following) < _WORTH_A_TABLE or not 0 <= high - low < TABLE:
        return
    values = {name: graph.constant(number, np.float32) for name, number in epilogue.scalars.items()}
    values[first.output] = graph.constant(np.minimum(low + np.arange(TABLE), high) + zero, np.float32)
    for step in following:
        values[step.output] = _computed(graph, step, [values[name] for name in step.inputs])
    last, results = following[-1], constant(values[following[-1].output])
    least = epilogue.scalars[last.inputs[1]] + epilogue.scalars[last.inputs[3]]
    if results is None or not (results - least < TABLE).all():  # which a NaN is not
        return
    epilogue.tables[table := f"\0table {len(epilogue.tables)}"] = (results - least).astype(np.uint8)
    place = Step("Level", (*first.inputs[:3], *_scalars(epilogue, -low)), f"{table} place")
    _replace_step(epilogue, last, place, Step("Entry", (place.output, table, *_scalars(epilogue, least)), last.output))


def _computed(graph: Graph, step: Step, given: list[Value]) -> Value:
    """A step on constants, which the graph folds."""
    if step.operator == "Widen":
        return graph.add("Mul", given[0] - given[2], given[1])
    if step.operator == "Level":
        return graph.add("Add", graph.add("Clip", graph.add("Round", given[0]), *given[1:3]), given[3])
    return given[0] if step.operator == "Narrow" else graph.add(step.operator, *given, **step.attributes)


def _scalars(epilogue: Epilogue, *numbers: float) -> list[str]:
    """Names for new ones."""
    names = [f"\0number {number!r}" for number in numbers]
    epilogue.scalars.update(zip(names, numbers, strict=True))
    return names


def _replace_step(epilogue: Epilogue, old: Step, *new: Step) -> None:
    """What is no longer needed goes. Layers whose scales have gone from their code can share a kernel."""
    at = epilogue.steps.index(old)
    epilogue.steps[at : at + 1] = new
    needed, kept = {epilogue.result}, list[Step]()
    for step in reversed(epilogue.steps):
        if step.output in needed:
            needed.update(step.inputs)
            kept.insert(0, step)
    epilogue.steps = kept
    epilogue.scalars = {name: x for name, x in epilogue.scalars.items() if name in needed}
    epilogue.channels = {name: x for name, x in epilogue.channels.items() if name in needed}
