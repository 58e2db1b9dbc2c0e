"""Which proxy a request goes through, by `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`."""

import contextlib
import ipaddress
import re
import urllib.request

from gputrace.settings.otel import blame_environment

from .endpoint import Endpoint, is_loopback

_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):(\d+)")


def proxy_for(endpoint: Endpoint) -> Endpoint | None:
    """Return the proxy, or `None` to connect directly. It looks up no name."""
    scheme = "https" if endpoint.secure else "http"
    proxies = urllib.request.getproxies_environment()
    url, exempt = proxies.get(scheme, "").strip(), proxies.get("no", "").lower().replace(",", " ").split()
    if not url or is_loopback(endpoint.host) or any(_covers(entry, endpoint) for entry in exempt):
        return None
    with blame_environment():
        proxy = Endpoint(url if "://" in url else f"http://{url}", f"{scheme.upper()}_PROXY")
        # A company's authority may have signed both, or only the server.
        proxy.trust(endpoint.ca_file, and_system=True)
    return proxy


def _covers(entry: str, endpoint: Endpoint) -> bool:
    """Return whether an entry of `NO_PROXY` names the endpoint: `*`, or a range or domain with an optional port."""
    if match := _WITH_PORT.fullmatch(entry):
        entry = match[1]
        if int(match[2]) != endpoint.port:
            return False
    with contextlib.suppress(ValueError):
        network = ipaddress.ip_network(re.sub(r"[][]", "", entry), strict=False)
        return ipaddress.ip_address(endpoint.host) in network
    return entry == "*" or f".{endpoint.host.rstrip('.')}".endswith(f".{entry.strip('*.')}")
