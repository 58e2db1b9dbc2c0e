"""`gputrace dashboards`: write the dashboards and the index template out, or install them."""

import shlex
from importlib.resources import files
from pathlib import Path

import click

from gputrace.errors import ConfigError
from gputrace.settings import sources
from gputrace.settings.table import Settings

from ..options import given_settings, setting_flags

_DEFAULT_DIRECTORY = Path("gputrace-dashboards")
_GENERATED = ("grafana-prometheus.json", "grafana-elasticsearch.json", "kibana.ndjson", "index-template.json")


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
    click.echo(f"Or start all:  docker compose -f {shlex.quote(f'{shown}/compose.yaml')} up -d")


@click.command(short_help="Write the Grafana and Kibana dashboards out, or install them.")
@click.option("-o", "--output", metavar="DIR", help=f"Where to write them [{_DEFAULT_DIRECTORY}, unless installing]")
@click.option("--force", is_flag=True, help="Replace files that differ")
@click.option("--grafana", metavar="URL", help="Install both Grafana dashboards here")
@click.option("--kibana", metavar="URL", help="Install the Kibana dashboard and its data view here")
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
    """Write out the Grafana and Kibana dashboards, the index template and a compose file, or install them.

    A URL may hold USER:PASSWORD@. Secrets are better given as GPUTRACE_GRAFANA_TOKEN and
    GPUTRACE_ELASTICSEARCH_API_KEY; Kibana takes the same key and authority as Elasticsearch.
    Installing replaces gputrace's own dashboards, and exits with 1 if a server refuses.
    """
    contents = _contents()
    if (grafana, kibana, elasticsearch) == (None, None, None):
        _write(Path(output or _DEFAULT_DIRECTORY).expanduser(), contents, force=force)
        return 0

    from .dashboards_install import Elasticsearch, Grafana, Kibana, Refused

    settings = Settings(**sources.from_environment() | given_settings(flags))
    key, authority = settings.elasticsearch_api_key, settings.elasticsearch_ca_file
    wanted = ((Elasticsearch, elasticsearch, key, authority), (Kibana, kibana, key, authority))
    servers = [
        kind(url, secret, ca_file)
        for kind, url, secret, ca_file in (*wanted, (Grafana, grafana, grafana_token, None))
        if url is not None
    ]
    if output:
        _write(Path(output).expanduser(), contents, force=force)
    status = 0
    for server in servers:
        try:
            for line in server.install(contents):
                click.echo(line)
        except Refused as refusal:
            click.echo(f"gputrace: {refusal}", err=True)
            status = 1
    return status
