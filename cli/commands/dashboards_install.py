"""Install the generated files through the APIs of Grafana, Kibana and Elasticsearch."""

import importlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from urllib3 import encode_multipart_formdata

# The exporters' own client, so that URLs, proxies, TLS and secrets are treated as they are in `export`.
_endpoint, _http, _template = (
    importlib.import_module(f"gputrace.exporters.{name}")
    for name in ("transport.endpoint", "transport.http", "elasticsearch_template")
)

_TIMEOUT_S = 60


class Refused(Exception):
    """A server did not take what it was sent. The message is one line, with no credentials."""


class Server(ABC):
    """Raises `ConfigError` for a wrong URL or secret, before anything is sent."""

    def __init__(self, url: str, secret: str | None, ca_file: str | None) -> None:
        self.name = type(self).__name__
        self._endpoint = endpoint = _endpoint.Endpoint(url.strip(), f"--{self.name.lower()}")
        endpoint.path, endpoint.query = endpoint.path.rstrip("/"), ""  # a URL copied from a browser has ?orgId=1
        if secret and secret.strip():
            endpoint.add_headers({"authorization": self.authorization(secret.strip())}, f"The secret for {self.name}")
        endpoint.trust(ca_file)
        self.url = endpoint.origin + endpoint.path

    def authorization(self, secret: str) -> str:
        return str(_endpoint.api_key_header(secret))

    @abstractmethod
    def install(self, contents: Mapping[str, bytes]) -> Iterator[str]:
        """Yields a line for each thing installed."""

    def send(self, method: str, path: str, body: bytes, headers: Mapping[str, str], success: str) -> None:
        """`success` is the key that is set in a good answer: a 200 alone may be a login page or a partial import."""
        client = _http.HttpClient(self._endpoint, _TIMEOUT_S)
        try:
            answer = client.request(method, self._endpoint.path + path, body, headers, math.inf)
        except _http.Unanswered as error:
            raise self._refused(str(error)) from None
        finally:
            client.close()
        fields = _fields(answer.body)
        detail = fields.get("message") or fields.get("errors") or fields.get("error") or ""
        if not answer.ok:
            raise self._refused(client.failure(answer, 1, str(detail)).reason)
        if not fields.get(success):
            raise self._refused(self._endpoint.safe(str(detail)) or f"its answer is not that of {self.name}")

    def _refused(self, reason: str) -> Refused:
        return Refused(f"cannot install into {self.name} at {self.url}: {reason}")


def _fields(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


_JSON = {"content-type": "application/json"}


class Elasticsearch(Server):
    def install(self, contents: Mapping[str, bytes]) -> Iterator[str]:
        name = _template.TEMPLATE_NAME
        self.send("PUT", f"/_index_template/{name}", contents["index-template.json"], _JSON, "acknowledged")
        yield f"Installed the index template {name} at {self.url}"


class Kibana(Server):
    def install(self, contents: Mapping[str, bytes]) -> Iterator[str]:
        body, kind = encode_multipart_formdata({"file": ("gputrace.ndjson", contents["kibana.ndjson"])})
        headers = {"content-type": kind, "kbn-xsrf": "true"}
        self.send("POST", "/api/saved_objects/_import?overwrite=true", body, headers, "success")
        yield f"Installed {self.url}/app/dashboards#/view/gputrace"


class Grafana(Server):
    def authorization(self, secret: str) -> str:
        return f"Bearer {secret.removeprefix('Bearer ')}"

    def install(self, contents: Mapping[str, bytes]) -> Iterator[str]:
        for name in ("grafana-prometheus.json", "grafana-elasticsearch.json"):
            dashboard = json.loads(contents[name])
            body = json.dumps({"dashboard": dashboard, "overwrite": True, "message": "gputrace dashboards"})
            self.send("POST", "/api/dashboards/db", body.encode(), _JSON, "uid")
            yield f"Installed {self.url}/d/{dashboard['uid']}"
