"""Spans read back from servers that others wrote."""

import pytest
import urllib3

import gputrace
from gputrace.exporters.elasticsearch import index_template

from support import servers
from support.delivering import counts, run_tasks
from support.receivers import OtlpStub
from support.waiting import wait_until

pytestmark = pytest.mark.full

STREAM = "traces-gputrace-default"


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", name := servers.unique_service())
    return name


def serve_requests():
    """Three tasks in one batch, and one that fails."""
    tasks = [gputrace.enqueue(model="embed", action="infer", size=300_000, attributes={"é": (1.5,)}) for _ in range(3)]
    tasks[0].mark("seen")
    with gputrace.batch(tasks, model="embed", action="infer"):
        pass
    with pytest.raises(ValueError), gputrace.trace(model="rerank", action="infer"):
        raise ValueError("no")


def check_requests(sink):
    wait_until(lambda: len(sink.tasks) == 4 and sink.of_kind("batch"))
    members = [span for span in sink.tasks if span.name == "infer embed"]
    (failed,), (batch,) = [span for span in sink.tasks if span not in members], sink.of_kind("batch")
    assert {(span.attributes["gputrace.size"], span.attributes["é"]) for span in members} == {(300_000, (1.5,))}
    assert {span.links[0][1] for span in members} == {batch.span_id}
    assert failed.status == (2, "no") and failed.attributes["gputrace.exec_ns"] == failed.end_ns - failed.start_ns


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_rotel_takes_our_spans(protocol, compression, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", compression)
    with OtlpStub(port=servers.sink_port()) as sink, servers.rotel(sink.url) as rotel:
        gputrace.configure(export=f"otlp:{rotel.http}" if protocol == "http" else f"otlp-grpc:{rotel.grpc}")
        serve_requests()
        assert gputrace.flush()
        check_requests(sink)
        assert {"queue", "exec"} <= {span.name for span in sink.of_kind("phase")}
        run_tasks(2000, attributes={"text": "x" * 4000})  # twice its limit for one request
        assert gputrace.flush()
        wait_until(lambda: len(sink.tasks) == 2004)


def test_rotel_takes_each_line_of_a_recording(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}", phase_spans=True)
    serve_requests()
    gputrace.shutdown()
    with OtlpStub(port=servers.sink_port()) as sink, servers.rotel(sink.url) as rotel:
        for line in next(tmp_path.iterdir()).read_bytes().splitlines():
            headers = {"Content-Type": "application/json"}
            answer = urllib3.request("POST", f"{rotel.http}/v1/traces", body=line, headers=headers)
            assert answer.status == 200, answer.data
        check_requests(sink)


@pytest.mark.timeout(400)  # it installs its server
def test_the_collector_takes_both_protocols_and_a_recording(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}")
    run_tasks(1, model="by-file")
    gputrace.shutdown()
    with servers.collector(file=next(tmp_path.iterdir())) as collector:
        for model, export in {"by-http": f"otlp:{collector.http}", "by-grpc": f"otlp-grpc:{collector.grpc}"}.items():
            gputrace.configure(export=export)
            run_tasks(1, model=model)
            assert gputrace.flush()
        wait_until(lambda: all(f"infer by-{way}" in collector.screen() for way in ("file", "http", "grpc")))


def search(url, service, *terms):
    servers.call("POST", f"{url}/{STREAM}/_refresh")
    filters = [{"term": term} for term in ({"service.name": service}, *terms)]
    answer = servers.call("POST", f"{url}/{STREAM}/_search", {"size": 100, "query": {"bool": {"filter": filters}}})
    return [hit["_source"] for hit in answer["hits"]["hits"]]


def test_opensearch_indexes_any_attributes_and_keeps_them_searchable(opensearch_url, service):
    awkward = [
        {"input": "text", "input.rows": 3, "rows": 1},
        {"rows": "many", "a..b": True, ".c": 1.5, "d.": (1, 2), " ": "blank", "_id": "mine", "long": "語" * 4000},
        *({f"key{task}-{n}": n for n in range(120)} for task in range(10)),
    ]
    gputrace.configure(export=f"elasticsearch:{opensearch_url}")
    for attributes in awkward:
        run_tasks(1, model="awkward", attributes=attributes)
    serve_requests()
    assert gputrace.flush(120) and counts() == (16, 0, 0)
    assert len(search(opensearch_url, service, {"gputrace.kind": "task"})) == 16
    (found,) = search(opensearch_url, service, {"labels": "input.rows=3"})
    assert found["attributes"] == awkward[0]
    assert len(search(opensearch_url, service, {"labels": "rows=many"}, {"labels": "d.=2"})) == 1
    (failed,) = search(opensearch_url, service, {"error.type": "ValueError"}, {"gputrace.model": "rerank"})
    assert failed["error"]["message"] == "no"
    assert servers.call("GET", f"{opensearch_url}/_data_stream/{STREAM}")["data_streams"]


def test_a_recording_sent_to_opensearch_twice_is_stored_once(opensearch_url, service, cli, tmp_path):
    gputrace.configure(export=f"file:{tmp_path / 'traces'}")
    run_tasks(5)
    gputrace.shutdown()
    for _ in range(2):
        cli("export", "traces", "--to", f"elasticsearch:{opensearch_url}")
    assert len(search(opensearch_url, service)) == 5


def test_tasks_that_opensearch_refuses_for_now_arrive_later(opensearch_url, service):
    if servers.given("ELASTICSEARCH") or servers.given("OPENSEARCH"):
        pytest.skip("it blocks writes to the data stream")
    gputrace.configure(export=f"elasticsearch:{opensearch_url}")
    run_tasks(1)
    assert gputrace.flush(120)
    block = "index.blocks.read_only_allow_delete"
    servers.call("PUT", f"{opensearch_url}/{STREAM}/_settings", {block: True})
    try:
        run_tasks(5)
        assert not gputrace.flush(1) and counts() == (1, 0, 5)
    finally:
        servers.call("PUT", f"{opensearch_url}/{STREAM}/_settings", {block: None})
    assert gputrace.flush(120) and len(search(opensearch_url, service)) == 6


def test_a_data_stream_of_an_earlier_release_takes_documents_and_gains_their_fields(
    opensearch_url, service, monkeypatch
):
    if servers.given("ELASTICSEARCH") or servers.given("OPENSEARCH"):
        pytest.skip("it would replace a template that may be the user's own")
    earlier = index_template() | {"version": 1}
    for group in ("k8s", "trace", "span"):
        del earlier["template"]["mappings"]["properties"][group]
    urllib3.request("DELETE", f"{opensearch_url}/_data_stream/{STREAM}")
    servers.call("PUT", f"{opensearch_url}/_index_template/traces-gputrace", earlier)
    servers.call("PUT", f"{opensearch_url}/_data_stream/{STREAM}")
    custom = {"template": {"settings": {"number_of_replicas": 0}}}
    servers.call("PUT", f"{opensearch_url}/_component_template/traces-gputrace@custom", custom)

    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "k8s.pod.name=api-0,service.version=2.1")
    gputrace.configure(export=f"elasticsearch:{opensearch_url}")
    run_tasks(1)
    assert gputrace.flush(120)
    (found,) = search(opensearch_url, service, {"k8s.pod.name": "api-0"}, {"service.version": "2.1"})
    assert search(opensearch_url, service, {"trace.id": found["trace_id"]}, {"span.id": found["span_id"]}) == [found]
    next_index = servers.call("POST", f"{opensearch_url}/_index_template/_simulate/traces-gputrace")
    assert next_index["template"]["settings"]["index"]["number_of_replicas"] == "0"
