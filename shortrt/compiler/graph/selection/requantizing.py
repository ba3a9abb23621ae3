"""Shorter epilogues for quantised models, whose thin layers spend more time in them than in their products."""

import itertools
import math

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.layers.epilogue import Epilogue, Step

_FACTOR, _SHIFT, _LOW, _HIGH = "\0factor", "\0shift", "\0low", "\0high"
_SMALL = 2**15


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
    given = {
        **epilogue.scalars,
        **{name: x.ravel() for name, x in epilogue.channels.items() if isinstance(x, np.ndarray)},
    }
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
    """The first `count` steps."""
    factor, shift = np.broadcast_arrays(line.factor, line.shift)
    if not factor.ndim or not (np.abs([factor, shift]) < 1e20).all():
        return
    result = epilogue.steps[count].inputs[0]
    steps = [Step("MulAdd", (epilogue.source, _FACTOR, _SHIFT), "\0line" if line.is_clipped else result)]
    steps += [Step("Clip", ("\0line", _LOW, _HIGH), result)] * line.is_clipped
    epilogue.steps[:count] = steps
    _keep_needed(epilogue, {_LOW: line.low, _HIGH: line.high}, {_FACTOR: factor, _SHIFT: shift})


def round_in_one_step(epilogue: Epilogue) -> None:
    """Make one step of the Round, the zero points and the Clip with which an epilogue quantises its result."""
    steps = epilogue.steps
    rounds = [at for at, step in enumerate(steps) if step.operator == "Round"]
    if not rounds or steps[-1].operator != "Narrow":
        return
    (first, *others, last), line = steps[rounds[-1] :], _Line()
    for before, step in itertools.pairwise([first, *others]):
        numbers = [np.asarray(epilogue.scalars.get(name, math.nan)) for name in step.inputs[1:]]
        is_whole = step.operator in ("Add", "Sub", "Clip") and all(number % 1 == 0 for number in numbers)
        if step.inputs[0] != before.output or not is_whole or not line.follow(step.operator, numbers):
            return
    zero = float(line.shift)
    ends = {"\0lowest": line.low - zero, "\0highest": line.high - zero, "\0zero": zero}
    if last.inputs != (steps[-2].output,) or max(map(abs, ends.values())) > _SMALL:
        return
    steps[rounds[-1] :] = [Step("Level", (*first.inputs, *ends), last.output)]
    _keep_needed(epilogue, ends, {})


def _keep_needed(epilogue: Epilogue, scalars: dict[str, float], channels: dict[str, Array]) -> None:
    """Of its constants and these new ones. Layers whose scales have gone from their code can share a kernel."""
    needed = {name for step in epilogue.steps for name in step.inputs}
    epilogue.scalars = {name: x for name, x in (epilogue.scalars | scalars).items() if name in needed}
    epilogue.channels = {name: x for name, x in {**epilogue.channels, **channels}.items() if name in needed}
