"""Choose the entries to export, and what each stands for."""

from collections.abc import Sequence
from typing import Literal

from gputrace.core.buffer import buffer
from gputrace.core.entry import Entry, Row, draw_random_ids
from gputrace.pipeline.blame import Window
from gputrace.pipeline.slowness import Slowness
from gputrace.schema.tracecontext import RANDOM_BITS, threshold_of, weight_of, with_threshold
from gputrace.settings.table import Settings

Kept = Literal["error", "slow", "blocker"] | None
Choice = tuple[Entry, float | None, str, Kept]  # with its weight, its trace state, and why it is kept if not sampled


class Sampler:
    def __init__(self, window: Window) -> None:
        self.window = window
        self.sampled_out = 0
        self._keep_errors = True
        self._slowness: Slowness | None = None

    def retune(self, settings: Settings) -> None:
        buffer.thresholds = {model: threshold_of(rate) for model, rate in settings.sample_rate.items()}
        self._keep_errors = settings.keep_errors
        if settings.keep_slow is None:
            self._slowness = None
        elif self._slowness is None or self._slowness.setting != settings.keep_slow:
            self._slowness = Slowness(settings.keep_slow)

    @property
    def takes_rows(self) -> bool:
        """Whether plain tasks need no more than their id compared with one threshold."""
        return self._slowness is None and len(buffer.thresholds) == 1

    def choose_rows(self, rows: Sequence[Row]) -> tuple[Sequence[Row], float, str]:
        """Those that are sampled, with their weight and trace state."""
        threshold = buffer.thresholds["*"]
        chosen = rows
        if threshold:
            # Only those that pass need whole ids, whose low bits must be the ones that passed.
            passed = [(row, low) for row in rows if (low := row[1] & RANDOM_BITS or draw_random_ids(56)) >= threshold]
            chosen = [row if row[1] else (row[0], draw_random_ids(136) << 56 | low, *row[2:]) for row, low in passed]
        self.sampled_out += len(rows) - len(chosen)
        return chosen, weight_of(threshold) if chosen else 0.0, with_threshold("", threshold)

    def choose(self, entries: Sequence[Entry]) -> list[Choice]:
        """Decide on these entries. The choices may include earlier ones, that a slow task waited behind."""
        chosen: list[Choice] = []
        thresholds, slowness = buffer.thresholds, self._slowness
        default, per_model = thresholds["*"], len(thresholds) > 1
        for entry in entries:
            if (source := entry.identity or entry.parent) is not None:
                sampled, threshold, state = source.sampled, source.threshold, source.state
            else:
                threshold = thresholds.get(entry.site.model, default) if per_model else default
                sampled, state = entry.random_ids & RANDOM_BITS >= threshold, ""
            if entry.kind != "task":
                # A batch's own trace has nothing else in it unless it has a parent or a child, so its members decide.
                if entry.wanted or (sampled and (source is not None or entry.kind == "group")):
                    self._choose_container(entry, chosen)
                continue
            slow = slowness is not None and slowness.is_slow(entry.site.label, _total_ns(entry))
            if sampled:
                entry.exported = True
                certain = not threshold or (self._keep_errors and entry.result == "failed")
                chosen.append((entry, 1.0 if certain else weight_of(threshold), with_threshold(state, threshold), None))
            elif entry.detailed and self._keep_errors and entry.result == "failed":
                self._keep(entry, "error", chosen)
            elif slowness is not None and (slow or entry.wanted or (entry.batch is not None and entry.batch.wanted)):
                self._keep(entry, "slow" if slow else "blocker", chosen)
            else:
                entry.exported = False
                self.sampled_out += 1
            if entry.detailed and entry.batch is not None:
                self._follow_member(entry, entry.batch, chosen)
            if slow:
                for blocker in self.window.blockers(entry):
                    self._rescue(blocker, chosen)
        return chosen

    def _keep(self, entry: Entry, why: Kept, chosen: list[Choice]) -> None:
        entry.exported = True
        source = entry.identity or entry.parent
        chosen.append((entry, float(why == "error"), with_threshold(source.state if source else "", None), why))

    def _choose_container(self, entry: Entry, chosen: list[Choice]) -> None:
        if entry.exported:
            return
        entry.exported = True
        if (source := entry.identity or entry.parent) is not None:
            state = with_threshold(source.state, source.threshold if source.sampled else None)
        else:
            threshold = buffer.threshold(entry.site.model)
            state = with_threshold("", threshold if entry.random_ids & RANDOM_BITS >= threshold else None)
        chosen.append((entry, None, state, None))

    def _follow_member(self, member: Entry, batch: Entry, chosen: list[Choice]) -> None:
        member.batch = None  # or the two would form a cycle
        if member.exported:
            self._choose_container(batch, chosen)
        elif self._slowness is not None:
            if batch.skipped_members is None:
                batch.skipped_members = []
            batch.skipped_members.append(member)

    def _rescue(self, blocker: Entry, chosen: list[Choice]) -> None:
        """Export it if it was skipped; if it has not been decided on yet, then when it is."""
        blocker.wanted = True
        if blocker.kind == "batch":
            members, blocker.skipped_members = blocker.skipped_members or [], None
            if members:
                self._choose_container(blocker, chosen)
            for member in members:
                self._rescue(member, chosen)
        elif blocker.exported is False:
            self.sampled_out -= 1
            self._keep(blocker, "blocker", chosen)


def _total_ns(entry: Entry) -> int:
    end_ns = max(entry.ended_ns or 0, entry.completed_ns or 0)
    return end_ns - (entry.enqueued_ns or entry.dequeued_ns or entry.started_ns or end_ns)
