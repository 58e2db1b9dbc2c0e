"""What the report says in words about devices and ranks, and what it then leaves unsaid."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gputrace.analysis.devices import DeviceDetail, DeviceVerdict
from gputrace.analysis.explanation import Explanation, Sentence
from gputrace.analysis.findings import Finding
from gputrace.analysis.idle_words import doing, idle_advice, idle_cell
from gputrace.analysis.stragglers import COMPUTING, UNRECORDED, Straggler
from gputrace.analysis.table.table import Table, shorten
from gputrace.analysis.wording import counted, duration, percent

_FEWEST_STEPS, _FEWEST_EXECS = 5, 10
_IDLE = 0.3
_RESTING = 0.1  # of the time: a host that was in nothing traced for longer may have had nothing to do
_LOADED, _WORTH_HIDING, _HIDDEN = 0.75, 0.2, 0.1
_MOST_NAMED = 4
_CALM_KERNELS = "Nothing stands out: no device was idle for long, or held up by copies or collectives."


def _idle(device: DeviceDetail) -> Iterator[DeviceVerdict]:
    if not device.idle_ns or (share := device.idle_share or 0) < _IDLE:
        return
    cause, text = device.idle_causes[0], f"was idle for {percent(share)} of the time."
    if device.steps:
        if device.steps < _FEWEST_STEPS or (device.idle_ns - device.warm_up_ns) / device.span_ns < _IDLE / 2:
            return
    elif not device.kernels:
        # A service is idle by design between requests, and an open request may only be waiting for its client.
        unknown = sum(each.share for each in device.idle_causes if each.kind == "unknown")
        if unknown * share > _RESTING or cause.kind != "work" or cause.share < 0.5:
            return
    if cause.kind == "device" and not device.kernels:  # it was at work
        return
    if cause.share < 0.5:
        parts = "; ".join(map(idle_cell, device.idle_causes[:3]))
        yield DeviceVerdict("idle_device", f"{text} No one cause has half of that: {parts}.", None, share)
    elif cause.kind == "unknown":
        text += f" The recording cannot tell what the host did for {percent(cause.share)} of that."
        yield DeviceVerdict("idle_device", text, None, share)
    else:
        text += f" For {percent(cause.share)} of that the host was {doing(cause)}."
        # A profiler's range may be any operator, or a whole step.
        advice = None if device.kernels and cause.kind == "work" else idle_advice(cause)
        yield DeviceVerdict("idle_device", text, advice, share)


def _exposed(device: DeviceDetail) -> Iterator[DeviceVerdict]:
    """Copies and collectives that kept compute waiting."""
    if not (overlap := device.overlap) or (overlap.inferred and not overlap.compute_ns) or not device.span_ns:
        return
    copy, hidden, compute = (
        time_ns / device.span_ns for time_ns in (overlap.copy_ns, overlap.copy_hidden_ns, overlap.compute_ns)
    )
    names = [str(use.work) for use in device.streams if use.role == "copy"][:1]
    which = f" (going by their names, as in {names[0]})" if names else " (going by their names)"
    text = f"ran copies{which * overlap.inferred} for {percent(copy)} of the time, and compute for {percent(compute)}"
    if overlap.inferred and device.host_paced_share >= 0.5:
        return  # the compute stream may be mostly gaps
    if hidden <= _HIDDEN * min(copy, compute) and min(copy, compute) >= _WORTH_HIDING and copy + compute >= _LOADED:
        advice = "copy the next batch on its own stream while this one computes, and do not synchronise after each."
        yield DeviceVerdict("no_overlap", f"{text}, hardly ever at once.", advice, min(copy, compute))
    elif copy - hidden >= 0.5:
        advice = "copy less (smaller types, or data that stays on the device), and from pinned memory."
        yield DeviceVerdict("copy_bound", f"{text}: the copies set its pace.", advice, copy - hidden)
    if (alone := (overlap.collective_ns - overlap.collective_hidden_ns) / device.span_ns) >= _WORTH_HIDING:
        text = f"spent {percent(alone)} of the time in collectives with no compute beside them."
        yield DeviceVerdict("exposed_collectives", f"{text} That includes any wait for other ranks.", None, alone)


def _device_name(device: DeviceDetail, is_alone: bool) -> str:
    name, host = shorten(device.use.device.name), device.use.device.host
    if is_alone:
        return name
    if len(device.ranks) == 1:
        return f"Rank {device.ranks[0]}'s {name}"
    return name if host is None else f"{name} on {shorten(str(host))}"


def _of_work(device: DeviceDetail) -> Iterable[DeviceVerdict]:
    return (*_idle(device), *_exposed(device)) if device.execs >= _FEWEST_EXECS else ()


def _verdicts(
    devices: Sequence[DeviceDetail], judge: Callable[[DeviceDetail], Iterable[DeviceVerdict]]
) -> list[DeviceVerdict]:
    """One of each kind, on the device that lost most, with the costliest last."""
    by_kind: dict[str, list[tuple[DeviceVerdict, DeviceDetail]]] = {}
    for device in devices:
        for verdict in judge(device):
            by_kind.setdefault(verdict.kind, []).append((verdict, device))
    found = []
    for alike in by_kind.values():
        verdict, device = max(alike, key=lambda each: each[0].lost)
        more = f" It is the worst of {len(alike):,} such devices." * (len(alike) > 1)
        text = f"{_device_name(device, len(devices) == 1)} {verdict.text}{more}"
        found.append(verdict._replace(text=text, lost_ns=verdict.lost * device.span_ns))
    return sorted(found, key=lambda verdict: verdict.lost)


def _about_straggler(late: Straggler, is_sample: bool) -> tuple[str, str | None]:
    """The finding's text, and the advice."""
    steps, cause, advice = late.steps or 1, late.cause, None
    where = "on their streams (inferred from their longer device times)" if late.inferred else "in collectives"
    each = f" in each of {counted(steps, 'sampled step' if is_sample else 'step')}" if late.steps else ""
    text = (
        f"Rank {late.rank} is the straggler: the others wait for it {where}, about "
        f"{duration(late.late_ns / steps)}{each}, or {percent(late.share)} of the time."
    )
    more = f"{duration(late.cause_ns / steps)} more{' of each step' * bool(late.steps)} than they do"
    if cause is None:
        text += " No one cause explains half of that."
    elif cause.kind == UNRECORDED:
        text += (
            f" Its trace is {duration(late.cause_ns)} shorter than theirs, so it was probably late before that began."
        )
        advice = f"profile several steps in a row, to see what delays rank {late.rank}."
    elif cause.kind == COMPUTING:
        text += f" It spends {more} computing on its device."
        advice = f"compare the size of rank {late.rank}'s batches with the others', and check its GPU for throttling."
    else:
        text += f" It spends {more} {doing(cause)}."
        if cause.kind in ("forward", "backward", "optimizer", "work"):
            advice = f"compare rank {late.rank}'s batches, and the load on its host, with the others'."
        elif general := idle_advice(cause):
            advice = f"on rank {late.rank}, {general}"
    if late.also:
        named = ", ".join(map(str, late.also[:_MOST_NAMED]))
        rest = f" and {len(late.also) - _MOST_NAMED:,} more" * (len(late.also) > _MOST_NAMED)
        text += (
            f" {'Ranks' if late.also[1:] else 'Rank'} {named}{rest} {'are' if late.also[1:] else 'is'} nearly as late."
        )
    return text, advice


