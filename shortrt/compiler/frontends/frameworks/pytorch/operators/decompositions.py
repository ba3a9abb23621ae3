"""Operators of which the exporter ignores an argument or a case, written with others. NotImplemented leaves one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.symbolic_shapes import guard_or_false

from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table, aten

# Read now, since during an export the definition of a composite operator is whatever replaces it.
_PYTORCHS = {**decomposition_table, **torch.export.default_decompositions().materialize()}


def _definition(operator: Any) -> Any:
    return _PYTORCHS.get(operator, operator.decompose)


def _as_pytorch_defines(operator: Any, applies: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **named: _definition(operator)(*args, **named) if applies(*args, **named) else NotImplemented


def _is_double(x: Any, *_: Any, dtype: Any = None, **named: Any) -> bool:
    """The exporter rounds the constants of these operators to float32."""
    return bool((dtype or getattr(x, "dtype", None)) == torch.float64)


def _is_odd_loss(x: Any, target: Any, weight: Any = None, how: int = 1, ignored: int = 0, smoothing: float = 0) -> bool:
    """The exporter knows only a batch of hard labels."""
    return bool(smoothing or target.is_floating_point() or x.ndim == 1)


def _is_odd_elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> bool:
    """The exporter applies `input_scale` above zero too."""
    return input_scale != 1 or _is_double(x)


def _updates_statistics(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *_: Any) -> bool:
    return training and mean is not None


def _diagonal(x: Any, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    """The exporter multiplies by a mask, through which a NaN or an infinity elsewhere gets in."""
    x = x.movedim((first, second), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    rows, columns = x.shape[-2:]
    places = torch.arange(torch.sym_min(rows, columns), device=x.device) * (columns + 1)
    return x.reshape(*x.shape[:-2], rows * columns).index_select(-1, places)


def _squeeze(x: Any, axis: int) -> Any:
    """It leaves an axis that is longer than 1."""
    return aten.alias(x) if x.ndim and isinstance(x.shape[axis], int) and x.shape[axis] != 1 else NotImplemented


def _repeat_interleave(x: Any, count: Any, axis: int | None = None, output_size: Any = None) -> Any:
    """The exporter repeats along the wrong axis if the count is a size."""
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis % x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    return x.unsqueeze(axis + 1).expand(*before, length, count, *after).reshape(*before, length * count, *after)


def _stable_sort(x: Any, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """The exporter has only the plain sort, and ours keeps ties in order anyway."""
    return aten.sort.default(x, dim, descending)


def _distances(x: Any, y: Any, power: float, mode: int | None = None) -> Any:
    apart = x.unsqueeze(-2) - y.unsqueeze(-3)
    if power == 0:  # A norm would count a NaN as one more difference.
        return apart.abs().ceil().clamp(max=1).sum(-1)
    if power == math.inf:  # This one passes over NaN.
        apart = apart.masked_fill(apart.isnan(), 0)
    return torch.linalg.vector_norm(apart, power, -1)


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    has_nan = any(isinstance(bound, float) and math.isnan(bound) for bound in (low, high))
    return x * math.nan if has_nan else NotImplemented


def _power(x: Any, exponent: Any) -> Any:
    """PyTorch takes these as roots, which differ from powers at -0 and at -inf."""
    root = {0.5: torch.sqrt, -0.5: torch.rsqrt}.get(exponent) if isinstance(exponent, float) else None
    return root(x) if root else NotImplemented


def _scaling_second(operator: Any) -> Callable[..., Any]:
    def compute(x: Any, other: Any, alpha: Any = 1) -> Any:
        if alpha == 1 or torch.result_type(x, other) != torch.float64:
            return NotImplemented
        return operator(x, (other.double() if torch.is_tensor(other) else other) * alpha)

    return compute


def _variance(x: Any, axes: Any, correction: float = 1, output_dtype: Any = None) -> Any:
    """The divisor stops at 0."""
    if guard_or_false(x.numel() == 0):
        return x.sum(axes) * math.nan
    if correction <= 1:
        return NotImplemented
    count = torch.scalar_tensor(math.prod(x.shape[axis] for axis in axes), dtype=x.dtype, device=x.device)
    return torch.ops.prims.var(x, axes, 0) * count / (count - correction).clamp(min=0)


def _as_strided(x: Any, shape: Any, strides: Any, offset: Any = None) -> Any:
    """Strides count in memory, and the exporter counts in row-major order from the tensor's first element."""
    start = 0 if offset is None else offset - x.storage_offset()
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    in_memory = x.permute(x.dim_order())
    is_outside = guard_or_false(start < 0) or guard_or_false(last >= x.numel())
    if not guard_or_false(math.prod(shape) == 0) and (is_outside or not in_memory.is_contiguous()):
        raise NotImplementedError("No ONNX function found for as_strided of a tensor that is only part of its memory")
    if x.is_contiguous() and (offset is None or guard_or_false(x.storage_offset() == 0)):
        return NotImplemented
    return in_memory.clone(memory_format=torch.contiguous_format).as_strided(shape, strides, start)


