"""softmax(epilogue(Q K^T)) V in one pass over the keys and values, with a running softmax."""

from collections.abc import Sequence

import numpy as np

from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.layers.attention.few import for_few_queries
from shortrt.kernels.layers.attention.many import LARGEST_HEAD, for_many_queries
from shortrt.kernels.layers.attention.operands import Operands, Transposed, Zeros, bind, broadcast
from shortrt.kernels.layers.epilogue import Epilogue
from shortrt.kernels.targets.machine import Machine

__all__ = ["FEWEST_QUERIES", "LARGEST_HEAD", "Transposed", "Zeros", "attention"]

FEWEST_QUERIES = 4  # for which it pays to give each a lane


def attention(
    machine: Machine,
    operands: Sequence[Transposed],
    scale: float,
    epilogue: Epilogue,
    result_axes: Sequence[int],
    zeros: Zeros = Zeros.NEVER,
) -> Kernel:
    """Attention over scale * Q[..., queries, depth], K^T[..., depth, keys] and V[..., keys, width].

    The result is transposed by `result_axes`. Its last axis must stay last, and so must that of Q.
    """
    k = Kernel("attention", machine)
    query, key, value = (bind(k, operand) for operand in operands)
    (*batches, queries, depth), (keys, width) = query.shape, value.shape[-2:]
    k.require_equal(key.shape[-2:], [depth, keys])
    masks = {}
    for name, tensor in epilogue.tensors.items():
        axes = [*[None] * (len(query.shape) - len(tensor.shape)), *range(len(tensor.shape))]
        masks[name] = broadcast(k, bind(k, Transposed(tensor, axes)), [*batches, queries, keys])
    stored = [[*batches, queries, width][axis] for axis in result_axes], np.argsort(result_axes).tolist()
    views = query, broadcast(k, key, batches), broadcast(k, value, batches), masks
    bound = Operands(*views, scale, epilogue, *stored, zeros)
    if isinstance(queries, int) and queries < FEWEST_QUERIES:
        for_few_queries(k, bound)
    else:
        for_many_queries(k, bound)
    return k
