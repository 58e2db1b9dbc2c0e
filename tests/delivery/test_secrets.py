"""No credential is shown or stored, whatever a server says and however `export` is mistyped."""

import base64
import html
import json
import logging
import os
from urllib.parse import quote, quote_plus

import grpc
import pytest

import gputrace
from gputrace.delivery.registry import open_exporter
from gputrace.settings import Settings, parse

from support.delivering import run_tasks
from support.receivers import Reply, in_json

SECRET = 'Zq"é/7 <+x%41\\Kw93Lm'
ENCODINGS = {
    "raw": str,
    "percent": quote,
    "percent twice": lambda text: quote(quote_plus(text)),
    "every byte": lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    "json twice": lambda text: json.dumps(json.dumps(text).replace("/", "\\/")),
    "bytes": lambda text: repr(text.encode()),
    "latin-1": lambda text: text.encode().decode("latin-1"),
    "html": html.escape,
    "upper": str.upper,
    "head": lambda text: text[:5],
    "tail": lambda text: text[-7:],
    **{f"base64 {n}": lambda text, n=n: base64.b64encode(f"{'-' * n}{text}!".encode()).decode() for n in range(3)},
}


@pytest.mark.parametrize("place", ["password", "user", "query", "header", "basic header", "proxy"])
def test_an_answer_ends_where_it_repeats_a_credential(receiver, monkeypatch, place):
    quoted, basic = quote(SECRET, safe=""), base64.b64encode(f"me:{SECRET}".encode()).decode()
    account = {"password": f"me:{quoted}@", "user": f"{quoted}@"}.get(place, "")
    headers = {"header": f"key={quoted}", "basic header": f"authorization=Basic {basic}"}
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", headers.get(place, ""))
    url = receiver.url.replace("//", f"//{account}") + (f"?key={quoted}" if place == "query" else "")
    if place == "proxy":
        monkeypatch.setenv("http_proxy", receiver.url.replace("//", f"//me:{quoted}@"))
        monkeypatch.setenv("no_proxy", "")
        url = url.replace("127.0.0.1", "127.1")
    exporter = open_exporter(f"otlp:{url}", Settings())
    for name, encode in ENCODINGS.items():
        receiver.always = Reply(400, f"it is wrong: {encode(SECRET)} and so on".encode())
        assert exporter.check().reason == "HTTP 400 Bad Request: it is wrong: ***", name
    receiver.always = Reply(400, b"it is wrong")
    assert exporter.check().reason.endswith("it is wrong")
    exporter.close()


def test_a_grpc_server_that_repeats_a_header_gets_it_into_no_log(grpc_receiver, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20hunter22")
    grpc_receiver.always = lambda context: context.abort(grpc.StatusCode.INTERNAL, repr(context.invocation_metadata()))
    gputrace.configure(export=f"otlp-grpc:{grpc_receiver.url}")
    run_tasks(1)
    assert not gputrace.flush() and "INTERNAL" in caplog.text and "hunter" not in caplog.text


@pytest.mark.full
def test_the_commands_show_no_key_that_a_server_repeats(cli, elastic, tmp_path):
    gputrace.configure(export=f"file:{tmp_path}/in")
    run_tasks(1)
    gputrace.shutdown()
    elastic.always = lambda request: in_json({"error": {"reason": f"no hunter22 {request.headers}"}}, 401)
    for words in (
        ["export", "in", f"--to=elasticsearch:{elastic.url}"],
        ["dashboards", f"--elasticsearch={elastic.url}"],
    ):
        shown = cli(*words, env={"GPUTRACE_ELASTICSEARCH_API_KEY": "id:hunter22"}, status=1).stderr
        assert "401" in shown and "hunter" not in shown and "aWQ6" not in shown


@pytest.mark.parametrize("separator", [";", "; ", " ", "\n", "\t", "|", "&", "+", ":", "','", "\uff0c", " and "])
@pytest.mark.parametrize("first", ["file:traces", "ndjson:traces", "otlp", "otlp:{url}/v1/traces"])
def test_a_wrong_separator_is_refused_and_makes_nothing(tmp_path, monkeypatch, separator, first):
    monkeypatch.chdir(tmp_path)
    for second in ("otlp:https://me:hunter22@127.0.0.1", "Elasticsearch:me:hunter22@127.0.0.1"):
        with pytest.raises(gputrace.ConfigError) as caught:
            gputrace.configure(export=first.format(url="http://127.0.0.1") + separator + second)
        assert "hunter" not in str(caught.value) and "\n" not in str(caught.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "settings", [{"export": "file:a;otlp"}, {"export": "file:a ndjson:b"}, {"metrics": "otlp:http://me:hunter22@x"}]
)
def test_other_slips_are_refused_without_a_password(settings):
    with pytest.raises(gputrace.ConfigError) as caught:
        parse(settings)
    assert "hunter" not in str(caught.value)


def test_unusual_paths_and_hosts_are_not_taken_for_two_destinations(tmp_path):
    (tmp_path / "my file:1").mkdir()
    names = ["a b", "a;b|c", "10:30:00", "me@host", "run:1@gpu0", "profile:1", "file:1", "otlp", "my file:1/out"]
    targets = [f"file:{tmp_path}/{name}" for name in names]
    targets += ["elasticsearch:http://me:a;b@elasticsearch:9200", "otlp-grpc:otlp:4317", "otlp:http://my-otlp:4318"]
    assert parse({"export": targets})["export"] == tuple(targets)
    assert parse({"export": f"file://{tmp_path}"})["export"] == (f"file:{tmp_path}",)


def test_a_settings_file_keeps_credentials_from_the_environment_of_children(python, elastic, tmp_path):
    export = "elasticsearch:" + elastic.url.replace("//", "//me:hunter22@")
    (tmp_path / "secrets.toml").write_text(f'export = "{export}"')
    gputrace.configure(export=export)
    assert "hunter22" in os.environ["GPUTRACE_INHERITED"]
    gputrace.shutdown()
    gputrace.configure(settings_file=tmp_path / "secrets.toml")
    child = python("import os, gputrace\ngputrace.trace(len)('')\nassert gputrace.flush()\nos.system('env')")
    assert "secrets.toml" in child.stdout and "hunter22" not in child.stdout
    assert len(elastic.of_kind("task")) == 1 and elastic.requests[-1].headers["authorization"].startswith("Basic")
