"""The filters at the top of every dashboard, in the order in which each narrows the choices of the next."""

ORIGIN = ("service", "host", "pod", "version")  # all that requests have
LABELLED = (*ORIGIN, "model", "action")
FILTERS = (*LABELLED, "gpu")


def title_of(name: str) -> str:
    return "GPU" if name == "gpu" else name.capitalize()


def before(name: str) -> tuple[str, ...]:
    """The filters that narrow this one's choices."""
    return ORIGIN if name == "gpu" else FILTERS[: FILTERS.index(name)]
