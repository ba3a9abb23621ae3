"""What shortrt's own check says of each part of a model that was compiled as a whole."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shortrt.checking.graphs.evaluator import Evaluator
from shortrt.checking.judging import Judge
from shortrt.checking.references import GraphReference
from shortrt.execution.isolation import Remote
from trials.comparing import Array
from trials.running import Trial, Verdict

_OUTCOMES = {"match": "right", "differs": "alarm", "unchecked": "unchecked"}


class Evaluators:
    """Those of all the parts, so that they can share one process."""

    def __init__(self, graphs: Sequence[bytes], folder: Path) -> None:
        self._each = [Evaluator(graph, {}, False, folder) for graph in graphs]

    def ask(self, index: int, method: str, *args: Any) -> Any:
        return getattr(self._each[index], method)(*args)


def checked(program: Callable[..., Any], trial: Trial, verdicts: Sequence[Verdict]) -> list[Verdict]:
    """The verdicts, with the check's in place of each that is right."""
    first = [runs[0] for runs in trial.parts]

    def run(index: int, feed: Sequence[Array]) -> list[Array]:
        """The other parts get the inputs of their first run."""
        feeds = [feed if at == index else list(each.inputs.values()) for at, each in enumerate(first)]
        returned = program(*(array for each in feeds for array in each))
        results = returned if isinstance(returned, tuple) else [returned]
        start = sum(len(each.outputs) for each in first[:index])
        return [np.array(result) for result in results[start : start + len(first[index].outputs)]]

    found = list(verdicts)
    with Remote(Evaluators, trial.graphs, trial.model.parent) as evaluators:
        for index in (index for index, verdict in enumerate(verdicts) if verdict.outcome == "right"):
            verdict = Judge(GraphReference(partial(evaluators.call, "ask", index))).verdict(partial(run, index))
            found[index] = Verdict(_OUTCOMES[verdict.state], verdict.reason)
    return found
