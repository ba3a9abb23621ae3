"""The parts of tuning that run a build, each in a process of its own."""

import pickle
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.arrays.creation import asarray
from shortrt.checking.comparing import excess
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver import provenance
from shortrt.compiler.driver.recipes import Recipe
from shortrt.dtypes import BITS, kind
from shortrt.errors import ArgumentError, Error
from shortrt.execution.code import Code
from shortrt.execution.function import Function, caller_of, flat_call
from shortrt.execution.parameters import Parameters, normalise
from shortrt.execution.program import Program
from shortrt.hal.copies import download
from shortrt.hal.device import Device
from shortrt.hal.modules import Module
from shortrt.hal.storage import Storage
from shortrt.tuning.inputs import Samples, arguments_for, fit

# By the bits of a float. They are tighter than the check's, since both builds come of one compiler.
_TOLERANCES = {16: 1e-2, 32: 1e-4, 64: 1e-10}
_SECONDS, _FEWEST_ROUNDS = 1.5, 7  # of a race
_SHORTEST_TURN = 2e-3


class Setup(NamedTuple):
    """What is being tuned."""

    source: Path | bytes
    device: Device
    flags: Sequence[str]
    shapes: Mapping[str, Sequence[int]] | None
    parameters: Parameters | None

    def build(self, recipe: Recipe | None) -> Path:
        return build(self.source, resolve_target(self.device), flags=self.flags, shapes=self.shapes, recipe=recipe)

    def load(self, path: Path) -> Program:
        name = str(self.source) if isinstance(self.source, Path) else "<source>"
        code = Code(self.device, [Module.open(path, name)], normalise(self.parameters))
        code.repeatable = True
        return Program(code)


class Call(NamedTuple):
    """With what the default build gives, to which the candidates are held."""

    function: str
    arguments: Sequence[Any]
    results: list[Any]
    timed: bool


def default_calls(setup: Setup, default: Path, samples: Samples) -> list[Call]:
    """Call every function that can be called. If there are samples, only those that take them are timed later."""
    program, calls, problems = setup.load(default), [], []
    for name, function in program.functions.items():
        if samples is not None:
            try:
                arguments = fit(function, samples)
            except ArgumentError as error:
                problems.append(str(error))
            else:
                calls.append(Call(name, arguments, _results(program, name, arguments), True))
                continue
        for largest_integer in (1, 0):
            try:
                arguments = arguments_for(function, largest_integer)
                results = _results(program, name, arguments)
                if any(kind(x.dtype) == "f" and x.size and np.isnan(x).all() for x in results):
                    raise ArgumentError(f"{name}() gives nothing but NaN for made-up inputs.")
                calls.append(Call(name, arguments, results, samples is None))
                break
            except Error as error:
                problems.append(f"{error}\nGive sample inputs, as tune=[...] or tune={{name: ...}}.")
    if not any(call.timed for call in calls):
        raise ArgumentError(f"Cannot tune: {problems[0] if problems else 'the program has no function.'}")
    return calls


def race(setup: Setup, calls: Sequence[Call], default: Path, recipe: Recipe) -> float:
    """Build a candidate, check its results, and give its time as a multiple of the default's."""
    path = setup.build(recipe)
    if provenance.bare(path.read_bytes()) == provenance.bare(default.read_bytes()):
        return 1.0
    candidate = setup.load(path)
    for call in calls:
        found = zip(_results(candidate, call.function, call.arguments), call.results, strict=True)
        if (worst := max((_tolerances(*pair) for pair in found), default=0)) > 1:
            raise Error(f"its results differ from the default build's by {worst:.3g} tolerances")

    def ready(program: Program) -> list[tuple[Function, list[Any]]]:
        timed = [(program[call.function], call.arguments) for call in calls if call.timed]
        return [(function, _upload(function, arguments)) for function, arguments in timed]

    def turn(contender: list[tuple[Function, list[Any]]], repeats: int) -> float:
        """The time of one repeat."""
        start = time.perf_counter()
        for function, arguments in contender * repeats:
            function(*arguments)
            setup.device.synchronize()
        return (time.perf_counter() - start) / repeats

    contenders = [ready(candidate), ready(setup.load(default))]
    # Each has its own count. At a far faster candidate's count, the default would use up the candidate's time limit.
    counts = [int(_SHORTEST_TURN / min(turn(each, 1), turn(each, 1))) + 1 for each in contenders]
    # They take turns, so that whatever else the machine does weighs on both alike.
    ratios: list[float] = []
    start = time.perf_counter()
    while len(ratios) < _FEWEST_ROUNDS or time.perf_counter() - start < _SECONDS:
        ours, theirs = map(turn, contenders, counts)
        ratios.append(ours / theirs)
        if len(ratios) >= 3 and min(ratios) > 1.5:  # hopeless
            break
    return statistics.median(ratios)


def _upload(function: Function, arguments: Sequence[Any]) -> list[Any]:
    """Fresh copies on the device, since a call may write to them."""
    copies = pickle.loads(pickle.dumps(arguments))
    return [asarray(x, device=caller_of(function).device.public) if isinstance(x, np.ndarray) else x for x in copies]


def _results(program: Program, name: str, arguments: Sequence[Any]) -> list[Any]:
    """All that a function computes from fresh state: its results and what it writes, twice if it has state."""
    function = program.instance()[name]
    signature, found = caller_of(function).signature, []
    for _ in range(1 + signature.stateful):
        copies = _upload(function, arguments)
        returned = flat_call(function)(*copies)
        written = [x for x, value in zip(copies, signature.inputs, strict=True) if value.effect == "write"]
        found += _flatten([returned, written])
    return found


def _flatten(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [array for item in value for array in _flatten(item)]
    if isinstance(value, Storage):
        return [download(value)]
    if isinstance(value, bytes):
        return [np.frombuffer(value, np.uint8)]
    if isinstance(value, float):
        return [np.asarray(value, np.float32)]  # its own width is lost
    return [np.asarray(value)] if isinstance(value, DeviceArray | int | np.generic) else []


def _tolerances(got: Any, expected: Any) -> float:
    bits = BITS[expected.dtype] >> (kind(expected.dtype) == "c")
    return excess(got, expected, _TOLERANCES.get(bits, 0))
