"""Convert each set of labels once."""

from gputrace.capture import values
from gputrace.pipeline.entry import Site

_MOST_SITES = 4096
_sites: dict[tuple[object, ...], Site] = {}


def site_for(*labels: object) -> Site:
    """The site of a model, action, model version, function, executor and pool."""
    try:
        return _sites[labels]
    except Exception:  # new, or not hashable
        site = Site(*map(values.label, labels))
    # Anything else could be, or could hold, a tensor.
    if all(item is None or type(item) is int or (type(item) is str and len(item) <= 1024) for item in labels):
        if len(_sites) >= _MOST_SITES:
            _sites.clear()
        _sites[labels] = site
    return site


def completed(site: Site, **fallbacks: str | None) -> Site:
    """`site`, with the labels that it lacks taken from `fallbacks`."""
    names = ("model", "action", "model_version", "function", "executor", "pool")
    return site_for(*[getattr(site, name) or fallbacks.get(name) for name in names])
