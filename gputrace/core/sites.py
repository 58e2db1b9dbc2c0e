"""The labels that recur from task to task, converted once for each combination."""

from gputrace.core import values
from gputrace.native.twins import bind, twin

Label = tuple[str | None, str | None]  # a model and an action

_MOST_SITES = 4096


class Site:
    """The labels that recur from task to task."""

    __slots__ = (
        "action",
        "checks",
        "checks_to_skip",
        "executor",
        "function",
        "label",
        "model",
        "model_version",
        "pool",
    )

    def __init__(
        self,
        model: str | None,
        action: str | None,
        model_version: str | None,
        function: str | None,
        executor: str | None,
        pool: str | None,
    ) -> None:
        self.model, self.action, self.model_version, self.function = model, action, model_version, function
        self.executor, self.pool = executor, pool
        self.label: Label = (model, action)
        self.checks = self.checks_to_skip = 0  # of whether its calls' arrays are on the device that they are timed on


_sites: dict[tuple[object, ...], Site] = {}


@twin
def site_for(*labels: object) -> Site:
    """The site of a model, action, model version, function, executor and pool."""
    try:
        if (site := _sites.get(labels)) is not None:
            return site
    except Exception:  # not hashable
        pass
    return _new_site(labels)


def _new_site(labels: tuple[object, ...]) -> Site:
    converted = [None if item is None else values.label(item) for item in labels]
    site = Site(*converted)
    for item, text in zip(labels, converted, strict=True):
        if item is not text and type(item) is not int and not (type(item) is str and len(item) <= 1024):
            return site  # it could be, or could hold, a tensor
    if len(_sites) >= _MOST_SITES:
        _sites.clear()
    _sites[labels] = site
    return site


def completed(
    site: Site,
    model: str | None = None,
    action: str | None = None,
    model_version: str | None = None,
    function: str | None = None,
    executor: str | None = None,
    pool: str | None = None,
) -> Site:
    """`site`, with these in place of the labels that it lacks."""
    model, action, version = site.model or model, site.action or action, site.model_version or model_version
    return site_for(model, action, version, site.function or function, site.executor or executor, site.pool or pool)


bind(Site=Site, sites=_sites, new_site=_new_site)
