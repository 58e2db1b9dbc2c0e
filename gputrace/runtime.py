"""The state of tracing in this process: it is turned on and off here, and carried through forks and exit."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import importlib
import logging
import os
import time
from typing import TYPE_CHECKING, Any

from gputrace.capture import device_timing
from gputrace.core import open_spans
from gputrace.core.buffer import buffer
from gputrace.core.identity import otel
from gputrace.core.span import id_generator
from gputrace.errors import ConfigError
from gputrace.pipeline import resource
from gputrace.pipeline.pipeline import Pipeline
from gputrace.process import exit, fork, patching, threads
from gputrace.settings import sources
from gputrace.settings.table import Settings, parse

if TYPE_CHECKING:
    from gputrace.process.sigterm import SigtermFlusher
    from gputrace.schema.record import Attributes

_SHORTEST_EXIT_S = 0.1  # enough for local files, whatever exit_timeout is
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
        threads.guarded(self.configure, {})

    def borrow(self) -> Pipeline:
        """Return the pipeline. If tracing is off, start one with no destination."""
        with self._lock:
            if self.pipeline is None:
                self._apply(Settings())
                self.borrowed = True
            assert self.pipeline is not None
            return self.pipeline

    def _log_error(self, error: ConfigError) -> None:
        outcome = "Tracing is off." if self.pipeline is None else "The last good settings stay."
        if str(error) != self._last_error:
            self._last_error = str(error)
            threads.log(logging.ERROR, f"{error} {outcome}")

    def _apply(self, settings: Settings) -> None:
        if self.pipeline is None:
            otel.load()
            importlib.import_module("gputrace.cuda.timer")  # or the first exec would be timed importing it
            self._detected = resource.detect()
            threads.forget_warnings()
            self._start(settings)
            patching.apply_all()
            if not self._hooked:
                self._hooked = True
                exit.watch_atexit(self._begin_exit, self._finish_exit)
                exit.watch_os(self._finish_exit, self._resume)
                fork.restart_in_child(self._after_fork)
        else:
            self.pipeline.retune(settings)
        self._watch_file(settings.settings_file)

    def _start(self, settings: Settings) -> None:
        id_generator.seed()  # a forked child would repeat its parent's
        self.pipeline = Pipeline(settings, resource.for_this_process(self._detected))
        self._closer, self._exit_spent_s = None, 0.0
        buffer.on = True

    def _update_sigterm(self) -> None:
        if self.pipeline is None or not self.pipeline.settings.flush_on_sigterm:
            if self._sigterm_flusher is not None:
                self._sigterm_flusher.remove()
            return
        if self._sigterm_flusher is None:
            from gputrace.process.sigterm import SigtermFlusher

            self._sigterm_flusher = SigtermFlusher(self.close)
        if not self._sigterm_flusher.wanted and not self._sigterm_flusher.install():
            message = "tracing was turned on outside the main thread, so SIGTERM will not flush"
            threads.warn("sigterm", f"{message}; configure it there, or set flush_on_sigterm=false")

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
            threads.warn(("missing", path), f"settings_file {path} does not exist; it is read once it does")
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
            except ConfigError as error:
                self._log_error(error)

    def flush(self, timeout: float) -> bool:
        if (pipeline := self.pipeline) is None:
            return True
        started = time.monotonic()
        # What is finished must not wait for a hung kernel.
        settled = device_timing.settle(started) or (
            pipeline.begin_flush(started + timeout) and device_timing.settle(started + timeout)
        )
        return pipeline.flush(started + max(timeout, 0.01)) and settled

    def stats(self) -> dict[str, Any]:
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
        """End every task and deliver, within what is left of `exit_timeout`. A second caller waits for the first.

        Returns false to a signal handler that interrupted it: then it is the interrupted call that ends the process.
        """
        pipeline, me = self.pipeline, threads.get_ident()
        if pipeline is None:
            return True
        budget_s = max(0.9 * pipeline.settings.exit_timeout - self._exit_spent_s, _SHORTEST_EXIT_S)
        deadline = time.monotonic() + budget_s
        if self._closer is not None:
            while self._closer != me and self.pipeline is pipeline and time.monotonic() < self._closed_by:
                threads.pause(0.002)
            return self._closer != me
        self._closer, self._closed_by = me, deadline + 0.1
        buffer.on = False
        try:
            if not device_timing.settle(0):
                pipeline.begin_flush(deadline)
                device_timing.settle(deadline - budget_s / 3)
            open_spans.abandon_all()
            device_timing.give_up()
            pipeline.close(deadline)
        except Exception:
            threads.report_fault()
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

    def _resume(self) -> None:
        if self.pipeline is None and self._configured is not None:
            self.start_from_environment()

    def _after_fork(self) -> None:
        parent, self.pipeline, self._last, self._watcher = self.pipeline, None, None, None
        self._lock = _thread.RLock()
        was_on, buffer.on = buffer.on, False
        open_spans.disown_all()
        if self._sigterm_flusher is not None:
            self._sigterm_flusher.after_fork()
        if parent is None or not was_on:
            return
        try:
            self._start(parent.settings)
            self._watch_file(parent.settings.settings_file)
            if not self.borrowed:
                self._update_sigterm()
        except ConfigError as error:
            self._log_error(error)


runtime = Runtime()
