"""Tell a request of the spans that the program's own tracer starts, so that it can join their trace."""

import functools
from sys import modules
from typing import Any

from gputrace.integrations import api


def install(sdk: Any, hooks: api.Hooks) -> None:
    trace = modules["opentelemetry.trace"]

    def make(start_span: Any) -> Any:
        @functools.wraps(start_span)
        def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
            span = start_span(self, *args, **kwargs)
            if (request := api.current_request()) is not None and not request.joined:
                try:
                    # From the arguments, as a span that is not sampled keeps neither its kind nor its parent.
                    given = dict(zip(("name", "context", "kind"), args, strict=False)) | kwargs
                    is_root = not trace.get_current_span(given.get("context")).get_span_context().is_valid
                    is_server = given.get("kind") is trace.SpanKind.SERVER
                    request.note_foreign_span(span.get_span_context(), is_server, is_root)
                except Exception as error:
                    hooks.stand_down_for(error)
            return span

        return noted

    hooks.patch(sdk.Tracer, "start_span", make)
