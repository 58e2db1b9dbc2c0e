"""Say where a training loop's time goes, and what to try if most of it is not training."""

from collections.abc import Sequence

from gputrace.analysis import cause_words
from gputrace.analysis.causes import Share
from gputrace.analysis.units import UnitRow
from gputrace.analysis.wording import duration, percent

_MOST_LOOPS, _MOST_CAUSES = 3, 6
_WORTH_NAMING = 0.03
_SLOW_FIRST, _NOTICEABLE_NS = 5, 100_000_000
_WORTH_ADVICE_NS = 1_000_000  # of a step
_REPEATED = 0.2  # of the steps' own time, as what only followed the last may have been other work
# A loop's own code may be its real work, as in a simulator, so that is named and gets no advice.
_OVERHEADS = ("data", "checkpoint", "evaluation", "gc", "compile", "lock")


def explain_loops(loops: Sequence[UnitRow]) -> tuple[list[str], str | None]:
    """Sentences on the loops that took most time, the longest last, and the advice on that one."""
    loops = sorted(loops, key=lambda loop: loop.total.sum if loop.total else 0)[-_MOST_LOOPS:]
    texts = [text for loop in loops for text in _sentences(loop)]
    if (overhead := _overhead(loops[-1])) is None:
        return texts, None
    return [*texts, f"{loops[-1].name} is slow because {cause_words.because(overhead)}."], cause_words.advice(overhead)


def _part(cause: Share) -> str:
    if cause.kind == "code":
        return f"{percent(cause.share)} its own code{f' at {cause.where}' if cause.where else ' in short stretches'}"
    return cause_words.cause_cell(cause._replace(name=cause.subject[1])) + (f" ({cause.where})" if cause.where else "")


def _sentences(unit: UnitRow) -> list[str]:
    if unit.total is None or (loop := unit.loop) is None:
        return []
    parts = ", ".join(_part(each) for each in unit.causes[:_MOST_CAUSES] if each.share >= _WORTH_NAMING)
    texts = [f"A step of {unit.name} takes {duration(unit.total.p50)} as a rule. The whole run's time is {parts}."]
    if loop.device_ns:
        times = ", ".join(f"{name} {duration(each.p50)}" for name, each in loop.device_ns.items())
        texts.append(f"On the device, a step's stream time is {times}.")
    whole_ns = unit.total.sum + loop.after_last_ns
    for what, time_ns in (("The first step", loop.first_ns or 0), ("What followed the last step", loop.after_last_ns)):
        if time_ns >= max(_SLOW_FIRST * unit.total.p50, _NOTICEABLE_NS):
            texts.append(f"{what} took {duration(time_ns)}, which is {percent(time_ns / whole_ns)} of the run.")
    return texts


def _overhead(unit: UnitRow) -> Share | None:
    """A cause that is not training, and has half of the time even without the first step."""
    if unit.total is None or unit.loop is None:
        return None
    cause = unit.loop.later_causes[0]
    if cause.kind not in _OVERHEADS or cause.share < 0.5 or unit.count < 2:
        return None
    repeated = sum(each.share for each in unit.loop.repeated_causes if each.kind == cause.kind)
    if cause.kind != "checkpoint" and repeated < _REPEATED:
        return None
    later_ns = (unit.total.sum - (unit.loop.first_ns or 0) + unit.loop.after_last_ns) / (unit.count - 1)
    return cause if unit.causes[0].kind == cause.kind and cause.share * later_ns >= _WORTH_ADVICE_NS else None
