"""`gputrace dashboards`: write the dashboards and the index template out, or install them through the servers' APIs."""

import importlib
import json
import math
import shlex
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from gputrace.errors import ConfigError
from gputrace.settings import sources
from gputrace.settings.table import Settings

from ..options import given_settings, setting_flags

_DEFAULT_DIRECTORY = Path("gputrace-dashboards")
_GENERATED = (
    *("grafana-prometheus.json", "grafana-elasticsearch.json", "kibana.ndjson"),
    *("prometheus-rules.yaml", "index-template.json"),
)
# The exporters' own client, so that URLs, proxies, TLS and secrets are treated as they are in `export`.
_endpoint, _http, _index_setup = (
    importlib.import_module(f"gputrace.exporters.{name}")
    for name in ("transport.endpoint", "transport.http", "index_setup")
)

_TIMEOUT_S = 60
_JSON = {"content-type": "application/json"}


def _contents() -> dict[str, bytes]:
    package = files("gputrace.dashboards")
    compose = (package / "compose.yaml").read_bytes().replace(b"./generated/", b"./")
    return {name: (package / "generated" / name).read_bytes() for name in _GENERATED} | {"compose.yaml": compose}


def _write(directory: Path, contents: dict[str, bytes], *, force: bool) -> None:
    if directory.exists() and not directory.is_dir():
        raise ConfigError(f"{directory} is a file, and the dashboards need a directory.")
    for name, content in contents.items():
        if not force and (directory / name).exists() and (directory / name).read_bytes() != content:
            raise ConfigError(
                f"{directory / name} exists and differs. Add --force to replace it, or choose another -o."
            )
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    shown = "".join(char if char.isprintable() else "?" for char in str(directory))
    click.echo(f"Wrote to {shown}: {', '.join(contents)}")
    click.echo("Install them:  gputrace dashboards --grafana URL --kibana URL --elasticsearch URL")
    click.echo("For alerts:    name prometheus-rules.yaml under rule_files in prometheus.yml")
    click.echo(f"Or start all:  docker compose -f {shlex.quote(f'{shown}/compose.yaml')} up -d")


@click.command(short_help="Write the Grafana and Kibana dashboards out, or install them.")
@click.option("-o", "--output", metavar="DIR", help=f"Where to write them [{_DEFAULT_DIRECTORY}, unless installing]")
@click.option("--force", is_flag=True, help="Replace files that differ")
@click.option("--grafana", metavar="URL", help="Install both Grafana dashboards here")
@click.option("--kibana", metavar="URL", help="Install the Kibana dashboards and their data view here")
@click.option("--elasticsearch", metavar="URL", help="Install the index template here, or in OpenSearch")
@click.option("--grafana-token", metavar="VALUE", envvar="GPUTRACE_GRAFANA_TOKEN", help="A service account's token")
@setting_flags("elasticsearch_api_key", "elasticsearch_ca_file")
def command(
    output: str | None,
    force: bool,
    grafana: str | None,
    kibana: str | None,
    elasticsearch: str | None,
    grafana_token: str | None,
    **flags: object,
) -> int:
    """Write out the Grafana and Kibana dashboards, Prometheus's rules, the index template and a compose file.

    With a URL, it installs the dashboards or the template there.

    A URL may hold USER:PASSWORD@. Secrets are better given as GPUTRACE_GRAFANA_TOKEN and
    GPUTRACE_ELASTICSEARCH_API_KEY; Kibana takes the same key and authority as Elasticsearch.
    Installing replaces gputrace's own dashboards, and exits with 1 if a server refuses.
    """
    contents = _contents()
    if (grafana, kibana, elasticsearch) == (None, None, None):
        _write(Path(output or _DEFAULT_DIRECTORY).expanduser(), contents, force=force)
        return 0

    settings = Settings(**sources.from_environment() | given_settings(flags))
    servers: list[Installer] = []
    for kind, url in ((Elasticsearch, elasticsearch), (Kibana, kibana)):
        if url is not None:
            servers.append(kind(url, settings.elasticsearch_api_key, settings.elasticsearch_ca_file))
    if grafana is not None:
        servers.append(Grafana(grafana, grafana_token, None))
    if output:
        _write(Path(output).expanduser(), contents, force=force)
    status = 0
    for server in servers:
        try:
            server.install(contents)
        except Refused as refusal:
            click.echo(f"gputrace: cannot install into {server.name} at {server.url}: {refusal}", err=True)
            status = 1
    return status


