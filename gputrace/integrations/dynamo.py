"""Note each compilation by `torch.compile` as a pause, with the reason for a recompilation.

Dynamo's public callbacks name no function, fire once for compilations that overlap, and are dropped by `reset()`.
"""

import functools
import re
import threading
from time import monotonic_ns
from typing import Any

from gputrace.integrations import api

_REASONS = ("get_and_maybe_log_recompilation_reasons", "get_and_maybe_log_recompilation_reason")  # the newer first
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+$")
# A quoted text that is not a key, a fraction or an address.
_VALUE = re.compile(r"""(?<![\[\w])(['"]).*\1(?!\])|\d+\.\d+(?:e[-+]?\d+)?|\d{9,}""")


def install(convert_frame: Any, hooks: api.Hooks) -> None:
    latest = threading.local()

    # Dynamo is off in both, so they are never compiled. A wrapper further out would break `disable(recursive=False)`.
    def timed(compile_frame: Any) -> Any:
        @functools.wraps(compile_frame)
        def compile_timed(code: Any, *args: Any, **kwargs: Any) -> Any:
            start_ns, outer, has_failed = monotonic_ns(), getattr(latest, "reasons", None), True
            latest.reasons = None
            try:
                result = compile_frame(code, *args, **kwargs)
                has_failed = False
                return result
            finally:
                reasons, latest.reasons = latest.reasons, outer
                try:
                    api.note_compilation(start_ns, _name(code.co_qualname, reasons, has_failed), code)
                except Exception:
                    api.report_fault()

        return compile_timed

    def noted(find_reasons: Any) -> Any:
        @functools.wraps(find_reasons)
        def find_noted(*args: Any, **kwargs: Any) -> Any:
            latest.reasons = reasons = find_reasons(*args, **kwargs)
            return reasons

        return find_noted

    hooks.patch(convert_frame, "_compile", timed)
    hooks.patch(convert_frame, next(filter(vars(convert_frame).__contains__, _REASONS), _REASONS[0]), noted)


def _name(function: str, reasons: list[str] | None, has_failed: bool) -> str:
    function = _RESUMED.sub(r"\1, after a graph break", function)
    if has_failed:
        return f"{function}: compilation given up"
    if reasons is None:
        return f"{function}: first compilation"
    return f"{function}: recompiled, as {_without_values(reasons[0])}" if reasons else f"{function}: recompiled"


def _without_values(reason: str) -> str:
    """A failed guard, without the values of arguments, which may be a user's data."""
    guard = re.sub(r"^[\d/_!]+: ", "", reason[:1000]).partition("\n")[0].partition("  #")[0].strip()
    if guard.startswith("tensor '"):  # its size, stride, type or device
        return re.split(r"\. (?!expected)", guard)[0]
    subject, is_equality, _ = guard.partition(" == ")
    return _VALUE.sub("...", f"{subject} changed" if is_equality else guard)
