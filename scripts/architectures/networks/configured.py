"""Networks of transformers."""

import pkgutil
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from architectures.networks.parts import Module


class Configured(Module):
    """A model of transformers, whose keywords and record of results an exporter cannot take as they are."""

    def __init__(self, model: str, inputs: Sequence[str], outputs: Sequence[str], **options: Any) -> None:
        super().__init__()
        kind = pkgutil.resolve_name(model if ":" in model else f"transformers:{model}")
        configuration = kind.config_class(**options)
        configuration.use_cache = False
        self.model, self.inputs, self.outputs = kind(configuration), inputs, outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(results[name] for name in self.outputs)
