"""Probes of what this CPU can do at most: its float32 arithmetic, and its reading of memory."""

import functools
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
_SECONDS = 0.3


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


@functools.cache
def peak(threads: int) -> float:
    """Operations a second. The best call counts, so that a busy moment excuses no model."""
    probe, operations = peak_probe(device(threads))
    return operations / min(turn(probe, _SECONDS))


def bandwidth(threads: int, nbytes: int) -> float:
    """Bytes a second, for about this many that are read again and again, and so come from a cache if they fit."""
    return _bandwidth(threads, min(max(1 << nbytes.bit_length() - 1, _LEAST_READ), _MOST_READ))


@functools.cache
def _bandwidth(threads: int, nbytes: int) -> float:
    probe = bandwidth_probe(device(threads), nbytes, threads, _MOST_READ // nbytes)
    return _MOST_READ / min(turn(probe, _SECONDS))
