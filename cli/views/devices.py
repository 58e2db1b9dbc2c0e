"""The report's sections on ranks, idle devices, streams and kernels, in the terminal."""

from collections.abc import Sequence

from gputrace.analysis.causes import Share
from gputrace.analysis.device_work import NamedTime, summed_times
from gputrace.analysis.devices import DeviceDetail
from gputrace.analysis.idle_words import idle_cell, idle_name
from gputrace.analysis.report import Report
from gputrace.analysis.table.table import shorten
from gputrace.analysis.wording import counted, duration, percent

from .rows import say_hidden
from .terminal import Terminal, TextColumn

MOST_RANKS = 8
_MOST_CAUSES = 4
_WORTH_A_ROW = 0.02
_NAMING_THE_UNKNOWN = (
    "A service between requests is unknown too. In a loop, put `with gputrace.step():` around the whole body, and the"
    " report names the line."
)


def _leading(causes: Sequence[Share]) -> str:
    return idle_cell(causes[0]) if causes else "-"


def _is_idle(device: DeviceDetail) -> bool:
    return (device.idle_share or 0) >= _WORTH_A_ROW


def _measured(*columns: TextColumn) -> list[TextColumn]:
    return [column for column in columns if not column.is_empty]


def print_job_profile(terminal: Terminal, report: Report) -> None:
    """The opening of a report on the kernels of several ranks, whose tables by label would mix the ranks together."""
    counts = f"{counted(report.tasks, 'task')} on {counted(len(report.ranks), 'rank')}"
    terminal.sentence(f"gputrace: {counts}, over {duration(report.end_ns - report.start_ns)}", "bold")
    for warning in report.warnings:
        terminal.sentence(f"Warning: {warning}", "yellow")
    for note in (*report.notes, "`gputrace report --rows N` lists the tasks by label."):
        terminal.sentence(note, "dim")


def print_ranks(terminal: Terminal, report: Report, most: int = MOST_RANKS) -> None:
    if not report.is_job:
        return
    ranks = report.telling_ranks(most)
    late = report.straggler.rank if report.straggler else None
    devices = [rank.devices[0] if rank.devices else None for rank in ranks]
    overlaps = [(device.overlap, max(1, device.span_ns)) if device else (None, 1) for device in devices]
    exact = [(overlap if overlap and not overlap.inferred else None, span_ns) for overlap, span_ns in overlaps]
    hidden = [
        each.collective_hidden_ns / each.collective_ns if each and each.collective_ns else None for each, _ in exact
    ]
    figures = _measured(
        TextColumn("steps", [f"{rank.steps:,}" if rank.steps else "-" for rank in ranks]),
        TextColumn("p50", [duration(rank.step.p50 if rank.step else None) for rank in ranks]),
        TextColumn("collectives", [duration(rank.collective_ns) for rank in ranks]),
        TextColumn("overlapped", [percent(share) for share in hidden]),
        TextColumn("compute", [duration(each.compute_ns if each else None) for each, _ in exact]),
        TextColumn("GPU idle", [percent(device.idle_share if device else None) for device in devices]),
    )
    of_steps = TextColumn("most of its steps", [_leading(rank.causes) for rank in ranks], left=True)
    of_idle = [_leading(device.idle_causes if device and _is_idle(device) else ()) for device in devices]
    causes = _measured(of_steps, TextColumn("most of the idle time", of_idle, left=True))
    names = TextColumn("rank", [f"{rank.rank}{' (late)' * (rank.rank == late)}" for rank in ranks], left=True)
    terminal.heading("Ranks (time in collectives, and a busy GPU, include waiting for other ranks)")
    terminal.table([names], figures, causes)
    if more := len(report.ranks) - len(ranks):
        terminal.sentence(f"... and {counted(more, 'more rank')}; `gputrace report --rows N` shows more.", "dim")


def _names(devices: Sequence[DeviceDetail], among: Sequence[DeviceDetail]) -> TextColumn:
    """A column of devices, with their hosts where those differ."""
    places = {device.use.device.host or device.use.device.instance for device in among}
    cells = [
        shorten(f"{each.name} on {each.host or each.instance}" if len(places) > 1 else each.name)
        for each in (device.use.device for device in devices)
    ]
    return TextColumn("device", cells, left=True)


