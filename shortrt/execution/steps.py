"""Calls of a model whose state lies in DeviceArrays that nobody else uses, as that of a language model does."""

from collections.abc import Iterable, Sequence
from typing import Any

from shortrt.dtypes import Array
from shortrt.errors import Error
from shortrt.execution import replay
from shortrt.execution.function import Function, caller_of


class Steps:
    """A step with the shapes of the last runs its commands again, since to record them takes a fifth of a step."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self.forget()

    def forget(self) -> None:
        """For when the state has moved to other arrays."""
        self._shapes: list[tuple[int, ...]] | None = None
        self._replay: replay.Path | None = None

    def call(self, given: Sequence[Array], arguments: Iterable[Any]) -> Any:
        """`given` are the ndarrays among the arguments."""
        if (shapes := [x.shape for x in given]) != self._shapes:
            self._shapes, self._replay = shapes, None
            return self._function(*arguments)
        if self._replay:
            result = self._replay(*given)
        else:
            result, self._replay = replay.record_with_state(caller_of(self._function), arguments := list(arguments))
        if result is replay.SPOILED:
            raise Error("A step of the model met an index that is out of range.")
        return self._function(*arguments) if result is replay.MISSED else result
