"""Loops whose float32 sums keep their digits however long they are. One by one, a total of 2^24 stops growing by 1."""

from collections.abc import Iterator

from shortrt.kernels.language.values import Code, Index, Value

RUN = 2048  # terms that a sum takes before it joins a total
_SHORT = 4 * RUN  # terms, up to which a fixed number of them needs no runs


def summing(k: Code, stop: Index, step: int, sums: list[Value], terms: int = 1) -> Iterator[Value]:
    """Like `k.range(0, stop, step, carry=sums)`, for a body that only adds `terms` numbers to each of `sums`."""
    if sums[0].element != "f32" or (isinstance(stop, int) and (stop <= step or stop // step * terms <= _SHORT)):
        yield from k.range(0, stop, step, carry=sums)
        return
    length = max(RUN // max(terms, 1), 1) * step
    for start in k.range(0, stop, length, carry=(totals := list(sums))):
        sums[:] = [k.lift(0, "f32", each.lanes) for each in sums]
        yield from k.range(start, k.at_most(start + length, stop), step, carry=sums)
        totals[:] = map(Value.__add__, totals, sums)
    sums[:] = totals
