"""Tell the exceptions that steer a program from those that mean a failure, for tasks that nobody asked for by hand."""

_ALWAYS = {
    *(("builtins", "StopIteration"), ("builtins", "StopAsyncIteration"), ("django", "Http404")),
    *(("_queue", "Empty"), ("queue", "Full"), ("asyncio", "QueueEmpty"), ("asyncio", "QueueFull")),
}
# A server's answers, with the attribute that holds the status. A client's error, such as urllib's, is a failure.
_RESPONSES = {
    ("aiohttp", "HTTPException"): "status_code",
    ("starlette", "HTTPException"): "status_code",
    ("tornado", "HTTPError"): "status_code",
    ("werkzeug", "HTTPException"): "code",
}


def failure_in(error: BaseException | None) -> BaseException | None:
    """Return the error, or None if it is control flow. It goes by names, as we import none of these libraries."""
    try:
        if isinstance(error, SystemExit):
            return None if error.code is None or error.code == 0 else error
        for kind in type(error).__mro__:
            name = kind.__module__.partition(".")[0], kind.__name__
            if name in _ALWAYS or (name in _RESPONSES and 0 < getattr(error, _RESPONSES[name]) < 500):
                return None
    except Exception:  # it has no status, or the stack has no room
        pass
    return error
