"""Describe an exception as text, so that none of its frames is kept."""

from traceback import walk_tb

from gputrace.core import values
from gputrace.core.entry import Failure

_MOST_FRAMES = 40
_LONGEST_STACK = 8192


def is_cancellation(error: object) -> bool:
    # By name, since asyncio, concurrent.futures and trio each have their own, and we import none of them.
    names = {kind.__name__ for kind in type(error).__mro__}
    return isinstance(error, BaseException) and not names.isdisjoint(
        ("CancelledError", "Cancelled", "GeneratorExit", "KeyboardInterrupt")
    )


def describe(error: object) -> Failure:
    """The type, message and stack of `error` alone. Source lines are left out, as they would need file reads."""
    if not isinstance(error, BaseException):
        name = error.__name__ if isinstance(error, type) else "_OTHER"  # OpenTelemetry's word for no known type
        return Failure(name, "" if isinstance(error, type) else values.label(error, values.LONGEST_VALUE) or "", "")
    kind = type(error)
    prefix = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    name, message = values.text(prefix + kind.__qualname__, values.LONGEST_LABEL), values.error_message(error)
    frames = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
        for frame, line in list(walk_tb(error.__traceback__))[-_MOST_FRAMES:]
        if frame.f_globals.get("__package__") not in ("gputrace.capture", __package__)
    ]
    stack = f"Traceback (most recent call last):\n{''.join(frames)}{name}: {message}" if frames else ""
    return Failure(name, message, values.text(stack, _LONGEST_STACK))
