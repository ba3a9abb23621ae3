"""What eager PyTorch gives for a call, wherever it gives one thing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from trials.comparing import Expected, Run, difference

from torch_samples.calls import Call
from torch_samples.edges import variants

_TOLERANCES = {torch.float16: 1e-2, torch.float64: 1e-9}


def _expected(results: Sequence[Any], kind: str) -> list[Expected]:
    return [
        Expected(f"{kind}: result {at}", x.detach().numpy(), _TOLERANCES.get(x.dtype, 2e-4))
        for at, x in enumerate(results)
    ]


def _is_noise(call: Call, tensors: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether PyTorch itself gives something else in float64, or with its other kernel for attention."""
    try:
        with sdpa_kernel(SDPBackend.MATH):
            exact = call(*(x.double() if x.is_floating_point() else x.clone() for x in tensors))
    except Exception:  # not every operator takes float64
        return False
    rounded = [x.to(like.dtype).numpy() for x, like in zip(exact, results, strict=True)]
    strict = [each._replace(tolerance=each.tolerance / 4) for each in _expected(results, "")]
    return difference(rounded, strict) is not None


def gives_tensors(call: Call) -> bool:
    try:
        return bool(_expected(call(*map(torch.clone, call.tensors)), ""))
    except Exception:  # operators raise many kinds, and NumPy lacks some types
        return False


def runs_of(call: Call) -> list[tuple[str, Run]]:
    """A run for each kind of values that PyTorch takes."""
    runs = list[tuple[str, Run]]()
    for kind, tensors in variants(call):
        try:
            results = [x.detach() for x in call(*(x.clone() for x in tensors))]
            outputs = _expected(results, kind)
        except Exception:
            continue
        if not runs or call.is_elementwise or not _is_noise(call, tensors, results):
            runs.append((kind, Run({str(at): x.numpy() for at, x in enumerate(tensors)}, outputs)))
    return runs
