"""Probes of what this CPU can do at most: its float32 arithmetic, and its reading of memory."""

import functools
import math
from collections.abc import Callable

import numpy as np

import shortrt as srt
from shortrt.compiler import resolve_target
from shortrt.kernels.language.host import Host
from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.targets.table import machine_for

from benchmarks.peers import THREADS, device
from benchmarks.turns import turn

Probe = Callable[[], object]
_LEAST_READ, _MOST_READ = 2**16, 2**28  # bytes; the latter is more than a cache holds
_SECONDS = 0.1  # of one look at a probe


def peak_probe(on: srt.Device) -> tuple[Probe, int]:
    """One dispatch of nothing but independent multiply-adds in registers, and how many operations it does."""
    machine, parts, chains, steps = machine_for(resolve_target(on.uri)), 4 * THREADS, 12, 200_000
    host, k = Host(machine), Kernel("peak", machine)
    data = k.input(given := host.tensor((chains, machine.lanes))).pointer
    sums, part = k.output((parts, machine.lanes)), k.distribute(parts, work=steps * chains)
    factor, totals = data.load(), [(data + chain * machine.lanes).load() for chain in range(chains)]
    for _ in k.range(0, steps, carry=totals):
        totals[:] = [k.fma(factor, factor, total) for total in totals]
    (sums + part * machine.lanes).store(sum(totals[1:], totals[0]))
    host.begin("public @peak", [given], k.results)
    host.end(*host.call(k))
    probe, ones = srt.loads(host.text(), on), srt.full((chains, machine.lanes), 1, np.float32, device=on)
    assert (probe(ones).numpy() == chains * (steps + 1)).all()
    return lambda: probe(ones).numpy(), 2 * parts * chains * steps * machine.lanes


def bandwidth_probe(on: srt.Device, nbytes: int, parts: int = 64, passes: int = 1) -> Probe:
    """One dispatch that only adds up about `nbytes`. Eight streams a thread read faster than one, or torch.sum."""
    machine, streams = machine_for(resolve_target(on.uri)), 8
    host, k, lanes = Host(machine), Kernel("read", machine), machine.lanes
    length = nbytes // (parts * streams * 64) * 16
    data, sums = k.input(given := host.tensor((streams, parts, length))).pointer, k.output((parts, lanes))
    part, totals = k.distribute(parts, work=length * passes), [k.lift(0) for _ in range(streams)]
    for _ in k.range(0, passes, carry=totals):
        for i in k.range(0, length, 16, carry=totals):
            for stream in range(streams):
                line = data + ((stream * parts + part) * length + i)
                (line + 256).prefetch()
                for start in range(0, 16, lanes):
                    totals[stream] += (line + start).load()
    (sums + part * lanes).store(sum(totals[1:], totals[0]))
    host.begin("public @read", [given], k.results)
    host.end(*host.call(k))
    read, ones = srt.loads(host.text(), on), srt.full((streams, parts, length), 1, np.float32, device=on)
    assert (read(ones).numpy() == streams * passes * length // lanes).all()
    return lambda: read(ones).numpy()


class _Rate:
    """The best that a probe has done in any look so far. A busy moment would raise a floor, and excuse a slow model."""

    def __init__(self, probe: Probe, amount: int) -> None:
        self._probe, self._amount, self._least = probe, amount, math.inf

    def look(self) -> float:
        self._least = min(self._least, *turn(self._probe, _SECONDS))
        return self._amount / self._least


@functools.cache
def _arithmetic(threads: int) -> _Rate:
    return _Rate(*peak_probe(device(threads)))


@functools.cache
def _reading(threads: int, nbytes: int) -> _Rate:
    return _Rate(bandwidth_probe(device(threads), nbytes, threads, _MOST_READ // nbytes), _MOST_READ)


def peak(threads: int) -> float:
    """Operations a second."""
    return _arithmetic(threads).look()


def bandwidth(threads: int, nbytes: int) -> float:
    """Bytes a second, for about this many that are read again and again, and so come from a cache if they fit."""
    power_of_two = 2 ** (nbytes.bit_length() - 1)
    return _reading(threads, min(max(power_of_two, _LEAST_READ), _MOST_READ)).look()
