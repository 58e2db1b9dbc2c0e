"""The PromQL that the dashboard of metrics and the rules share."""

from typing import NamedTuple

from gputrace.schema.metrics import START_TIME, TASKS, Instrument, prometheus_label

SAME_TARGET = "on (job, instance)"


class Lookback(NamedTuple):
    duration: str
    seconds: str  # the same length, as an expression


def _matchers(patterns: dict[str, str]) -> list[str]:
    return [f'{prometheus_label(label)}=~"{pattern}"' for label, pattern in patterns.items()]


def select(instrument: Instrument, suffix: str = "", **patterns: str) -> str:
    matchers = ", ".join(_matchers(patterns))
    return instrument.prometheus_name + suffix + (f"{{{matchers}}}" if matchers else "")


def select_any(*instruments: Instrument, **patterns: str) -> str:
    names = "|".join(instrument.prometheus_name for instrument in instruments)
    return "{" + ", ".join([f'__name__=~"{names}"', *_matchers(patterns)]) + "}"


def signs_of_life(**patterns: str) -> str:
    """Series of which each program has some. Some have no tasks, and those of the first release have no start time."""
    return select_any(START_TIME, TASKS, **patterns)


def labels(names: tuple[str, ...]) -> str:
    return ", ".join(name if name == "le" else prometheus_label(name) for name in names)


def total(expression: str, *by: str) -> str:
    return f"sum by ({labels(by)}) ({expression})" if by else f"sum({expression})"


def gained(counter: str, lookback: Lookback) -> str:
    """What each series gained. `increase` alone misses a new one's first value, which is all of a one-off stall.

    A series is new if it was absent when the lookback began, and its program was being scraped then or started since.
    Otherwise it was only out of sight, and its first value is its whole history.
    """
    span, start = lookback.duration, START_TIME.prometheus_name
    watched = f"{start} offset {span} or last_over_time({start}[{span}]) > time() - {lookback.seconds}"
    new = f"max_over_time({counter}[{span}]) unless {counter} offset {span} unless resets({counter}[{span}]) > 0"
    return f"(({new}) and {SAME_TARGET} ({watched}) or increase({counter}[{span}]))"


def per_second(gains: str, lookback: Lookback, *by: str) -> str:
    return f"{total(gains, *by)} / {lookback.seconds}"


def percentile(rank: int, bucket_gains: str, *by: str) -> str:
    return f"histogram_quantile({rank / 100}, {total(bucket_gains, 'le', *by)})"
