"""Which path a call takes, by the shapes of its arguments.

Making a short path costs several calls' time, so shapes get one only when they come again.
"""

from collections import Counter
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.execution import replay
from shortrt.execution.arguments import Input
from shortrt.execution.caller import Caller
from shortrt.execution.fast_path import fixed_call
from shortrt.execution.racing import Race
from shortrt.execution.replay import Path
from shortrt.hal.recording import recorders

_KEPT_PATHS, _KEPT_COUNTS = 32, 256
_FIRST_CALLS = 2  # with some shapes, which take the general path
_SHAPE = attrgetter("shape")

Shapes = tuple[tuple[int, ...], ...]


def fast_call(caller: Caller) -> Path | None:
    """What to call in place of `Caller.call`, if the function can have short paths."""
    signature = caller.signature
    if not caller.has_short_path or not caller.device.is_cpu:
        return None
    plain = all(value.kind == "tensor" for value in (*signature.inputs, *signature.outputs))
    if plain and (signature.is_model or signature.small_up_to):
        return _Paths(caller).call
    return fixed_call(caller, signature)


class _Paths:
    """Those of a function that takes and gives only tensors."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._paths: dict[Shapes, Path] = {}
        self._counts: Counter[Shapes] = Counter()  # of the calls that found no path
        self._wait = _FIRST_CALLS  # which doubles whenever a replay breaks off

    def call(self, /, *args: Any, **named: Any) -> Any:
        if named:
            args = self._caller.in_order(args, named)
        try:
            path = self._paths.get(tuple(map(_SHAPE, args)))
        except (AttributeError, TypeError):
            path = self._converting
        return path(*args) if path else self._learning(args)

    def _converting(self, *args: Any) -> Any:
        """Lists, numbers and other libraries' arrays can have the path of the ndarrays that they stand for."""
        caller = self._caller
        if recorders or len(args) != len(caller.inputs):
            return caller.call(*args)
        checked = list(map(Input.check, caller.inputs, args))
        is_new = any(x is not given for x, given in zip(checked, args, strict=True))
        return self.call(*checked) if is_new and _are_arrays(checked) else caller.call(*checked)

    def _learning(self, args: tuple[Any, ...]) -> Any:
        caller, shapes = self._caller, tuple(map(_SHAPE, args))
        if len(self._counts) >= _KEPT_COUNTS:
            self._counts.clear()
        self._counts[shapes] += 1
        if recorders or self._counts[shapes] <= self._wait or len(args) != len(caller.inputs):
            return caller.call(*args)
        arguments = list(map(Input.check, caller.inputs, args))
        if not _are_arrays(arguments):
            return caller.call(*arguments)
        race = caller.direct.races and caller.direct.races.find(arguments)
        is_small = race.runs_inline() and race.is_small if race else caller.signature.is_small(arguments)
        if caller.device.is_async and not is_small:
            return caller.call(*arguments)

        results, path = self._make(shapes, arguments)
        if len(self._paths) >= _KEPT_PATHS:
            self._paths.clear()
        if race and not race.is_settled:
            path = partial(self._racing, shapes, race, path)
        self._paths[shapes] = path
        return results

    def _make(self, shapes: Shapes, arguments: list[Any]) -> tuple[Any, Path]:
        """Call, and give the results and the shortest path for these shapes."""
        caller, signature = self._caller, self._caller.signature
        results, path = replay.record(caller, arguments, self._converting, partial(self._spoiled, shapes))
        if path:
            return results, path
        inputs = tuple(value._replace(shape=x.shape) for value, x in zip(signature.inputs, arguments, strict=True))
        outputs = signature.outputs
        if len(outputs) == 1:
            outputs = (outputs[0]._replace(shape=results.shape),)
        is_small = signature.is_model or signature.is_small(arguments)
        fixed = signature._replace(inputs=inputs, outputs=outputs, small=is_small)
        return results, fixed_call(caller, fixed) or caller.call

    def _racing(self, shapes: Shapes, race: Race, path: Path, *args: Any) -> Any:
        """Now and then the general path gives the workers another chance."""
        if race.is_settled:
            self._paths[shapes] = path
        elif not race.runs_inline() or not race.is_small:
            return self._caller.call(*args)
        race.count()
        return path(*args)

    def _spoiled(self, shapes: Shapes, *args: Any) -> Any:
        self._paths.pop(shapes, None)
        self._counts[shapes] = 0
        self._wait *= 2
        return self._caller.call(*args)


def _are_arrays(arguments: list[Any]) -> bool:
    return all(type(x) is np.ndarray or type(x) is DeviceArray for x in arguments)