def with_devices(
    explanation: Explanation,
    table: Table,
    devices: Sequence[DeviceDetail],
    straggler: Straggler | None,
    health: Mapping[int, Sequence[DeviceVerdict]],
) -> Explanation:
    """Add the findings on devices and ranks to an explanation. `health` has those from each device's readings."""
    verdicts = _verdicts(devices, lambda device: health.get(device.use.code, ()))
    if straggler:
        # All else that could be said mixes the late rank's figures with those of its victims.
        text, advice = _about_straggler(straggler, table.weighted)
        late = Finding("straggler", text, straggler.late_ns, straggler.rank, is_advised=True)
        return Explanation((), advice, (late, *(Finding(each.kind, each.text, each.lost_ns) for each in verdicts)))
    if not table.dropped:  # work that was lost would look like idle time
        verdicts = sorted([*verdicts, *_verdicts(devices, _of_work)], key=lambda verdict: verdict.lost)
    if not verdicts:
        is_silent = not (explanation.sentences or explanation.findings or table.dropped)
        if is_silent and any(device.kernels and device.execs >= _FEWEST_EXECS for device in devices):
            return replace(explanation, sentences=(Sentence(_CALM_KERNELS),))
        return explanation
    sentences = explanation.without_calm().sentences
    findings = [Finding(verdict.kind, verdict.text, verdict.lost_ns) for verdict in verdicts]
    advice = explanation.advice
    if not advice and (own := verdicts[-1].advice):
        if sentences:  # `Try:` would seem to follow from the last of them
            findings[-1] = replace(findings[-1], text=f"{findings[-1].text} {own[0].upper()}{own[1:]}")
        else:
            advice, findings[-1] = own, replace(findings[-1], is_advised=True)
    return Explanation(sentences, advice, (*explanation.findings, *findings))
