"""The two status lines."""

import logging
import sys
from dataclasses import dataclass

from gputrace.process import threads

_HOUR_NS = 3600e9

logger = logging.getLogger("gputrace.status")


@dataclass(frozen=True, slots=True)
class Status:
    processed: int
    failed: int
    succeeded: int
    pending: int
    elapsed_ns: int
    workers: float  # a mean, where they come and go
    executor_busy_ns: int
    devices: float
    device_busy_ns: int
    capacity: int | None

    def lines(self) -> tuple[str, str]:
        """With the logger's prefix, each stays within 120 characters."""
        tasks = (
            f"Tasks: processed={self.processed:,}, failed={self.failed:,}, "
            f"success={_percent(self.succeeded, self.processed)}, pending={self.pending:,}"
        )
        # `capacity` counts devices where there are any, since they are what is paid for.
        busy_ns, seen = (self.device_busy_ns, self.devices) if self.devices else (self.executor_busy_ns, self.workers)
        device_hours = _hours(self.device_busy_ns) if self.devices else "N/A"
        workers = (
            f"Workers: executor hours={_hours(self.executor_busy_ns)}, device hours={device_hours}, "
            f"efficiency={_percent(busy_ns, seen * self.elapsed_ns)}"
        )
        if self.capacity:
            workers += f", vs capacity={_percent(busy_ns, self.capacity * self.elapsed_ns if seen else 0)}"
        return tasks, workers

    def log(self) -> None:
        """The lines were asked for, so they show at any level of the root logger, and with no logging set up."""
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        for line in self.lines():
            if logger.hasHandlers():
                threads.log(logging.INFO, line, to=logger)
            elif sys.stderr is not None and not sys.stderr.closed:
                sys.stderr.write(f"gputrace: {line}\n")


def _percent(part: int, whole: float) -> str:
    if not whole:
        return "N/A"
    # Rounded down, so that 100% means all.
    return f"{min(part * 1000 // whole, 1000) / 10:.1f}%"


def _hours(nanoseconds: int) -> str:
    hours = nanoseconds / _HOUR_NS
    return f"{hours:,.2f}" if hours >= 1 else f"{hours:.4f}"
