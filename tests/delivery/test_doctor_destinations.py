"""`gputrace doctor` names the cause when a destination fails."""

import pytest

from support.receivers import OtlpStub

pytestmark = pytest.mark.full  # each test starts several processes


@pytest.fixture
def doctor(cli):
    """Run it with these flags, and return the line of its last check, with which its status must agree."""

    def doctor(*flags):
        done = cli("doctor", *flags, env={"CUDA_VISIBLE_DEVICES": ""}, status=None)
        line = done.stdout.splitlines()[-1]
        assert line.startswith("FAILED" if done.returncode else "ok"), done.stdout
        return line

    return doctor


def test_working_destinations_pass_and_gain_nothing(cli, receiver, grpc_receiver, elastic, tmp_path):
    export = f"file:traces,otlp:{receiver.url},otlp-grpc:{grpc_receiver.url},elasticsearch:{elastic.url}"
    lines = cli("doctor", "--export", export, env={"CUDA_VISIBLE_DEVICES": ""}).stdout.splitlines()
    assert [line.split()[0] for line in lines[-4:]] == ["ok"] * 4
    assert not (receiver.spans or grpc_receiver.spans or elastic.documents or list((tmp_path / "traces").iterdir()))


def test_the_spool_directory_is_tried_and_left_as_it_was(doctor, tmp_path):
    (tmp_path / "plain").touch()
    for name, verdict in (("new/spool", "ok"), (".", "ok"), ("plain", "FAILED"), ("plain/spool", "FAILED")):
        line = doctor("--spool-dir", tmp_path / name)
        assert line.split()[:2] == [verdict, "spool_dir"]
        assert verdict == "ok" or "not a directory" in line.lower()
    assert [path.name for path in tmp_path.iterdir()] == ["plain"]


def test_each_failure_is_named(doctor, receiver, grpc_receiver, certificate, tmp_path):
    with OtlpStub(listening=False) as down, OtlpStub(tls=certificate.server_context()) as secure:
        assert "connection refused" in doctor("--export", f"otlp:{down.url}")
        assert "certificate is not trusted" in doctor("--export", f"elasticsearch:{secure.url}")
        assert "https://" in doctor("--export", f"otlp:{secure.url.replace('https', 'http')}")
    assert "http://" in doctor("--export", f"otlp:{receiver.url.replace('http', 'https')}")
    assert "gRPC" in doctor("--export", f"otlp:{grpc_receiver.url}")
    assert "not HTTP/2" in doctor("--export", f"otlp-grpc:{receiver.url}")
    assert "not that of Elasticsearch" in doctor("--export", f"elasticsearch:{receiver.url}")
    receiver.always = 401
    assert "401 Unauthorized (check the credentials)" in doctor("--export", f"otlp:{receiver.url}")
    (tmp_path / "plain").touch()
    assert "not a directory" in doctor("--export", f"file:{tmp_path / 'plain'}")
