"""Note each long run of the garbage collector as a pause."""

from gputrace.integrations import api


def install(gc: object, hooks: api.Hooks) -> None:
    api.time_collections(hooks)
