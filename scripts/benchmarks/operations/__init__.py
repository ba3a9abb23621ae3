"""Single operations and small fused groups beside ONNX Runtime, NumPy in to NumPy out, on the same threads."""

import math
import re
import statistics
from collections.abc import Iterator
from functools import partial

from trials.comparing import Array, Expected, difference
from trials.reference import reference_session

import shortrt as srt

from benchmarks.harness import Row, settings, take_turns
from benchmarks.operations.catalogue import CASES
from benchmarks.peers import ONNX_RUNTIME, THREADS, session
from benchmarks.turns import turn

_MEAN, _WORST = 0.6, 1.5
_TURN = 0.025  # seconds
_TOLERANCES = {2: 1e-2, 4: 1e-3, 8: 1e-9}  # by the bytes of a float


def _measure(name: str) -> tuple[Row, float]:
    """The case's row, and its ratio where the result is kept as well, so that `numpy` has to copy it."""
    model, feed = CASES[name].model(), CASES[name].feed()
    program = srt.load(model, srt.device(workers=THREADS), check=False)

    def kept() -> list[Array]:
        results = program(**feed)
        return [each.numpy() for each in results] if isinstance(results, tuple) else [results.numpy()]

    def ours() -> list[Array]:
        return [program(**feed).numpy()] if len(wanted) == 1 else kept()

    # The reference has one thread, since with more ONNX Runtime loses updates where a scatter's indices repeat.
    wanted = reference_session(model.SerializeToString()).run(None, feed)
    expected = [Expected(key, x, _TOLERANCES.get(x.itemsize, 0)) for key, x in zip("yz", wanted, strict=False)]
    if why := difference(ours(), expected):
        return Row(name, math.nan, target=_WORST, setting=f"wrong: {why}"), math.nan
    theirs = partial(session(model.SerializeToString()).run, None, feed)
    mine, copied, peer = take_turns(*(partial(turn, call, _TURN) for call in (ours, kept, theirs)), rounds=3)
    return Row(name, mine, ONNX_RUNTIME, peer, target=_WORST), copied / peer


def run() -> Iterator[Row]:
    names = [name for name in CASES if re.search(settings.pattern, name)]
    if not names:
        raise SystemExit(f"No case matches {settings.pattern!r}. They are {', '.join(CASES)}.")
    ratios, if_kept = {}, {}
    for name in names:
        try:
            row, if_kept[name] = _measure(name)
        except srt.Error as error:
            row = Row(name, math.nan, target=_WORST, setting=f"refused: {str(error).splitlines()[0]}")
        if row.peer is not None:
            ratios[name] = row.score
        yield row
    yield Row(f"{len(names)} cases, wrong or refused", len(names) - len(ratios), unit="cases", target=0)
    if ratios:
        label, worst = f"{len(ratios)} cases", max(ratios, key=ratios.__getitem__)
        setting = f"{THREADS} threads each"
        yield Row(f"{label}, mean", statistics.mean(ratios.values()), unit="×", target=_MEAN, setting=setting)
        yield Row(f"{label}, geometric mean", statistics.geometric_mean(ratios.values()), unit="×")
        yield Row(f"{label}, mean if the result is kept", statistics.mean(map(if_kept.__getitem__, ratios)), unit="×")
        yield Row(f"{label}, worst ({worst})", ratios[worst], unit="×", target=_WORST)
