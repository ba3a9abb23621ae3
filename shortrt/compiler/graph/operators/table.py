"""Every operator by name, and what becomes of it. A new operator is one function and one entry here."""

from collections.abc import Callable, Mapping

from onnx_ir import Node

from shortrt.compiler import contracts
from shortrt.compiler.graph.core import Graph, Result
from shortrt.compiler.graph.folding import fold_constant_node
from shortrt.compiler.graph.operators.assorted import (
    OPERATORS,
    batch_normalization,
    global_pool,
    layer_normalization,
    normalize_groups,
)
from shortrt.compiler.graph.operators.blocks import BLOCKS, as_floats
from shortrt.compiler.graph.operators.boxes import BOXES
from shortrt.compiler.graph.operators.decoders import assertion, norm_as_primitives, rotation_as_primitives
from shortrt.compiler.graph.operators.elementary import ELEMENTARY
from shortrt.compiler.graph.operators.fourier import FOURIER
from shortrt.compiler.graph.operators.indices import INDEXING, from_start
from shortrt.compiler.graph.operators.lowering import LOWERINGS
from shortrt.compiler.graph.operators.microsoft.attention import ATTENTION
from shortrt.compiler.graph.operators.microsoft.fused import FUSED, rms_normalization
from shortrt.compiler.graph.operators.microsoft.quantized import QUANTIZED
from shortrt.compiler.graph.operators.ml.features import FEATURES
from shortrt.compiler.graph.operators.ml.linear import LINEAR
from shortrt.compiler.graph.operators.ml.trees import TREES
from shortrt.compiler.graph.operators.ordering import ORDERING, running
from shortrt.compiler.graph.operators.padding import pad_operator
from shortrt.compiler.graph.operators.pools import pool, round_pools_down
from shortrt.compiler.graph.operators.products import PRODUCTS, general_product
from shortrt.compiler.graph.operators.quantization import (
    QUANTIZATION,
    dynamic_quantization,
    integer_product,
    quantize,
    widen_levels,
)
from shortrt.compiler.graph.operators.randomness import RANDOMNESS
from shortrt.compiler.graph.operators.recurrent import RECURRENT
from shortrt.compiler.graph.operators.reductions import REDUCTIONS, fix_axes, plan_safe_softmax
from shortrt.compiler.graph.operators.resizing import plan_resize, resize
from shortrt.compiler.graph.operators.sampling import grid_sample
from shortrt.compiler.graph.operators.sequences import SEQUENCES
from shortrt.compiler.graph.operators.shaping import SHAPING
from shortrt.compiler.graph.operators.sorting import parallel_scatter
from shortrt.compiler.graph.operators.storage import STORAGE
from shortrt.compiler.graph.operators.tables import TABLES
from shortrt.compiler.graph.operators.windows import WINDOWS
from shortrt.kernels import arithmetic

Rewrite = Callable[[Graph, Node], Result]


def _domain(name: str, rewrites: Mapping[str, Rewrite]) -> dict[str, Rewrite]:
    return {f"{name}.{operator}": rewrite for operator, rewrite in rewrites.items()}


# These come first, and their results have whatever sizes they give them. One that gives None leaves its node.
REPLACEMENTS: dict[str, Rewrite] = {
    **BOXES,
    **FOURIER,
    **ORDERING,
    **PRODUCTS,
    **QUANTIZATION,
    **RANDOMNESS,
    **RECURRENT,
    **SEQUENCES,
    **SHAPING,
    **WINDOWS,
    **_domain(contracts.DOMAIN, STORAGE),
    **_domain("ai.onnx.ml", FEATURES | LINEAR | TREES),
    **_domain("com.microsoft", ATTENTION | FUSED | QUANTIZED),
    f"{contracts.DOMAIN}.Assert": assertion,
    f"{contracts.DOMAIN}.FromStart": from_start,
    f"{contracts.DOMAIN}.Running": running,
    f"{contracts.DOMAIN}.SafeSoftmax": plan_safe_softmax,
    "Constant": fold_constant_node,
    "GridSample": grid_sample,
    "Pad": pad_operator,
    "Resize": plan_resize,
    "RMSNormalization": rms_normalization,
    **dict.fromkeys(REDUCTIONS, fix_axes),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), round_pools_down),
}
# These see the types and sizes of their node's results, and may make their own operator again.
REPAIRS: dict[str, Rewrite] = {
    **OPERATORS,
    **ELEMENTARY,
    **INDEXING,
    **TABLES,
    "DynamicQuantizeLinear": dynamic_quantization,
    "QuantizeLinear": quantize,
}
# What a layer's kernel may do by itself, and else becomes primitives.
AFTER_SELECTION: dict[str, Rewrite] = {
    **LOWERINGS,
    BLOCKS: as_floats,
    "BatchNormalization": batch_normalization,
    "Gemm": general_product,
    "LayerNormalization": layer_normalization,
    "MatMulInteger": integer_product,
    "shortrt.GroupNorm": normalize_groups,
    "shortrt.Norm": norm_as_primitives,
    "shortrt.Resize": resize,
    "shortrt.Rotate": rotation_as_primitives,
    "shortrt.Scatter": parallel_scatter,
    "shortrt.Widen": widen_levels,
    **dict.fromkeys(("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"), global_pool),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), pool),
}

# These stay until their users have taken them apart.
CONTAINERS = ("Optional", "SequenceConstruct", "SequenceEmpty", "SplitToSequence")


def is_handled(name: str) -> bool:
    """Any other operator is expanded from its function, or refused."""
    return any(name in table for table in (REPLACEMENTS, REPAIRS, AFTER_SELECTION, CONTAINERS, arithmetic.OPERATORS))
