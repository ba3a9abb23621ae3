"""Functions whose plain formulas overflow or cancel, written with other operators of PyTorch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table, aten


def _as_float(x: Any) -> Any:
    return x if x.is_floating_point() else x.float()


def _widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Computed in float32 at least, and rounded once."""

    def compute(x: Any, *options: Any) -> Any:
        return function(x if x.dtype == torch.float64 else x.float(), *options).to(_as_float(x).dtype)

    return compute


def _exact_erfcx(x: float) -> float:
    if x < 20:
        return math.exp(x * x) * math.erfc(x)
    terms = np.cumprod([1, *(-(2 * n - 1) / (2 * x * x) for n in range(1, 12))])  # of the asymptotic series
    return float(terms.sum() / (x * math.sqrt(math.pi)))


@functools.cache
def _erfcx_series(degree: int) -> list[float]:
    """Chebyshev's coefficients of (2 + x) erfcx(x), which is smooth in u = (2 - x) / (2 + x) for all x >= 0."""
    smooth = np.vectorize(lambda u: 4 / (1 + u) * _exact_erfcx(2 * (1 - u) / (1 + u)))
    return [float(each) for each in np.polynomial.chebyshev.chebinterpolate(smooth, degree)]


def _erfcx_of_size(x: Any) -> Any:
    """erfcx(|x|), by Clenshaw's recurrence."""
    first, *others, last = _erfcx_series(26 if x.dtype == torch.float64 else 10)
    inverse = (x.abs() + 2).reciprocal()
    u = inverse * 4 - 1
    total, before = last, 0.0
    for coefficient in reversed(others):
        total, before = u * (2 * total) - before + coefficient, total
    return (u * total - before + first) * inverse


def _erfcx(x: Any) -> Any:
    tail = _erfcx_of_size(x)
    return torch.where(x < 0, 2 * (x * x).exp() - tail, tail)


def _erfc(x: Any) -> Any:
    tail = _erfcx_of_size(x) * (-x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


def _logdet(x: Any) -> Any:
    """The determinant itself overflows long before its logarithm does."""
    scales = x.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    return torch.linalg.det(x / scales).log() + scales.log().sum((-2, -1))


def _angle(x: Any) -> Any:
    if x.is_complex():
        real, imaginary = torch.view_as_real(x).unbind(-1)
        return torch.atan2(imaginary, real)
    x = _as_float(x)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


def _multilabel_margin_loss(x: Any, target: Any, reduction: int) -> Any:
    """Whatever follows the first -1 among the targets is ignored."""
    if not x.ndim:
        return x.new_zeros(()), (target == 0).to(x.dtype)
    counts = (target < 0).cumsum(-1) == 0
    labels = torch.where(counts, target, 0)
    is_target = ((labels[..., None] == torch.arange(x.shape[-1], device=x.device)) & counts[..., None]).any(-2)
    margins = 1 - x.gather(-1, labels)[..., None] + x[..., None, :]
    losses = torch.where((margins > 0) & counts[..., None] & ~is_target[..., None, :], margins, 0).sum(-2).mean(-1)
    return (losses, losses.mean(), losses.sum())[reduction], is_target.to(x.dtype)


def _multi_margin_loss(x: Any, target: Any, p: int = 1, margin: Any = 1, weight: Any = None, reduction: int = 1) -> Any:
    """Only a term that is above zero counts, so a NaN does not."""
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    margins = margin - rows.gather(1, labels) + rows
    terms = margins**p if weight is None else margins**p * weight.reshape(-1)[labels]
    is_other = labels != torch.arange(rows.shape[1], device=x.device)
    losses = torch.where((margins > 0) & is_other, terms, 0).mean(1)
    return (losses.reshape(target.shape), losses.mean(), losses.sum())[reduction]


def _window(*terms: float) -> Callable[..., Any]:
    """ONNX has other terms for Hamming's window, and starts a window of one sample at 0."""

    def compute(length: Any, dtype: Any = None, device: Any = None, **placement: Any) -> Any:
        places = torch.arange(length, dtype=torch.float64 if dtype == torch.float64 else torch.float32, device=device)
        count = torch.scalar_tensor(length, dtype=places.dtype, device=device)
        window = sum(term * (places * (2 * math.pi * n) / count).cos() for n, term in enumerate(terms))
        return torch.where(count == 1, 1, window).to(dtype or torch.float32)

    return compute


# PyTorch decomposes these as it traces, whatever it is told.
EARLY: Table = {aten.multi_margin_loss.default: _multi_margin_loss}
SPECIAL: Table = {
    aten.angle.default: _angle,
    aten.blackman_window.default: _window(0.42, -0.5, 0.08),
    aten.erfc.default: _widened(_erfc),
    aten.hamming_window.default: _window(0.54, -0.46),
    aten.hann_window.default: _window(0.5, -0.5),
    aten.logdet.default: _logdet,
    aten.multilabel_margin_loss_forward.default: _multilabel_margin_loss,
    aten.special_erfcx.default: _widened(_erfcx),
}