def _print_idle(terminal: Terminal, devices: Sequence[DeviceDetail], most: int) -> None:
    idle = [device for device in devices if _is_idle(device)]
    each = max(1, min(_MOST_CAUSES, most // max(1, len(idle))))
    rows = [
        (device, cause)
        for device in idle[:most]
        for number, cause in enumerate(device.idle_causes[:each])
        if cause.share >= _WORTH_A_ROW or not number
    ]
    if not rows:
        return
    terminal.heading("Why the GPU is idle (what the host did while no stream had traced work)")
    causes = [idle_name(cause) + (f", at {cause.where}" if cause.where else "") for _, cause in rows]
    figures = [
        TextColumn("idle", [duration(cause.share * (device.idle_ns or 0)) for device, cause in rows]),
        TextColumn("share", [percent(cause.share) for _, cause in rows]),
    ]
    names = _names([device for device, _ in rows], devices)
    terminal.table([names], [*figures, TextColumn("cause", causes, left=True)])
    say_hidden(terminal, len(idle), most)
    if any(cause.kind == "unknown" and cause.share >= 0.5 and not device.kernels for device, cause in rows):
        terminal.sentence(_NAMING_THE_UNKNOWN)


def _print_streams(terminal: Terminal, devices: Sequence[DeviceDetail], most: int) -> None:
    rows = [(device, use) for device in devices if len(device.streams) > 1 for use in device.streams]
    if not (shown := rows[:most]):
        return
    terminal.heading("Streams")
    names = _names([device for device, _ in shown], devices)
    streams = TextColumn("stream", [shorten(use.stream.name or "-") for _, use in shown], left=True)
    figures = [
        TextColumn("busy", [duration(use.busy_ns) for _, use in shown]),
        TextColumn("of the time", [percent(use.busy_share) for _, use in shown]),
        TextColumn("mostly", [use.role if device.kernels else str(use.work) for device, use in shown], left=True),
    ]
    terminal.table([names, streams], figures)
    say_hidden(terminal, len(rows), most)


def _print_overlap(terminal: Terminal, devices: Sequence[DeviceDetail]) -> None:
    overlaps = [device.overlap for device in devices if device.overlap]
    of_copies = "Copies (going by their names)" if any(each.inferred for each in overlaps) else "Copies"
    copies = [(each.copy_ns, each.copy_hidden_ns) for each in overlaps]
    collectives = [(each.collective_ns, each.collective_hidden_ns) for each in overlaps]
    for name, times in ((of_copies, copies), ("Collectives", collectives)):
        if total_ns := sum(time_ns for time_ns, _ in times):
            hidden = percent(sum(hidden_ns for _, hidden_ns in times) / total_ns)
            terminal.sentence(f"{name} took {duration(total_ns)} in all, and compute overlapped {hidden} of that.")


def _print_named(terminal: Terminal, title: str, times: Sequence[NamedTime], most: int) -> None:
    if not any(each.name for each in times):
        return
    shown = times[:most]
    terminal.heading(f"Device time by {title}")
    figures = [
        TextColumn("count", [f"{each.count:,}" for each in shown]),
        TextColumn("time", [duration(each.gpu_ns) for each in shown]),
        TextColumn("share", [percent(each.share) for each in shown]),
    ]
    terminal.table([TextColumn(title, [shorten(each.name or "(none)") for each in shown], left=True)], figures)
    say_hidden(terminal, len(times), most)


def print_device_details(terminal: Terminal, report: Report, most: int) -> None:
    devices = report.device_details
    if not report.is_job:
        _print_idle(terminal, devices, most)
        _print_streams(terminal, devices, most)
    elif report.straggler:
        _print_idle(terminal, [device for device in devices if report.straggler.rank in device.ranks], most)
    _print_overlap(terminal, devices)
    paced = [device for device in devices if device.host_paced_share >= 0.5 and (device.idle_share or 0) < 0.5]
    measured = {each.code for each in report.health if each.overall.utilization is not None}
    if any(device.use.code not in measured for device in paced):
        terminal.sentence(
            "Most device work ended as its call returned. Unless those calls synchronise, the host sets the pace and "
            "the device is idle between kernels, which only a kernel profiler can show.",
            "dim",
        )
    _print_named(terminal, "operator", summed_times([device.operators for device in devices]), most)
    _print_named(terminal, "kernel", summed_times([device.kernels for device in devices]), most)
