"""Threads that hang on demand, and what the recording says of them while they do."""

import contextlib
import threading

import gputrace
from gputrace.readers.recording import NothingRecorded, Recording

from support.waiting import wait_until


def summary(rows):
    return [(row["model"], row["phase"], row["count"], row["stuck_on"]) for row in rows]


def function_of(row):
    return row["where"] and row["where"].split()[-1]


class Scene:
    def __init__(self, directory):
        self.directory, self.over, self._threads = directory, threading.Event(), []

    def configure(self, stuck_after="100ms", **settings):
        settings = {"export": f"file:{self.directory}", "flush_interval": "40ms"} | settings
        gputrace.configure(stuck_after=stuck_after, **settings)

    def start(self, work):
        self._threads.append(threading.Thread(target=work))
        self._threads[-1].start()

    def hang(self):
        self.over.wait()

    def end(self):
        self.over.set()
        for thread in self._threads:
            thread.join()

    def open_spans(self):
        with contextlib.suppress(NothingRecorded):
            return [record for record in Recording([self.directory]) if record.kind == "open"]
        return []

    def report(self):
        return gputrace.report(self.directory).to_dict()

    def expect(self, expected, view=summary):
        """The report's rows, once they look as expected. A report may come before every thread is in its place."""
        rows = []

        def is_reported():
            rows[:] = self.report()["open"]
            return view(rows) == expected

        wait_until(self.open_spans)
        with contextlib.suppress(AssertionError):  # the one below shows the rows
            wait_until(is_reported)
        assert view(rows) == expected, rows
        return rows

    def ever_stuck(self):
        return {record.model for record in self.open_spans() if record.stuck_on}
