"""`gputrace doctor` names the cause when a destination fails."""

from gputrace.cli.commands.doctor_destinations import check_destinations
from gputrace.settings import Settings

from support.receivers import OtlpStub


def check(capsys, export):
    working = check_destinations(Settings(export=(export,)))
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("ok" if working else "FAILED")
    return line


def test_working_destinations_pass_and_gain_nothing(cli, receiver, grpc_receiver, elastic, tmp_path):
    export = f"file:traces,otlp:{receiver.url},otlp-grpc:{grpc_receiver.url},elasticsearch:{elastic.url}"
    lines = cli("doctor", "--export", export, env={"CUDA_VISIBLE_DEVICES": ""}).stdout.splitlines()
    assert [line.split()[0] for line in lines[-4:]] == ["ok"] * 4
    assert not (receiver.spans or grpc_receiver.spans or elastic.documents or list((tmp_path / "traces").iterdir()))


def test_the_spool_directory_is_tried_and_left_as_it_was(capsys, tmp_path):
    (tmp_path / "plain").touch()
    for name, verdict in (("new/spool", "ok"), (".", "ok"), ("plain", "FAILED"), ("plain/spool", "FAILED")):
        working = check_destinations(Settings(spool_dir=str(tmp_path / name)))
        line = capsys.readouterr().out.splitlines()[-1]
        assert line.split()[:2] == [verdict, "spool_dir"] and working == (verdict == "ok")
        assert working or "not a directory" in line.lower()
    assert [path.name for path in tmp_path.iterdir()] == ["plain"]


def test_each_failure_is_named(capsys, receiver, grpc_receiver, certificate, tmp_path):
    with OtlpStub(listening=False) as down, OtlpStub(tls=certificate.server_context()) as secure:
        assert "connection refused" in check(capsys, f"otlp:{down.url}")
        assert "certificate is not trusted" in check(capsys, f"elasticsearch:{secure.url}")
        assert "https://" in check(capsys, f"otlp:{secure.url.replace('https', 'http')}")
    assert "http://" in check(capsys, f"otlp:{receiver.url.replace('http', 'https')}")
    assert "gRPC" in check(capsys, f"otlp:{grpc_receiver.url}")
    assert "not HTTP/2" in check(capsys, f"otlp-grpc:{receiver.url}")
    assert "not that of Elasticsearch" in check(capsys, f"elasticsearch:{receiver.url}")
    receiver.always = 401
    assert "401 Unauthorized (check the credentials)" in check(capsys, f"otlp:{receiver.url}")
    (tmp_path / "plain").touch()
    assert "not a directory" in check(capsys, f"file:{tmp_path / 'plain'}")
