"""The words for what a host did while its device was idle, or while other ranks waited for it."""

from gputrace.analysis.cause_words import advice, at_place, cause_name
from gputrace.analysis.causes import Share
from gputrace.analysis.table.table import shorten
from gputrace.analysis.wording import percent

_CELLS = {"work": "in", "device": "waiting for"}
_DOING = {
    "data": "waiting for data",
    "forward": "in forward",
    "backward": "in backward",
    "optimizer": "in the optimizer",
    "checkpoint": "saving checkpoints",
    "evaluation": "in evaluation",
    "collective": "in collectives",
    "gc": "collecting garbage",
    "compile": "compiling",
    "work": "in",
    "code": "in its own code",
    "unknown": "in code that was not traced",
}
_LAUNCHES = "use larger batches, torch.compile or CUDA graphs, as the host launches work more slowly than it runs."
_ADVICE = {
    "forward": _LAUNCHES,
    "backward": _LAUNCHES,
    "optimizer": "use a fused optimizer (fused=True), or accumulate gradients over more batches.",
    "gc": "call gc.freeze() before the loop, and collect at the same step on every rank.",
    "compile": "pad the inputs to a few fixed shapes, or make the shape dynamic.",
    "work": "do that on another thread or process, a batch ahead of the device.",
    "code": "take that line out of the loop, run it less often, or move it to another thread or process.",
}


def idle_name(cause: Share) -> str:
    """A cause in a few words, such as `in decode`."""
    if cause.kind in _CELLS and cause.name:
        return f"{_CELLS[cause.kind]} {shorten(cause.name)}"
    return "collectives" if cause.kind == "collective" else cause_name(cause)


def idle_cell(cause: Share) -> str:
    return f"{percent(cause.share)} {idle_name(cause)}"


def doing(cause: Share) -> str:
    """What follows `the host was`."""
    if cause.kind == "work":
        return f"in {shorten(cause.name or 'a task')}{at_place(cause)}"
    if cause.kind not in _DOING:
        return f"held up ({idle_name(cause)}){at_place(cause)}"
    is_in_place = cause.name and (cause.where or "").endswith(f" in {cause.name}")
    name = f" ({shorten(cause.name)})" if cause.name and not is_in_place else ""
    return _DOING[cause.kind] + name + at_place(cause)


def idle_advice(cause: Share) -> str | None:
    return advice(cause) if cause.kind in ("data", "checkpoint", "evaluation") else _ADVICE.get(cause.kind)
