"""The committed files are what their sources give, and pass what can check them without their servers."""

import json
import re
import sys

import pytest

from gputrace.exporters.elasticsearch import index_template
from gputrace.schema.metrics import INSTRUMENTS

from support import installing, panel_queries, servers
from support.paths import ROOT

GENERATED = ROOT / "dashboards/generated"


def test_the_index_template_is_the_exporters():
    assert json.loads((GENERATED / "index-template.json").read_text()) == index_template()


@pytest.mark.parametrize("name", ["grafana-elasticsearch.json", "kibana.ndjson"])
def test_every_field_that_a_panel_names_is_mapped(name):
    mapped = index_template()["template"]["mappings"]["properties"]["gputrace"]["properties"]
    named = set(re.findall(r"\bgputrace\.(\w+)", (GENERATED / name).read_text()))
    assert {"weight", "blocker_model"} <= named <= set(mapped)


def test_every_metric_has_a_panel_and_a_row_of_docs():
    dashboard, docs = (GENERATED / "grafana-prometheus.json").read_text(), (ROOT / "docs/metrics.md").read_text()
    for instrument in INSTRUMENTS.values():
        assert instrument.prometheus_name in dashboard
        assert f"| `{instrument.name}` | `{instrument.prometheus_name}` |" in docs


def test_kibanas_objects_refer_only_to_each_other():
    objects = [json.loads(line) for line in (GENERATED / "kibana.ndjson").read_text().splitlines()]
    referred = {(link["type"], link["id"]) for saved in objects for link in saved["references"]}
    assert referred == {(saved["type"], saved["id"]) for saved in objects}


def test_requests_lead_and_what_many_programs_lack_is_out_of_the_way():
    optional = ["Stuck work", "Generation", "Training", "Device health"]
    for kind in ("prometheus", "elasticsearch"):
        panels = json.loads((GENERATED / f"grafana-{kind}.json").read_text())["panels"]
        rows = [(panel["title"], panel["collapsed"]) for panel in panels if panel["type"] == "row"]
        assert rows[:6] == [("Requests", False), ("Tasks", False), *((title, True) for title in optional)]
    _, *dashboards = (json.loads(line)["attributes"] for line in (GENERATED / "kibana.ndjson").read_text().splitlines())
    assert [each["title"] for each in dashboards] == ["gputrace", *(f"gputrace: {title.lower()}" for title in optional)]
    lenses = [
        p["embeddableConfig"] for each in dashboards for p in json.loads(each["panelsJSON"]) if p["type"] == "lens"
    ]
    assert lenses[0]["attributes"]["title"] == "Requests"
    assert all(lens["description"] for lens in lenses)


@pytest.mark.parametrize("kind", ["prometheus", "elasticsearch"])
def test_in_a_table_only_figures_have_a_unit_and_a_trace_id_is_a_link(kind):
    tables = [panel for panel in panel_queries.grafana_panels(kind, str, {}) if panel["type"] == "table"]
    assert tables
    for panel in tables:
        assert "unit" not in panel["fieldConfig"]["defaults"]
        styles = {
            o["matcher"]["options"]: {p["id"]: p["value"] for p in o["properties"]}
            for o in panel["fieldConfig"]["overrides"]
        }
        for source, title in panel["transformations"][1]["options"]["renameByName"].items():
            is_figure = re.match(r"Value|Max|Sum|@|.*_ns$", source)
            assert (styles[title]["unit"] == "string") == (not is_figure)
            assert ("links" in styles[title]) == (source == "trace_id")


@pytest.mark.full
@pytest.mark.timeout(400)
def test_the_generated_files_are_up_to_date(run, tmp_path):
    """Compiling also checks Kibana's dashboard against the compiler's schema."""
    from gputrace.dashboards.kibana import COMPILER

    python = installing.python_with("3.12", *COMPILER)
    run(sys.executable, "-m", "gputrace.dashboards.generate", "--kibana-python", python, "-o", "fresh")
    fresh, committed = ({p.name: p.read_text() for p in folder.iterdir()} for folder in (tmp_path / "fresh", GENERATED))
    stale = [name for name in fresh | committed if fresh.get(name) != committed.get(name)]
    assert not stale, "docs/dashboards.md says how to generate them"


@pytest.mark.full
@pytest.mark.timeout(400)
def test_grafanas_dashboards_are_dashboards_by_grafanas_own_types(run, tmp_path):
    modules = installing.from_npm("grafana-schema", "@grafana/schema@12.2.0", "typescript@5.9")
    (tmp_path / "node_modules").symlink_to(modules)
    sources = {path.stem: path.read_text() for path in GENERATED.glob("grafana-*.json")}
    sources["spoilt"] = sources["grafana-prometheus"].replace('"gridPos"', '"gridPosition"')
    for name, source in sources.items():
        # An enum's value cannot be written as text, so compare with the text that each of its members stands for.
        (tmp_path / f"{name}.ts").write_text(
            "import type { Dashboard } from '@grafana/schema';\n"
            "type Plain<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Plain<T[K]> } : T;\n"
            f"export const dashboard: Plain<Dashboard> = {source};"
        )
    options = ["--noEmit", "--strict", "--skipLibCheck", "--target", "es2022", "--moduleResolution", "node"]
    done = run(modules / ".bin/tsc", *options, *(f"{name}.ts" for name in sources), status=None)
    assert set(re.findall(r"^(?:(\S+)\(.*)?error TS", done.stdout, re.MULTILINE)) == {"spoilt.ts"}, done.stdout[:3000]


@pytest.mark.full
@pytest.mark.timeout(400)
def test_compose_accepts_the_stack_and_every_port_is_on_loopback(cli, run, tmp_path):
    compose = installing.from_conda_forge("docker-compose", "5.5.1") / "bin/docker-compose"
    cli("dashboards", "-o", "stack")
    stack = json.loads(run(compose, "-f", "stack/compose.yaml", "config", "--format", "json").stdout)
    assert set(stack["services"]) == {
        "collector",
        "elasticsearch",
        "jaeger",
        "kibana",
        "prometheus",
        "grafana",
        "setup",
    }
    assert {port["host_ip"] for service in stack["services"].values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    (tmp_path / "stack/prometheus.yml").write_text(stack["configs"]["prometheus"]["content"])
    assert "prometheus-rules.yaml" in run(servers.promtool(), "check", "config", "stack/prometheus.yml").stdout
