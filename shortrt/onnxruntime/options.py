"""The options of a session and of a run. Most of them steer parts of ONNX Runtime that shortrt does not have."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING

from shortrt.errors import ArgumentError


class Unsupported(ArgumentError, AttributeError):
    """So that `hasattr` works too."""


def refusal(name: str) -> Unsupported:
    return Unsupported(f"shortrt.onnxruntime does not have {name}.\nLeave it out, or use ONNX Runtime for this part.")


class RefusesTheRest:
    __slots__ = ()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            raise refusal(f"{type(self).__name__}.{name}")


class GraphOptimizationLevel(IntEnum):
    """Every level gives the same program."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Both modes give the same program."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """Every order gives the same program."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions(RefusesTheRest):
    """Only the count of threads and the sizes of named axes have an effect. A profile or a saved model is refused."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """It is kept, and has no effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """What was added under this key."""
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix the inputs' axes of this name, which makes faster code."""
        self._sizes[name] = size


@dataclass(slots=True)
class RunOptions(RefusesTheRest):
    """With `terminate`, a run that has not begun raises. The others have no effect."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def add_run_config_entry(self, key: str, value: str) -> None:
        """It has no effect."""
