"""Which path a call takes, by the shapes of its arguments.

Making a short path costs several calls' time, so shapes get one only when they come again.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.execution import replay
from shortrt.execution.arguments import Input
from shortrt.execution.caller import Caller
from shortrt.execution.fast_path import fixed_call
from shortrt.execution.racing import Race, start
from shortrt.execution.replay import MISSED, SPOILED, Path
from shortrt.hal.queue import running_task
from shortrt.hal.recording import recorders

_KEPT_PATHS, _KEPT_COUNTS = 32, 256
_FIRST_CALLS = 2  # with some shapes, which take the general path
_SHAPE = attrgetter("shape")

Shapes = tuple[tuple[int, ...], ...]


def fast_call(caller: Caller) -> Path | None:
    """What to call in place of `Caller.call`, if the function can have short paths."""
    signature = caller.signature
    if not caller.has_short_path:
        return None
    if not caller.device.is_cpu:
        from shortrt.execution.gpu_replay import replaying_call

        return replaying_call(caller)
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
        self._patience = _FIRST_CALLS  # which doubles whenever a replay breaks off

    def call(self, /, *args: Any, **named: Any) -> Any:
        if named:
            args = self._caller.in_order(args, named)
        try:
            path = self._paths.get(shapes := tuple(map(_SHAPE, args)))
        except (AttributeError, TypeError):
            path, shapes = _missing, ()
        results = (path or self._learn(shapes, args))(*args)
        if results is MISSED:
            return self._convert(args)
        if results is SPOILED:
            self._paths.pop(shapes, None)
            self._counts[shapes] = 0
            self._patience *= 2
            return self._caller.call(*args)
        return results

    def _convert(self, args: tuple[Any, ...]) -> Any:
        """Lists, numbers and other libraries' arrays can have the path of the ndarrays that they stand for."""
        caller = self._caller
        if recorders or len(args) != len(caller.inputs) or _are_arrays(args):
            return caller.call(*args)
        checked = list(map(Input.check, caller.inputs, args))
        return self.call(*checked) if _are_arrays(checked) else caller.call(*checked)

    def _learn(self, shapes: Shapes, args: tuple[Any, ...]) -> Path:
        """The path for a call whose shapes have none yet."""
        caller = self._caller
        if len(self._counts) >= _KEPT_COUNTS:
            self._counts.clear()
        self._counts[shapes] += 1
        if self._counts[shapes] <= self._patience:
            return caller.call
        if recorders or len(args) != len(caller.inputs) or not _are_arrays(args):
            return _missing
        arguments = list(map(Input.check, caller.inputs, args))
        race = races.find(arguments) if (races := caller.direct.races) else None
        if len(self._paths) >= _KEPT_PATHS:
            self._paths.clear()
        # A circle of references would keep a closed program's memory until the next collection.
        keep = partial(_Paths._keep, weakref.proxy(self), shapes)
        is_small = caller.signature.is_small(arguments) or (caller.signature.is_model and not caller.device.is_async)
        keep(path := _Ways(caller, race, keep).call if race or is_small else caller.call)
        return path

    def _keep(self, shapes: Shapes, path: Path) -> None:
        self._paths[shapes] = path


class _Ways:
    """The short paths for one set of shapes: on the caller's thread and, while there is a race, on the workers."""

    def __init__(self, caller: Caller, race: Race | None, keep: Callable[[Path], None]) -> None:
        """`keep` takes a path that is to serve all further calls."""
        self._caller, self._race, self._keep = caller, race, keep
        self._replays: dict[bool, Path | None] = {}  # by whether they are inline. None if there can be none.
        self._fixed: Path = caller.call  # inline, for want of a replay

    def call(self, *args: Any) -> Any:
        race = self._race
        is_inline = race is None or race.runs_inline()
        if race and not race.is_settled:
            # A caller who has put all arguments on the device, or is one task of many, counts on a queued call.
            can_wait = is_inline or (race.may_wait() and np.ndarray in map(type, args))
            if not can_wait or (running_task() and not (is_inline and race.is_small)):
                return self._caller.call(*args)
        if is_inline not in self._replays:
            return self._make(is_inline, args)
        path = self._replays[is_inline]
        # A replay ends with a change of branch, and the general path then times that. No other path may go untimed.
        if race is None or (race.is_settled and path):
            self._keep(path := path or self._fixed)
            return path(*args)
        if path is None and not (is_inline and race.is_small):  # The general path times a trial.
            return self._caller.call(*args)
        started = start()
        results = (path or self._fixed)(*args)
        if path is None:
            race.count(started)
        elif results is not MISSED and results is not SPOILED:
            race.ran(started, is_inline)
        return results

    def _make(self, is_inline: bool, args: tuple[Any, ...]) -> Any:
        """Call, and make one way's path by that."""
        caller, signature = self._caller, self._caller.signature
        if recorders or not _are_arrays(args):
            return MISSED
        arguments, home = list(map(Input.check, caller.inputs, args)), caller.open_context()
        if any(type(x) is DeviceArray and x._allocation.writer for x in arguments):
            return MISSED
        results: Any = MISSED
        path = None
        if context := home.inline() if is_inline else home:
            results, path = replay.record(caller, context, arguments, self._race.seconds if self._race else 0)
        if results is MISSED:
            results = caller.call(*arguments)
        if is_inline and path is None:
            inputs = tuple(value._replace(shape=x.shape) for value, x in zip(signature.inputs, arguments, strict=True))
            outputs = signature.outputs
            if len(outputs) == 1:
                outputs = (outputs[0]._replace(shape=results.shape),)
            fixed = signature._replace(inputs=inputs, outputs=outputs, small=True)
            self._fixed = fixed_call(caller, fixed) or caller.call
        self._replays[is_inline] = path
        return results


def _missing(*_: Any) -> object:
    return MISSED


def _are_arrays(arguments: Sequence[Any]) -> bool:
    return all(type(x) is np.ndarray or type(x) is DeviceArray for x in arguments)
