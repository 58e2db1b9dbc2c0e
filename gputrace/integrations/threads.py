"""Let a thread that the program starts during a request work for that request, until the request ends."""

import functools
from sys import _getframe
from time import monotonic_ns
from typing import Any

from gputrace.integrations import api


def install(threading: Any, hooks: api.Hooks) -> None:
    def make(start: Any) -> Any:
        @functools.wraps(start)
        def following(self: Any) -> Any:
            try:
                request = api.current_request() if api.is_on() else None
                # A library's thread, such as a pool's worker, merely happens to start during this request.
                if request is not None and not self.ident and api.is_programs_code(_getframe(1).f_code):
                    _follow(self, request)
            except Exception:
                api.report_fault()
            return start(self)

        return following

    hooks.patch(threading.Thread, "start", make)


def _follow(thread: Any, request: api.RequestSpan) -> None:
    asked_ns = monotonic_ns()
    plain, own = thread.run, {"run": thread.run} if "run" in vars(thread) else {}

    def run() -> Any:
        if vars(thread).get("run") is run:  # or the thread and this function would keep each other alive
            del vars(thread)["run"]
            vars(thread).update(own)
        with request.served_by_this_thread(asked_ns):
            return plain()

    vars(thread)["run"] = run
