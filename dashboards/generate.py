"""Rebuild dashboards/generated. It needs the libraries named in docs/dashboards.md, which gputrace itself does not."""

import importlib
import json
import sys
from pathlib import Path

import click

from . import grafana_elasticsearch, grafana_prometheus, kibana, prometheus_rules


@click.command(help=__doc__)
@click.option("--kibana-python", default=sys.executable, help="An interpreter that has kb-dashboard-core.")
@click.option("-o", "--output", type=click.Path(path_type=Path), default=Path(__file__).with_name("generated"))
def command(kibana_python: str, output: Path) -> None:
    template = importlib.import_module("gputrace.exporters.elasticsearch").index_template()
    files = {
        "grafana-prometheus.json": grafana_prometheus.build(),
        "grafana-elasticsearch.json": grafana_elasticsearch.build(),
        "kibana.ndjson": kibana.build(kibana_python),
        "prometheus-rules.yaml": prometheus_rules.build(),
        "index-template.json": json.dumps(template, indent=2) + "\n",
    }
    output.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (output / name).write_text(content, encoding="utf-8")


if __name__ == "__main__":
    command()
