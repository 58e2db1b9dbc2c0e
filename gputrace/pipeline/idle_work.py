"""Tell the spans that stay open by design from work that hangs. Only those that hooks opened can be so."""

from gputrace.core.loops import loops
from gputrace.core.span import Span
from gputrace.probes import frames
from gputrace.probes.control_flow import loops_around
from gputrace.probes.origins import origin_of
from gputrace.probes.places import Whereabouts


def is_after_training(step: Span, place: Whereabouts) -> bool:
    """Whether the open step is only what follows the last one, as its thread has left the loop that trained."""
    if step.worker is None or (loop := loops.get(step.worker)) is None or not loop.is_watched:
        return True
    is_waiting_for_item = place.waits_for == "item" and frames.waits_in_program(place.stack)
    if loop.is_manual or (loop.open and not is_waiting_for_item):
        return False
    kinds = {segment[2].kind for segment in loop.segments[-8:]}
    if "backward" in kinds:
        return False
    now_in = loops_around(place.stack)
    if not (trained_in := loops_around(loop.step_ended_at)):
        return not (now_in and "forward" in kinds)
    if is_waiting_for_item:  # in an outer loop a checkpoint may hang, but a queue there holds jobs and not batches
        trained_in = [each for each in trained_in if origin_of(each.code.co_filename).owner == "program"][:1]
    return not any(each in now_in for each in trained_in)


def is_background_loop(place: Whereabouts) -> bool:
    """Whether it rests between two turns of a loop, as a heartbeat, a listener or a producer that is ahead does."""
    if frames.waits_for_room(place.stack):
        return True
    return frames.rests(place.stack) and any(loop.is_while for loop in loops_around(place.stack))
