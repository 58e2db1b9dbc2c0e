"""Chains and graphs of GPU work, in which no thread waits for the device."""

from gputrace.flow.executor import Executor
from gputrace.flow.runs import Run
from gputrace.flow.scheduler import previous_result, push_next

__all__ = ["Executor", "Run", "previous_result", "push_next"]
