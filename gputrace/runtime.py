"""The state of tracing in this process: it is turned on and off here, and carried through forks and exit."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import dataclasses
import importlib
import logging
import os
import time
from typing import TYPE_CHECKING, Any

from gputrace.capture import allocator, device_timing, nvtx_ranges
from gputrace.core import arguments, open_spans
from gputrace.core.buffer import buffer
from gputrace.core.identity import otel
from gputrace.core.span_fields import renew_ids
from gputrace.delivery.closing import Deadlines
from gputrace.errors import ConfigError
from gputrace.pipeline import resource
from gputrace.pipeline.pipeline import Pipeline
from gputrace.process import exit, fork, logs, patching, thread_ids, threads
from gputrace.queue_waits import consumers, items
from gputrace.settings import sources
from gputrace.settings.table import Settings, parse

if TYPE_CHECKING:
    from gputrace.process.sigterm import SigtermFlusher
    from gputrace.schema.record import Attributes

_LAST_WRITES_S = 2.0  # with little CPU, the `loss` spans may be written this long after the deadline
_READING_S = 0.2  # how long a forked child waits for the settings file
_OPENED_BY = {"export", "settings_file", "metrics", "spool_dir", "elasticsearch_ca_file"}


class Runtime:
    """The owner of the pipeline, the settings in force and the hooks on the process. There is one."""

    def __init__(self) -> None:
        self.pipeline: Pipeline | None = None
        self.borrowed = False  # tracing is on only for `testing.capture`
        self._configured: dict[str, Any] | None = None  # the keywords so far, a parent's first
        self._lock = _thread.RLock()
        self._detected: Attributes = {}
        self._last: Pipeline | None = None
        self._watcher: sources.FileWatcher | None = None
        self._sigterm_flusher: SigtermFlusher | None = None
        self._hooked = False
        self._instrumented: tuple[str, ...] = ()
        self._is_dormant = False  # this is a forked child that has not used tracing, and so has opened nothing
        buffer.start_writer = self._start_writer
        self._closer: int | None = None
        self._closed_by = self._exit_spent_s = 0.0
        self._last_error = ""
        self._from_file: dict[str, Any] = {}

    def configure(self, keywords: dict[str, Any]) -> None:
        given = parse(keywords)
        if sources.disabled():
            return
        with self._lock:
            try:
                configured = (sources.inherited() if self._configured is None else self._configured) | given
                sources.from_environment(unless=configured | sources.run_flags())
            except ConfigError as error:
                self._log_error(error)
                return
            self._wait_until_open()
            try:
                self._apply(sources.resolve(configured, read_file=self._read_file))
            except ConfigError as error:
                if not _OPENED_BY.isdisjoint(given):
                    raise
                self._log_error(error)
                return
            self._configured, self.borrowed = configured, False
            sources.publish(sources.to_json(configured))
            self._update_sigterm()
            if not all(isinstance(target, str) for target in given.get("export", ())):
                atexit.register(self._begin_exit)  # ahead of the hook of the provider that the SDK object belongs to

    def start_from_environment(self) -> None:
        logs.guarded(self.configure, {})

    def borrow(self) -> Pipeline:
        """Return the pipeline. If tracing is off, start one with no destination."""
        with self._lock:
            if self.pipeline is None:
                self._apply(Settings())
                self.borrowed = True
            self._wait_until_open()
            assert self.pipeline is not None
            return self.pipeline

    def _log_error(self, error: ConfigError) -> None:
        outcome = "Tracing is off." if self.pipeline is None else "The last good settings stay."
        if str(error) != self._last_error:
            self._last_error = str(error)
            logs.log(logging.ERROR, f"{error} {outcome}")

    def _apply(self, settings: Settings) -> None:
        if self.pipeline is None:
            otel.load()
            importlib.import_module("gputrace.cuda.timer")  # or the first exec would be timed importing it
            self._detected = resource.detect()
            logs.forget_warnings()
            pipeline = self._new_pipeline(settings)
            pipeline.retune(settings)
            self._turn_on(pipeline)
            self._start_writer()
            patching.apply_all()
            if not self._hooked:
                self._hooked = True
                exit.watch_atexit(self._begin_exit, self._finish_and_release)
                exit.watch_os(self._finish_exit, self._resume)
                fork.restart_in_child(self._after_fork)
                allocator.watch_allocator()
                nvtx_ranges.watch_for_profiler()
        else:
            self.pipeline.retune(settings)
        self._instrument(settings.instrument)
        self._watch_file(settings.settings_file)

    def _instrument(self, names: tuple[str, ...]) -> None:
        """Attach these integrations and no others. They import this module, and are loaded only when wanted."""
        if names != self._instrumented:
            self._instrumented, consumers.is_tracking = names, bool(names)
            logs.guarded(importlib.import_module("gputrace.integrations.table").attach, names)

    def _new_pipeline(self, settings: Settings) -> Pipeline:
        renew_ids()
        return Pipeline(settings, resource.for_this_process(self._detected))

    def _turn_on(self, pipeline: Pipeline) -> None:
        self.pipeline, self._closer, self._exit_spent_s = pipeline, None, 0.0
        buffer.on = buffer.needs_writer = True

    def _start_writer(self) -> None:
        """Start the threads that are missing. Each new span calls this until the writer has one."""
        if (pipeline := self.pipeline) is not None and buffer.needs_writer:
            was_dormant, self._is_dormant = self._is_dormant, False
            logs.guarded(pipeline.start)
            buffer.needs_writer = not pipeline.has_thread
            if was_dormant and self._sigterm_flusher is not None:
                logs.guarded(self._sigterm_flusher.resume)

    def _wait_until_open(self) -> None:
        self._start_writer()
        if self.pipeline is not None:
            self.pipeline.drain(time.monotonic() + 30)

    def _update_sigterm(self) -> None:
        if self.pipeline is None or not self.pipeline.settings.flush_on_sigterm:
            if self._sigterm_flusher is not None:
                self._sigterm_flusher.remove()
            return
        if self._sigterm_flusher is None:
            from gputrace.process.sigterm import SigtermFlusher

            self._sigterm_flusher = SigtermFlusher(self.close)
        if self._is_dormant:
            self._sigterm_flusher.after_fork()
        else:
            self._sigterm_flusher.resume()
        if not self._sigterm_flusher.wanted and not self._sigterm_flusher.install():
            message = "tracing was turned on outside the main thread, so SIGTERM will not flush"
            logs.warn("sigterm", f"{message}; configure it there, or set flush_on_sigterm=false")

    def _watch_file(self, path: str | None) -> None:
        if self._watcher is not None and self._watcher.path != path:
            self._watcher.stop()
            self._watcher = None
        if path is not None and self._watcher is None:
            self._watcher = sources.FileWatcher(path, self._reload)

    def _read_file(self, path: str) -> dict[str, Any]:
        """Return the file's settings; or its last good ones, while it is missing or holds a bad edit."""
        known = self._watcher is not None and self._watcher.path == path
        if not (exists := os.path.exists(path)) and known:
            logs.warn(("missing", path), f"settings_file {path} does not exist; it is read once it does")
            return self._from_file
        try:
            self._from_file, self._last_error = sources.from_file(path) if exists else {}, ""
        except ConfigError as error:
            if not known:
                raise
            self._log_error(error)
        return self._from_file

    def _reload(self) -> None:
        with self._lock:
            if self.pipeline is None:
                return
            try:
                settings = sources.resolve(self._configured or {}, read_file=self._read_file)
                if settings != self.pipeline.settings:
                    self.pipeline.retune(settings)
                self._instrument(settings.instrument)
            except ConfigError as error:
                self._log_error(error)

    def flush(self, timeout: float) -> bool:
        if (pipeline := self.pipeline) is None or self._is_dormant:
            return True
        self._start_writer()
        started = time.monotonic()
        # What is finished must not wait for a hung kernel.
        settled = device_timing.settle(started) or (
            pipeline.begin_flush(started + timeout) and device_timing.settle(started + timeout)
        )
        return pipeline.flush(started + max(timeout, 0.01)) and settled

    def stats(self) -> dict[str, Any]:
        self._start_writer()
        if (pipeline := self.pipeline) is not None:
            figures = pipeline.figures()
        elif self._last is not None:
            figures = self._last.processor.figures()
        else:
            names = ("processed", "failed", "cancelled", "abandoned", "sampled_out", "exported", "dropped", "waiting")
            figures = {**dict.fromkeys(names, 0), "models": {}, "destinations": {}}
        return {"pending": open_spans.pending(), "untimed": device_timing.untimed(), **figures}

    def shutdown(self) -> None:
        """Turn tracing off, forget the keywords, and take off the patches."""
        with self._lock:
            self.close()
            if self._configured is not None:
                sources.publish(None)
            self._configured, self.borrowed, self._last_error = None, False, ""
            self._update_sigterm()
            patching.undo_all()

    def close(self) -> bool:
        """End every task and deliver, in what is left of the time for exit. A second caller waits for the first.

        Returns false to a signal handler that interrupted it: then it is the interrupted call that ends the process.
        """
        pipeline, me = self.pipeline, thread_ids.get_ident()
        if pipeline is None:
            return True
        if self._is_dormant:
            self.pipeline, self._is_dormant, buffer.on, buffer.needs_writer = None, False, False, False
            return True
        deadlines = Deadlines.after(pipeline.settings.exit_timeout, self._exit_spent_s)
        if self._closer is not None:
            while self._closer != me and self.pipeline is pipeline and time.monotonic() < self._closed_by:
                threads.pause(0.002)
                logs.log_unsaid()  # a signal may have interrupted this thread while it held a handler's lock
            return self._closer != me
        self._closer, self._closed_by = me, deadlines.disk + _LAST_WRITES_S
        buffer.on = buffer.needs_writer = False
        try:
            if not device_timing.settle(0):
                pipeline.begin_flush(deadlines.network)
                device_timing.settle(deadlines.network - (deadlines.network - time.monotonic()) / 3)
            pipeline.report_stuck_at_exit(deadlines.network)
            open_spans.abandon_all()
            device_timing.give_up()
            pipeline.close_by(deadlines)
        except Exception:
            logs.report_fault()
        finally:
            self._watch_file(None)
            self.pipeline, self._last = None, pipeline
            if self._sigterm_flusher is not None and self._sigterm_flusher.received:
                self._sigterm_flusher.die()
        return True

    def _begin_exit(self) -> None:
        """Flush while the SDK's providers and the GPU frameworks still work: their hooks may be next."""
        if self.pipeline is not None:
            started = time.monotonic()
            with contextlib.suppress(KeyboardInterrupt):
                self.flush(0.6 * self.pipeline.settings.exit_timeout - self._exit_spent_s)
            self._exit_spent_s += time.monotonic() - started

    def _finish_exit(self) -> None:
        with contextlib.suppress(KeyboardInterrupt):
            self.close()

    def _finish_and_release(self) -> None:
        """Let go of the program's exporters and classes, which refer to its globals.

        Python never frees what a daemon thread can reach, so the program's open files would not be flushed.
        """
        self._finish_exit()
        self._last = self._configured = None
        arguments.forget_classes()
        items.forget_classes()

    def _resume(self) -> None:
        if self.pipeline is None and self._configured is not None:
            self.start_from_environment()

    def _after_fork(self) -> None:
        parent, self.pipeline, self._last, self._watcher = self.pipeline, None, None, None
        self._lock = _thread.RLock()
        was_on, buffer.on, buffer.needs_writer, self._is_dormant = buffer.on, False, False, False
        open_spans.disown_all()
        if self._sigterm_flusher is not None:
            self._sigterm_flusher.after_fork()
        if parent is None or not was_on:
            return
        # A child that traces nothing keeps its one thread, and touches no file that could hang.
        pipeline = self._new_pipeline(parent.settings)
        pipeline.defer(lambda: self._open_in_child(pipeline))
        self._turn_on(pipeline)
        self._is_dormant = True
        if not self.borrowed:
            self._update_sigterm()

    def _open_in_child(self, pipeline: Pipeline) -> None:
        """Open the destinations on the writer's thread, as that may take long and the program has a task to run."""
        inherited = pipeline.settings
        choices = [inherited]
        if path := inherited.settings_file:
            threads.try_briefly(lambda: self._add_edited(choices, path), _READING_S)
        for settings in choices[::-1]:
            try:
                pipeline.retune(settings, check_spool=False)
                break
            except ConfigError as error:  # a bad edit is the watcher's to report
                if settings is inherited:
                    logs.log(logging.ERROR, f"{error} This forked process exports nothing.")
                    pipeline.retune(dataclasses.replace(inherited, export=(), metrics=None))
        if not pipeline.stopped:
            self._watch_file(path)

    def _add_edited(self, choices: list[Settings], path: str) -> None:
        """Add the settings as the file now has them. An empty file may be being saved, so it is left to the watcher."""
        with contextlib.suppress(ConfigError):
            if values := sources.from_file(path):
                choices.append(sources.resolve(self._configured or {}, read_file=lambda _: values))


runtime = Runtime()
