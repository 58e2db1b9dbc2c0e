"""Prometheus's recording and alert rules."""

from typing import Any

import yaml

from gputrace.schema import metrics
from gputrace.schema.metrics import Instrument, prometheus_label

from .promql import Lookback, gained, labels, per_second, percentile, select, signs_of_life, total

_FIVE_MINUTES = Lookback("5m", "300")
_WHO = ("service", "model", "action")
_HEADER = """\
# gputrace's recording and alert rules. Name this file under rule_files in prometheus.yml.
# Each long expression is increase(), plus the first value of a series that is new, which increase() leaves out.
"""

Rule = dict[str, Any]


def _gained(instrument: Instrument, suffix: str = "", **patterns: str) -> str:
    return gained(select(instrument, suffix, **patterns), _FIVE_MINUTES)


def _named(*names: str) -> str:
    return " ".join(f"{{{{ $labels.{prometheus_label(name)} }}}}" for name in names)


def _record(name: str, expression: str) -> Rule:
    return {"record": name, "expr": expression}


def _alert(name: str, expression: str, lasting: str, severity: str, summary: str, advice: str) -> Rule:
    return {
        "alert": f"Gputrace{name}",
        "expr": expression,
        "for": lasting,
        "labels": {"severity": severity},
        "annotations": {"summary": summary, "description": advice},
    }


def _of_a_kind(noun: str, counter: Instrument, histogram: Instrument, *shown: str) -> list[Rule]:
    """The rules that requests and tasks both have."""
    rate, errors = f"gputrace:{noun}s:rate5m", f"gputrace:{noun}_errors:ratio_rate5m"
    p99, limit = f"gputrace:{noun}_duration_seconds:p99_5m", f"gputrace:{noun}_duration_seconds:p99_limit"
    failures = per_second(_gained(counter, result="failed"), _FIVE_MINUTES, *_WHO)
    title, who = f"{noun.capitalize()}s", _named("service", *shown)
    return [
        _record(rate, per_second(_gained(counter), _FIVE_MINUTES, *_WHO)),
        _record(errors, f"{failures} / ({rate} > 0)"),
        _record(p99, f"{percentile(99, _gained(histogram, '_bucket'), *_WHO)} > 0"),
        # No one figure suits both an embedding and a generation, so each is held to its own past.
        _record(limit, f"clamp_min(3 * quantile_over_time(0.5, {p99}[6h] offset 15m), 0.1)"),
        _alert(
            f"{title}Failing",
            f"{errors} > 0.05 and {rate} * 300 * {errors} >= 5",
            "2m",
            "critical",
            f"{who}: {{{{ $value | humanizePercentage }}}} of {noun}s failed in five minutes",
            "`gputrace report` lists failures by type, with trace ids.",
        ),
        _alert(
            f"{title}Slow",
            f"{p99} > {limit} and {rate} * 300 >= 100",
            "10m",
            "warning",
            f"{who}: the p99 of {noun}s is {{{{ $value | humanizeDuration }}}}",
            "The panels Time by cause and Who waited behind whom say where the time goes.",
        ),
    ]


def _others() -> list[Rule]:
    depth, dropped, alive = "gputrace:queue_depth:sum", "gputrace:dropped:rate5m", signs_of_life()
    services = f"count by ({labels(('service',))})"
    return [
        _record(
            "gputrace:cause_time_seconds:rate5m",
            per_second(_gained(metrics.CAUSE_TIME), _FIVE_MINUTES, *_WHO, "cause_kind"),
        ),
        _record(depth, total(select(metrics.QUEUE_DEPTH), *_WHO)),
        _record(dropped, per_second(_gained(metrics.DROPPED), _FIVE_MINUTES, "service", "destination")),
        _alert(
            "QueueGrowing",
            f"{depth} >= 10 and deriv({depth}[5m]) > 0.001",
            "10m",
            "warning",
            f"{_named(*_WHO)}: {{{{ $value }}}} tasks are queued, and more arrive than are taken",
            "The panels Busy executors and Who waited behind whom say what holds the workers.",
        ),
        _alert(
            "WorkStuck",
            f"{total(select(metrics.STUCK), 'host', *_WHO)} > 0",
            "1m",
            "critical",
            f"{_named(*_WHO)} makes no progress on {_named('host')}",
            "`gputrace top` on that host shows the line at which it is stuck.",
        ),
        _alert(
            "TelemetryLost",
            f"{dropped} > 0",
            "1m",
            "warning",
            f"{_named('service')}: spans are not reaching {_named('destination')}",
            "The program's log gives the reason. Metrics still count the lost tasks.",
        ),
        _alert(
            "MetricsAbsent",
            f"{services} (last_over_time({alive}[1h])) unless {services} ({alive}) or absent_over_time({alive}[1h])",
            "5m",
            "warning",
            f'No metrics from {{{{ or $labels.{prometheus_label("service")} "any service" }}}}',
            "It has ended, or its metrics do not arrive. None of gputrace's other alerts can fire for it.",
        ),
    ]


def build() -> str:
    groups = {
        "gputrace-requests": _of_a_kind("request", metrics.REQUESTS, metrics.REQUEST_DURATION, "action"),
        "gputrace-tasks": _of_a_kind("task", metrics.TASKS, metrics.TASK_DURATION, "model", "action"),
        "gputrace": _others(),
    }
    content = {"groups": [{"name": name, "rules": rules} for name, rules in groups.items()]}
    return _HEADER + str(yaml.safe_dump(content, sort_keys=False, width=116))
