"""What a module's weights hold, as one number, without reading them all at every call.

A change through `.data` or NumPy leaves PyTorch's version counter as it was, so only the memory can tell. The system
watches the whole pages of large weights where it can. All other bytes are hashed again each time, or on a GPU
compared with a copy there.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

from shortrt.compiler.frontends.frameworks.pytorch.layouts import span
from shortrt.compiler.frontends.frameworks.pytorch.tensors import to_numpy
from shortrt.hal.pages import Range, Watch

_WATCHED_FROM = 48 << 10  # bytes, which take as long to hash as it takes to ask the system
_KEPT = 64
_JOINED_BYTES = 256 << 20
_ADDRESS, _STRIDES, _BYTES = torch.Tensor.data_ptr, torch.Tensor.stride, attrgetter("nbytes")


class Fingerprints:
    """For the weights of one graph. Modules of one class share it, and each has its own."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], _Known] = {}  # by where the weights lie

    def of(self, weights: Sequence[Any]) -> bytes:
        addresses = tuple(map(_ADDRESS, weights))
        known = self._known.get(addresses)
        if known is None or not known.still_holds(weights):
            if len(self._known) >= _KEPT:
                self._known.clear()
            self._known = {key: each for key, each in self._known.items() if key != addresses and not each.freed}
            known = self._known[addresses] = _Known(weights)
        return known.fingerprint


class _Known:
    """The fingerprint of weights at certain addresses. It does not keep them alive."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._forms = _forms(weights)
        self.freed: list[object] = []
        self._storages = [weakref.ref(weight.untyped_storage(), self.freed.append) for weight in weights]
        on_gpu = [at for at, weight in enumerate(weights) if weight.is_cuda]
        self._snapshot = Snapshot(weights, on_gpu) if on_gpu else None
        self._elsewhere = [at for at, weight in enumerate(weights) if not (_is_plain(weight) or weight.is_cuda)]
        ranges = [_range(weight) for weight in weights if _is_plain(weight)]
        self._watch = Watch([each.whole_pages() for each in ranges if each.stop - each.start >= _WATCHED_FROM])
        rest = []
        for whole in ranges:
            pages = whole.whole_pages()
            is_watched = pages in self._watch.ranges
            rest += [Range(whole.start, pages.start), Range(pages.stop, whole.stop)] if is_watched else [whole]
        self._rest = [_window(each) for each in rest if each.start < each.stop]
        self._digests = self._read(weights)
        # This comes last, so that it has every write that the watch has not.
        self.fingerprint: bytes = xxh3_128_digest(b"".join(map(_digest, weights)))

    def still_holds(self, weights: Sequence[Any]) -> bool:
        """For weights at the same addresses. Their forms come first, which show that the memory is there to read."""
        if self.freed or _forms(weights) != self._forms:
            return False
        if self._snapshot and not self._snapshot.still_holds(weights):
            return False
        return self._watch.is_intact() and self._read(weights) == self._digests

    def _read(self, weights: Sequence[Any]) -> list[bytes]:
        return [*map(xxh3_128_digest, self._rest), *[_digest(weights[at]) for at in self._elsewhere]]


class Snapshot:
    """A copy of some weights on their own device. They are joined in groups, so that a comparison takes few kernels."""

    def __init__(self, weights: Sequence[Any], places: Sequence[int]) -> None:
        groups, total = defaultdict[object, list[int]](list), 0
        for at in places:
            total += weights[at].nbytes
            groups[weights[at].device, weights[at].dtype, total // _JOINED_BYTES].append(at)
        self._groups = [(group, _joined(weights, group).clone()) for group in groups.values()]

    def still_holds(self, weights: Sequence[Any]) -> bool:
        return all(torch.equal(_joined(weights, group), kept) for group, kept in self._groups)


def _joined(weights: Sequence[Any], places: Sequence[int]) -> Any:
    """Their bits, since as floats NaN would differ from itself, and -0 would equal 0."""
    with torch.no_grad():
        flat = torch._utils._flatten_dense_tensors([weights[at] for at in places]).resolve_conj().resolve_neg()
    return flat.view(torch.uint8 if flat.itemsize < 2 else torch.int16 if flat.itemsize < 4 else torch.int32)


def _forms(weights: Sequence[Any]) -> list[object]:
    return [*map(_STRIDES, weights), *map(_BYTES, weights)]


def _is_plain(weight: Any) -> bool:
    """Whether its values are its bytes, in memory that no GPU writes. A complex one may be marked as conjugate."""
    return bool(weight.is_cpu and not (weight.is_complex() or weight.is_neg() or weight.is_pinned()))


def _range(weight: Any) -> Range:
    start = weight.data_ptr()
    return Range(start, start + span(weight.shape, weight.stride()) * weight.element_size())


def _window(part: Range) -> memoryview:
    return memoryview((ctypes.c_char * (part.stop - part.start)).from_address(part.start))


def _digest(weight: Any) -> bytes:
    return xxh3_128_digest(to_numpy(weight).reshape(-1).view(np.uint8).data)
