"""Where the random numbers of a model start."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from shortrt.execution.signature import Signature
from shortrt.hal import recording


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(8), signed=True)


def is_pytorchs(signature: Signature) -> bool:
    return bool(signature.structure and json.loads(signature.structure).get("framework") == "PyTorch")


def seeded_by_torch(call: Callable[..., Any], set_seed: Callable[[int], Any]) -> Callable[..., Any]:
    """Have each call take its seed from PyTorch's generator, so that it follows `torch.manual_seed`."""

    def seeded(*args: Any, **named: Any) -> Any:
        # A command would replay the seed with the call, and so draw the same numbers each time.
        if (torch := sys.modules.get("torch")) and not recording.current():
            set_seed(torch.empty((), dtype=torch.int64, device="cpu").random_().item())
        return call(*args, **named)

    return seeded
