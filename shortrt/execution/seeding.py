"""Where the random numbers of a model start."""

import os
import sys
from collections.abc import Callable
from typing import Any

from shortrt.execution.caller import Caller
from shortrt.hal import recording
from shortrt.hal.locks import Locked
from shortrt.hal.runtime import ValueList, value_list


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(8), signed=True)


def _set_seed(seeder: Caller, seed: int) -> None:
    """A call reads its seed as it is queued, so this need not wait for earlier ones."""
    context = seeder.open_context()
    with Locked(context.device.locks, (), ()), context.lock:
        context.vm.invoke(seeder.entry.function, value_list([seed]), ValueList(0))


def seeded_by_torch(call: Callable[..., Any], seeder: Caller) -> Callable[..., Any]:
    """Have each call take its seed from PyTorch's generator, so that it follows `torch.manual_seed`."""

    def seeded(*args: Any, **named: Any) -> Any:
        # A command would replay the seed with the call, and so draw the same numbers each time.
        if (torch := sys.modules.get("torch")) and not recording.current():
            _set_seed(seeder, torch.empty((), dtype=torch.int64, device="cpu").random_().item())
        return call(*args, **named)

    return seeded