def _average_pool(operator: Any, count: int) -> Callable[..., Any]:
    """With a divisor of the user's own."""

    def compute(x: Any, window: Any, strides: Any = (), padding: Any = (0,), *options: Any) -> Any:
        if len(options) < 3 or options[2] is None:
            return NotImplemented
        if not x.is_floating_point():
            raise NotImplementedError("No ONNX function found for an average pool of integers")
        ceil_mode, _, divisor = options
        window, strides, padding = (list(each) * (count // len(each)) for each in (window, strides or window, padding))
        lengths, widths = operator(x, window, strides, padding, ceil_mode).shape, list[Any]()
        for axis in range(-1, -count - 1, -1):
            end = (lengths[axis] - 1) * strides[axis] + window[axis]
            widths += [padding[axis], end - padding[axis] - x.shape[axis]]
        return operator(aten.constant_pad_nd(x, widths), window, strides) * (math.prod(window) / divisor)

    return compute


def _ignoring_first(operator: Any) -> Callable[..., Any]:
    """With beta=0 the first operand is not read, even if it is NaN. Sums of 16-bit factors are scaled in float32."""

    def compute(x: Any, *factors: Any, beta: Any = 1, alpha: Any = 1) -> Any:
        if x.dtype in (torch.float16, torch.bfloat16) and operator is not aten.addmm.default:  # which is one node
            return operator(x.float(), *(each.float() for each in factors), beta=beta, alpha=alpha).to(x.dtype)
        return operator(x.new_zeros(()), *factors, alpha=alpha) if beta == 0 else NotImplemented

    return compute


def _casting_first(operator: Any) -> Callable[..., Any]:
    """The exporter casts to `dtype` afterwards."""
    place = [argument.name for argument in operator._schema.arguments].index("dtype") - 1

    def compute(x: Any, *args: Any, dtype: Any = None) -> Any:
        dtype = args[place] if len(args) > place else dtype
        return NotImplemented if dtype in (None, x.dtype) else operator(x.to(dtype), *args[:place])

    return compute


def _place_of_extreme(operator: Any) -> Callable[..., Any]:
    def compute(x: Any, axis: int | None = None, keepdim: bool = False) -> Any:
        return operator(x).reshape([1] * x.ndim) if axis is None and keepdim else NotImplemented

    return compute


def _extreme(operator: Any) -> Callable[..., Any]:
    """The exporter needs the axes spelled out."""

    def compute(x: Any, axes: Any = (), keepdim: bool = False) -> Any:
        if not x.ndim:
            return x.clone()
        return NotImplemented if axes else operator(x, list(range(x.ndim)), keepdim)

    return compute


def _mean(x: Any, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    """That of nothing is NaN."""
    if guard_or_false(x.numel() == 0):
        return x.sum(axes, keepdim, dtype=dtype) * math.nan
    return NotImplemented if dtype in (None, x.dtype) else x.to(dtype).mean(axes, keepdim)


def _vector_norm(x: Any, order: Any = 2, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if axes is None and keepdim:
        return torch.linalg.vector_norm(x, order, dtype=dtype).reshape([1] * x.ndim)
    return NotImplemented


def _truth(operator: Any) -> Callable[..., Any]:
    """`any` and `all` keep uint8, and take an empty list for none of the axes."""

    def compute(x: Any, *options: Any) -> Any:
        if x.dtype == torch.uint8:
            return operator(x != 0, *options).to(torch.uint8)
        return x != 0 if options and options[0] == [] else NotImplemented

    return compute


def _shift(operator: Any) -> Callable[..., Any]:
    """The exporter makes uint8 signed."""

    def compute(*given: Any) -> Any:
        if torch.result_type(*given) != torch.uint8:
            return NotImplemented
        return operator(*(each.int() if torch.is_tensor(each) else each for each in given)).to(torch.uint8)

    return compute


def _arange(start: Any, end: Any, step: Any = 1, dtype: Any = None, device: Any = None, **placement: Any) -> Any:
    """The exporter counts the steps in float32."""
    given = start, end, step
    is_real = dtype.is_floating_point if dtype else any(isinstance(each, float) for each in given)
    if not is_real or not all(isinstance(each, int | float) for each in given):
        return NotImplemented
    places = torch.arange(math.ceil((end - start) / step), device=device)
    return (places.double() * step + start).to(dtype or torch.float32)


def _full(shape: Any, value: Any, dtype: Any = None, device: Any = None, **placement: Any) -> Any:
    if dtype != torch.float64:
        return NotImplemented
    return torch.scalar_tensor(value, dtype=dtype, device=device).expand(shape).contiguous()


def _full_like(x: Any, value: Any, dtype: Any = None, **placement: Any) -> Any:
    return _full(x.shape, value, dtype or x.dtype, x.device)


def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    return x.masked_fill(mask, x.new_full((), value)) if x.dtype == torch.float64 else NotImplemented


def _multinomial(weights: Any, count: int, replacement: bool = False, generator: Any = None) -> Any:
    """Without replacement, the first to arrive after waits that are exponential with these rates."""
    if replacement or count == 1:
        return NotImplemented
    return (weights / -torch.rand_like(weights).clamp(min=torch.finfo(weights.dtype).tiny).log()).topk(count).indices


def _normal(mean: Any, deviation: Any = 1, generator: Any = None) -> Any:
    """The exporter draws only as many numbers as there are means."""
    return mean + deviation * torch.randn_like(mean + deviation)


# PyTorch's own definitions of these are right, where the exporter's are not.
_ALWAYS = (
    aten.conv3d.default, aten.heaviside.default, aten.isclose.default, aten.log_sigmoid.default, aten.logaddexp.default,
    aten.logaddexp2.default, aten.logit.default, aten.narrow.default, aten.special_erfc.default,
    aten.special_expm1.default, aten.xlogy.Scalar_Other, aten.xlogy.Scalar_Self, aten.xlogy.Tensor,
    aten.lerp.Scalar, aten.lerp.Tensor,
)  # fmt: skip
_IN_FLOAT64 = (
    aten.addcdiv.default, aten.addcmul.default, aten.addr.default, aten.softplus.default,
    aten.celu.default, aten.deg2rad.default, aten.hardsigmoid.default, aten.hardswish.default, aten.leaky_relu.default,
    aten.linspace.default, aten.new_full.default, aten.rad2deg.default, aten.selu.default, aten.sinc.default,
)  # fmt: skip
_SOMETIMES: Table = {
    **dict.fromkeys(_IN_FLOAT64, _is_double),
    aten._native_batch_norm_legit_functional.default: _updates_statistics,
    aten.cross_entropy_loss.default: _is_odd_loss,
    aten.im2col.default: lambda x, *_: guard_or_false(x.numel() == 0),
    aten.elu.default: _is_odd_elu,
}
_WITH_BETA = aten.addbmm.default, aten.addmm.default, aten.addmv.default, aten.baddbmm.default
_WITH_DTYPE = (
    aten.log_softmax.int, aten.softmax.int, aten.special_log_softmax.default,
    aten.special_softmax.default,
)  # fmt: skip
_SHIFTS = [
    *(aten.__lshift__.Scalar, aten.__rshift__.Scalar),
    *(
        each
        for name in (aten.bitwise_left_shift, aten.bitwise_right_shift)
        for each in (name.Tensor, name.Tensor_Scalar, name.Scalar_Tensor)
    ),
]

DECOMPOSITIONS: Table = {
    **{operator: _definition(operator) for operator in _ALWAYS},
    **{operator: _as_pytorch_defines(operator, applies) for operator, applies in _SOMETIMES.items()},
    **{operator: _ignoring_first(operator) for operator in _WITH_BETA},
    **{operator: _casting_first(operator) for operator in _WITH_DTYPE},
    **{operator: _shift(operator) for operator in _SHIFTS},
    **{operator: _place_of_extreme(operator) for operator in (aten.argmax.default, aten.argmin.default)},
    **{each: _truth(each) for name in (aten.all, aten.any) for each in (name.default, name.dim, name.dims)},
    **dict.fromkeys((aten.diagonal.default, aten.diagonal_copy.default), _diagonal),
    **dict.fromkeys((aten.fill.Scalar, aten.full_like.default), _full_like),
    **dict.fromkeys((aten.normal.float_Tensor, aten.normal.Tensor_Tensor), _normal),
    **dict.fromkeys((aten.clamp.default, aten.clamp_max.default, aten.clamp_min.default), _clamp),
    **{operator: _scaling_second(operator) for operator in (aten.add.Tensor, aten.sub.Tensor)},
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _mean),
    **{operator: _extreme(operator) for operator in (aten.amax.default, aten.amin.default)},
    aten._cdist_forward.default: _distances,
    aten.arange.start_step: _arange,
    aten.as_strided.default: _as_strided,
    aten.avg_pool2d.default: _average_pool(aten.avg_pool2d.default, 2),
    aten.avg_pool3d.default: _average_pool(aten.avg_pool3d.default, 3),
    aten.clamp_max.Tensor: torch.minimum,
    aten.clamp_min.Tensor: torch.maximum,
    aten.full.default: _full,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.masked_fill.Scalar: _masked_fill,
    aten.multinomial.default: _multinomial,
    aten.pow.Tensor_Scalar: _power,
    aten.repeat_interleave.self_int: _repeat_interleave,
    aten.sort.stable: _stable_sort,
    aten.squeeze.dim: _squeeze,
    torch.ops.prims.var.default: _variance,
}
