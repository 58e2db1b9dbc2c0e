"""Find out in advance whether the stack has room for work that must not stop halfway."""


def check_room(frames: int = 10) -> None:
    """Raise `RecursionError` now, unless this many more calls fit under the recursion limit."""
    if frames:
        check_room(frames - 1)
