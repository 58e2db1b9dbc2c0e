"""Open work, in the terminal report and in JSON."""

from collections.abc import Sequence
from typing import Any

from gputrace.analysis.open_work import OpenRow, open_sentences

from .terminal import Terminal, fit

_MOST_FRAMES = 6


def print_open_work(terminal: Terminal, rows: Sequence[OpenRow]) -> None:
    for at, sentence in enumerate(open_sentences(rows)):
        terminal.sentence(sentence, "bold red")
        if not at:
            for frame in rows[0].stack[:_MOST_FRAMES]:
                terminal.line(f"    {fit(terminal.safe(frame), terminal.width - 4)}", "dim")
    if rows:
        terminal.sentence("This was still open when the recording ended, so the figures below leave out its full time.")
        terminal.line()


def open_json(row: OpenRow) -> dict[str, Any]:
    plain = ("age_ns", "where", "kind", "stuck_on", "silence_ns", "trace_id", "host", "pid", "rank", "processes")
    return {
        **row.label._asdict(),
        "phase": row.phase,
        "count": row.spans,
        **{name: getattr(row, name) for name in plain},
        "stack": list(row.stack),
    }
