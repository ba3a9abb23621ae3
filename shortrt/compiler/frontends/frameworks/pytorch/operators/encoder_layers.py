"""The one operator that nn.TransformerEncoderLayer becomes under torch.compile, when no gradient is needed."""

import math
from typing import Any

from torch.nn import functional

from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table, aten

_PADDING = 1  # the type of a mask that is [batch, keys]


def _encoder_layer(x: Any, width: int, heads: int, *given: Any) -> Any:
    projection, joining, (uses_gelu, norms_first, epsilon) = given[:2], given[2:4], given[4:7]
    first_norm, second_norm, widening, narrowing = (given[at : at + 2] for at in range(7, 15, 2))
    mask, mask_type = (*given[15:], None, None)[:2]

    def attend(x: Any) -> Any:
        query, key, value = functional.linear(x, *projection).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scores = query @ key.transpose(-1, -2) / math.sqrt(width // heads)
        if mask is not None:  # The operator masks wherever a float is not zero, and adds nothing.
            scores = scores.masked_fill((mask[:, None, None] if mask_type == _PADDING else mask) != 0, -math.inf)
        return functional.linear((scores.softmax(-1) @ value).transpose(1, 2).flatten(2), *joining)

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *widening)), *narrowing)

    for block, norm in ((attend, first_norm), (feed_forward, second_norm)):
        if norms_first:
            x = x + block(functional.layer_norm(x, (width,), *norm, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), *norm, epsilon)
    return x


ENCODER_LAYERS: Table = {aten._transformer_encoder_layer_fwd.default: _encoder_layer}
