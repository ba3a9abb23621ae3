"""The parts of tuning that run a build, each in a process of its own."""

import pickle
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
from shortrt.errors import ArgumentError, CompileError, Error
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
    function: str
    arguments: Sequence[Any]
    results: list[Any]
    timed: bool


class Reference(NamedTuple):
    """What the plain build computes. `recipe` is None if the default build had to stand in for it, or is it."""

    recipe: Recipe | None
    calls: list[Call]


def make_reference(setup: Setup, default: Path, plain: list[Recipe], samples: Samples) -> Reference:
    """Call every function that can be called. If there are samples, only those that take them are timed later."""
    path, recipe = default, None
    for each in plain:
        with suppress(CompileError):
            path, recipe = setup.build(each), each
            break
    program, calls, problems = setup.load(path), [], []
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
    return Reference(recipe, calls)


def difference(setup: Setup, reference: Reference, path: Path) -> float:
    """How far a build's results are from the reference, in tolerances."""
    return _difference(setup.load(path), reference)


def race(setup: Setup, reference: Reference, default: Path, recipe: Recipe) -> float:
    """Build a candidate, check its results, and give its time as a multiple of the default's."""
    path = setup.build(recipe)
    if provenance.bare(path.read_bytes()) == provenance.bare(default.read_bytes()):
        return 1.0
    candidate = setup.load(path)
    if (tolerances := _difference(candidate, reference)) > 1:
        raise Error(f"its results differ from the plain build's by {tolerances:.3g} tolerances")
    contenders = [
        [
            (program[call.function], _upload(program[call.function], call.arguments))
            for call in reference.calls
            if call.timed
        ]
        for program in (candidate, setup.load(default))
    ]

    def turn(calls: list[tuple[Function, list[Any]]], repeats: int) -> float:
        """The time of one repeat."""
        start = time.perf_counter()
        for function, arguments in calls * repeats:
            function(*arguments)
            setup.device.synchronize()
        return (time.perf_counter() - start) / repeats

    # Each has its own count. At a far faster candidate's count, the default would use up the candidate's time limit.
    counts = [int(_SHORTEST_TURN / min(turn(calls, 1), turn(calls, 1))) + 1 for calls in contenders]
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
    found = []
    for _ in range(1 + caller_of(function).signature.stateful):
        copies = _upload(function, arguments)
        found += _flatten(flat_call(function)(*copies))
        found += _flatten(
            [
                x
                for x, value in zip(copies, caller_of(function).signature.inputs, strict=True)
                if value.effect == "write"
            ]
        )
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


def _difference(program: Program, reference: Reference) -> float:
    worst = 0.0
    for call in reference.calls:
        for got, expected in zip(_results(program, call.function, call.arguments), call.results, strict=True):
            worst = max(worst, _tolerances(got, expected))
    return worst


def _tolerances(got: Any, expected: Any) -> float:
    bits = BITS[expected.dtype] >> (kind(expected.dtype) == "c")
    return excess(got, expected, _TOLERANCES.get(bits, 0))