class Refused(Exception):
    """A server did not take what it was sent. The message is one line, with no credentials."""


class Installer(ABC):
    """An installer for one server. A wrong URL or secret raises `ConfigError` before anything is sent."""

    def __init__(self, url: str, secret: str | None, ca_file: str | None) -> None:
        self.name = type(self).__name__
        self._endpoint = endpoint = _endpoint.Endpoint(url.strip(), f"--{self.name.lower()}")
        endpoint.path, endpoint.query = endpoint.path.rstrip("/"), ""  # a URL copied from a browser has ?orgId=1
        if secret and secret.strip():
            endpoint.add_headers({"authorization": self.authorization(secret.strip())}, f"The secret for {self.name}")
        endpoint.trust(ca_file)
        self._client = _http.HttpClient(endpoint, _TIMEOUT_S)
        self.url = endpoint.origin + endpoint.path

    def authorization(self, secret: str) -> str:
        return str(_endpoint.api_key_header(secret))

    @abstractmethod
    def install(self, contents: Mapping[str, bytes]) -> None:
        """Install the files, and print a line for each thing installed."""

    def request(self, method: str, path: str, body: bytes, headers: Mapping[str, str] = _JSON) -> Any:
        try:
            return self._client.request(method, self._endpoint.path + path, body, headers, math.inf)
        except _http.Unanswered as error:
            raise Refused(str(error)) from None
        finally:
            self._client.close()

    def check(self, answer: Any, success: str) -> None:
        """Raise `Refused` unless the answer sets the key `success`. A 200 may be a login page or a partial import."""
        detail = answer.json("message") or answer.json("errors") or answer.json("error") or ""
        if not answer.ok:
            raise Refused(self._client.failure(answer, 1, str(detail)).reason)
        if not answer.json(success):
            raise Refused(self._endpoint.safe(str(detail)) or f"its answer is not that of {self.name}")


class Elasticsearch(Installer):
    def install(self, contents: Mapping[str, bytes]) -> None:
        def put(path: str, body: object) -> Any:
            return self.request("PUT", path, json.dumps(body).encode())

        template = json.loads(contents["index-template.json"])
        self.check(_index_setup.install(put, template), "acknowledged")
        click.echo(f"Installed the index template {_index_setup.TEMPLATE_NAME} at {self.url}")
        answer = _index_setup.map_new_fields(put, template)
        if not answer.ok and answer.status != 404:  # which means that there is no data stream yet
            click.echo(f"Existing data streams gain its fields at their next rollover (HTTP {answer.status}).")


class Kibana(Installer):
    def install(self, contents: Mapping[str, bytes]) -> None:
        boundary = uuid.uuid4().hex
        part = 'Content-Disposition: form-data; name="file"; filename="gputrace.ndjson"'
        body = f"--{boundary}\r\n{part}\r\nContent-Type: application/octet-stream\r\n\r\n".encode()
        body += contents["kibana.ndjson"] + f"\r\n--{boundary}--\r\n".encode()
        headers = {"content-type": f"multipart/form-data; boundary={boundary}", "kbn-xsrf": "true"}
        answer = self.request("POST", "/api/saved_objects/_import?overwrite=true", body, headers)
        self.check(answer, "success")
        # An id that another space has is replaced by a new one.
        results = [each for each in answer.json("successResults") or () if isinstance(each, dict)]
        new_ids = {each.get("id"): each.get("destinationId") for each in results}
        for saved in map(json.loads, contents["kibana.ndjson"].splitlines()):
            if saved["type"] == "dashboard":
                given_id = quote(str(new_ids.get(saved["id"]) or saved["id"]), safe="")
                click.echo(f"Installed {self.url}/app/dashboards#/view/{given_id}")


class Grafana(Installer):
    def authorization(self, secret: str) -> str:
        return f"Bearer {secret.removeprefix('Bearer ')}"

    def install(self, contents: Mapping[str, bytes]) -> None:
        for name in ("grafana-prometheus.json", "grafana-elasticsearch.json"):
            dashboard = json.loads(contents[name])
            body = json.dumps({"dashboard": dashboard, "overwrite": True, "message": "gputrace dashboards"})
            self.check(self.request("POST", "/api/dashboards/db", body.encode()), "uid")
            click.echo(f"Installed {self.url}/d/{dashboard['uid']}")
