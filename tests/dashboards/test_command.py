import base64
import email
import json
import re

import pytest

from support import servers
from support.paths import ROOT
from support.receivers import ElasticsearchStub, HttpStub, Reply, in_json

GENERATED = ROOT / "dashboards/generated"


def stub(answer):
    server = HttpStub()
    server.always = lambda request: answer
    return server


def test_it_writes_everything_out_with_none_of_the_generators_libraries(python, tmp_path):
    program = """
        import sys
        sys.modules.update(grafana_foundation_sdk=None, kb_dashboard_core=None, yaml=None)
        from gputrace.cli.main import main
        main()
    """
    assert "docker compose -f gputrace-dashboards/compose.yaml" in python(program, "dashboards").stdout
    written = tmp_path / "gputrace-dashboards"
    mounted = re.findall(r"file: (\S+)", (written / "compose.yaml").read_text())
    assert {(written / name).read_bytes() for name in mounted} == {path.read_bytes() for path in GENERATED.iterdir()}


def test_a_file_of_the_users_own_is_replaced_only_by_force(cli, tmp_path):
    (tmp_path / "compose.yaml").write_text("mine")
    assert "compose.yaml exists and differs" in cli("dashboards", "-o", ".", status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    cli("dashboards", "-o", ".", "--force")
    cli("dashboards", "-o", ".")


def test_it_installs_into_all_three_with_their_credentials(cli, tmp_path):
    moved = {"type": "dashboard", "id": "gputrace", "destinationId": "in-this-space"}
    with (
        stub(in_json({"status": "success", "uid": "x"})) as grafana,
        stub(in_json({"success": True, "successResults": [moved]})) as kibana,
        stub(in_json({"acknowledged": True})) as elasticsearch,
    ):
        done = cli(
            "dashboards",
            f"--grafana={grafana.url}/grafana/?orgId=1",
            f"--kibana={kibana.url}/s/team",
            f"--elasticsearch={elasticsearch.url}",
            env={"GPUTRACE_GRAFANA_TOKEN": "glsa_secret\n", "GPUTRACE_ELASTICSEARCH_API_KEY": "es-secret"},
        )
    assert {(r.path, r.headers["authorization"]) for r in grafana.requests} == {
        ("/grafana/api/dashboards/db", "Bearer glsa_secret")
    }
    assert [json.loads(request.body)["dashboard"] for request in grafana.requests] == [
        json.loads((GENERATED / f"grafana-{kind}.json").read_text()) for kind in ("prometheus", "elasticsearch")
    ]
    [imported] = kibana.requests
    assert imported.path == "/s/team/api/saved_objects/_import?overwrite=true"
    assert (imported.headers["kbn-xsrf"], imported.headers["authorization"]) == ("true", "ApiKey es-secret")
    form = email.message_from_bytes(f"Content-Type: {imported.headers['content-type']}\n\n".encode() + imported.body)
    [part] = form.get_payload()
    assert part.get_filename().endswith(".ndjson")
    assert part.get_payload(decode=True) == (GENERATED / "kibana.ndjson").read_bytes()
    put, mapping = elasticsearch.requests
    assert (put.method, put.path) == ("PUT", "/_index_template/traces-gputrace")
    mappings = json.loads((GENERATED / "index-template.json").read_text())["template"]["mappings"]
    assert json.loads(put.body)["template"] == {"mappings": mappings, "lifecycle": {}}
    assert json.loads(put.body)["composed_of"] == json.loads(put.body)["ignore_missing_component_templates"]
    assert mapping.path == "/traces-gputrace-*/_mapping"
    assert f"{kibana.url}/s/team/app/dashboards#/view/in-this-space\n" in done.stdout
    assert f"{grafana.url}/grafana/d/gputrace-prometheus" in done.stdout
    assert "secret" not in done.stdout + done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (in_json({"message": "bad password hunter/22\x1b[2J"}, 401), "HTTP 401"),
        (in_json({"success": False, "errors": [{"error": {"type": "unsupported_type"}}]}), "unsupported_type"),
        (Reply(200, b"<html>Log in</html>"), "not that of Kibana"),
        (Reply(302, headers={"Location": "/login"}), "redirect"),
    ],
)
def test_a_refusal_is_one_line_with_no_password_and_the_others_are_still_installed(cli, answer, cause):
    with stub(answer) as kibana, stub(in_json({"uid": "x"})) as grafana:
        url = kibana.url.replace("//", "//me:hunter%2F22@")
        done = cli("dashboards", "--kibana", url, "--grafana", grafana.url, status=1)
    [line] = done.stderr.splitlines()
    assert cause in line
    assert line.isprintable()
    assert "hunter" not in done.stdout + line
    assert [r.headers["authorization"] for r in kibana.requests] == [
        "Basic " + base64.b64encode(b"me:hunter/22").decode()
    ]
    assert len(grafana.requests) == 2


def test_a_wrong_url_is_refused_before_anything_is_sent(cli):
    with ElasticsearchStub() as elasticsearch:
        done = cli("dashboards", "--elasticsearch", elasticsearch.url, "--grafana", "me:hunter22@grafana", status=2)
    assert "--grafana" in done.stderr
    assert "hunter22" not in done.stderr
    assert not elasticsearch.requests


def test_the_template_installs_into_a_real_cluster(cli, opensearch_url):
    url = f"{opensearch_url}/_index_template/traces-gputrace"
    if servers.given("ELASTICSEARCH") or servers.given("OPENSEARCH"):
        pytest.skip("it would replace a template that may be the user's own")
    cli("dashboards", "--elasticsearch", opensearch_url)
    assert servers.call("GET", url)["index_templates"][0]["index_template"]["index_patterns"] == ["traces-gputrace-*"]


@pytest.mark.full
def test_a_real_grafana_takes_its_dashboards(cli):
    url = servers.required("GRAFANA")
    cli("dashboards", "--grafana", url)
    for kind in ("prometheus", "elasticsearch"):
        assert servers.call("GET", f"{url}/api/dashboards/uid/gputrace-{kind}")["dashboard"]["panels"]


@pytest.mark.full
def test_a_real_kibana_takes_its_saved_objects(cli):
    url = servers.required("KIBANA")
    cli("dashboards", "--kibana", url)
    view = servers.call("GET", f"{url}/api/data_views/data_view/gputrace-spans")["data_view"]
    assert "weighted.exec_ns" in view["runtimeFieldMap"]
