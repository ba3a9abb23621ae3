"""Recording a sequence of calls, copies and fills, and replaying it in one go."""

from shortrt.execution.command.command import Command
from shortrt.execution.command.recorder import record

__all__ = ["Command", "record"]
