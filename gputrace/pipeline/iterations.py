"""Enter each iteration in its engine's history: who joined and left, who was prefilling, and whose time it was."""

from __future__ import annotations

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from gputrace.core.buffer import buffer
from gputrace.core.generations import Generation, generation_of
from gputrace.core.span import Span
from gputrace.pipeline.engines import MOST_KEPT, Engine, Prefill, Series
from gputrace.pipeline.generation_account import Account
from gputrace.schema.causes import Cause, prefill_name
from gputrace.schema.tracecontext import weight_of

if TYPE_CHECKING:
    from gputrace.capture.iterations import IterationSpan

_MOST_ENGINES = 256
_MOST_DRAFTED = 16  # tokens that speculative decoding checks at once; more, after an absence, are recomputed


class Engines:
    """The engines of this process. Only the writer uses it."""

    def __init__(self, account_of: Callable[[Span], Account]) -> None:
        self.keeps_stalls = False  # the spans that a generation waited for, as `keep_slow` may export them
        self._account_of = account_of
        self._engines: OrderedDict[Hashable, Engine] = OrderedDict()
        self._parallel_pools: set[Hashable] = set()
        self._parallel_loops: dict[Hashable, bool] = {}  # by thread: whether its engines share a model

    def add(self, iteration: IterationSpan) -> None:
        engine, started_ns = self._engine_of(iteration), iteration.started_ns or 0
        self.decide(engine, (max(started_ns, engine.latest_ns) + iteration.last_ns()) // 2)
        engine.worker, engine.host_end_ns = iteration.worker, iteration.completed_ns or 0
        engine.latest_ns, engine.runner, engine.model = iteration.last_ns(), iteration.runner_id, iteration.site.model
        iteration.size = (len(sizes) if _are_ones(sizes) else sum(sizes)) if (sizes := iteration.sizes) else None
        series = engine.series_of(iteration.site.label)
        members, newcomers = _members_of(iteration, series)
        engine.latest_members = members
        for task in newcomers:
            self._account_of(task).arrive(engine, started_ns, iteration.host is task, self.keeps_stalls)
        self._weigh(iteration, series, members, newcomers)
        if any((generation_of(task).first_token() or 1 << 63) < started_ns for task in _larger(iteration)):
            engine.undecided = iteration
        else:
            self._enter(engine, iteration, members, newcomers, 1 << 63)

    def undecided(self) -> set[Span]:
        """The iterations that wait to see their tokens."""
        return {each.undecided for each in self._engines.values() if each.undecided is not None}

    def decide(self, engine: Engine, until_ns: int) -> None:
        """Enter the iteration that waited to see its tokens, which are those up to that time."""
        iteration: IterationSpan | None = engine.undecided  # type: ignore[assignment]
        if iteration is not None:
            engine.undecided = None
            self._enter(engine, iteration, *_members_of(iteration, engine.series_of(iteration.site.label)), until_ns)

    def decide_for(self, task: Span, until_ns: int) -> None:
        """Enter the iterations of a task that has ended, on every engine that it was in."""
        for engine in [each for each in self._engines.values() if each.undecided is not None]:
            if task in engine.latest_members:
                self.decide(engine, until_ns)

    def _engine_of(self, iteration: IterationSpan) -> Engine:
        """A thread, unless an executor was named, or a pool runs the iterations one at a time on any of its threads."""
        key = self._key_on_thread(iteration)
        if iteration.host is None and iteration.site.executor:
            key = iteration.site.executor
        elif (
            iteration.host is None
            and (name := iteration.pool())
            and (pool := ("pool", name)) not in self._parallel_pools
        ):
            shared = self._engines.get(pool)
            if shared is None or shared.worker is iteration.worker or shared.host_end_ns <= (iteration.started_ns or 0):
                key = pool
            elif len(self._parallel_pools) < _MOST_ENGINES:
                self._parallel_pools.add(pool)
                self._engines[shared.worker] = self._engines.pop(pool)
        if (engine := self._engines.get(key)) is None:
            engine = self._engines[key] = Engine()
            if len(self._engines) > _MOST_ENGINES:
                self._retire(self._engines.popitem(last=False)[1])
        self._engines.move_to_end(key)
        return engine

    def _retire(self, engine: Engine) -> None:
        """Take its tasks out, or one that goes from thread to thread would keep every engine that it met."""
        self.decide(engine, 1 << 63)
        for series in engine.series.values():
            for task in list(series.members):
                self.remove(task, series)

    def _key_on_thread(self, iteration: IterationSpan) -> Hashable:
        """The coroutines of a thread are one engine until two are seen to iterate side by side, for different tasks."""
        worker, runner, model = iteration.worker, iteration.runner_id, iteration.site.model
        if runner is None:
            return worker if iteration.holds_executor else (worker, model)
        is_by_runner = self._parallel_loops.get(worker)
        key = worker if is_by_runner is None else (worker, runner if is_by_runner else model)
        other = self._engines.get(key)
        if other is None or other.runner in (None, runner) or other.host_end_ns <= (iteration.started_ns or 0):
            return key
        if other.model == model and not other.latest_members.isdisjoint(iteration.members):
            return key
        if len(self._parallel_loops) >= _MOST_ENGINES:
            self._parallel_loops.clear()
        is_by_runner = self._parallel_loops[worker] = other.model == model
        self._engines[worker, other.runner if is_by_runner else other.model] = self._engines.pop(key)
        return worker, runner if is_by_runner else model

    def _weigh(self, iteration: IterationSpan, series: Series, members: set[Span], newcomers: set[Span]) -> None:
        """It is exported if any member is sampled, and stands for those of its size in which none is."""
        sampled = series.sampled_members + sum([self._account_of(task).is_sampled for task in newcomers])
        if len(members) - len(newcomers) < len(series.members):
            sampled -= sum([self._account_of(task).is_sampled for task in series.members - members])
        if sampled:
            task = iteration.members[0]
            source = task.identity or task.parent
            rate = 1 / weight_of(source.threshold if source else buffer.threshold(task.site.model))
            iteration.weight = 1 / max(1 - (1 - rate) ** len(members), rate)

    def _enter(
        self, engine: Engine, iteration: IterationSpan, members: set[Span], newcomers: set[Span], until_ns: int
    ) -> None:
        series = engine.series_of(iteration.site.label)
        start_ns = max(iteration.started_ns or 0, engine.end_ns)
        prefilling = self._prefilling(engine, series, iteration, (members, newcomers), until_ns)
        end_ns = engine.end_ns = max(iteration.last_ns(), start_ns)
        # An iteration of prompts alone leaves the members as they are, or each would cost a visit to them all.
        only_prefill = len(prefilling) == len(members)
        if not only_prefill:
            self._change_members(series, members, newcomers, start_ns, iteration)
            series.prefilling = set(prefilling)
        prefill_ns = self._add_prefills(engine, series, iteration, prefilling, start_ns, end_ns)
        iteration.prefill = len(prefilling), prefill_ns
        self._share(series, iteration, only_prefill, start_ns)
        if not only_prefill:
            series.periods.add(start_ns + prefill_ns, end_ns)
            series.spans.append(iteration) if self.keeps_stalls else series.spans.clear()
            series.latest = iteration
            if len(series.periods.ends) >= MOST_KEPT:
                for task in series.members:
                    self._account_of(task).advance(series.periods.ends[MOST_KEPT // 2])
                series.periods.drop(MOST_KEPT // 2)
        iteration.members, iteration.sizes, iteration.host = (), None, None

    def _prefilling(
        self, engine: Engine, series: Series, iteration: IterationSpan, who: tuple[set[Span], set[Span]], until_ns: int
    ) -> dict[Span, int | None]:
        """The members that were prefilling, in their order, with their sizes."""
        (members, newcomers), started_ns = who, iteration.started_ns or 0
        # One that began before the last had ended must not take that one's token for its own.
        threshold_ns = started_ns if started_ns >= engine.end_ns else (engine.end_ns + iteration.last_ns()) // 2
        found, larger = set(), _larger(iteration)
        for task in newcomers.union(series.prefilling & members, larger):
            generation, account = generation_of(task), self._account_of(task)
            first_ns = generation.first_token()
            engine.has_tokens |= first_ns is not None
            if first_ns is None or first_ns > (threshold_ns if account.periods else started_ns):
                # Once its whole prompt is done it decodes, though another thread may be late with its first token.
                if not 0 < (task.size or 0) <= account.prefilled or larger.get(task, 1) > _MOST_DRAFTED:
                    found.add(task)
                    account.prefilled += larger.get(task, 1) if iteration.sizes else 0
            elif task in larger:
                is_draft = larger[task] <= _MOST_DRAFTED
                was_absent = task in newcomers and any(run.series is series for run in account.runs)
                is_resumed = account.is_recomputing or was_absent
                if is_draft and not is_resumed:  # its token may only be late
                    continue
                account.is_recomputing = not _has_token(generation, threshold_ns, until_ns)
                # The last chunk of a recomputation does give a token.
                if account.is_recomputing or (is_resumed and not is_draft):
                    found.add(task)
        if not found or not engine.has_tokens:
            return {}
        tasks, sizes = iteration.members, iteration.sizes
        return {tasks[at]: sizes[at] if sizes else None for at in sorted(map(tasks.index, found))}

    def _change_members(self, series: Series, members: set[Span], newcomers: set[Span], at_ns: int, span: Span) -> None:
        if len(members) - len(newcomers) < len(series.members):
            for task in series.members - members:
                self.remove(task, series)
        for task in newcomers:
            (account := self._account_of(task)).join(series, at_ns, span)
            series.sampled_members += account.is_sampled
        series.members, series.listed = members, span.members

    def remove(self, task: Span, series: Series) -> None:
        (account := self._account_of(task)).leave(series)
        series.members.discard(task)
        series.listed = ()
        series.prefilling.discard(task)
        series.sampled_members -= account.is_sampled

    def _add_prefills(
        self, engine: Engine, series: Series, iteration: IterationSpan, tasks: dict[Span, int | None], *period: int
    ) -> int:
        """Give the first part of the iteration to its prompts, and return the length of that."""
        start_ns, length_ns = period[0], period[1] - period[0]
        if not tasks:
            series.note_decode(length_ns)
            return 0
        weights = [max((task.size if size is None else size) or 1, 1) for task, size in tasks.items()]
        if len(tasks) < len(iteration.members):
            share = sum(weights) / iteration.size if iteration.size else len(tasks) / len(iteration.members)
            length_ns = series.added_by_prefill_ns(length_ns, min(share, 1), iteration.size)
        total, before = sum(weights), 0
        for (task, size), weight in zip(tasks.items(), weights, strict=True):
            cause = Cause("prefill", prefill_name(task.site.model, max(task.size or 0, size or 0)))
            since_ns, before = start_ns + length_ns * before // total, before + weight
            if (until_ns := start_ns + length_ns * before // total) > since_ns:
                engine.add_prefill(
                    since_ns, until_ns, Prefill(cause, task.random_ids, (task, iteration) if self.keeps_stalls else ())
                )
        return length_ns

    def _share(self, series: Series, iteration: IterationSpan, only_prefill: bool, start_ns: int) -> None:
        """Share out its time by sizes. What every member gets goes to the series' totals, and the rest to each."""
        tasks, sizes = iteration.members, iteration.sizes if iteration.size else None
        total = iteration.size or len(tasks)
        held_ns = (iteration.completed_ns or 0) - max(iteration.started_ns or 0, series.held_until_ns)
        busy_ns = max(held_ns, 0) / total if iteration.outermost else 0
        series.held_until_ns = iteration.completed_ns or 0
        device_ns = iteration.device.share_ns / total if iteration.device else 0
        usual = 0 if only_prefill else min(sizes) if sizes and not _are_ones(sizes) else 1
        if not only_prefill:
            series.count += 1
            series.busy_ns += usual * busy_ns
            series.device_ns += usual * device_ns
        if only_prefill or usual * len(tasks) != total:
            for task, size in zip(tasks, sizes or [1] * len(tasks), strict=True):
                if only_prefill or size != usual:
                    account = self._account_of(task)
                    account.busy_ns += (size - usual) * busy_ns
                    account.device_ns += (size - usual) * device_ns
                    if only_prefill:
                        account.iterations += 1
                        account.note_iteration(iteration)
                        account.note_period(iteration, only_prefill=True)


def _members_of(iteration: IterationSpan, series: Series) -> tuple[set[Span], set[Span]]:
    """Its tasks, and those of them that are not members of the series. Comparing lists visits no task."""
    if iteration.members == series.listed:
        return series.members, set()
    members = set(iteration.members)
    return members, members - series.members


def _are_ones(sizes: list[int]) -> bool:
    """Whether each task had one token processed, as usual. This is several times as fast as `max`."""
    return sizes.count(1) == len(sizes)


def _larger(iteration: IterationSpan) -> dict[Span, int]:
    """The members that had more than one token processed."""
    if not iteration.sizes or _are_ones(iteration.sizes):
        return {}
    return {task: size for task, size in zip(iteration.members, iteration.sizes, strict=True) if size > 1}


def _has_token(generation: Generation, start_ns: int, end_ns: int) -> bool:
    times = generation.times  # before the chunks, in case it is cut meanwhile
    chunks = [*generation.chunks.copy(), times]
    if chunks[0] and chunks[0][0] > end_ns:  # the times around it are gone
        return True
    return any((at := bisect_right(chunk, start_ns)) < len(chunk) and chunk[at] <= end_ns for chunk in chunks)
