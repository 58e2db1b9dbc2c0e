"""The contents of results.json, and the status that they add up to."""

from __future__ import annotations

import json
import platform
import time
from pathlib import Path
from typing import Any

from gpu_kit.steps import CHECKS, PACKAGES, PRELIMINARIES

_STATUSES = {"passed": 0, "no_gpu": 3}


class Results:
    """Until `finish`, the outcome is `unfinished`, so that a run that is killed does not read as a pass."""

    def __init__(self, path: Path, only: list[str] | None, test_filter: str | None, limits_s: dict[str, float]) -> None:
        self._path, self._started = path, time.monotonic()
        self.outcome, self.reason = "unfinished", ""
        self.selection = {"only": only, "k": test_filter}
        self.partial = bool(test_filter) or any(only and step.name not in only for step in CHECKS)
        self.machine: dict[str, Any] = {
            "gpus": [],
            **dict.fromkeys(("driver", "cuda", *PACKAGES, "native_extension")),
            "python": platform.python_version(),
            "platform": platform.platform(),
        }
        self.steps: dict[str, dict[str, Any]] = {
            step.name: {
                "outcome": "not_run",
                "reason": None,
                "seconds": None,
                "limit_s": limits_s[step.name],
                "figures": {},
            }
            for step in PRELIMINARIES + CHECKS
        }

    @property
    def status(self) -> int:
        return _STATUSES.get(self.outcome, 1)

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._started, 1)

    def finish(self) -> None:
        """Take the outcome from the steps that ran."""
        bad = {name: step for name, step in self.steps.items() if step["outcome"] not in ("passed", "not_run")}
        if self.steps["driver"]["outcome"] == "no_gpu":
            self.outcome, self.reason = "no_gpu", self.steps["driver"]["reason"]
        else:
            self.outcome = "failed" if bad else "passed"
            self.reason = "; ".join(f"{name}: {step['reason']}" for name, step in bad.items())

    def save(self) -> None:
        contents = {
            "status": self.status,
            "outcome": self.outcome,
            "reason": self.reason or None,
            "partial": self.partial,
            "selection": self.selection,
            "seconds": self.seconds,
            "machine": self.machine,
            "steps": self.steps,
        }
        unfinished = self._path.with_suffix(".tmp")
        unfinished.write_text(json.dumps(contents, indent=2) + "\n")
        unfinished.replace(self._path)
